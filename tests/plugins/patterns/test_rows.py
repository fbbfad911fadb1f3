"""A Gather or Slice moves up through whatever treats rows alone."""

import numpy as np
import pytest

from graphmill.engine import Settings, optimize
from graphmill.engine.testing import assert_same_outputs, parse_model, run_passes
from tests.plugins.cases import REGISTRY, case, spelled_out, table_test

RULE = "select-rows-early"
W = "float[2,2]{1,2,3,5}"
ROW, ROWS = "(float[B,S,2] x) => (float[B,2] y)", "(float[B,S,2] x) => (float[?,?,?] y)"
EIGHT = "(float[B,8,2] x) => (float[B,?,2] y)"
MASKED = "(float[B,S,2] x, float[T,1] m) => (float[B,?,2] y)"
DENSE = f"p = MatMul(x, {W})"
FIRST = "y = Gather<axis=1>(z, [0])"
HEADS = "(float[1,2,S,2] q, float[1,2,T,2] k, float[S,T] m) => (float[1,2,1,2] y)"


def stays(head, body, **settings):
    return case(RULE, head, body, None, **settings)


CASES = [
    case(
        RULE,
        ROW,
        f"{DENSE} r = Relu(p) z = Add(r, x) y = Gather<axis=1>(z, #0)",
        f"g = Gather<axis=1>(x, [0]) p = MatMul(g, {W}) r = Relu(p) z = Add(r, g) y = Squeeze(z, [1])",
    ),
    case(
        RULE,
        EIGHT,
        f"{DENSE} y = Slice(p, [2], [6], [-2])",
        f"s = Slice(x, [2], [6], [1]) y = MatMul(s, {W})",
    ),
    case(  # the first row is there even if the mask is broadcast
        RULE,
        MASKED,
        f"{DENSE} z = Add(p, m) {FIRST}",
        f"g = Gather<axis=1>(x, [0]) p = MatMul(g, {W}) n = Gather(m, [0]) y = Add(p, n)",
    ),
    case(
        RULE,
        "(float[N,2] x, int64[1] i) => (float[1,2] y)",
        f"p = Gemm(x, {W}, float[2]{{1,2}}) y = Gather(p, i)",
        f"g = Gather(x, i) y = Gemm(g, {W}, float[2]{{1,2}})",
    ),
    case(
        RULE,
        HEADS,
        "a = Attention(q, k, k, m) y = Gather<axis=2>(a, [-1])",
        "g = Gather<axis=2>(q, [-1]) n = Gather(m, [-1]) y = Attention(g, k, k, n)",
        opset=23,
    ),
    stays(HEADS, "a = Attention<is_causal=1>(q, k, k) y = Gather<axis=2>(a, [-1])", opset=23),
    stays(HEADS, "a = Attention(q, k, k) y = Gather<axis=3>(a, [0])", opset=23),
    stays(ROWS, f"z = Relu(x) {FIRST}"),  # no product gets smaller
    stays(EIGHT, f"{DENSE} y = Slice(p, [1], [8], [1])"),  # most rows are read
    stays(ROWS, f"{DENSE} y = Gather<axis=1>(p, [0,0,0])"),  # which may be more than there are
    stays(EIGHT, f"{DENSE} y = Slice(p, [0,0], [1,1], [0,1])"),
    stays(
        "(float[B,8,2] x) => (float[B,1,1,2] y)", f"{DENSE} y = Gather<axis=1>(p, int64[1,1]{{0}})"
    ),
    stays(MASKED, f"{DENSE} z = Add(p, m) y = Gather<axis=1>(z, [1])"),  # m may have one row
    stays(ROWS, f"{DENSE} g = Gather<axis=1>(p, [0]) y = Add(g, p)"),
    stays("(float[B,S,2] x) => (float[B,1,2] y, float[B,S,2] z)", f"z = MatMul(x, {W}) {FIRST}"),
    stays(ROWS, f"{DENSE} y = Gather<axis=2>(p, [0])"),
    stays("(float[B,S,2] x) => (float[B,1] y)", f"z = MatMul(x, float[2]{{1,2}}) {FIRST}"),
    stays("(float[2,N] x) => (float[1,2] y)", f"p = Gemm<transA=1>(x, {W}) y = Gather(p, [0])"),
    stays("(float[N,2] x) => (float[N,1] y)", f"z = Gemm(x, {W}) {FIRST}"),
    stays(ROWS, f"{DENSE} z = Softmax<axis=1>(p) {FIRST}"),
    stays(ROWS, f"{DENSE} z = Softmax<axis=0>(p) {FIRST}", opset=11),  # over all later axes
    stays(EIGHT, f"{DENSE} z = LayerNormalization<axis=1>(p, float[2]{{1,2}}) {FIRST}"),
    stays(ROWS, f"{DENSE} m = ReduceMean(p, [1]) z = Sub(x, m) {FIRST}"),
    stays(
        "(float[B,S,2] x) => (float[S,1] y)", f"{DENSE} z = ReduceSum<keepdims=0>(p, [0]) {FIRST}"
    ),
    stays(ROWS, f"{DENSE} z = CumSum(p, #1) {FIRST}"),
    stays("(float[4,4,2] x) => (float[?,?,?] y)", f"{DENSE} z = Reshape(p, [2,4,4]) {FIRST}"),
    stays(  # one axis of p is wanted as rows, and another through the Transpose
        "(float[4,4,2] x) => (float[?,?,?] y)",
        f"{DENSE} t = Transpose<perm=[1,0,2]>(p) z = Add(p, t) {FIRST}",
    ),
    stays(
        "(uint8[B,S,2] x) => (float[B,1,2] y)",
        f"d = DequantizeLinear(x, 0.5) z = MatMul(d, {W}) {FIRST}",
    ),
    stays(
        ROWS,
        f"{DENSE} z, mean = LayerNormalization(p, float[2]{{1,2}}) g = Gather<axis=1>(z, [0]) y = Add(g, mean)",
    ),
]
test_rule = table_test(CASES)


