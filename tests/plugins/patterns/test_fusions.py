import numpy as np
import pytest

from graphmill.engine.testing import assert_same_outputs, parse_model, run_passes
from tests.engine.served import assert_serves_alike, model_of
from tests.plugins.cases import REGISTRY, case, spelled_out, table_test

X = "(float[N,M,2] x) => (float[N,M,2] y)"
ERF = "u = Div(x, 1.4142135) e = Erf(u) g = Add(e, 1.0)"
CUBIC = "p = Pow(x, 3.0) c = Mul(p, 0.044715) a = Add(x, c) u = Mul(a, 0.7978846) t = Tanh(u)"
NESTED = "p = Mul(x, x) c = Mul(p, 0.0356774) a = Add(c, 0.7978846) u = Mul(x, a) t = Tanh(u)"
TANH_GELU = 'y = Gelu<approximate="tanh">(x)'
RELU6 = "a = Add(x, 3.0) c = Clip(a, 0.0, 6.0)"
SIXTH = "g = HardSigmoid<alpha=0.16666667>(x)"

test_activations = table_test([
    case("fuse-gelu", X, f"{ERF} m = Mul(x, g) y = Mul(m, 0.5)", "y = Gelu(x)", opset=20),
    case("fuse-gelu", X, f"{ERF} h = Div(x, 2.0) y = Mul(g, h)", "y = Gelu(x)", opset=20),
    case("fuse-gelu", X, "u = Mul(x, 0.7071068) e = Erf(u) h = Mul(e, 0.5) g = Add(0.5, h) y = Mul(x, g)", "y = Gelu(x)", opset=20),
    case("fuse-gelu", X, f"{CUBIC} g = Add(t, 1.0) h = Mul(x, 0.5) y = Mul(h, g)", TANH_GELU, opset=20),
    case("fuse-gelu", X, f"{NESTED} g = Add(t, 1.0) h = Mul(g, 0.5) y = Mul(x, h)", TANH_GELU, opset=20),
    case("fuse-gelu", X, f"{ERF} m = Mul(x, g) y = Mul(m, 0.5)", None, opset=19),
    case("fuse-gelu", X, f"{ERF} m = Mul(x, g) y = Mul(m, 0.501)", None, opset=20),
    case("fuse-gelu", X, "u = Div(x, 1.41) e = Erf(u) g = Add(e, 1.0) m = Mul(x, g) y = Mul(m, 0.5)", None, opset=20),
    case("fuse-hard-swish", X, f"{RELU6} m = Mul(x, c) y = Div(m, 6.0)", "y = HardSwish(x)"),
    case("fuse-hard-swish", X, f"{RELU6} g = Div(c, 6.0) y = Mul(g, x)", "y = HardSwish(x)"),
    case("fuse-hard-swish", X, "g = HardSigmoid(x) y = Mul(x, g)", None),
    case("fuse-hard-swish", X, f"{RELU6} m = Mul(x, c) y = Div(m, 6.0)", f"{SIXTH} y = Mul(x, g)", opset=13),
    case("fuse-hard-swish", X, f"{SIXTH} y = Mul(x, g)", None, opset=13),
    case("fuse-hard-sigmoid", X, "a = Add(x, 2.0) c = Clip(a, 0.0, 4.0) y = Mul(c, 0.25)", "y = HardSigmoid<alpha=0.25>(x)"),
    case("fuse-hard-sigmoid", X, f"{RELU6} y = Div(c, 5.0)", None),
])  # fmt: skip

CENTERED = "m = ReduceMean(x, [-1]) d = Sub(x, m)"
DEVIATION = "v = ReduceMean(p, [-1]) e = Add(v, 0.25) s = Sqrt(e)"
CONV = "x = Conv(z, float[2,2,1]{1,2,3,4})"
GAIN, BIAS = "float[2]{2,3}", "float[2]{4,5}"
LAYER_NORM = f"y = LayerNormalization<epsilon=0.25>(x, {GAIN}, {BIAS})"

