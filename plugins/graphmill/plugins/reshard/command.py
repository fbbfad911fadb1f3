"""`graphmill reshard`: explain one transfer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from graphmill.plugins.reshard.layouts import Layout
    from graphmill.plugins.reshard.steps import Plan


@click.command("reshard")
@click.option("--mesh", required=True, metavar="x=2,y=4", help="The devices' axes.")
@click.option(
    "--from", "source", required=True, metavar="LAYOUT", help="The tensor's present layout."
)
@click.option(
    "--to", "target", required=True, metavar="LAYOUT", help="The layout that it should have."
)
@click.option("--to-mesh", metavar="MESH", help="Another arrangement of the devices, for --to.")
@click.option(
    "--collectives-only",
    is_flag=True,
    help="Never use a direct exchange, and fail if no collectives are found.",
)
@click.option(
    "--simulate",
    "replay",
    is_flag=True,
    help="Replay the plan on numbered elements, check every tile and recount the traffic.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as one JSON document.")
def command(
    mesh: str,
    source: str,
    target: str,
    to_mesh: str | None,
    collectives_only: bool,
    replay: bool,
    as_json: bool,
) -> None:
    """Explain how to move a sharded tensor to another shape or layout.

    A LAYOUT is a shape and the mesh axes that cut each dimension: 96x64:x+y,_ cuts the rows by
    x and then y, and leaves the columns whole. Add :sum=z for a partial sum over axis z.
    """
    from graphmill.plugins.reshard.layouts import Layout, Mesh
    from graphmill.plugins.reshard.planner import plan_transfer
    from graphmill.plugins.reshard.refine import unify
    from graphmill.plugins.reshard.simulate import check

    with _faults_of("--mesh: "):
        source_mesh = Mesh.parse(mesh)
    with _faults_of("--to-mesh: "):
        target_mesh = source_mesh if to_mesh is None else Mesh.parse(to_mesh)
    with _faults_of("--from: "):
        start = Layout.parse(source, source_mesh)
    with _faults_of("--to: "):
        goal = Layout.parse(target, target_mesh)
    with _faults_of(""):
        plan = plan_transfer(start, goal, collectives_only)
        unified = unify(start, goal)
        document = {"version": 1, **plan.to_json(), "unified": None, "simulated": replay}
        if replay:
            check(plan)
    if unified:
        first, second = unified
        document["unified"] = {"mesh": str(first.mesh), "from": str(first), "to": str(second)}
    click.echo(json.dumps(document) if as_json else "\n".join(_explain(plan, unified, replay)))


@contextmanager
def _faults_of(flag: str) -> Iterator[None]:
    from graphmill.engine import ConfigError
    from graphmill.plugins.reshard.layouts import LayoutError

    try:
        yield
    except LayoutError as error:
        raise ConfigError(f"{flag}{error}") from error


def _explain(plan: Plan, unified: tuple[Layout, Layout] | None, replayed: bool) -> Iterator[str]:
    for title, side in (("From", plan.source), ("To", plan.target)):
        evenness = "" if side.even else "at most "
        yield f"{title:<9}{side} on {side.mesh} ({evenness}{side.largest_tile:,} elements a device)"
    if unified:
        yield f"Unified  {unified[0]} -> {unified[1]} on {str(unified[0].mesh) or 'one device'}"
    else:
        yield "Unified  not expandable: no one shape and mesh describe both sides"
    yield ""
    for number, step in enumerate(plan.steps, 1):
        over = f" over {'+'.join(step.axes)}" if step.axes else " of the missing pieces"
        yield f"{number}. {step.kind}{over}: {step.received_elements:,} elements received"
        yield f"   {step.source} -> {step.target} on {step.target.mesh}"
    if not plan.steps:
        yield "Nothing moves: every device already holds its tile."
    yield ""
    total, bound = plan.received_elements, plan.lower_bound
    yield f"Received     {total:,} elements in all, at most {max(plan.received):,} by one device"
    yield f"Lower bound  {bound:,}" + (f" (this plan: {total / bound:.2f}x)" if bound else "")
    yield f"Largest tile {plan.peak_elements:,}"
    if replayed:
        yield "Simulated: every device ends with its tile, and the traffic is as stated."
