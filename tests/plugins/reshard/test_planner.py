import heapq
import random
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path

import numpy as np
import pytest

from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh
from graphmill.plugins.reshard.planner import plan_exchange, plan_transfer
from graphmill.plugins.reshard.refine import unify
from graphmill.plugins.reshard.simulate import WrongPlan, check, simulate
from graphmill.plugins.reshard.steps import Plan, Step
from tests.plugins.reshard.pairs import (
    holdings,
    outside_data,
    random_layout,
    random_pairs,
    xla_cases,
)


def planned(mesh, source, target, **options):
    mesh = Mesh.parse(mesh)
    return plan_transfer(Layout.parse(source, mesh), Layout.parse(target, mesh), **options)


@pytest.mark.parametrize(
    ("mesh", "source", "target", "kinds", "received"),
    [
        ("x=8", "48x64:x,_", "64x48:x,_", [], 0),
        ("x=4", "8x8", "8x8:x,_", ["slice"], 0),
        ("x=4", "8x8:x,_", "64", ["all-gather"], 192),
        ("x=6", "6x6:x,_", "6x6:_,x", ["all-to-all"], 30),
        ("x=2,y=2", "8x8:x,y", "8x8:y,x", ["permute"], 32),
        ("x=4", "8x8:sum=x", "8x8:_,x", ["reduce-scatter"], 192),
        ("x=4", "8x8:sum=x", "8x8", ["all-reduce"], 384),
        ("x=3", ":sum=x", ":", ["all-reduce"], 4),
        ("x=2,y=2", "8:sum=x+y", "8:x:sum=y", ["reduce-scatter"], 16),
        ("x=4", "1001x8:x,_", "1001x8:_,x", ["all-to-all"], 6006),
        ("x=2", "5x1x3x8:_,_,x,_", "5x24", ["all-gather"], 120),
        ("x=2", "4x24:x,_", "4x1x3x8:_,_,x,_", ["all-to-all"], 48),
        ("x=2", "4x6:_,x", "6x4:_,x", ["exchange"], 12),
        ("x=2", "4x6:_,x", "4x6:_,x", [], 0),
        ("x=2", "0x6:_,x", "3x0:x,_", [], 0),
    ],
)
def test_known_plans(mesh, source, target, kinds, received):
    plan = planned(mesh, source, target)
    assert [step.kind for step in plan.steps] == kinds
    assert sum(simulate(plan).received) == plan.received_elements == received


def assert_sound(plan):
    check(plan)
    assert plan.peak_elements <= max(plan.source.largest_tile, plan.target.largest_tile)
    assert plan.lower_bound <= plan.received_elements


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 2000), pytest.param(1, 6000, marks=pytest.mark.slow)]
)
def test_every_device_ends_with_its_tile(seed, count):
    kinds = set()
    for source, target in random_pairs(seed, count):
        plan = plan_transfer(source, target)
        assert_sound(plan)
        kinds.update(step.kind for step in plan.steps)
        if not source.partial:
            held, wanted = holdings(source), holdings(target)
            assert plan.lower_bound == sum(len({*wanted[d][1]} - {*held[d][1]}) for d in wanted)
            assert unify(source, target) or plan.received_elements == plan.lower_bound
    assert len(kinds) == 7


def test_plans_run_on_real_tiles():
    rng = np.random.default_rng(0)
    for source, target in random_pairs(seed=3, count=300):
        if target.partial:
            continue
        mesh = source.mesh
        addends = rng.integers(-9, 9, (mesh.count(source.partial), *source.shape)).astype("f4")
        tiles = [addends[mesh.index(d, source.partial), *source.tile(d)] for d in range(mesh.size)]
        whole = addends.sum(0).reshape(target.shape)
        for device, tile in enumerate(plan_transfer(source, target).run(tiles)):
            np.testing.assert_array_equal(tile, whole[target.tile(device)], strict=True)


def test_large_meshes_get_sound_plans():
    meshes = [(4, 4, 4), (2,) * 6, (8, 8), (6, 6), (3, 4, 3)]
    for pair in random_pairs(seed=4, count=12, meshes=meshes):
        assert_sound(plan_transfer(*pair))


def test_huge_tensors_are_counted_without_listing_them():
    plan = planned("x=8", "1000000x4096x1000:_,_,x", "1000000x1000x4096:_,_,x")
    small = planned("x=8", "4096x1000:_,x", "1000x4096:_,x")
    assert plan.received_elements == 1_000_000 * sum(simulate(small).received)
    with pytest.raises(LayoutError, match="limit of 2\\^26"):
        planned("x=2", "100000007x100000037:_,x", "100000037x100000007:_,x").to_json()