test_normalizations = table_test([
    case("fuse-normalization", X, f"{CENTERED} p = Pow(d, 2.0) {DEVIATION} n = Div(d, s) g = Mul(n, {GAIN}) y = Add(g, {BIAS})", LAYER_NORM),
    case(
        "fuse-normalization", X,
        f"""{CENTERED} p = Mul(x, x) q = ReduceMean(p, [2]) w = Mul(m, m) v = Sub(q, w) e = Add(0.25, v) r = Pow(e, -0.5)
        g = Mul(r, {GAIN}) n = Mul(d, g) y = Add(n, {BIAS})""",
        LAYER_NORM,
    ),
    case(
        "fuse-distributed-normalization", X,
        f"{CENTERED} p = Mul(d, d) {DEVIATION} r = Reciprocal(s) g = Mul(r, {GAIN}) a = Mul(x, g) c = Mul(m, g) o = Sub({BIAS}, c) y = Add(a, o)",
        LAYER_NORM,
    ),
    case("fuse-normalization", X, f"p = Pow(x, 2.0) {DEVIATION} r = Div(1.0, s) n = Mul(x, r) y = Mul({GAIN}, n)", f"y = RMSNormalization<epsilon=0.25>(x, {GAIN})", opset=23),
    case(
        "fuse-normalization", "(float[N,2,M] z) => (float[N,2,M] y)", f"{CONV} {CENTERED} p = Mul(d, d) {DEVIATION} y = Div(d, s)",
        f"{CONV} y = InstanceNormalization<epsilon=0.25>(x, float[2]{{1,1}}, float[2]{{0,0}})",
    ),
    case("fuse-normalization", "(float[N,2,M] x) => (float[N,2,M] y)", f"{CENTERED} p = Mul(d, d) {DEVIATION} y = Div(d, s)", None),
    case("fuse-normalization", X, f"p = Pow(x, 2.0) {DEVIATION} y = Div(x, s)", None),
    case("fuse-normalization", X, f"{CENTERED} p = Pow(d, 2.0) {DEVIATION} y = Div(x, s)", None, opset=23),
    case("fuse-normalization", X, f"m = ReduceMean(x, [1]) d = Sub(x, m) p = Pow(d, 2.0) {DEVIATION} y = Div(d, s)", None),
])  # fmt: skip

HALVES = "lo = Slice(x, [0], [2], [3]) hi = Slice(x, [2], [4], [3])"
ROTATED = (
    f"{HALVES} n = Neg(hi) r = Concat<axis=-1>(n, lo) a = Mul(x, c) d = Mul(r, s) y = Add(a, d)"
)
ROTARY = "(float[N,3,M,4] x, float[M,2] f, float[M,2] g) => (float[N,3,M,4] y)"
PLAIN = (
    "(float[N,2,M,4] q, float[N,2,T,4] k, float[N,2,T,3] v, bool[N,1,1,T] m) => (float[N,2,M,3] y)"
)
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)"
WEIGHTED = "p = Softmax(z) y = MatMul(p, v)"
GUARDED = "p = Softmax(z) n = IsNaN(p) w = Where(n, 0.0, p) y = MatMul(w, v)"
LOWEST = "-3.4028234663852886e38"
SPLIT = "Transpose<perm=[0,2,1,3]>"


def repeated(name):
    return f"""{name}r = Reshape({name}, [0,0,2,4]) {name}t = {SPLIT}({name}r)
        {name}a = Concat<axis=2>({name}p, {name}t) {name}u = Unsqueeze({name}a, [2])
        {name}e = Expand({name}u, [1,1,2,1,1]) {name}f = Reshape({name}e, [0,4,-1,4])"""


DECODER = (
    """(float[N,M,16] q, float[N,M,8] k, float[N,M,8] v, float[N,2,P,4] kp, float[N,2,P,4] vp)
    => (float[N,M,16] y, float[N,2,?,4] ka, float[N,2,?,4] va)""",
    f"""qr = Reshape(q, [0,0,4,4]) qt = {SPLIT}(qr) {repeated("k")} {repeated("v")}
    t = Transpose<perm=[0,1,3,2]>(kf) s = MatMul(qt, t) z = Mul(s, 0.5) p = Softmax(z)
    o = MatMul(p, vf) j = {SPLIT}(o) y = Reshape(j, [0,0,16])""",
)


