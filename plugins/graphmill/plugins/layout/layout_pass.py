"""The `layout` pass: solve for a plan, annotate the model, and emit the files after `reshard`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

import onnx_ir as ir

from graphmill.engine import Array, Context, Effort, ModelError, open_session
from graphmill.plugins.layout.dimensions import Dimension, find_dimensions, is_named, pinned_by
from graphmill.plugins.layout.executor import Checkpoint, Opener, open_ranks, run_ranks
from graphmill.plugins.layout.files import sharded_files
from graphmill.plugins.layout.for_memory import plan_for_memory
from graphmill.plugins.layout.for_time import plan_for_time
from graphmill.plugins.layout.options import LayoutOptions
from graphmill.plugins.layout.placement import WHOLE, Placement, Size
from graphmill.plugins.layout.plan import Costs, LayoutPlan, TileSizes
from graphmill.plugins.layout.program import LayoutProgram, Symbols, declared_names
from graphmill.plugins.layout.solvers.least_memory import mesh_shapes
from graphmill.plugins.layout.solvers.least_time import OverLimit
from graphmill.plugins.reshard import Sharded
from graphmill.plugins.reshard.annotations import annotate
from graphmill.plugins.reshard.layouts import Mesh

SUFFIX = ".sharded"
_NO_LIMIT = 2**60
_PINS_CLASH = "layout: the pins cannot all hold: an operator would split two of them one way"
MAX_LISTED = 12
CONFIGURATION = "graphmill"
FIRST_IR_VERSION = 11


def lay_out(ctx: Context, options: LayoutOptions) -> Sharded:
    meshes = _meshes(options)
    effort = Effort.within(options.time_limit_s)
    # To pin a name is to say that the input dimensions of that name are equal.
    names = declared_names(ctx.model.graph)
    pinned = [name for name in names if any(is_named(name, pattern) for pattern in options.pin)]
    program = LayoutProgram(ctx, options.dims, equal_dims=pinned)
    dimensions = find_dimensions(program)
    for pattern in options.forbid:
        if len(rest := [d for d in dimensions if not d.matches(pattern)]) == len(dimensions):
            ctx.warn(f"layout.forbid: no dimension that could be split is named {pattern!r}")
        dimensions = rest
    pins = _pins(dimensions, options, meshes)
    if guesses := {d.name for d in pins if d.units.symbols and d.name not in options.dims}:
        program.resize({name: max(program.dims[name], meshes[0].size) for name in guesses})
    plan = _solve(program, dimensions, pins, meshes, options, effort)
    report_plan(ctx, plan, dimensions, options)
    if effort.timed_out:
        ctx.warn("the clock stopped the search, so another run may give another plan")
    # The stages have no annotations, so they keep the IR version from before those.
    files = sharded_files(plan, ctx.model.ir_version, Costs(plan, options).plan_s(plan))
    annotate_model(plan)
    return Sharded(program.declared_dims, partial(_emit, files))


def _emit(files: Iterable[tuple[str, str | ir.Model]], ctx: Context) -> None:
    for name, content in files:
        ctx.emit(f"{SUFFIX}/{name}", content)
    ctx.verify_with("the sharded model", _run_emitted)


def _run_emitted(
    stem: Path,
    feeds: Mapping[str, Array],
    open_file: Opener = open_session,
    checkpoint: Checkpoint | None = None,
) -> Mapping[str, Array]:
    return run_ranks(open_ranks(stem.with_name(stem.name + SUFFIX), open_file), feeds, checkpoint)


def _meshes(options: LayoutOptions) -> list[Mesh]:
    """The meshes to try, largest first. Stated device figures may show that fewer do better."""
    if options.mesh:
        return [Mesh.parse(options.mesh)]
    most = options.devices or 1
    may_use_fewer = options.goal == "time" and options.has_figures and not options.pin
    counts = [n for n in range(most, 0, -1) if most % n == 0] if may_use_fewer else [most]
    shapes = (shape for count in counts for shape in mesh_shapes(count, options.max_axes))
    meshes = [Mesh(tuple(zip("xyz", shape, strict=False))) for shape in shapes]
    if meshes := [mesh for mesh in meshes if set(options.pin.values()) <= mesh.sizes.keys()]:
        return meshes
    raise ModelError(f"layout: no mesh of {most} devices has the pinned axes")


def _pins(
    dimensions: Sequence[Dimension], options: LayoutOptions, meshes: list[Mesh]
) -> dict[Dimension, str]:
    """Find the mesh axis of each pinned dimension, and drop meshes with too many devices on it."""
    pins: dict[Dimension, str] = {}
    for pattern, axis in options.pin.items():
        if not (found := pinned_by(pattern, dimensions)):
            names = list(dict.fromkeys(dimension.name for dimension in dimensions))
            near = get_close_matches(pattern, names, n=3) or names[:3]
            hint = f"; there are {', '.join(near)}" if near else ""
            raise ModelError(f"layout.pin: no dimension that may be split is {pattern!r}{hint}")
        for dimension in found:
            if pins.setdefault(dimension, axis) != axis:
                raise ModelError(f"layout.pin: {dimension.name} is pinned to two axes")
            units = dimension.units
            meshes[:] = [m for m in meshes if units.symbols or units.count >= m.sizes[axis]]
            if not meshes:
                raise ModelError(
                    f"layout.pin: {pattern} has {units.count} parts, too few for {axis}"
                )
    return pins


def _solve(
    program: LayoutProgram,
    dimensions: Sequence[Dimension],
    pins: Mapping[Dimension, str],
    meshes: Sequence[Mesh],
    options: LayoutOptions,
    effort: Effort,
) -> LayoutPlan:
    budget = options.budget_bytes(program.weight_bytes)
    limit = _NO_LIMIT if budget is None else min(budget, _NO_LIMIT)
    if options.goal == "memory":
        if (plan := plan_for_memory(program, dimensions, pins, meshes, effort)) is None:
            raise ModelError(_PINS_CLASH)
        if plan.peak_bytes > limit:
            raise _over_budget(limit, [plan.peak_bytes], program, "is not met by least memory")
        return plan
    plans, failures = [], []
    # Fewer devices are worth a search only if their budgets together can hold the weights.
    meshes = [
        m for m in meshes if m.size == meshes[0].size or m.size * limit > program.weight_bytes
    ]
    for index, mesh in enumerate(meshes):
        share = effort.share(1 / (len(meshes) - index))
        try:
            costs = Costs(TileSizes(program, mesh), options)
            plans.append(plan_for_time(costs, dimensions, pins, limit, share))
        except OverLimit as failure:
            failures.append(failure)
    if plans:
        return min(plans, key=lambda plan: Costs(plan, options).plan_s(plan))
    if not (peaks := [failure.least.peak for failure in failures if failure.least]):
        raise ModelError(_PINS_CLASH)
    proved = all(failure.proved for failure in failures)
    verdict = "cannot be met" if proved else "was not met within layout.time_limit_s"
    raise _over_budget(limit, peaks, program, verdict)


def _over_budget(
    limit: int, peaks: Sequence[int], program: LayoutProgram, verdict: str
) -> ModelError:
    sizes = "".join(f", {name}={size}" for name, size in program.declared_dims.items())
    return ModelError(
        f"layout: a budget of {limit} bytes {verdict}; {min(peaks)} would do "
        f"(the weights have {program.weight_bytes} bytes{sizes})"
    )


def report_plan(
    ctx: Context, plan: LayoutPlan, dimensions: Sequence[Dimension], options: LayoutOptions
) -> None:
    """Record the plan's figures, and warn of guesses, idle devices and a predicted slowdown."""
    program, costs = plan.program, Costs(plan, options)
    predicted_s, one_device_s = costs.plan_s(plan), costs.one_device_s()
    used = {way for own in plan.strategies.values() for way in own.ways.values()}
    split = [d for d in dimensions if any(way in used for way in d.ways)]
    ctx.count("split-operator", sum(bool(own.ways) for own in plan.strategies.values()))
    ctx.metric("layout_gap_ratio", plan.gap)
    ctx.metric("layout_peak_bytes", plan.peak_bytes)
    ctx.metric("layout_traffic_bytes", plan.traffic_bytes)
    ctx.detail(
        title="Sharding plan",
        mesh=str(plan.mesh),
        objective=plan.objective,
        gap=plan.gap,
        dims=program.declared_dims,
        peak_bytes=plan.peak_bytes,
        weight_bytes=program.weight_bytes,
        traffic_bytes=plan.traffic_bytes,
        rounds_of_exchange=costs.rounds(plan),
        predicted_s=predicted_s,
        predicted_on_one_device_s=one_device_s,
        device_figures="as given" if options.has_figures else "guessed; see measure-ranks",
        split_dimensions=len(split),
        largest_weights=_largest_weights(plan),
        replicated=dict(program.without_rule),
    )
    if plan.mesh.size == 1 < (options.devices or 1):
        ctx.warn("one device is predicted to be fastest: run the model in one session")
    elif plan.mesh.size < (options.devices or 1):
        ctx.warn(f"{plan.mesh.size} of the {options.devices} devices are predicted to be fastest")
    elif options.has_figures and predicted_s > one_device_s:
        ctx.warn(
            f"the plan is predicted to take {predicted_s * 1e3:.3g} ms, and one device with "
            f"enough memory {one_device_s * 1e3:.3g} ms"
        )
    if unknown := [name for name in options.dims if name not in program.dims]:
        known = ", ".join(program.declared_dims) or "none"
        ctx.warn(f"layout.dims: the inputs have no {', '.join(unknown)}; they have {known}")
    if program.without_rule:
        listed = ", ".join(
            f"{count} {name}" for name, count in sorted(program.without_rule.items())
        )
        ctx.warn(f"every device runs these whole, for want of a rule or of shapes: {listed}")
    if program.unsized:
        ctx.warn(
            f"the figures guess the sizes of {len(program.unsized)} tensors that depend on data"
        )
    busy = {axis for own in plan.strategies.values() for axis in own.ways}
    if idle := [axis for axis, size in plan.mesh.axes if size > 1 and axis not in busy]:
        ctx.warn(f"nothing is split along {', '.join(idle)}: those devices repeat the same work")


