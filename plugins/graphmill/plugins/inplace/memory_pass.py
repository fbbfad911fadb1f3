"""The `inplace` pass: make a memory plan, check it, and emit its files."""

from collections import Counter, defaultdict

import onnx
import onnx_ir as ir

from graphmill.engine import (
    Context,
    Effort,
    ModelError,
    Shapes,
    sample_inputs,
    subgraphs,
    walk,
)
from graphmill.plugins.inplace.analysis import Analysis, Dataflow, analyse
from graphmill.plugins.inplace.check import BadPlan, check_plan
from graphmill.plugins.inplace.execute import CannotRun, run_in_arena
from graphmill.plugins.inplace.files import arena_svg, c_header
from graphmill.plugins.inplace.options import Inplace
from graphmill.plugins.inplace.packing.table import placed_csv
from graphmill.plugins.inplace.plan import MemoryPlan
from graphmill.plugins.inplace.planner import make_plan, sharing
from graphmill.plugins.inplace.state.sharing import share_state

IN_PLACE_KEY, VIEW_KEY = "graphmill.in_place.v1", "graphmill.view.v1"
_ENTRY_BYTES = 6  # the framing of a metadata entry
_NAMED_AT_PEAK = 8


def plan_memory(ctx: Context, options: Inplace) -> MemoryPlan:
    """Plan the model's memory, and mark the nodes that can run in place."""
    _warn_of_unknown_operators(ctx, options)
    aliases = share_state(ctx, options)
    ctx.grow(0)  # the first call may rename values in subgraphs, so it precedes the plan
    at_any_size = ctx.shapes_at({}) if options.cache else ctx.shapes  # the graph may have changed
    shapes = ctx.shapes_at(options.dims) if options.dims else at_any_size
    effort = Effort.within(options.time_limit_s)
    plan = make_plan(ctx.model, shapes, options, effort)
    if effort.timed_out:
        ctx.warn("the clock stopped the search, so another run may give another plan")
    if options.order == "rewrite":
        _reorder(ctx.model.graph, plan)
    _enforce_budget(ctx, plan, options)
    _prove(ctx, shapes, options, plan)
    if plan.unplanned and (options.dims or not options.cache):
        ctx.warn(_account(plan))
    analysis = analyse(Dataflow(ctx.model, at_any_size, options, sized=False))
    plan.analysis, plan.aliases = sharing(analysis), aliases
    _annotate(ctx, analysis)
    _publish(ctx, plan)
    return plan


def _warn_of_unknown_operators(ctx: Context, options: Inplace) -> None:
    """A misspelt name in `deny` would let the operator overwrite its input after all."""
    used = {node.op_type for node in walk(ctx.model.graph)}
    for option, names in (("allow", options.allow), ("deny", options.deny)):
        for name in names:
            if "." not in name and name not in used and not onnx.defs.has(name):
                ctx.warn(f"inplace.{option}: {name!r} is not a standard operator")


def _prove(ctx: Context, shapes: Shapes, options: Inplace, plan: MemoryPlan) -> None:
    """Check the plan by simulation and, if the options ask for it, by running the model."""
    try:
        check_plan(ctx.model, shapes, options, plan)
        if options.run:
            if (feeds := sample_inputs(ctx.model, ctx.settings, plan.dims)) is None:
                raise CannotRun("found no inputs of these sizes that the model runs on")
            run_in_arena(ctx.model, plan, feeds, ctx.target)
            plan.ran_bit_exact = True
    except BadPlan as fault:
        raise ModelError(f"inplace: the memory plan is wrong: {fault}") from None
    except CannotRun as obstacle:
        ctx.warn(f"the plan was not run: {' '.join(str(obstacle).split())[:400]}")


def _enforce_budget(ctx: Context, plan: MemoryPlan, options: Inplace) -> None:
    if options.budget is None:
        return
    if plan.arena_bytes > options.budget:
        sizes = {tensor.name: tensor.bytes for tensor in plan.tensors}
        names = [f"{name!r} ({sizes[name]})" for name in plan.peak_tensors[:_NAMED_AT_PEAK]]
        if more := len(plan.peak_tensors) - len(names):
            names.append(f"and {more} more")
        where = f" ({plan.steps[plan.peak_step].op})" if plan.steps else ""
        raise ModelError(
            f"inplace: the arena takes {plan.arena_bytes} bytes, over the budget of"
            f" {options.budget}; live at the peak, step {plan.peak_step}{where}:"
            f" {', '.join(names)}"
        )
    if plan.unplanned and plan.missing_dims:
        raise ModelError(f"inplace: the budget cannot be checked, since {_account(plan)}")
    if plan.unplanned:
        ctx.warn("the arena is within the budget, but tensors of unknown size come on top")