def test_collectives_alone_take_a_detour_or_say_that_there_is_none():
    plan = planned("x=2", "4x6:_,x", "6x4:_,x", collectives_only=True)
    assert [step.kind for step in plan.steps] == ["all-to-all", "all-to-all"]
    assert_sound(plan)
    with pytest.raises(LayoutError, match="allow a direct exchange"):
        planned("x=2,y=3", "6:x", "6:y", collectives_only=True)


def test_exchange_between_different_devices():
    first, second = (Mesh((("x", 2),), devices) for devices in ((0, 1), (1, 2)))
    source, target = Layout.parse("4x4:x,_", first), Layout.parse("4x4:_,x", second)
    assert simulate(plan_exchange(source, target)).received == (0, 4, 8)
    with pytest.raises(LayoutError, match="different devices"):
        plan_transfer(source, target)


def test_the_simulator_catches_wrong_plans():
    swap = planned("x=2", "4x4:x,_", "4x4:_,x")
    with pytest.raises(WrongPlan, match="does not end with its tile"):
        simulate(replace(swap, steps=()))
    with pytest.raises(WrongPlan, match="not those of the all-gather"):
        simulate(replace(swap, steps=(replace(swap.steps[0], kind="all-gather"),)))
    total = planned("x=2", "4:sum=x", "4:x")
    unsummed = Step("slice", ("x",), total.source, total.target)
    with pytest.raises(WrongPlan, match="does not end with its tile"):
        simulate(Plan(total.source, total.target, (unsummed,)))


def brute_force(source, target):
    """Dijkstra over every way to give each mesh axis a binary digit of the position, or none."""
    mesh, bits = source.mesh, source.elements.bit_length() - 1
    layouts = [
        Layout(
            mesh,
            (2,) * bits,
            tuple(tuple(a for a, r in named.items() if r == bit) for bit in range(bits)),
            tuple(a for a, r in named.items() if r == "sum"),
        )
        for roles in product([None, "sum", *range(bits)], repeat=len(mesh.axes))
        if (named := dict(zip(mesh.sizes, roles, strict=True)))
        if all(roles.count(bit) < 2 for bit in range(bits))
    ]
    start, goal = (
        next(it for it in layouts if holdings(it) == holdings(side)) for side in (source, target)
    )
    memory = max(source.largest_tile, target.largest_tile)
    queue, done = [(0, layouts.index(start))], set()
    while layouts[(entry := heapq.heappop(queue))[1]] != goal:
        if entry[1] not in done:
            done.add(entry[1])
            for index, after in enumerate(layouts):
                cost = step_cost(layouts[entry[1]], after)
                if cost is not None and after.largest_tile <= memory:
                    heapq.heappush(queue, (entry[0] + cost, index))
    return entry[0]


def step_cost(before, after):
    old, new = (
        {axes[0]: dim for dim, axes in enumerate(it.splits) if axes} for it in (before, after)
    )
    moved = {axis for axis in {*old, *new} if old.get(axis) != new.get(axis)}
    summed = {*before.partial} - {*after.partial}
    held = before.largest_tile * before.mesh.size
    if not {*after.partial} <= {*before.partial}:
        return None
    if summed:
        scatter = held - held // 2 ** len(summed)
        return 2 * scatter if not moved else scatter if moved == summed else None
    if moved <= {*new} - {*old}:
        return 0
    if moved <= {*old} - {*new}:
        return held * (2 ** len(moved) - 1)
    if {*old.values()} == {*new.values()}:
        mine, theirs = holdings(before), holdings(after)
        return before.largest_tile * sum(mine[device] != theirs[device] for device in mine)
    if {*old} == {*new} and not {new[axis] for axis in moved} & {*old.values()}:
        return held - held // 2 ** len(moved)
    return None


@pytest.mark.parametrize("count", [15, pytest.param(100, marks=pytest.mark.slow)])
def test_plans_are_as_cheap_as_brute_force_finds(count):
    rng = random.Random(count)
    mesh = Mesh.parse("x=2,y=2,z=2")
    for _ in range(count):
        shape = rng.choice([(4, 4), (2, 4, 4), (8, 4)])
        partial = [axis for axis in mesh.sizes if rng.random() < 0.2]
        source = random_layout(rng, mesh, shape, partial)
        target = random_layout(rng, mesh, rng.choice([shape, shape[::-1], (prod(shape),)]))
        assert plan_transfer(source, target).received_elements == brute_force(source, target)


@pytest.mark.slow
def test_traffic_beside_xla():
    ours = bound = 0
    for source, target, case in xla_cases(outside_data("reshard_xla.json")):
        plan = plan_transfer(source, target, collectives_only=True)
        assert_sound(plan)
        assert all(step.kind != "exchange" for step in plan.steps)
        assert plan.received_elements <= case["xla"]["sum"]
        ours += plan.received_elements
        bound += case["lower_bound"]["sum"]
    assert ours <= 1.15 * bound


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[3] / "docs" / "reshard.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], {})
