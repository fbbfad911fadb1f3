import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto
from onnx.numpy_helper import from_array

from graphmill.engine import Settings, Target, optimize, with_fixed_noise
from graphmill.engine.testing import parse_model

WIDTH = 32
HEAD = f"g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y)"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "rows.npz"
    np.savez(path, x=np.random.default_rng(0).normal(size=(48, WIDTH)).astype(np.float32))
    return path


@pytest.fixture
def convert(samples):
    """Converts ONNX text in which `w` and `v` are square weights, and `w` is scaled."""

    def convert(text, scale=1.0, **settings):
        model, rng = parse_model(text), np.random.default_rng(1)
        for name, factor in (("w", scale), ("v", 1)):
            weight = factor * rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
            model.graph.initializer.append(from_array(weight.astype(np.float32), name))
        settings = {"verify": {"inputs": [str(samples)]}, **settings}
        done = optimize(model, Settings(float16=True, strict=True, **settings))
        onnx.checker.check_model(done.model, full_check=True)
        assert (done.model.graph.input, done.model.graph.output) == (
            model.graph.input,
            model.graph.output,
        )
        feeds = dict(np.load(samples))
        want, got = (
            Target().open(with_fixed_noise(ir.from_proto(m))).run(None, feeds)[0]
            for m in (model, done.model)
        )
        np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())
        return done

    return convert


def in_half(done):
    """The operators, Casts aside, whose result is float16."""
    graph = onnx.shape_inference.infer_shapes(done.model, strict_mode=True).graph
    half = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [n.op_type for n in graph.node if n.output[0] in half and n.op_type != "Cast"]


def warnings(done):
    return " ".join(line for report in done.result.passes for line in report.warnings)


def test_layers_are_converted_and_sensitive_operators_are_not(convert):
    done = convert(f"""{HEAD} {{ p = Tanh(x) a = MatMul(p, w) r = Relu(a) s = Softmax(r)
        t = Add(s, r) y = MatMul(t, v) }}""")
    assert done.result.verification == "approximate"
    assert in_half(done) == ["MatMul", "Relu", "MatMul"]
    assert done.result.bytes_after < 0.56 * done.result.bytes_before


@pytest.mark.parametrize("constant", ["-3e38", "1e-12"])
def test_a_constant_that_float16_cannot_hold_keeps_its_node_in_float(convert, constant):
    done = convert(f"{HEAD} <float k = {{{constant}}}> {{ a = MatMul(x, w) y = Max(a, k) }}")
    assert in_half(done) == ["MatMul"]


def test_a_value_that_would_overflow_stays_in_float(convert):
    """On a CPU the gate would not notice: onnxruntime computes these nodes in float anyway."""
    done = convert(f"{HEAD} {{ a = MatMul(x, w) s = Mul(a, a) n = Sqrt(s) y = MatMul(n, v) }}", 200)
    assert in_half(done) == ["MatMul", "MatMul"]


def test_a_weight_is_stored_once_though_a_float_node_reads_it_too(convert):
    done = convert(
        f"{HEAD} {{ a = MatMul(x, w) e = Sin(a) y = Gemm(e, w) }}",
        options={"float16": {"keep": "Gemm"}},
    )
    assert in_half(done) == ["MatMul"]
    assert [tensor.data_type for tensor in done.model.graph.initializer] == [TensorProto.FLOAT16]


def test_branches_are_converted_and_keep_their_types(convert):
    done = convert(f"""{HEAD} <float zero = {{0}}> {{
        a = MatMul(x, w) m = ReduceMax<keepdims=0>(x) c = Greater(m, zero)
        y = If(c) <then_branch = t () => (float[N,{WIDTH}] p) {{ p = MatMul(a, v) }},
                   else_branch = e () => (float[N,{WIDTH}] q) {{ q = Softmax(a) }}> }}""")
    weights = [tensor for tensor in done.model.graph.initializer if tensor.dims]
    assert [tensor.data_type for tensor in weights] == [TensorProto.FLOAT16] * 2


