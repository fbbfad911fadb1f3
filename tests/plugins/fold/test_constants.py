import numpy as np
import onnx
import pytest

from graphmill.engine.testing import assert_rewrites, assert_same_outputs, parse_model, run_passes
from tests.plugins.cases import case, table_test

F = "(float[N,2] x) => (float[N,2] y)"
INTS = "(int64[2] x) => (int64[2] y)"
HALF = "(float16[1] x) => (float16[1] y)"

test_constants = table_test([
    case("lift-constant", F, "c = Constant<value_floats=[2.0,3.0]>() y = Mul(x, c)", "y = Mul(x, float[2]{2,3})"),
    case("fold-constants", F, "c = Softmax(float[2]{1,1}) y = Mul(x, c)", "y = Mul(x, float[2]{0.5,0.5})"),
    case("fold-constants", F, "c = ConstantOfShape<value=float[1]{2}>([300,300]) m = ReduceMax<keepdims=0>(c) y = Mul(x, m)", "y = Mul(x, 2.0)"),
    case("fold-constants", F, "c = ConstantOfShape([100000,100000,100000]) m = ReduceMax<keepdims=0>(c) y = Sub(m, x)", None),
    case("fold-constants", F, "c = Range(0.0, 1.0e12, 1.0) m = ReduceMax<keepdims=0>(c) y = Sub(m, x)", None),
    case("fold-constants", F, "c = Gather(float[2]{1,2}, #5) y = Mul(x, c)", None),
    case("fold-constants", INTS, "c = Div([4,4], [2,0]) y = Add(x, c)", None),
    case("fold-constants", INTS, "c = Mod([-9223372036854775808], [-1]) y = Add(x, c)", None),
    # 1 + 2^-12 is 1 in float16, but not on the way to the next node.
    case("fold-constants", HALF, "a = Add(float16{15360}, float16{3072}) c = Sub(a, float16{15360}) y = Max(x, c)", "y = Max(x, float16{3072})"),
    case("fold-shape", F, "s = Shape(x) w = Gather(s, #1) c = Cast<to=1>(w) y = Mul(x, c)", "y = Mul(x, 2.0)"),
    case("fold-shape", F, "s = Shape(x) w = Gather(s, #0) c = Cast<to=1>(w) y = Mul(x, c)", None),
    case("fold-shape", INTS, "m = Mul(x, x) y0 = Less(m, #0) y = Cast<to=7>(y0)", None),
    case("cast-like", F, "c = CastLike(#3, x) y = Mul(x, c)", "y = Mul(x, 3.0)"),
    case("remove-identity", F, "t = Relu(x) y = Identity(t)", "y = Relu(x)"),
    case("remove-identity", F, "y = Identity(x)", None),
    case("remove-dropout", F, "t = Dropout(x, 0.5, bool{0}) y = Relu(t)", "y = Relu(x)"),
    case("remove-dropout", F, "t = Dropout(x, 0.5, bool{1}) y = Relu(t)", None),
    case("merge-weights", F, "t = Mul(x, 3.0) y = Add(t, 3.0)", "t = Mul(x, 3.0) y = Add(t, 3.0)"),
    case("merge-weights", F, "t = Max(x, 0.0) y = Min(t, -0.0)", None),
    case("merge-repeats", F, "e = Exp(x) a = Add(x, e) c = Add(e, x) y = Mul(a, c)", "e = Exp(x) a = Add(x, e) y = Mul(a, a)"),
    case("merge-repeats", F, "a = Softmax<axis=-1>(x) c = Softmax(x) y = Mul(a, c)", "a = Softmax(x) y = Mul(a, a)"),
    case("merge-repeats", F, "e = Exp(x) a = Sub(x, e) c = Sub(e, x) y = Mul(a, c)", None),
    case(
        "merge-shapes", F, "e = Exp(x) s = Shape(x) t = Shape(e) a = Expand(2.0, s) y = Reshape(a, t)",
        "s = Shape(x) a = Expand(2.0, s) y = Reshape(a, s)",
    ),
])  # fmt: skip


