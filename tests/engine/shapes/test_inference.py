import random
from collections import Counter

import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Shapes, open_session, size_at
from graphmill.engine.testing import parse_model
from graphmill.engine.testing.assertions import random_feed
from tests.engine.differential.generator import generate

SIZES = [(5, 3), (1, 4), (2, 1), (0, 2), (3, 0), (1, 1), (9, 8)]


def hold_against_runtime(proto):
    """Every claim about every value is true at each size that runs. Counts what was claimed."""
    model, tally = ir.serde.deserialize_model(proto), Counter()
    shapes = Shapes(model)
    values = [v for node in model.graph for v in node.outputs if v.name and shapes.dtype(v)]
    exposed = onnx.ModelProto()
    exposed.CopyFrom(proto)
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values)
    try:
        session = open_session(exposed.SerializeToString())
    except Exception:
        return tally
    for n, m in SIZES:
        sizes, met = {"N": n, "M": m}, {}
        try:
            arrays = session.run(None, random_feed(proto, n, sizes))
        except Exception:
            continue
        tally[n, m] += 1
        for value, array in zip(values, arrays, strict=True):
            fact, where = (
                shapes.fact(value),
                f"{value.name} at {sizes}\n{onnx.printer.to_text(proto)}",
            )
            assert fact.dtype.numpy() == array.dtype, where
            claims = []
            if fact.shape is not None:
                assert len(fact.shape) == array.ndim, where
                claims += zip(fact.shape, array.shape, strict=True)
            if fact.elements is not None:
                claims += zip(fact.elements, array.ravel().tolist(), strict=True)
            for dim, actual in claims:
                known = size_at(dim, sizes)
                assert actual == (met.setdefault(dim, actual) if known is None else known), (
                    f"{dim}: {where}"
                )
                tally["unknown" if known is None else "known"] += 1
    return tally


def test_random_graphs_agree_with_the_runtime():
    tally = sum((hold_against_runtime(generate(seed)[1]) for seed in range(250)), Counter())
    assert all(tally[sizes] > 100 for sizes in SIZES)
    assert tally["known"] > 10 * tally["unknown"]


def window_node(rng):
    kernel, stride, pad = rng.randint(1, 3), rng.randint(1, 3), rng.randint(0, 1)
    padding = rng.choice(
        [f"pads=[{pad},{rng.randint(0, pad)}]", 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"']
    )
    common = f"strides=[{stride}], {padding}"
    dilated = f"{common}, dilations=[{rng.randint(1, 2)}]"
    pooled = f"kernel_shape=[{kernel + 1}], ceil_mode={rng.randint(0, 1)}"
    start, end = (
        rng.choice([-(2**63), -9, -2, -1, 0, 1, 3, 9, 2**31 - 1, 2**63 - 1]) for _ in "ab"
    )
    weight = f"float[2,2,{kernel}] w = {{{','.join('1' * 4 * kernel)}}}"
    return rng.choice([
        (weight, f"y = Conv<{dilated}>(x, w)"),
        (weight, f"y = ConvTranspose<{dilated}>(x, w)"),
        (weight, f"y = MaxPool<{dilated}, {pooled}>(x)"),
        (weight, f"y = AveragePool<{common}, {pooled}>(x)"),
        (f"float[3] s = {{1,1,{rng.choice([0.5, 0.3, 1.5, 2, 3])}}}", 'y = Resize(x, "", s)'),
        (
            f"int64[1] a = {{{start}}}, int64[1] z = {{{end}}}, int64[1] k = {{2}},"
            f" int64[1] s = {{{rng.choice([-2, -1, 1, 2, 3])}}}",
            "y = Slice(x, a, z, k, s)",
        ),
        ("int64 k = {2}", "y, z, w = Split<axis=2, num_outputs=3>(x)"),
    ])  # fmt: skip


def test_windows_slices_and_scales_agree_with_the_runtime():
    rng, tally = random.Random(0), Counter()
    for _ in range(900):
        constants, node = window_node(rng)
        length = rng.choice(["N", "N", 1, 2, 5, 6])
        text = f"g (float[1,2,{length}] x) => (float[?,?,?] y) <{constants}> {{ {node} }}"
        tally += hold_against_runtime(parse_model(text, rng.choice([18, 22])))
    assert all(tally[sizes] > 200 for sizes in SIZES)


def shape_text(text, name="y", opset=18):
    proto = parse_model(text, opset)
    proto.opset_import.add(domain="com.microsoft", version=1)
    assert hold_against_runtime(proto), "the model never ran"
    model = ir.serde.deserialize_model(proto)
    return str(Shapes(model).shape(ir.convenience.create_value_mapping(model.graph)[name]))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Concat<axis=0>(x, x)", "(2*N, 4)"),
        ("y = Flatten<axis=0>(x)", "(1, 4*N)"),
        ("s = Size(x) y = Range(zero, s, two)", "(2*N,)"),
        ("s = Shape(x) t = Add(s, two) y = ConstantOfShape(t)", "(N + 2, 6)"),
        ("s = Shape(x) n, w = Split<num_outputs=2>(s) y = ConstantOfShape(n)", "(N,)"),
        ("y = com.microsoft.FastGelu(x)", "(N, 4)"),
        ("y = com.microsoft.FusedMatMul<transB=1>(x, x)", "(N, N)"),
        (
            """y = If(flag) <then_branch = a () => (float[?,?] p) { p = Relu(x) },
                else_branch = b () => (float[?,?] q) { q = Concat<axis=1>(x, x) }>""",
            "(N, ?)",
        ),
        (
            """y = Loop(two, flag, x) <
                body = b (int64 i, bool c, float[?,?] s) => (bool d, float[?,?] t) {
                d = Identity(c) t = Concat<axis=1>(s, x) }>""",
            "(N, ?)",
        ),
        (
            """y = Scan<num_scan_inputs=1, body = b (float[4] r) => (float[8] o) {
                o = Concat<axis=0>(r, r) }>(x)""",
            "(N, 8)",
        ),
    ],
)
def test_symbols_carry_through(body, expected):
    constants = "int64 zero = {0}, int64 two = {2}"
    assert (
        shape_text(f"g (float[N,4] x, bool flag) => (float[?,?] y) <{constants}> {{ {body} }}")
        == expected
    )


def test_stale_declarations_inside_the_graph_are_not_believed():
    text = "g (float[N] x) => (float[N] z) <float[7] y> { y = Relu(x) z = Neg(y) }"
    model = ir.serde.deserialize_model(parse_model(text))
    assert str(Shapes(model).shape(model.graph[0].outputs[0])) == "(N,)"
    assert Shapes(model, {"N": 3}).shape(model.graph.outputs[0]) == (3,)


@pytest.mark.parametrize("opset", [17, 22])
@pytest.mark.parametrize("size", range(3, 8))
def test_a_pool_that_rounds_up_has_the_runtimes_size(size, opset):
    for kernel, stride, pad in [(1, 2, 0), (2, 3, 0), (2, 2, 1), (3, 2, 1)]:
        settings = f"kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad}, {pad}], ceil_mode=1"
        text = f"g (float[N,1,{size}] x) => (float[N,1,?] y) {{ y = MaxPool<{settings}>(x) }}"
        assert hold_against_runtime(parse_model(text, opset))