def _account(plan: MemoryPlan) -> str:
    """Explain which tensors the arena leaves out, and why."""
    reasons = Counter(tensor.reason for tensor in plan.unplanned).most_common()
    parts = [f"{reason} ({count})" for reason, count in reasons[:3]]
    if len(reasons) > 3:
        parts.append(f"{len(reasons) - 3} more causes")
    parts += [f"set inplace.dims.{name}" for name in plan.missing_dims]
    total = len(plan.unplanned) + len(plan.tensors)
    return f"the arena leaves out {len(plan.unplanned)} of {total} tensors: {'; '.join(parts)}"


def _reorder(main: ir.Graph, plan: MemoryPlan) -> None:
    """Put every graph in the plan's order, and renumber the plan to match."""
    steps = defaultdict(list)
    for step in plan.steps:
        steps[step.graph].append(step)
    new_paths = {}

    def reorder(graph: ir.Graph, old_path: str, new_path: str) -> None:
        new_paths[old_path] = new_path
        nodes, listed = list(graph), {step.node: step for step in steps[old_path]}
        weights = [index for index in range(len(nodes)) if index not in listed]
        for new, old in enumerate([*weights, *listed]):
            graph.remove(nodes[old])
            graph.append(nodes[old])
            if old in listed:
                listed[old].node = new
            for n, body in enumerate(subgraphs(nodes[old])):
                reorder(body, f"{old_path}/{old}.{n}", f"{new_path}/{new}.{n}")

    reorder(main, "", "")
    for entries in (plan.steps, plan.tensors, plan.unplanned):
        for entry in entries:
            entry.graph = new_paths[entry.graph]


def _annotate(ctx: Context, analysis: Analysis) -> None:
    """Mark nodes with `OUTPUT=INPUT` positions, replacing the marks of an earlier run."""
    growth_bytes = 0
    for node in walk(ctx.model.graph):
        for key in (IN_PLACE_KEY, VIEW_KEY):
            if (old := node.metadata_props.pop(key, None)) is not None:
                growth_bytes -= len(key + old) + _ENTRY_BYTES
    marks = []
    for _, decision in analysis.walk():
        if decision.step.is_view:
            marks.append((decision.step.node, VIEW_KEY, "0=0"))
        elif decision.takes:
            pairs = ",".join(f"{output}={source}" for output, source in decision.takes.items())
            marks.append((decision.step.node, IN_PLACE_KEY, pairs))
    if not ctx.grow(growth_bytes + sum(len(key + text) + _ENTRY_BYTES for _, key, text in marks)):
        ctx.warn("node metadata would grow the file too much; the plan's `analysis` has it all")
        return
    for node, key, text in marks:
        node.metadata_props[key] = text


def _publish(ctx: Context, plan: MemoryPlan) -> None:
    buffers = [block.as_buffer(index) for index, block in enumerate(plan.buffers)]
    ctx.emit(".memory.json", plan.model_dump_json(indent=1) + "\n")
    ctx.emit(".memory.h", c_header(plan))
    ctx.emit(".memory.csv", placed_csv(buffers, [block.offset for block in plan.buffers]))
    ctx.emit(".memory.svg", arena_svg(plan))
    ctx.metric("arena_bytes", plan.arena_bytes)
    ctx.metric("arena_lower_bound_bytes", plan.lower_bound_bytes)
    ctx.metric("arena_unplanned_tensors", len(plan.unplanned))
    ctx.detail(
        title="Memory plan",
        arena_bytes=plan.arena_bytes,
        lower_bound_bytes=plan.lower_bound_bytes,
        no_reuse_bytes=plan.no_reuse_bytes,
        in_place=sum(len(step.in_place) for step in plan.steps),
        views=sum(step.view_of is not None for step in plan.steps),
        unplanned=len(plan.unplanned),
        dims=plan.dims,
        picture=".memory.svg",
    )
