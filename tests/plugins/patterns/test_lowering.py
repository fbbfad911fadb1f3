from itertools import product

import numpy as np
import pytest

from graphmill.engine.testing import (
    assert_rewrites,
    assert_same_outputs,
    assert_unchanged,
    parse_model,
    run_passes,
)

GROUPED = """g (float[B,6,S,4] q, float[B,2,T,4] k) => (float[B,6,S,4] y)
    <int64[1] two = {2}, int64[5] times = {1, 1, 3, 1, 1}, int64[4] more = {1, 3, 1, 1}> {
    u = Unsqueeze(k, two)  e = Expand(u, times)  few = Shape(k)  many = Mul(few, more)
    r = Reshape<allowzero=1>(e, many)  t = Transpose<perm=[0, 1, 3, 2]>(r)
    s = MatMul(q, t)  p = Tanh(s)  y = MatMul(p, r) }"""
ROTARY = """g (float[B,3,S,8] x, float[TABLE,1,S,4] angles) => (float[B,3,S,8] y) {
    both = Concat<axis=-1>(angles, angles)  c = Cos(both)  s = Sin(both)
    low, high = Split<axis=3, num_outputs=2>(x)  n = Neg(high)  r = Concat<axis=-1>(n, low)
    a = Mul(x, c)  b = Mul(r, s)  y = Add(a, b) }"""
ATTENTION = """g (float[B,S,8] q, float[B,T,8] k) => (float[B,S,2,4] y)
    <int64[4] split = {0, 0, 2, 4}, float half = {0.5}> {
    a = Reshape(q, split)  qs = Transpose<perm=[0, 2, 1, 3]>(a)
    b = Reshape(k, split)  ks = Transpose<perm=[0, 2, 3, 1]>(b)  vs = Transpose<perm=[0, 2, 1, 3]>(b)
    s = MatMul(qs, ks)  m = Mul(s, half)  p = Softmax(m)  o = MatMul(p, vs)
    y = Transpose<perm=[0, 2, 1, 3]>(o) }"""
RUNTIME = {"chain": ["lower"], "target": "onnxruntime"}


def feeds(model, **sizes):
    rng = np.random.default_rng(0)
    return {
        value.name: rng.standard_normal([sizes.get(d.dim_param, d.dim_value) for d in value.type.tensor_type.shape.dim], "f")
        for value in model.graph.input
    }  # fmt: skip


@pytest.mark.parametrize("batch", ["0", "1", "2"])
@pytest.mark.parametrize(
    ("rule", "text", "gone"),
    [
        ("heads-into-rows", GROUPED, "Expand"),
        ("lower-rotary", ROTARY.replace("TABLE", "1"), "Neg"),
        ("lower-rotary", ROTARY.replace("TABLE", "B"), "Neg"),
        ("lower-attention", ATTENTION, "Softmax"),
    ],
)
def test_a_lowered_model_gives_the_same_answers_at_any_size(rule, text, gone, batch):
    source = parse_model(text)
    result, fired = run_passes(source, equal_dims=["*"], **RUNTIME)
    assert rule in fired and gone not in {node.op_type for node in result.graph.node}
    cases = [feeds(source, B=int(batch), S=s, T=t) for s, t in product([0, 1, 3], [1, 5])]
    assert_same_outputs(source, result, cases)


@pytest.mark.parametrize("text", [ROTARY.replace("TABLE", "1"), ATTENTION])
def test_a_standard_target_gets_only_standard_operators(text):
    assert not run_passes(parse_model(text), chain=["lower"], target="standard")[1]


def test_attention_with_a_mask_stays():
    assert_unchanged(
        "lower-attention", ATTENTION.replace("Mul(s, half)", "Add(s, half)"), **RUNTIME
    )


def test_heads_that_take_turns_are_not_rows():
    interleaved = GROUPED.replace("two = {2}", "two = {1}").replace(
        "1, 1, 3, 1, 1", "1, 3, 1, 1, 1"
    )
    assert_unchanged("heads-into-rows", interleaved, **RUNTIME)


def test_a_nan_guard_becomes_a_threshold():
    guarded = """g (float[2,3] x) => (float[2,3] y) <float zero = {0}> {
        p = Softmax(x)  n = IsNaN(p)  y = Where(n, zero, p) }"""
    after = (
        "g (float[2,3] x) => (float[2,3] y) { p = Softmax(x)  y = ThresholdedRelu<alpha=0.0>(p) }"
    )
    masked = np.array([[-np.inf] * 3, [0, -np.inf, 1]], np.float32)
    assert_rewrites(
        "guard-by-threshold", guarded, after, feeds=[{"x": masked}], target="onnxruntime"
    )
    assert_unchanged("guard-by-threshold", guarded)
    assert_unchanged("guard-by-threshold", guarded.replace("Softmax", "Neg"), target="onnxruntime")
