"""Choosing how to move a tensor from one layout to another."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from graphmill.plugins.reshard.digits import Space, spaces
from graphmill.plugins.reshard.layouts import Layout, LayoutError
from graphmill.plugins.reshard.refine import check_fit, on_one_shape, parts_of, unify
from graphmill.plugins.reshard.search import Move, cheapest
from graphmill.plugins.reshard.steps import Plan, Step, reduce_scatter

MAX_DIGIT_ORDERS = 6


@lru_cache(maxsize=16384)
def plan_transfer(source: Layout, target: Layout, collectives_only: bool = False) -> Plan:
    """Plan the transfer with the least traffic, in which no tile outgrows the larger of the two.

    It uses a direct exchange if no collectives keep within that memory, or if the layouts have no
    common refinement and collectives would move more. `collectives_only` forbids the exchange.
    """
    check_fit(source, target)
    if source == target or not source.elements:
        return Plan(source, target, ())
    best = None
    for plan in _collective_plans(source, target, detours=collectives_only):
        if best is None or _price(plan) < _price(best):
            best = plan
    if best and (collectives_only or unify(source, target)):
        return best
    if collectives_only:
        raise LayoutError(
            f"found no collectives that lead from {source} to {target} without holding more "
            "than the larger tile; allow a direct exchange"
        )
    direct = plan_exchange(source, target)
    return best if best and best.received_elements <= direct.received_elements else direct


def plan_exchange(source: Layout, target: Layout) -> Plan:
    """Finish any sums, then send each device just what it lacks. The devices may differ."""
    first, last = on_one_shape(source, target)  # pieces are then boxes, which copy quickly
    if (first.mesh, last.mesh) != (source.mesh, target.mesh):
        first, last = source, target
    summed = tuple(axis for axis in source.partial if axis not in target.partial)
    start = first if first.shape else replace(first, shape=(1,), splits=((),))
    reductions: list[tuple[Step, ...]] = [()]
    if summed:
        reductions = [(reduce_scatter(start, summed, dim),) for dim in range(len(start.shape))]
    plans = []
    for steps in reductions:
        exchange = Step("exchange", (), steps[0].target if steps else first, last)
        plans.append(Plan(source, target, (*steps, exchange) if source.elements else ()))
    return min(plans, key=_price)


def _price(plan: Plan) -> tuple[int, int]:
    return plan.received_elements, len(plan.steps)


def _collective_plans(source: Layout, target: Layout, detours: bool) -> Iterator[Plan]:
    """Yield the best plan of collectives for each order of digits.

    `detours` also admits layouts that no one shape expresses, whose data has to move twice.
    """
    usable = (s for s in spaces(source, target) if detours or s.compatible(s.start, s.goal))
    for space in islice(usable, MAX_DIGIT_ORDERS):
        if (moves := cheapest(space)) is not None:
            plan = Plan(source, target, tuple(_steps(space, moves)))
            # Uneven blocks round up, which the search does not see.
            if plan.peak_elements <= max(source.largest_tile, target.largest_tile):
                yield plan


def _steps(space: Space, moves: list[Move]) -> Iterator[Step]:
    state = space.start
    for kind, after in moves:
        source, target = space.layouts(state, after)
        changed = {
            name for name, a, b in zip(space.mesh.sizes, state, after, strict=True) if a != b
        }
        parts = {axis: parts_of([axis], source.mesh, space.mesh) for axis in source.mesh.sizes}
        yield Step(kind, tuple(a for a in parts if changed & {*parts[a]}), source, target)
        state = after