@pytest.mark.parametrize(
    ("fused", "head", "body"),
    [
        ("RotaryEmbedding", ROTARY, f"j = Concat<axis=1>(f, f) c = Cos(j) s = Sin(j) {ROTATED}"),
        (None, ROTARY, f"j = Concat<axis=1>(f, g) c = Cos(j) s = Sin(j) {ROTATED}"),
        (
            "RotaryEmbedding", ROTARY,
            f"{HALVES} a = Mul(lo, f) c = Mul(hi, g) d = Mul(hi, f) e = Mul(g, lo) l = Sub(a, c) h = Add(e, d) y = Concat<axis=3>(l, h)",
        ),
        ("Attention", PLAIN, f"{SCORES} z = Div(s, 2.0) {WEIGHTED}"),
        # Rows that are masked throughout attend evenly here, and give zeros with the guard.
        ("Attention", PLAIN, f"{SCORES} a = Where(m, 0.0, {LOWEST}) z = Add(a, s) {WEIGHTED}"),
        ("Attention", PLAIN, f"{SCORES} c = Cast<to=1>(m) a = Mul(c, {LOWEST}) z = Add(s, a) {WEIGHTED}"),
        ("Attention", PLAIN, f"{SCORES} z = Where(m, s, {LOWEST}) {WEIGHTED}"),
        ("Attention", PLAIN, f"{SCORES} a = Where(m, 0.0, float{{-inf}}) z = Add(s, a) {GUARDED}"),
        ("Attention", PLAIN, f"{SCORES} d = Div(s, 5.0) h = Tanh(d) z = Mul(h, 5.0) {WEIGHTED}"),
        (
            "Attention", "(float[N,M,4] q, float[N,4,T] t, float[N,T,3] v, float[N,M,T] a) => (float[N,M,3] y)",
            f"s = MatMul(q, t) z = Add(s, a) {WEIGHTED}",
        ),
        ("Attention", PLAIN, f"{SCORES} a = Where(m, 0.0, -1.0e35) c = Add(s, a) z = Where(m, -1.0e35, c) {WEIGHTED}"),
        (None, PLAIN, f"{SCORES} z = Where(m, s, -10.0) {WEIGHTED}"),
        (None, PLAIN, f"{SCORES} c = Cast<to=1>(m) a = Add(s, c) z = Mul(a, 3.0) {WEIGHTED}"),
        (None, PLAIN, f"{SCORES} p = Softmax<axis=2>(s) y = MatMul(p, v)"),
        (None, PLAIN.replace("y)", "y, float[N,2,M,T] p)"), f"{SCORES} z = Div(s, 2.0) {WEIGHTED}"),
    ],
)  # fmt: skip
def test_rotary_and_attention(fused, head, body):
    source = parse_model(spelled_out(head, body))
    result, _ = run_passes(source, REGISTRY, opset=23, equal_dims=["*"])
    found = {node.op_type for node in result.graph.node} & {"Attention", "RotaryEmbedding"}
    assert found == ({fused} if fused else set())
    assert_same_outputs(source, result)
    assert not run_passes(result, REGISTRY, opset=23, equal_dims=["*"])[1]


def test_attention_takes_over_heads_groups_and_the_cache():
    head, body = DECODER
    source = parse_model(spelled_out(head, body), 23)
    result, fired = run_passes(source, REGISTRY, opset=23, equal_dims=["*"])
    assert {"group-heads", "attention-cache", "join-heads"} <= fired.keys()
    (node,) = result.graph.node
    assert (list(node.input), list(node.output)) == (
        ["q", "k", "v", "", "kp", "vp"],
        ["y", "ka", "va"],
    )
    assert_same_outputs(source, result)
    rng = np.random.default_rng(0)
    shapes = {
        "q": (1, 3, 16),
        "k": (1, 3, 8),
        "v": (1, 3, 8),
        "kp": (1, 2, 0, 4),
        "vp": (1, 2, 0, 4),
    }
    first_step = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert_same_outputs(source, result, [first_step])


SELF_ATTENTION = "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"


@pytest.mark.parametrize(
    ("kind", "settings", "is_fused"),
    [
        ("float[N,2,M,4]", {}, False),
        ("float[N,2,M,4]", {"opset": 21}, False),
        ("float[N,2,M,4]", {"math": "finite"}, False),  # it may be empty
        ("float[1,2,3,4]", {}, False),  # it may hold NaN
        ("float16[1,2,3,4]", {"math": "finite"}, False),
        ("float[1,2,3,4]", {"math": "finite"}, True),
        ("float16[N,2,M,4]", {"opset": 23}, True),
    ],
)
def test_attention_is_fused_on_request_or_where_its_edge_cases_cannot_occur(
    kind, settings, is_fused
):
    source = parse_model(spelled_out(f"({kind} x) => ({kind} y)", SELF_ATTENTION), 23)
    assert ("fuse-attention" in run_passes(source, REGISTRY, **settings)[1]) == is_fused


def test_attention_that_may_broadcast_its_batch_is_not_fused():
    source = model_of(PLAIN, f"{SCORES} p = Softmax(s) y = MatMul(p, v)")
    run = [(3, 2, 2, 4), (1, 2, 5, 4), (1, 2, 5, 3), (1, 1, 1, 5)]
    assert "fuse-attention" not in assert_serves_alike(source, run, opset=23)[1]


def test_fused_attention_takes_an_empty_cache_of_another_batch_size():
    head = """(float[N,2,M,4] x, float[N,2,P,4] kp, float[N,2,P,4] vp)
        => (float[N,2,M,4] y, float[N,2,T,4] k, float[N,2,T,4] v)"""
    body = """k = Concat<axis=2>(kp, x) v = Concat<axis=2>(vp, x) t = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(x, t) p = Softmax(s) y = MatMul(p, v)"""
    runs = [[(3, 2, 2, 4), *[(batch, 2, past, 4)] * 2] for batch, past in [(1, 0), (3, 5)]]
    assert "attention-cache" in assert_serves_alike(model_of(head, body), *runs, opset=23)[1]
