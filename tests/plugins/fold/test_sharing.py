import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from graphmill.engine import Settings, optimize
from graphmill.engine.testing import parse_model, run_passes
from graphmill.plugins.fold.contrib import FACTS

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(300, 80)).astype(np.float32)
CONTRIB = '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>'


def optimized(model, **settings):
    done = optimize(model, Settings(strict=True, **settings))
    assert done.result.verification == "verified"
    onnx.checker.check_model(done.model, full_check=True)
    return done.model, done.result.bytes_after


def tied(head):
    model = parse_model(
        "g (int64[N] ids) => (float[N,300] y) { e = Gather(table, ids) h = Tanh(e) y = MatMul(h, head) }"
    )
    model.graph.initializer.extend([from_array(TABLE, "table"), from_array(head, "head")])
    return model


@pytest.mark.parametrize(("target", "kept"), [("standard", "head"), ("onnxruntime", "table")])
def test_a_tied_embedding_is_stored_once(target, kept):
    model, size = optimized(tied(TABLE.T), target=target)
    assert [tensor.name for tensor in model.graph.initializer] == [kept]
    assert size < 1.02 * TABLE.nbytes
    assert not run_passes(model, target=target)[1]


def test_an_output_layer_that_differs_in_one_number_is_kept():
    head = TABLE.T.copy()
    head[-1, -1] = np.nextafter(head[-1, -1], 9)
    assert len(run_passes(tied(head))[0].graph.initializer) == 2


def merged(operator, weights, shape="N,300"):
    model = parse_model(f"""g (float[{shape}] x, bool cached) => (float[{",".join("?" * len(shape.split(",")))}] y) {{
        y = If(cached) <then_branch = a () => (p) {{ m = {operator}(x, w) p = Relu(m) }},
                        else_branch = b () => (q) {{ n = {operator}(x, w) q = Tanh(n) }}> }}""")  # fmt: skip
    for branch, weight in zip(model.graph.node[0].attribute, weights, strict=True):
        branch.g.initializer.append(from_array(weight, "w"))
    return model


def test_equal_weights_of_two_branches_are_stored_once():
    model, size = optimized(merged("MatMul", [TABLE, TABLE]))
    assert len(model.graph.initializer) == 1 and size < 1.02 * TABLE.nbytes


def test_branches_keep_weights_that_differ_or_that_a_convolution_reads():
    other, kernel = TABLE.copy(), TABLE.reshape(30, 10, 8, 10)
    other[150, 0] += 1
    for model in (merged("MatMul", [TABLE, other]), merged("Conv", [kernel] * 2, "N,10,9,11")):
        assert "share-branch-weights" not in run_passes(model)[1]


@pytest.mark.parametrize(("operator", "nodes"), [("FastGelu", 2), ("SampleOp", 3)])
def test_only_contrib_operators_known_to_be_pure_are_merged(operator, nodes):
    body = f"a = com.microsoft.{operator}(x) b = com.microsoft.{operator}(x) y = Add(a, b)"
    model = parse_model(f"{CONTRIB} g (float[N] x) => (float[N] y) {{ {body} }}")
    assert len(run_passes(model)[0].graph.node) == nodes


def test_the_pure_operators_exist():
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    assert set(FACTS) <= {f"{schema.domain}.{schema.name}" for schema in get_all_operator_schema()}


def test_shapes_are_known_past_matmul_bnb4():
    model = parse_model(f"""{CONTRIB} g (float[2,16] x, uint8[32] w, float[4] scales) => (int64[2] y) {{
        m = com.microsoft.MatMulBnb4<K=16, N=4, block_size=16, quant_type=1>(x, w, scales) y = Shape(m) }}""")
    (constant,) = run_passes(model)[0].graph.node
    assert onnx.numpy_helper.to_array(constant.attribute[0].t).tolist() == [2, 4]
