"""Any plan at all must compute what the model does, and move what it says."""

import numpy as np
import pytest

from graphmill.engine import ConfigError
from graphmill.plugins.layout.executor import run_ranks
from graphmill.plugins.reshard.layouts import Mesh
from tests.plugins.layout import rig

PLANNED = {"batch": 4, "length": 6}


@pytest.mark.parametrize(("mesh", "seed"), [("x=2", 0), ("x=2", 1), ("x=3", 2), ("x=2,y=2", 3)])
def test_a_random_plan_computes_the_same(mesh, seed):
    model = rig.transformer(layers=1)
    ranks = rig.ranks_for(rig.random_plan(model, mesh, seed, PLANNED))
    rig.assert_runs(ranks, model, {"batch": 1, "length": 1}, {"batch": 5, "length": 7}, PLANNED)
    assert sum(rank.received_bytes for rank in ranks) == ranks[0].manifest.traffic_bytes > 0


AWKWARD = {
    "a subgraph reads a split tensor and a weight": """
        g (float[batch,4] x, bool c, float[4,4] W) => (float[batch,4] y) {
            h = MatMul(x, W)
            b = If(c) <then_branch = t () => (float[] p) { p = MatMul(h, W) },
                       else_branch = e () => (float[] q) { q = Neg(h) }>
            y = Add(b, h)
        }""",
    "a sequence lives across stages": """
        g (float[batch,4] x, float[4,4] W) => (float[batch,4] y) <int64 i = {0}> {
            h = MatMul(x, W)
            s = SequenceConstruct(h, x)
            k = MatMul(h, W)
            a = SequenceAt(s, i)
            y = Add(a, k)
        }""",
    "a type that numpy lacks lives across stages": """
        g (float[batch,4] x, float[4,4] W) => (float[batch,4] y) {
            b = Cast<to=16>(x)
            k = MatMul(x, W)
            a = Cast<to=1>(b)
            y = Add(a, k)
        }""",
    "outputs are inputs, weights, shapes and unused halves": """
        g (float[batch,4] x, float[4,4] W)
        => (float[batch,4] x, float[4,4] W, int64[1] s, float[] y) {
            h = MatMul(x, W)
            s = Shape<start=-1>(h)
            y, unused = Split<axis=1, num_outputs=2>(h)
            dead = Relu(h)
        }""",
    "an input is only measured": """
        g (float[batch,4] x, float[4] V) => (float[batch,4] y) { s = Shape(x) y = Expand(V, s) }""",
    "a size depends on data": """
        g (float[batch,4] x, float[4,4] W) => (float[] y) {
            h = MatMul(x, W)
            r = Relu(h)
            i = NonZero(r)
            y = Cast<to=1>(i)
        }""",
    "a reshape's target is 0 only at run time": """
        g (float[batch,4] x, float[4,2] W) => (float[] y)
        <int64[1] rest = {-1}, int64[1] two = {2}> {
            h = MatMul(x, W)
            rows = Shape<end=1>(x)
            target = Concat<axis=0>(rest, rows, two)
            y = Reshape(h, target)
        }""",
    "names look like ours": """
        g (float[batch,4] x, float[4,4] W) => (float[batch,4] "h@1") {
            h = MatMul(x, W)
            "@local0" = Relu(h)
            "h@1" = Add(h, "@local0")
        }""",
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_graphs(name):
    model = rig.build(AWKWARD[name])
    for seed in range(6):
        rig.assert_runs(
            rig.ranks_for(rig.random_plan(model, "x=2", seed, PLANNED)), model, {}, {"batch": 0}
        )


@pytest.mark.parametrize("seed", range(4))
def test_input_dimensions_of_one_name_may_differ(seed):
    model = rig.build("""g (float[batch,4] text, float[batch,4] image, float[batch,1] bias,
        float[4,4] W) => (float[] scores, float[] shifted) {
        t = MatMul(text, W)
        i = Transpose(image)
        scores = MatMul(t, i)
        shifted = Add(t, bias)
    }""")
    ranks = rig.ranks_for(rig.random_plan(model, "x=2", seed, PLANNED, equal_dims=()))
    sizes = {"text": 5, "image": 3, "bias": 1}
    feeds = {name: rig.feeds_for(model, batch=size)[name] for name, size in sizes.items()}
    rig.assert_close(run_ranks(ranks, feeds), rig.unsharded(model, feeds))


def test_every_rank_gets_the_same_random_numbers():
    model = rig.build("""g (float[4,8] x) => (float[4,8] noise, float[4,8] y) {
        noise = RandomNormalLike(x)
        y = Add(x, noise)
    }""")
    program, mesh, feeds = rig.program_for(model, {}), Mesh.parse("x=2"), rig.feeds_for(model)
    chosen = {op: own[-1] for op, own in rig.all_strategies(program, mesh).items()}
    outputs = run_ranks(rig.ranks_for(rig.forced(program, mesh, chosen)), feeds)
    np.testing.assert_array_equal(outputs["y"], feeds["x"] + outputs["noise"])


def test_a_default_is_split_and_can_still_be_overridden():
    model = rig.build("""g (float[3,2] x, float[2,2] w = {1, 2, 3, 4}) => (float[3,2] y) {
        y = MatMul(x, w)
    }""")
    program, mesh, feeds = rig.program_for(model, {}), Mesh.parse("x=2"), rig.feeds_for(model)
    chosen = {op: own[-1] for op, own in rig.all_strategies(program, mesh).items()}
    ranks = rig.ranks_for(rig.forced(program, mesh, chosen))
    assert ranks[0].manifest.weight_bytes == [8, 8]
    for given in (feeds | {"w": np.eye(2, dtype="f")}, feeds):
        rig.assert_close(run_ranks(ranks, given), rig.unsharded(model, given))


def test_a_split_table_still_refuses_an_index_out_of_range():
    model = rig.build("g (int64[1] i, float[6,1] T) => (float[1,1] y) { y = Gather(T, i) }")
    program, mesh = rig.program_for(model, {}), Mesh.parse("x=2")
    chosen = {op: own[1] for op, own in rig.all_strategies(program, mesh).items()}
    with pytest.raises(Exception, match="out of data bounds"):
        run_ranks(rig.ranks_for(rig.forced(program, mesh, chosen)), {"i": np.array([6])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": None}, "'z' is missing"),
        ({"zz": np.zeros(1)}, "no input 'zz'; there are x, z"),
        ({"z": np.zeros((3, 4))}, "array of float32, not float64"),
        ({"z": np.zeros((3, 5), "f")}, r"shape \['batch', 4\], not \[3, 5\]"),
        ({"z": np.zeros((1, 4), "f")}, "batch=1, but another has 3"),
    ],
)
def test_wrong_inputs_are_named(change, message):
    model = rig.build("g (float[batch,4] x, float[batch,4] z) => (float[] y) { y = Add(x, z) }")
    program, mesh = rig.program_for(model, PLANNED), Mesh.parse("x=2")
    chosen = {op: own[1] for op, own in rig.all_strategies(program, mesh).items()}
    feeds = {k: v for k, v in (rig.feeds_for(model) | change).items() if v is not None}
    with pytest.raises(ConfigError, match=message):
        run_ranks(rig.ranks_for(rig.forced(program, mesh, chosen)), feeds)