def _largest_weights(plan: LayoutPlan) -> list[dict[str, object]]:
    program = plan.program
    tiles = dict.fromkeys(t for step in plan.steps for t in step.reads if program.is_weight(t[0]))
    return [
        {
            "weight": value.name,
            "split": ", ".join(f"axis {s.dim} on {s.axis}" for s in placement.splits) or "no",
            "whole_bytes": program.bytes_of(value),
            "device_bytes": plan.tile_bytes(value, placement),
        }
        for value, placement in sorted(tiles, key=lambda t: -program.bytes_of(t[0]))[:MAX_LISTED]
    ]


def annotate_model(plan: LayoutPlan) -> None:
    """Annotate the nodes that touch a split tensor. The others run whole on every device."""
    model = plan.program.model
    for old in [it for it in model.device_configurations if it.name == CONFIGURATION]:
        for node in model.graph:
            annotate(node, old, {})
        model.remove_device_configuration(old, cascade=True)
    model.ir_version = max(model.ir_version, FIRST_IR_VERSION)
    configuration = model.add_device_configuration(CONFIGURATION, num_devices=plan.mesh.size)
    split: set[ir.Value] = set()
    for op, strategy in plan.strategies.items():
        placements = dict(strategy.placements)
        if op.measures or not (strategy.ways or split.intersection(op.reads)):
            continue
        split.update(value for value in op.writes if placements[value] != WHOLE)
        if op.transposed and (weight := op.inputs[1]):
            turned, stored = op.transposed.outputs[0], placements.pop(weight)
            placements[turned] = Placement(tuple(replace(s, dim=1 - s.dim) for s in stored.splits))
            _annotate(plan, op.transposed, configuration, {weight: stored, **placements})
        _annotate(plan, op.node, configuration, placements)


def _annotate(
    plan: LayoutPlan,
    node: ir.Node,
    configuration: ir.ModelConfiguration,
    placements: Mapping[ir.Value, Placement],
) -> None:
    program, symbols, layouts, factors = plan.program, plan.program.symbols, {}, {}
    # Sizes at which no dynamic dimension is too short to be split.
    dims = {name: size * plan.mesh.size for name, size in program.dims.items()}
    for value in filter(None, (*node.inputs, *node.outputs)):
        if value not in placements or (shape := program.shapes.shape(value)) is None:
            continue
        views = placements[value].views(plan.mesh)
        layouts[value] = placements[value].layout(plan.mesh, program.sizes(value), dims)
        factors[value] = [
            [_stated(symbols, size) for size, _ in views.get(dim, [(symbols.size(length), None)])]
            for dim, length in enumerate(shape)
        ]
    annotate(node, configuration, layouts, factors)


def _stated(symbols: Symbols, size: Size) -> int | str | None:
    return symbols.declared.get(symbols.name(size) or "") if size.symbols else size.count