def test_a_product_outside_a_branch_stays_there():
    text = """g (float[B,S,2] x, bool flag) => (float[B,?,2] y)
        <float[2,2] w = {1,2,3,5}, int64[1] first = {0}> { p = MatMul(x, w)  y = If(flag) <
        then_branch = a () => (float[B,1,2] u) { u = Gather<axis=1>(p, first) },
        else_branch = b () => (float[B,S,2] v) { v = Neg(x) }> }"""
    assert RULE not in run_passes(parse_model(text), REGISTRY)[1]


def classifier():
    rng = np.random.default_rng(0)

    def dense(name, x):
        numbers = ",".join(f"{n:.3f}" for n in rng.normal(size=16))
        return f"[{name}] {name} = MatMul({x}, float[4,4]{{{numbers}}})"

    body = f"""{dense("q", "x")} {dense("k", "x")} {dense("v", "x")}
        qs = Reshape(q, [0,0,2,2]) ks = Reshape(k, [0,0,2,2]) vs = Reshape(v, [0,0,2,2])
        hq = Transpose<perm=[0,2,1,3]>(qs) hk = Transpose<perm=[0,2,3,1]>(ks)
        hv = Transpose<perm=[0,2,1,3]>(vs) s = MatMul(hq, hk) p = Softmax(s) o = MatMul(p, hv)
        t = Transpose<perm=[0,2,1,3]>(o) j = Reshape(t, [0,0,4]) {dense("out", "j")}
        r = Add(out, x) n = LayerNormalization(r, float[4]{{1,2,3,4}})
        {dense("up", "n")} a = Tanh(up) {dense("down", "a")} z = Add(down, n)
        y = Gather<axis=1>(z, #0)"""
    return parse_model(spelled_out("(float[B,S,4] x) => (float[B,4] y)", body))


@pytest.mark.parametrize("opset", [None, 23])
def test_a_classifiers_last_layer_runs_on_one_token_and_is_verified(opset):
    made = optimize(source := classifier(), Settings(strict=True, opset=opset))
    assert made.result.verification == "verified"
    gather = next(node for node in made.model.graph.node if node.op_type == "Gather")
    reads = {node.name: node.input[0] for node in made.model.graph.node}
    assert [gather.input[0], reads["k"], reads["v"], reads["q"]] == [*"xxx", gather.output[0]]
    assert_same_outputs(source, made.model)
