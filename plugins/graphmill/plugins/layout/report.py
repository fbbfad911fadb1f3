"""What the pass tells the user about its plan."""

from collections.abc import Sequence

from graphmill.engine import Context
from graphmill.plugins.layout.costs import Costs
from graphmill.plugins.layout.dimensions import Dimension
from graphmill.plugins.layout.options import LayoutOptions
from graphmill.plugins.layout.plan import Plan

MAX_LISTED = 12


def report_plan(
    ctx: Context, plan: Plan, dimensions: Sequence[Dimension], options: LayoutOptions
) -> None:
    """Record the plan's figures, and warn of what makes it less useful than it seems."""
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
