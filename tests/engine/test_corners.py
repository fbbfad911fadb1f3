"""Corners of the standard and of onnxruntime, in which a result must stay right and valid."""

import numpy as np
import onnx
import pytest

from graphmill.engine import Settings, optimize
from graphmill.engine.testing import assert_same_outputs, parse_model, run_passes
from tests.plugins.cases import REGISTRY, spelled_out

CACHE = "float[1,1,2,4] q, float[1,1,2,4] k, float[1,1,2,4] v, float[1,1,3,4] a, float[1,1,3,4] c"
CORNERS = {
    "a last window in the padding": (18, "(float[1,1,5] x) => (int64[3] y)",
        """p = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)
        y = Shape(p)"""),
    "Einsum broadcasts": (18, "(float[1,2,3] a, float[N,3,4] c) => (int64[3] y, int64[3] z)",
        """p = Einsum<equation="bij,bjk->bik">(a, c) y = Shape(p)
        q = Einsum<equation="...ij,...jk">(a, c) z = Shape(q)"""),
    "a window moves with the cache": (25, f"({CACHE}) => (float[1,1,2,4] y)",
        """j = Concat<axis=2>(a, k) l = Concat<axis=2>(c, v)
        y = Attention<left_window_size=1>(q, j, l)"""),
    "int32 Slice": (18, "(float[2,3,4] x) => (float[2,2,4] y)",
        """t = Transpose<perm=[0,2,1]>(x) u = Slice(t, int32[1]{0}, int32[1]{2}, int32[1]{2})
        y = Transpose<perm=[0,2,1]>(u)"""),
    "no Identity of a sequence": (13, "(float[2] x) => (seq(float[2]) a, seq(float[2]) c)",
        "a = SequenceConstruct(x, x) c = SequenceConstruct(x, x)"),
    "no float8 Squeeze": (21, "(float[1,2,1] x) => (float[2] y)",
        """e = Cast<to=17>(x) r = Reshape(e, [2,1]) s = Reshape(r, [2])
        y = DequantizeLinear(s, 2.0)"""),
}  # fmt: skip


def check(source, feeds=(), **settings):
    result, _ = run_passes(source, REGISTRY, **settings)
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(source, result, feeds)
    return result


@pytest.mark.parametrize("name", CORNERS)
def test_corner(name):
    opset, head, body = CORNERS[name]
    text = spelled_out(head, body) if "Einsum" not in name else f"g {head} {{ {body} }}"
    check(parse_model(text, opset))


@pytest.mark.parametrize(
    ("x", "body"),
    [
        (1e30, "m = MatMul(x, float[1,2]{1,1e-25}) t = Mul(m, float[2]{1,1e-25})"),
        (-50, "m = Gemm(x, float[1,2]{1,2}, float[2]{99,100}) t = Add(m, float[2]{0.5,1e-7})"),
    ],
)
def test_one_channel_that_folding_would_lose_keeps_its_node(x, body):
    text = spelled_out("(float[1,1] x) => (float[1,2] y)", f"{body} y = Log(t)")
    check(parse_model(text), [{"x": np.float32([[x]])}])


def test_strings_pass_between_transposes():
    text = """g (string[2,1] x) => (bool[2,1] y) <string[2] c = {"a", "b"}> {
        t = Transpose(x) e = Equal(t, c) y = Transpose(e) }"""
    check(parse_model(text, 19), [{"x": np.array([["a"], ["c"]], object)}])


def test_a_constant_loop_that_takes_an_attribute_from_each_call_is_not_folded():
    check(
        parse_model("""<ir_version: 10, opset_import: ["" : 18, "mine" : 1]>
        g (float x) => (float y) { y = mine.F<a = 0.5>(x) }
        <domain: "mine", opset_import: ["" : 18]> F <a> (x) => (y) {
            n = Constant<value_int = 1>() c = Constant<value = bool {1}>()
            k = Constant<value_float = -4.0>()
            r = Loop(n, c, k) <body = b (int64 i, bool go, float s) => (bool on, float u) {
                on = Identity(go) u = LeakyRelu<alpha: float = @a>(s) }>
            y = Add(x, r) }""")
    )


def test_a_stale_declared_shape_goes_once_it_is_proved_wrong():
    check(
        parse_model("""g (float[6] x, float[2,3] z) => (float[?,?] y) <float[1,6] r> {
            s = Shape(z) a = Abs(s) r = Reshape(x, a) y = Cos(r) }""")
    )


def test_the_opset_is_raised_no_further_than_the_runtime_loads():
    source = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    done = optimize(source, Settings(opset=onnx.defs.onnx_opset_version()))
    assert done.result.verification == "verified"


def test_a_long_chain_of_concats_is_merged_in_one_step():
    links = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, x)" for i in range(300))
    text = f"g (float[N] x) => (float[?] c300) {{ c0 = Neg(x) {links} }}"
    assert run_passes(parse_model(text), REGISTRY)[1] == {"merge-concats": 1}


def test_two_computed_zeros_from_one_dimension_keep_their_meaning():
    body = """p = Slice(x, [-9,0], [-99,-1], [0,2], [-1,1]) s = Shape(p) a = Gather(s, [0])
        c = Gather(s, [2]) t = Concat<axis=0>(a, c) r = Reshape(p, t) y = Neg(r)"""
    source = parse_model(spelled_out("(float[N,1,N] x) => (float[?,?] y)", body))
    check(source, [{"x": np.zeros((n, 1, n), np.float32)} for n in (0, 3)])


@pytest.mark.parametrize("ir_version", [3, 10])
def test_an_output_that_no_constant_node_can_hold_becomes_an_initializer(ir_version):
    text = f"""<ir_version: {ir_version}, opset_import: ["" : 8]>
        g (float[2] x) => (int64[1] y) {{ y = Shape(x) }}"""
    assert not check(parse_model(text)).graph.node
    assert optimize(parse_model(text)).result.verification != "failed"
