import pytest

from graphmill.engine import reads
from graphmill.plugins.inplace.analysis import Dataflow, analyse
from graphmill.plugins.inplace.options import Inplace
from graphmill.plugins.inplace.planner import _Timeline
from tests.plugins.inplace.models import assert_runs_exactly, planned, random_graph

WIDE_FIRST = """g (float[1, 4] x) => (float[1, 4] y) <int64[2] k = {64, 1}, int64[1] z = {0}> {
    a = Tile(x, k) b = Tile(x, k) c = ReduceSum(a, z) d = ReduceMax(b, z) y = Add(c, d)
}"""


def orders(steps, done=()):
    if not steps:
        yield list(done)
    waiting = {step.node for step in steps}
    for step in steps:
        if not any(value.producer() in waiting for value in reads(step.node)):
            yield from orders([other for other in steps if other is not step], (*done, step))


@pytest.mark.parametrize("seed", range(40))
def test_the_peak_is_the_lowest_of_all_orders(seed):
    ctx, plan = planned(random_graph(seed, 7))
    data = Dataflow(ctx.model, ctx.shapes, Inplace(), sized=True)
    peaks = [
        _Timeline(data, analyse(data, lambda *_, order=order: order)).peak_bytes
        for order in orders(data.main.steps)
    ]
    assert plan.arena_bytes == min(peaks)


@pytest.mark.parametrize(
    ("order", "arena_bytes", "file"),
    [("keep", 2080, "abcdy"), ("search", 1072, "abcdy"), ("rewrite", 1072, "acbdy")],
)
def test_the_file_is_reordered_only_on_request(order, arena_bytes, file):
    ctx, plan = planned(WIDE_FIRST, order=order)
    names = [node.outputs[0].name for node in ctx.model.graph]
    assert (plan.arena_bytes, "".join(names)) == (arena_bytes, file)
    assert all(names[step.node] == step.outputs[0] for step in plan.steps)
    assert_runs_exactly(WIDE_FIRST, ctx, plan)
