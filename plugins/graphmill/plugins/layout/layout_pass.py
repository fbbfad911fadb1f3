"""The pass: from options to a plan, its annotations and, after `reshard`, its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import onnx_ir as ir

from graphmill.engine import Array, Context, ModelError, open_session
from graphmill.plugins.layout.annotate import annotate_model
from graphmill.plugins.layout.dimensions import Dimension, find_dimensions, pinned_by
from graphmill.plugins.layout.executor import Opener, open_ranks, run_ranks
from graphmill.plugins.layout.files import sharded_files
from graphmill.plugins.layout.for_memory import plan_for_memory
from graphmill.plugins.layout.for_time import plan_for_time
from graphmill.plugins.layout.options import LayoutOptions
from graphmill.plugins.layout.plan import Plan, Scales
from graphmill.plugins.layout.program import Program
from graphmill.plugins.layout.solvers.least_memory import mesh_shapes
from graphmill.plugins.layout.solvers.least_time import OverLimit
from graphmill.plugins.layout.solvers.search import Effort
from graphmill.plugins.reshard.layouts import Mesh

SUFFIX = ".sharded"
MAX_LISTED = 12
_NO_LIMIT = 2**60
_PINS_CLASH = "layout: the pins cannot all hold: an operator would split two of them one way"


@dataclass(frozen=True)
class Planned:
    """What the pass returns, and `reshard` hands back once it has checked the annotations."""

    plan: Plan
    ir_version: int
    """From before the annotations, which the stages do without."""
    wiring: Mapping[ir.Node, Sequence[ir.Value | None]]

    @property
    def dims(self) -> Mapping[str, int]:
        return self.plan.program.dims

    def after_reshard(self, ctx: Context) -> None:
        if _wiring(ctx.model) != self.wiring:
            raise ModelError("a pass changed the graph after layout; put it earlier in the chain")
        for name, content in sharded_files(self.plan, self.ir_version):
            ctx.emit(f"{SUFFIX}/{name}", content)

        def run(
            stem: Path, feeds: Mapping[str, Array], open_file: Opener = open_session
        ) -> Mapping[str, Array]:
            return run_ranks(open_ranks(stem.with_name(stem.name + SUFFIX), open_file), feeds)

        ctx.verify_with("the sharded model", run)


def lay_out(ctx: Context, options: LayoutOptions) -> Planned:
    if options.mesh:
        meshes = [Mesh.parse(options.mesh)]
    else:
        shapes = mesh_shapes(options.devices or 1, options.max_axes)
        meshes = [Mesh(tuple(zip("xyz", shape, strict=False))) for shape in shapes]
        meshes = [mesh for mesh in meshes if set(options.pin.values()) <= mesh.sizes.keys()]
        if not meshes:
            raise ModelError(f"layout: no mesh of {options.devices} devices has the pinned axes")
    effort = Effort.within(options.time_limit_s)
    program = Program(ctx, options.dims)
    dimensions = find_dimensions(program)
    for pattern in options.forbid:
        if len(rest := [d for d in dimensions if not d.matches(pattern)]) == len(dimensions):
            ctx.warn(f"layout.forbid: no dimension that could be split is named {pattern!r}")
        dimensions = rest
    pins = _pins(dimensions, options, meshes)
    if guesses := {n for d in pins for n in d.units.symbols if n not in options.dims}:
        program.resize({name: max(program.dims[name], meshes[0].size) for name in guesses})
    plan = _solve(program, dimensions, pins, meshes, options, effort)
    _report(ctx, plan, dimensions, options)
    planned = Planned(plan, ctx.model.ir_version, _wiring(ctx.model))
    annotate_model(plan)
    return planned


def _wiring(model: ir.Model) -> dict[ir.Node, Sequence[ir.Value | None]]:
    return {node: tuple(node.inputs) for node in model.graph}


def _pins(
    dimensions: Sequence[Dimension], options: LayoutOptions, meshes: list[Mesh]
) -> dict[Dimension, str]:
    """Also drops the meshes on which a pinned dimension has too few units."""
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
    program: Program,
    dimensions: Sequence[Dimension],
    pins: Mapping[Dimension, str],
    meshes: Sequence[Mesh],
    options: LayoutOptions,
    effort: Effort,
) -> Plan:
    budget = options.budget_bytes(program.weight_bytes)
    limit = _NO_LIMIT if budget is None else min(budget, _NO_LIMIT)
    if options.goal == "memory":
        if (plan := plan_for_memory(program, dimensions, pins, meshes, effort)) is None:
            raise ModelError(_PINS_CLASH)
        if plan.peak_bytes > limit:
            raise _over_budget(limit, [plan.peak_bytes], program, "is not met by least memory")
        return plan
    plans, failures = [], []
    for index, mesh in enumerate(meshes):
        share = effort.part(1 / (len(meshes) - index))
        try:
            plans.append(
                plan_for_time(Scales(program, mesh), dimensions, pins, options, limit, share)
            )
        except OverLimit as failure:
            failures.append(failure)
        effort.work += max(share.work, 0)
    if plans:
        return min(plans, key=lambda found: found[1])[0]
    if not (peaks := [failure.least.peak for failure in failures if failure.least]):
        raise ModelError(_PINS_CLASH)
    proved = all(failure.proved for failure in failures)
    verdict = "cannot be met" if proved else "was not met within layout.time_limit_s"
    raise _over_budget(limit, peaks, program, verdict)


def _over_budget(limit: int, peaks: Sequence[int], program: Program, verdict: str) -> ModelError:
    sizes = "".join(f", {name}={size}" for name, size in program.dims.items())
    return ModelError(
        f"layout: a budget of {limit} bytes {verdict}; {min(peaks)} would do "
        f"(the weights have {program.weight_bytes} bytes{sizes})"
    )


def _report(
    ctx: Context, plan: Plan, dimensions: Sequence[Dimension], options: LayoutOptions
) -> None:
    program = plan.program
    used = {way for own in plan.strategies.values() for way in own.ways.values()}
    split = [d for d in dimensions if any(way in used for way in d.ways)]
    ctx.count("split-operator", sum(bool(own.ways) for own in plan.strategies.values()))
    ctx.metric("layout_gap_ratio", plan.gap)
    ctx.metric("layout_peak_bytes", plan.peak_bytes)
    ctx.metric("layout_traffic_bytes", plan.traffic_bytes)
    ctx.detail(
        mesh=str(plan.mesh),
        objective=plan.objective,
        gap=plan.gap,
        dims=program.dims,
        peak_bytes=plan.peak_bytes,
        weight_bytes=program.weight_bytes,
        traffic_bytes=plan.traffic_bytes,
        split_dimensions=len(split),
        largest_weights=_largest_weights(plan),
        replicated=dict(program.without_rule),
    )
    if unknown := [name for name in options.dims if name not in program.dims]:
        known = ", ".join(program.dims) or "none"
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


def _largest_weights(plan: Plan) -> list[dict[str, object]]:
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
