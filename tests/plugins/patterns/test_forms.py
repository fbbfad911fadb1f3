"""Each form gives the same answers at any size, and declines what it would change."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnx.helper import make_function, make_graph, make_model, make_node, make_opsetid
from onnx.numpy_helper import from_array, to_array

from graphmill.engine import Target, load_plugins, open_session
from graphmill.engine.testing import assert_rewrites, assert_unchanged, parse_model, run_passes
from tests.downstream.old_runtimes import run_in_oldest
from tests.plugins.cases import spelled_out

REGISTRY = load_plugins()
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
RNG = np.random.default_rng(0)
WEIGHTS = {"scale": np.float32(0.03), "zero": np.uint8(128), "other": np.uint8(100)}
for name, columns in {"q": 8, "k": 8, "v": 8, "n": 4}.items():
    WEIGHTS |= {
        f"w{name}": RNG.standard_normal((8, columns), "f") / 3,
        f"b{name}": RNG.standard_normal(columns, "f"),
        f"i{name}": RNG.integers(-64, 64, (8, columns), "i1"),
        f"s{name}": RNG.uniform(0.005, 0.01, columns).astype("f"),
        f"p{name}": RNG.integers(0, 256, (columns, 1, 8), "u1"),
    }
WEIGHTS |= {"wide": RNG.standard_normal((8, 2048), "f") / 3, "bw": RNG.standard_normal(2048, "f")}
WEIGHTS |= {"point": WEIGHTS["wn"].T.reshape(4, 8, 1, 1), "next": np.ones((2, 4, 1, 1), "f")}
WEIGHTS["each"] = WEIGHTS["bw"][::-1].copy()
WEIGHTS |= {"three": RNG.standard_normal(3, "f"), "five": RNG.standard_normal(5, "f")}
WEIGHTS |= {"tall": WEIGHTS["wide"].T / 32, "gate": WEIGHTS["wide"][::-1].copy()}


def graph(body, inputs=""):
    return spelled_out(f"(float[B,S,8] x{inputs}) => (float[?,?,?] y)", body)


def pictures(body):
    """`d` is the input `x` after rounding."""
    rounded = "u = QuantizeLinear(x, scale, zero) d = DequantizeLinear(u, scale, zero)"
    return spelled_out("(float[B,8,5,T] x) => (float[?,?,?,?] y)", f"{rounded} {body}")


def three(product):
    return " ".join(product.replace("@", name) for name in "qkv")


FLOAT = three("m@ = MatMul(x, w@) @ = Add(m@, b@)")
INTEGER = "u = QuantizeLinear(x, scale, zero) " + three(
    "@ = com.microsoft.MatMulIntegerToFloat(u, i@, scale, s@, zero, , b@)"
)
BLOCKS = three("@ = com.microsoft.MatMulNBits<K=8, N=8, bits=4, block_size=16>(x, p@, s@, , , b@)")
USED = " qk = Mul(q, k) y = Sub(qk, v)"
ADDED = "mask = Where(test, 0.0, -3.4028235e38) t = Add(s, mask)"
NEVER = ADDED.replace("-3.4028235e38", "float{-inf}")
FILLED = "t = Where(test, s, -3.4028235e38)"
GUARD = "soft = Softmax(t) p = ThresholdedRelu<alpha=0.0>(soft)"


def attention(products, masking=ADDED, softmax="p = Softmax(t)", test="B,1,1,S"):
    body = f"""{products} {three("split@ = Reshape(@, [0,0,2,4])")}
        hq = Transpose<perm=[0,2,1,3]>(splitq) hk = Transpose<perm=[0,2,3,1]>(splitk)
        hv = Transpose<perm=[0,2,1,3]>(splitv) raw = MatMul(hq, hk) s = Mul(raw, 0.5)
        {masking} {softmax} o = MatMul(p, hv)
        back = Transpose<perm=[0,2,1,3]>(o) y = Reshape(back, [0,0,8])"""
    return graph(body, f", bool[{test}] test")


RESIDUAL = "r = Relu(x) t = Add(r, x) y = LayerNormalization(t, bq, bk)"
PRE_NORM = RESIDUAL.replace("y =", "n =") + " y = Sub(n, t)"
BARE_NORM = """m = ReduceMean(x, [-1]) c = Sub(x, m) p = Pow(c, 2.0) v = ReduceMean(p, [-1])
    e = Add(v, 0.001) d = Sqrt(e) y = Div(c, d)"""
WITH_GAIN = BARE_NORM.replace("y =", "n =") + " y = Mul(n, bq)"
GELU = "d = Div(x, 1.4142135) e = Erf(d) a = Add(e, 1.0) h = Mul(0.5, a) y = Mul(x, h)"
TANH_GELU = """c = Pow(x, 3.0) m = Mul(c, 0.044715) s = Add(x, m) i = Mul(s, 0.7978846)
    e = Tanh(i) a = Add(e, 1.0) h = Mul(0.5, a) y = Mul(x, h)"""
POOL = """p = MaxPool<kernel_shape=[2,1]>(@) q = QuantizeLinear(p, scale, zero)
    y = DequantizeLinear(q, scale, zero)"""
BIASED = "m = MatMul(x, wn) y = Add(m, bn)"
OPEN = "n = Shape<start=1, end=2>(x) all = Expand(bool{1}, n) " + ADDED.replace("test", "all")
UNEVEN = "a = MatMul(x, wq) m = MatMul(x, wn) n = Add(bn, m) y = Concat<axis=2>(n, a)"
JOINED = "j = MatMul(x, wide) q, k, v, rest = Split<axis=2>(j, [8,8,8,2024])"
WIDE = "m = MatMul(x, wide) y = Add(m, bw)"
TIED = "w = Transpose(tall) m = MatMul(x, w) r = ReduceMax(tall, [1]) s = Flatten<axis=0>(r) y = Sub(m, s)"
GEMM = "f = Flatten<axis=2>(x) g = Gemm<transB=1>(f, tall, bw) y = Unsqueeze(g, [0])"
BIASED_GELU = "z = Add(x, bq) " + GELU.replace("(x", "(z")
HALVES = """r = ReduceMax(x, [-1]) t = Transpose<perm=[0,2,1]>(r) j = MatMul(x, wq)
    l, h = Split<axis=2>(j, [3,5]) @ y = Concat<axis=2>(b, a)"""
TWO_LAYERS = """mask = Where(test, 0.0, -3.4028235e38) k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k)
    a = Add(s, bias) t = Add(a, mask) p = Softmax(t) z = MatMul(p, x) s2 = MatMul(z, k)
    a2 = Add(s2, bias) t2 = Add(a2, mask) y = Softmax(t2)"""
BIAS_AND_MASK = ", float[S,S] bias, bool[B,1,S] test"

HIDDEN = "m = MatMul(x, wide) z = Add(m, bw) @ y = MatMul(act, tall)"
HIDDEN_GELU = HIDDEN.replace("@", GELU.replace("(x", "(z").replace("y =", "act ="))
GATED = HIDDEN.replace("@", "g = MatMul(x, gate) s = Sigmoid(g) t = Mul(g, s) act = Mul(t, z)")


def halves(steps):
    return graph(HALVES.replace("@", steps))


FIRES = [
    ("sum-before-gelu", graph(BIASED_GELU), None),
    ("add-masks-once", graph(TWO_LAYERS, BIAS_AND_MASK), None),
    ("split-last", halves("a = Mul(l, r) b = Mul(h, r)"), None),
    ("split-last", halves("a = Add(three, l) b = Add(five, h)"), None),
    ("split-last", halves("a = MatMul(t, l) b = MatMul(t, h)"), None),
    ("sequence-first", attention(FLOAT), None),
    ("sequence-first", attention(INTEGER), None),
    ("sequence-first", attention(BLOCKS), None),
    ("sequence-first", attention(JOINED), None),
    ("sequence-first", attention(three("@ = Mul(x, b@)"), test="S,S").replace("B,", "1,"), None),
    ("mask-only-padding", attention(FLOAT), "Softmax"),
    ("mask-only-padding", attention(FLOAT, FILLED), "Softmax"),
    ("mask-only-padding", attention(FLOAT, "t = Where(test, -9.0, s)", GUARD), "Softmax"),
    ("mask-only-padding", attention(INTEGER, NEVER, GUARD), "ThresholdedRelu"),
    ("product-by-convolution", graph(WIDE), "Add"),
    ("product-by-convolution", graph(WIDE).replace("B,S,", "2,3,"), "MatMul"),
    ("product-by-convolution", graph(TIED), "MatMul"),
    ("product-by-convolution", graph(GEMM), "Gemm"),
    ("product-by-convolution", graph(HIDDEN_GELU), "MatMul"),
    ("product-by-convolution", graph(GATED), "MatMul"),
    ("heads-into-rows", GROUPED, "Expand"),
    ("lower-rotary", ROTARY.replace("TABLE", "1"), "Neg"),
    ("lower-rotary", ROTARY.replace("TABLE", "B"), "Neg"),
    ("lower-attention", ATTENTION, "Softmax"),
    ("lower-attention", attention(INTEGER, "t = Mul(s, 2.0)", GUARD), "Softmax"),
    ("lower-masked-attention", attention(FLOAT), "Softmax"),
    ("lower-masked-attention", attention(FLOAT, test="S,S"), "Softmax"),
    ("lower-masked-attention", attention(INTEGER, FILLED, GUARD, "1,2,S,1"), "Softmax"),
    ("pack-attention", attention(FLOAT), "MatMul"),
    ("pack-attention", attention(FLOAT.replace("Add(mk, bk)", "MatMul(x, wk)")), "MatMul"),
    ("pack-attention", attention(INTEGER, softmax=GUARD), "MatMulIntegerToFloat"),
    ("pack-attention", attention(INTEGER, "t = Where(test, -3.0e38, s)", test="S,S"), "Softmax"),
    ("pack-attention", attention(INTEGER, "t = Mul(s, 2.0)"), "Softmax"),
    ("transpose-in-product", attention(FLOAT), None),
    ("mask-by-addition", attention(INTEGER, FILLED), None),
    ("drop-open-mask", attention(FLOAT, OPEN), "Where"),
    ("join-products", graph(FLOAT + USED), None),
    ("join-products", graph(INTEGER + USED), None),
    ("join-products", graph(BLOCKS + USED), None),
    ("join-products", graph(UNEVEN), None),
    ("sum-before-normalization", graph(RESIDUAL), "Add"),
    ("lower-skip-normalization", graph(RESIDUAL), "Add"),
    ("lower-skip-normalization", graph(PRE_NORM), "Add"),
    ("complete-normalization", graph(BARE_NORM), None),
    ("complete-normalization", graph(WITH_GAIN), None),
    ("lower-gelu", graph(GELU), "Erf"),
    ("lower-gelu", graph(TANH_GELU), "Tanh"),
    ("bias-into-product", graph(BIASED), "Add"),
    ("pool-before-rounding", pictures(POOL.replace("@", "x")), None),
    ("convolution-by-product", pictures("y = Conv(d, point, bn)"), "Conv"),
    ("convolution-by-product", pictures("y = Conv<strides=[2,3]>(d, point)"), "Conv"),
    ("convolution-by-product", pictures("c = Conv(x, point) y = Concat<axis=1>(c, d)"), "Conv"),
]
ONLY_STANDARD = {"heads-into-rows", "mask-by-addition", "drop-open-mask", "bias-into-product"}
ONLY_STANDARD |= {"join-products", "sum-before-normalization", "sequence-first"}
ONLY_STANDARD |= {"mask-only-padding", "product-by-convolution"}
ONLY_STANDARD |= {"sum-before-gelu", "add-masks-once", "split-last"}
ONLY_STANDARD |= {"pool-before-rounding", "convolution-by-product"}


def built(text, opset=18):
    model = parse_model(text, opset)
    read = {name for node in model.graph.node for name in node.input}
    read -= {name for node in model.graph.node for name in node.output}
    model.graph.initializer.extend(from_array(w, n) for n, w in WEIGHTS.items() if n in read)
    if "com.microsoft" in text:
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def lowered(form, source, **settings):
    settings = {"target": "onnxruntime", "equal_dims": ["*"], **settings}
    options = {"lower": {"forms": [form]}}
    result, fired = run_passes(source, REGISTRY, chain=["lower"], options=options, **settings)
    return result, form in fired


def feeds(model, **sizes):
    """A random mask this small often hides a whole row."""
    rng, found = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        x = rng.standard_normal(
            [sizes.get(d.dim_param, d.dim_value) for d in tensor.shape.dim], "f"
        )
        found[value.name] = x > 0 if tensor.elem_type == onnx.TensorProto.BOOL else x
    return found


def has_fused_kernel(form):
    return any(word in form for word in ("attention", "sequence", "padding", "convolution"))


def form_of(case):
    return case[0]


@pytest.mark.parametrize("case", FIRES, ids=form_of)
def test_a_form_gives_the_same_answers_at_any_size(case):
    form, text, gone = case
    result, has_fired = lowered(form, source := built(text))
    assert has_fired and gone not in {node.op_type for node in result.graph.node}
    onnx.checker.check_model(result)
    old, new = (open_session(m.SerializeToString(), mode="optimized") for m in (source, result))
    for batch, length, keys in product([0, 1, 3], [0, 1, 3], [1, 5]):
        given = feeds(source, B=batch, S=length, T=keys)
        np.testing.assert_allclose(*new.run(None, given), *old.run(None, given), atol=2e-5)


def in_a_function(model):
    """The same model, whose graph only calls a local function that holds its nodes and weights."""
    body = model.graph
    inputs, outputs = ([value.name for value in values] for values in (body.input, body.output))
    nodes = [make_node("Constant", [], [weight.name], value=weight) for weight in body.initializer]
    function = make_function("own", "F", inputs, outputs, [*nodes, *body.node], model.opset_import)
    call = make_node("F", inputs, outputs, domain="own")
    return make_model(
        make_graph([call], "g", body.input, body.output),
        functions=[function],
        opset_imports=[*model.opset_import, make_opsetid("own", 1)],
        ir_version=model.ir_version,
    )


@pytest.mark.parametrize("case", {case[0]: case for case in FIRES}.values(), ids=form_of)
def test_a_form_keeps_the_answers_of_a_local_function(case):
    form, text, _ = case
    result, has_fired = lowered(form, in_a_function(source := built(text)))
    # A function may be called with any shapes and types, so most forms must decline there.
    assert has_fired or form not in ("mask-by-addition", "sum-before-normalization")
    onnx.checker.check_model(result)
    given = feeds(source, B=2, S=3, T=5)
    old, new = (open_session(m.SerializeToString()).run(None, given) for m in (source, result))
    np.testing.assert_allclose(*new, *old, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in FIRES if has_fused_kernel(case[0])], ids=form_of)
def test_fused_kernels_run_in_the_oldest_onnxruntime_even_on_an_empty_batch(case, tmp_path):
    form, text, _ = case
    source = built(text)
    onnx.save(lowered(form, source)[0], tmp_path / "result.onnx")
    for batch in (0, 3):
        given = feeds(source, B=batch, S=3, T=5)
        expected = open_session(source.SerializeToString()).run(None, given)[0]
        found = run_in_oldest(tmp_path / "result.onnx", given)["y"]
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("case", FIRES, ids=form_of)
def test_a_standard_target_gets_only_standard_operators(case):
    form, text, _ = case
    assert lowered(form, built(text), target="standard")[1] == (form in ONLY_STANDARD)


DYNAMIC = INTEGER.replace(
    "u = QuantizeLinear(x, scale, zero)", "u, by, at = DynamicQuantizeLinear(x)"
)
DYNAMIC = DYNAMIC.replace("scale", "by").replace("zero", "at")
TURNS = GROUPED.replace("two = {2}", "two = {1}").replace("1, 1, 3, 1, 1", "1, 3, 1, 1, 1")
TWO = "q = MatMul(x, wq) k = MatMul(@) y = Mul(q, k)"
DECLINES = {
    "a pool of int8": ("pool-before-rounding", pictures(POOL.replace("@", "d"))),
    "a pool with a float reader": (
        "pool-before-rounding",
        pictures(POOL.replace("@", "x").replace("y =", "r =") + " y = Add(r, p)"),
    ),
    "padding": ("convolution-by-product", pictures("y = Conv<pads=[1,0,0,0]>(d, point)")),
    "automatic padding": (
        "convolution-by-product",
        pictures('y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(d, point)'),
    ),
    "groups": ("convolution-by-product", pictures("y = Conv<group=2>(d, next)")),
    "no int8 neighbour": ("convolution-by-product", pictures("n = Neg(d) y = Conv(n, point)")),
    "a float neighbour": (
        "convolution-by-product",
        pictures("c = Conv(d, point) r = Relu(c) y = Conv(r, next)"),
    ),
    "no GELU": ("sum-before-gelu", graph("z = Add(x, bq) y = Relu(z)")),
    "a mask of one layer": (
        "add-masks-once",
        graph(TWO_LAYERS.replace("Add(a2, mask)", "Neg(a2)"), BIAS_AND_MASK),
    ),
    "a fill that rounds the scores": (
        "add-masks-once",
        graph(TWO_LAYERS.replace("-3.4028235e38", "-1.0e9"), BIAS_AND_MASK),
    ),
    "other operators": ("split-last", halves("a = Mul(l, r) b = Add(h, r)")),
    "other factors": ("split-last", halves("a = Mul(l, r) b = Mul(h, 2.0)")),
    "a factor that is made later": ("split-last", halves("n = Neg(r) a = Mul(l, n) b = Mul(h, n)")),
    "a factor for each column": (
        "split-last",
        halves("a = Mul(l, f) b = Mul(h, f)")
        .replace("3,5", "4,4")
        .replace("r = ", "f = MatMul(x, wn) r = "),
    ),
    "products that mix columns": (
        "split-last",
        halves("a = MatMul(l, f) b = MatMul(h, f)")
        .replace("3,5", "4,4")
        .replace("r = ", "f = Transpose(wn) r = "),
    ),
    "heads that take turns": ("heads-into-rows", TURNS),
    "a mask": ("lower-attention", attention(FLOAT)),
    "no mask": ("lower-masked-attention", ATTENTION),
    "a guard that may hide NaN": ("lower-masked-attention", attention(FLOAT, softmax=GUARD)),
    "scales from the data": ("lower-masked-attention", attention(DYNAMIC, softmax=GUARD)),
    "a guard of rows at -inf": ("lower-masked-attention", attention(INTEGER, NEVER, GUARD)),
    "a Where that may hide NaN": ("lower-masked-attention", attention(FLOAT, FILLED)),
    "a mask with a larger batch": ("lower-masked-attention", attention(FLOAT, test="T,1,1,S")),
    "a Softmax by column": ("pack-attention", attention(FLOAT, softmax="p = Softmax<axis=2>(t)")),
    "other inputs": ("pack-attention", attention("z = Neg(x) " + FLOAT.replace("x, wk", "z, wk"))),
    "a mask for each head": ("pack-attention", attention(INTEGER, test="B,2,1,S")),
    "two biases": ("pack-attention", attention(INTEGER, ADDED.replace("0.0", "1.0"))),
    "blocks": ("pack-attention", attention(BLOCKS)),
    "scores that may be NaN": ("mask-by-addition", attention(FLOAT, FILLED)),
    "a fill that adds up": ("mask-by-addition", attention(INTEGER, "t = Where(test, s, -9.0)")),
    "a mask from the input": ("drop-open-mask", attention(FLOAT)),
    "a closed mask": ("drop-open-mask", attention(FLOAT, OPEN.replace("bool{1}", "bool{0}"))),
    "computed weights": ("join-products", graph("w = Neg(wk) " + TWO.replace("@", "x, w"))),
    "another input": ("join-products", graph("z = Neg(x) " + TWO.replace("@", "z, wk"))),
    "other zero points": (
        "join-products",
        graph(INTEGER.replace("sk, zero", "sk, other") + " y = Mul(q, k)"),
    ),
    "no normalization": ("sum-before-normalization", graph("t = Add(x, x) y = Relu(t)")),
    "a skip that broadcasts": (
        "lower-skip-normalization",
        graph(RESIDUAL.replace("r, x", "r, bv")),
    ),
    "a whole normalization": (
        "complete-normalization",
        graph(WITH_GAIN.replace("y =", "g =") + " y = Add(g, bk)"),
    ),
    "a part that others read": (
        "sequence-first",
        attention(JOINED, "z = ReduceMax<keepdims=0>(rest) t = Add(s, z)"),
    ),
    "a part in another order": (
        "sequence-first",
        attention(JOINED).replace("[0,2,1,3]>(splitv)", "[1,2,0,3]>(splitv)").replace("B,", "S,"),
    ),
    "a mask that enlarges the scores": ("mask-only-padding", attention(FLOAT, test="T,1,1,S")),
    "a bias that is constant": ("mask-only-padding", attention(FLOAT, "t = Add(s, 1.0)")),
    "few weights": ("product-by-convolution", graph(BIASED)),
    "a scaled Gemm": (
        "product-by-convolution",
        graph(GEMM.replace("transB=1", "transB=1, alpha=2.0")),
    ),
    "weights that are computed": (
        "product-by-convolution",
        graph("w = Neg(wide) y = MatMul(x, w)"),
    ),
    "another curve": ("lower-gelu", graph(GELU.replace("1.4142135", "1.5"))),
    "a bias for each row": ("bias-into-product", graph("m = MatMul(x, wq) y = Add(m, wk)")),
}


@pytest.mark.parametrize("why", DECLINES)
def test_a_form_declines(why):
    form, text = DECLINES[why]
    assert not lowered(form, built(text))[1]


def test_a_reshape_that_would_read_an_empty_size_as_a_copy_is_not_made():
    assert not lowered("bias-into-product", built(graph(BIASED), opset=13))[1]
    assert not lowered("product-by-convolution", built(graph(WIDE), opset=13))[1]


@pytest.mark.parametrize("masking", [ADDED, FILLED, "t = Where(test, -9.0, s)"])
@pytest.mark.parametrize("is_set", [False, True])
def test_a_mask_that_hides_nothing_or_all_gives_the_same_answers(masking, is_set):
    result, _ = lowered("mask-only-padding", source := built(attention(FLOAT, masking)))
    given = feeds(source, B=2, S=3) | {"test": np.full((2, 1, 1, 3), is_set)}
    old, new = (open_session(m.SerializeToString()).run(None, given) for m in (source, result))
    np.testing.assert_allclose(*new, *old, atol=2e-5)


@pytest.mark.parametrize(("products", "count"), [(FLOAT, 3), (JOINED, 1)])
def test_with_the_sequence_first_onnxruntime_copies_no_head(products, count):
    result, _ = lowered("sequence-first", source := built(attention(products)))
    assert [node.op_type for node in result.graph.node].count("MatMul") == count + 2
    [profile] = Target().profile(result.SerializeToString(), [feeds(source, B=2, S=3)])
    # One Transpose is of the input, and one of the result.
    assert [node.operator for node in profile.nodes].count("Transpose") == 2


@pytest.mark.parametrize(
    ("body", "transposes"),
    [
        (HIDDEN_GELU, 2),
        (HIDDEN.replace("@", "act = Relu(z)"), 2),
        (HIDDEN.replace("@", "r = Relu(z) act = Mul(r, each)"), 4),
        (HIDDEN.replace("@", "act = Softmax(z)"), 4),
        (
            HIDDEN.replace("@", "act = Relu(z) r = ReduceMax(z, [2])").replace("y =", "o =")
            + " y = Sub(o, r)",
            4,
        ),
    ],
)
def test_a_hidden_layer_stays_a_picture_only_through_a_private_activation(body, transposes):
    result, _ = lowered("product-by-convolution", source := built(graph(body)))
    assert [node.op_type for node in result.graph.node].count("Transpose") == transposes
    old, new = (open_session(m.SerializeToString(), mode="optimized") for m in (source, result))
    for batch, length in [(1, 127), (4, 128), (3, 211), (1, 331)]:  # in one picture or in several
        given = feeds(source, B=batch, S=length)
        np.testing.assert_allclose(*new.run(None, given), *old.run(None, given), atol=1e-4)


def test_fixed_sizes_are_divided_into_pictures_in_any_opset():
    source = built(graph(WIDE).replace("B,S,", "4,128,"), opset=11)
    result, _ = lowered("product-by-convolution", source)
    assert [-1, 1, 256, 8] in [
        to_array(t).tolist() for t in result.graph.initializer if t.dims == [4]
    ]


def test_a_chain_of_steps_moves_ahead_of_a_split():
    steps = "c = MatMul(t, l) d = MatMul(t, h) a = Mul(c, r) b = Mul(d, r)"
    result, _ = lowered("split-last", built(halves(steps)))
    assert [node.op_type for node in result.graph.node][-4:] == ["MatMul", "Mul", "Split", "Concat"]


def test_a_guard_stays_for_scores_that_may_be_nan_without_a_mask():
    result, _ = lowered("mask-only-padding", built(attention(FLOAT, softmax=GUARD)))
    assert {"If", "ThresholdedRelu"} <= {node.op_type for node in result.graph.node}


def test_a_tied_table_is_still_stored_once():
    result, _ = lowered("product-by-convolution", source := built(graph(TIED)))
    assert result.ByteSize() < 1.1 * source.ByteSize()


def test_finite_math_lets_a_guard_go():
    source = built(attention(FLOAT, softmax=GUARD))
    assert lowered("pack-attention", source, math="finite")[1]


def test_the_layers_share_one_mask():
    second = "raw2 = MatMul(hq, hk) t2 = Where(test, raw2, -3.4028235e38) t = Max(t1, t2)"
    source = built(attention(INTEGER, FILLED.replace("t =", "t1 =") + second))
    result, _ = lowered("mask-by-addition", source)
    assert [node.op_type for node in result.graph.node].count("Where") == 1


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