def test_a_known_if_becomes_its_branch_with_nested_graphs_and_weights():
    head = "g (float[2] x, bool f) => (float[2] y) <bool no = {0}, float[2] v = {2,3}>"
    inner = """If(f) <then_branch = c () => (float[2] p) { p = Mul(x, WEIGHT) },
                      else_branch = d () => (float[2] q) { q = Neg(x) }>"""
    assert_rewrites(
        "constant-if",
        f"""{head} {{ y = If(no) <then_branch = a () => (float[2] r) {{ r = Abs(x) }},
            else_branch = b () => (float[2] s) <float[2] w = {{2,3}}> {{
                s = {inner.replace("WEIGHT", "w")} }}> }}""",
        f"{head} {{ y = {inner.replace('WEIGHT', 'v')} }}",
    )


def test_weights_that_differ_only_in_the_middle_stay_apart():
    source = parse_model("g (float[999] x) => (float[999] y) { y = Sum(x, a, b, c) }")
    for name, middle in zip("abc", (1, 2, 2), strict=True):
        weight = np.arange(999, dtype=np.float32)
        weight[500] = middle
        source.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    assert run_passes(source)[0].graph.node[0].input == ["x", "a", "b", "b"]


def test_dead_nodes_and_weights_go():
    text = "g (float[2] x) => (float[2] y) <float w = {2}> { d = Mul(x, w) e = Neg(d) y = Abs(x) }"
    result, fired = run_passes(parse_model(text))
    assert (len(result.graph.node), len(result.graph.initializer), fired) == (
        1,
        0,
        {"dead-code": 3},
    )


def test_a_loop_that_might_not_end_is_not_run():
    text = """g () => (float y) <bool go = {1}, float one = {1}> {
        y = Loop("", go, one) <body = b (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c) t = Neg(s) }> }"""
    assert run_passes(parse_model(text))[0].graph.node[0].op_type == "Loop"


def calls(domain):
    return parse_model(f"""<ir_version: 10, opset_import: ["" : 18, "{domain}" : 1]>
        g (float[N] x, bool f) => (float[N] y) {{
            t = {domain}.Twice<k = 1.0>(x, f) y = {domain}.Scale(t, f) }}
        <domain: "{domain}", opset_import: ["" : 18, "{domain}" : 1]>
        Twice <k> (v, f) => (w) {{
            t = {domain}.Scale<factor: float = @k>(v, f) w = {domain}.Scale<factor = 3.0>(t, f) }}
        <domain: "{domain}", opset_import: ["" : 18]>
        Scale <factor: float = 5.0> (v, f) => (w) {{
            w = If(f) <then_branch = a () => (float[?] p) {{ c = Constant<value_float: float = @factor>() p = Mul(v, c) }},
                       else_branch = b () => (float[?] q) {{ q = Exp(v) }}> }}""")


@pytest.mark.parametrize(
    ("domain", "inline", "functions"),
    [
        ("pkg.torch", "exported", 0),
        ("mine", "exported", 2),
        ("mine", "all", 0),
        ("pkg.torch", "none", 2),
    ],
)
def test_functions_are_inlined_with_each_calls_attributes(domain, inline, functions):
    source = calls(domain)
    result, _ = run_passes(source, options={"fold": {"inline": inline}})
    assert len(result.functions) == functions
    onnx.checker.check_model(result, full_check=True)
    x = np.array([-2, -1], np.float32)
    assert_same_outputs(source, result, [{"x": x, "f": np.array(flag)} for flag in (True, False)])


def test_a_function_that_calls_itself_does_not_unfold_for_ever():
    source = parse_model("""<ir_version: 10, opset_import: ["" : 18, "pkg.a" : 1]>
        g (float[N] x) => (float[N] y) { y = pkg.a.F(x) }
        <domain: "pkg.a", opset_import: ["" : 18, "pkg.a" : 1]>
        F (v) => (w) { t = pkg.a.F(v) w = pkg.a.F(t) }""")
    assert run_passes(source)[0].ByteSize() < source.ByteSize() + 16 * 1024