def test_a_branch_that_no_sample_takes_stays_in_float_with_the_weights_that_it_reads(convert):
    done = convert(f"""{HEAD} <float limit = {{100}}> {{
        a = MatMul(x, w) m = ReduceMax<keepdims=0>(x) c = Greater(m, limit)
        y = If(c) <then_branch = t () => (float[N,{WIDTH}] p) {{ p = MatMul(a, v) }},
                   else_branch = e () => (float[N,{WIDTH}] q) {{ q = Gemm(a, v) }}> }}""")
    assert done.result.published == "lossy" and in_half(done) == ["MatMul"]
    types = {tensor.name: tensor.data_type for tensor in done.model.graph.initializer}
    assert types["v"] == TensorProto.FLOAT and "w" not in types


def test_a_value_that_would_overflow_inside_a_loop_stays_in_float(convert):
    text = f"""{HEAD} <int64 n = {{2}}> {{
        y = Loop(n, , x) <body = b (int64 i, bool go, float[N,32] h) => (bool on, float[N,32] z) {{
            on = Identity(go) a = MatMul(h, w) s = Mul(a, a) r = Sqrt(s)
            t = LpNormalization(r) z = MatMul(t, v) }}> }}"""
    body = convert(text, 200).model.graph.node[-1].attribute[0].g
    (square,) = (node for node in body.node if node.op_type == "Mul")
    assert [*square.input, *square.output] == ["a", "a", "s"]
    assert "a" not in {node.output[0] for node in body.node if node.op_type == "MatMul"}


def test_an_operator_that_does_not_run_in_float16_alone_stays_in_float(convert):
    done = convert(f"""{HEAD} <int64[1] first = {{0}}, int64[1,1] at = {{0}}> {{
        a = MatMul(x, w) r = Relu(a) row = Gather(a, first)
        s = ScatterND<reduction="add">(r, at, row) y = MatMul(s, v) }}""")
    assert in_half(done) == ["MatMul", "Relu", "Gather", "MatMul"]
    assert "cannot run ScatterND in float16" in warnings(done)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_model_that_draws_noise_is_converted_and_gets_no_seed(convert, weights_only):
    text = f"{HEAD} {{ a = MatMul(x, w) n = RandomNormalLike(a) z = Add(a, n) y = MatMul(z, v) }}"
    done = convert(text, options={"float16": {"weights_only": weights_only}})
    assert done.result.bytes_after < 0.6 * done.result.bytes_before
    assert bool(in_half(done)) != weights_only and b"seed" not in done.model.SerializeToString()


def test_keep_takes_patterns_and_reports_one_that_matches_nothing(convert):
    text = f"{HEAD} {{ [stem] a = MatMul(x, w) [head] y = Gemm(a, v) }}"
    done = convert(text, options={"float16": {"keep": ["st*", "tail"]}})
    assert in_half(done) == ["Gemm"]
    assert warnings(done) == "float16.keep: 'tail' matches nothing"


def test_arithmetic_that_loses_too_much_falls_back_on_weights_only(convert):
    """Rounding a sum near 1000 to float16 destroys the small term that the output is made of.

    onnxruntime on a CPU would not round it, so the accuracy gate alone would accept that.
    """
    done = convert(f"""{HEAD} <float big = {{1000}}> {{
        a = MatMul(x, w) b = Add(a, big) c = Abs(b) d = Sqrt(c) e = Mul(d, d) y = Sub(e, big) }}""")
    assert [gate.passed for gate in done.result.gates] == [True]
    assert not in_half(done) and "only the weights" in warnings(done)
    assert TensorProto.FLOAT16 in {tensor.data_type for tensor in done.model.graph.initializer}


def test_the_float_model_is_published_when_the_gate_refuses_both_tries(convert):
    done = convert(f"{HEAD} {{ y = MatMul(x, w) }}", max_loss=1e-9)
    assert (done.result.published, done.result.verification) == ("exact", "verified")
    assert {tensor.data_type for tensor in done.model.graph.initializer} == {TensorProto.FLOAT}


def test_a_chain_of_ones_own_must_name_the_pass():
    with pytest.raises(ValueError, match="chain"):
        Settings(float16=True, chain=("fold",))
