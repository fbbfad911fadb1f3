"""Good plans pass both proofs, and corrupted ones are caught."""

import random

import numpy as np
import pytest

from graphmill.engine import ModelError, sample_inputs
from graphmill.plugins.inplace import memory_pass
from graphmill.plugins.inplace.check import BadPlan, check_plan
from graphmill.plugins.inplace.execute import run_in_arena
from graphmill.plugins.inplace.options import Inplace
from tests.plugins.inplace.models import assert_runs_exactly, planned, random_graph

RESIDUAL = """g (float[4, 4] x) => (float[4, 4] y) {
    a = Exp(x) b = MatMul(a, a) h = Hardmax(b) v = Flatten(h) y = Add(a, v)
}"""


def spread(text):
    """A valid plan with room to move in: every tensor but the views stands alone."""
    ctx, plan = planned(text)
    plan.arena_bytes = 256 * len(plan.tensors)
    tensors = {tensor.name: tensor for tensor in plan.tensors}
    for index, tensor in enumerate(plan.tensors):
        tensor.offset = 256 * index
    for step in plan.steps:
        step.in_place = {}
        if step.view_of in tensors:
            tensors[step.outputs[0]].offset = tensors[step.view_of].offset
    check(ctx, plan)
    return ctx, plan, tensors


def check(ctx, plan):
    check_plan(ctx.model, ctx.shapes, Inplace(alignment=4), plan)


def run(ctx, plan):
    feeds = sample_inputs(ctx.model, ctx.settings, {}) | {"n": np.array(3)}
    run_in_arena(ctx.model, plan, feeds)


@pytest.mark.parametrize("proof", [check, run])
@pytest.mark.parametrize(
    ("onto", "shift"),
    [("a", 0), ("a", 60), ("b", 0)],
    ids=["live buffer overwritten", "4-byte overlap", "illegal in-place"],
)
def test_a_corrupted_plan_is_caught(proof, onto, shift):
    ctx, plan, tensors = spread(RESIDUAL)
    tensors["h"].offset = tensors["v"].offset = tensors[onto].offset + shift
    with pytest.raises(BadPlan, match=r"'h' overwrites|differs"):
        proof(ctx, plan)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda plan, t: setattr(t["y"], "offset", t["a"].offset + 4), "cannot do so in place"),
        (lambda plan, t: setattr(t["a"], "offset", t["x"].offset), "inputs may not be overwritten"),
        (lambda plan, t: setattr(t["v"], "offset", t["b"].offset), "is not where"),
        (lambda plan, t: setattr(t["y"], "offset", t["y"].offset + 2), "misaligned"),
        (lambda plan, t: setattr(t["y"], "offset", plan.arena_bytes), "outside the arena"),
        (lambda plan, t: setattr(t["b"], "bytes", 60), "wrong size"),
        (lambda plan, t: plan.tensors.remove(t["b"]), "has no place"),
        (lambda plan, t: plan.steps.reverse(), "runs before"),
        (lambda plan, t: plan.steps.pop(), "never run"),
        (lambda plan, t: plan.steps.append(plan.steps[0]), "repeated"),
        (lambda plan, t: setattr(plan.steps[2], "view_of", "b"), "cannot be a view"),
        (lambda plan, t: plan.steps[4].in_place.update(y="a"), "does not"),
    ],
)
def test_the_static_check_names_the_fault(corrupt, message):
    ctx, plan, tensors = spread(RESIDUAL)
    corrupt(plan, tensors)
    with pytest.raises(BadPlan, match=message):
        check(ctx, plan)


@pytest.mark.parametrize("proof", [check, run])
def test_a_loop_may_not_overwrite_what_its_next_trip_reads(proof):
    ctx, plan, tensors = spread("""g (float[4] x, int64 n) => (float[4] y) {
        a = Exp(x)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c) u = Add(s, a) t = Neg(u) }>
    }""")
    tensors["t"].offset = tensors["a"].offset
    with pytest.raises(BadPlan):
        proof(ctx, plan)


def test_a_wrong_plan_fails_the_model(monkeypatch):
    _, plan, tensors = spread(RESIDUAL)
    tensors["b"].offset = tensors["a"].offset
    monkeypatch.setattr(memory_pass, "make_plan", lambda *_: plan)
    with pytest.raises(ModelError, match="'b' overwrites 'a'"):
        planned(RESIDUAL)


def test_the_run_catches_a_kernel_that_was_wrongly_allowed():
    with pytest.raises(ModelError, match="'h' differs"):
        planned(RESIDUAL, allow="Hardmax", run=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_run_bit_exact(seed):
    rng = random.Random(seed)
    text = random_graph(seed, 12, control_flow=seed % 2)
    ctx, plan = planned(
        text,
        overwrite_inputs=rng.random() < 0.5,
        alignment=rng.choice([1, 16, 64]),
        order=rng.choice(["search", "keep", "rewrite"]),
        policy=rng.choice(["last-use", "last-use", "single-use"]),
    )
    assert not plan.unplanned
    assert plan.lower_bound_bytes <= plan.arena_bytes <= plan.no_reuse_bytes
    assert_runs_exactly(text, ctx, plan)


def test_random_numbers_sequences_and_empty_tensors_run():
    _, plan = planned(
        """g (float[4] x, float[0] e) => (float[?] y) {
            r = RandomUniformLike(x)
            n = Neg(e)
            s = SequenceConstruct(r, n, x)
            j = ConcatFromSequence<axis = 0>(s)
            y = Relu(j)
        }""",
        run=True,
    )
    assert plan.ran_bit_exact


def test_packed_types_are_planned_though_they_cannot_be_run():
    text = "g (int4[5] x) => (float[5] y) <float s = {2}> { y = DequantizeLinear(x, s) }"
    _, plan = planned(text, opset=21, run=True)
    assert ([tensor.bytes for tensor in plan.tensors], plan.ran_bit_exact) == ([3, 20], False)


def test_a_reshape_that_cannot_run_at_these_sizes_is_no_view():
    text = """g (float[N] x) => (float[?, ?] y) <int64[2] to = {5, 0}> {
        b = Reshape<allowzero = 1>(x, to) y = Abs(b) }"""
    assert planned(text, dims={"N": 3})[1].steps[0].view_of is None
