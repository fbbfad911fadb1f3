"""Editing a model's inputs and outputs on request."""

import numpy as np
import onnx
import pytest

from graphmill.engine import ModelError, Settings, open_session, optimize
from graphmill.engine.testing import parse_model

PADDLE = """g (float[-1,3,?,?] x) => (float[-1,?] y, float[n,c,h,w] z) <int64[1] rest = {-1}> {
    s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) r = Relu(x) y = Reshape(r, t) z = Tanh(r) }"""
TWO_TOWERS = """g (float[N,4] text, float[M,4] image) => (float[N,4] a, float[M,4] b)
    <float[4] w = {1,2,3,4}, float[4] v = {4,3,2,1}> {
    [scale] scaled = Mul(text, w) left, right = Split<axis=1, num_outputs=2>(scaled)
    a = Concat<axis=1>(right, left) shifted = Add(image, v) b = Tanh(shifted) }"""
LISTED = """g (float[N,2] x, float[2] w, float[2] v) => (float[N,2] y)
    <float[2] w = {1,2}, float[2] v = {3,4}> { s = Add(w, v) y = Mul(x, s) }"""
ZIP_MAP = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
    g (float[N,2] x) => (int64[N] label, seq(map(int64, float)) table) {
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints=[0,1],
        coefficients=[1.0,2.0,3.0,-4.0], intercepts=[0.0,1.0], post_transform="SOFTMAX">(x)
    table = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(scores) }"""


def edited(text, **settings):
    done = optimize(parse_model(text), Settings(strict=True, **settings))
    assert done.result.verification == "verified", done.result.verification_reason
    onnx.checker.check_model(done.model, full_check=True)
    return done


def declared(values):
    dims = {value.name: value.type.tensor_type.shape.dim for value in values}
    return {name: [d.dim_param or d.dim_value or None for d in dims[name]] for name in dims}


def operators(done):
    return [node.op_type for node in done.model.graph.node]


def warnings(done):
    return [line for report in done.result.passes for line in report.warnings]


def run(model, **feeds):
    return open_session(model.SerializeToString()).run(None, feeds)


def test_a_fixed_input_makes_the_outputs_static():
    done = edited(PADDLE, input_shapes={"x": (2, 3, 4, 5)})
    assert declared(done.model.graph.input) == {"x": [2, 3, 4, 5]}
    assert declared(done.model.graph.output) == {"y": [2, 60], "z": [2, 3, 4, 5]}
    assert "Shape" not in operators(done)


def test_minus_one_keeps_a_dimension_dynamic_and_other_inputs_stay():
    done = edited(TWO_TOWERS, input_shapes={"text": (-1, 4), "image": (7, -1)})
    assert declared(done.model.graph.input) == {"text": ["N", 4], "image": [7, 4]}


def test_outputs_come_in_the_order_given_and_may_be_inner_values():
    done = edited(TWO_TOWERS, outputs=("shifted", "a", "shifted"))
    assert [*declared(done.model.graph.output).items()] == [("shifted", ["M", 4]), ("a", ["N", 4])]
    assert "Tanh" not in operators(done)


def test_an_input_that_no_kept_output_needs_is_removed_with_its_weights():
    done = edited(TWO_TOWERS, outputs=("b",))
    assert [*declared(done.model.graph.input)] == ["image"]
    assert [tensor.name for tensor in done.model.graph.initializer] == ["v"]
    assert warnings(done) == ["inputs that are no longer needed were removed: text"]
    assert (done.result.nodes_before, done.result.nodes_after) == (5, 2)


def test_a_function_goes_with_its_last_call():
    text = """<ir_version: 10, opset_import: ["": 18, "mine": 1]>
    g (float[N] x) => (float[N] y) { r = Relu(x) y = mine.Twice(r) }
    <domain: "mine", opset_import: ["": 18]> Twice (v) => (u) { u = Add(v, v) }"""
    assert not edited(text, outputs=("r",)).model.functions


def test_zip_map_can_be_dropped():
    done = edited(ZIP_MAP, outputs=("label", "scores"))
    assert operators(done) == ["LinearClassifier"]
    x = np.float32([[1, 0.5]])
    assert run(done.model, x=x)[1].tolist() == [[*run(parse_model(ZIP_MAP), x=x)[1][0].values()]]


def test_a_cut_may_take_one_output_of_a_node_that_stays():
    done = edited(TWO_TOWERS, cut_inputs=("left",), outputs=("a",))
    assert declared(done.model.graph.input) == {"text": ["N", 4], "left": ["N", 2]}
    (a,) = run(done.model, text=np.ones((1, 4), "f"), left=np.float32([[8, 9]]))
    assert a.tolist() == [[3, 4, 8, 9]]


def test_a_cut_input_can_be_given_a_shape_and_can_be_a_weight():
    done = edited(TWO_TOWERS, cut_inputs=("scaled", "v"), input_shapes={"scaled": (3, 4)})
    assert declared(done.model.graph.input) == {"image": ["M", 4], "scaled": [3, 4], "v": [4]}


def test_the_source_supplies_inputs_that_cannot_be_guessed(tmp_path):
    """Only the source knows which sizes `t` may hold."""
    text = """g (float[N,37,11] x) => (float[?,?,?] y) <int64[3] order = {2,0,1}> {
        s = Shape(x) t = Gather(s, order) r = Relu(x) i = Identity(r) y = Reshape(i, t) }"""
    edited(text, cut_inputs=("r", "t"))
    np.savez(tmp_path / "real.npz", x=np.random.default_rng(0).normal(size=(2, 37, 11)))
    done = edited(text, cut_inputs=("r", "t"), verify={"inputs": [str(tmp_path / "real.npz")]})
    assert "sample" not in (done.result.verification_reason or "")


def test_a_wrong_pass_is_still_caught_after_an_edit(tmp_path):
    (tmp_path / "wrong.py").write_text("""
from graphmill.engine import hookimpl, op, rule, variables
(x,) = variables("x")
@hookimpl
def register_passes(registry):
    registry.rules("wrong", [rule("no-tanh", op.Tanh(x), to=lambda b, x: b.Sigmoid(x))], "Wrong.")
""")
    settings = Settings(chain=("wrong",), cut_inputs=("shifted",), outputs=("b",))
    done = optimize(parse_model(TWO_TOWERS), settings, plugins=[tmp_path / "wrong.py"])
    assert [blame.rule for blame in done.result.blamed] == ["no-tanh"]
    assert operators(done) == ["Tanh"]


def test_a_cut_weight_that_was_listed_as_an_input_loses_its_default():
    done = edited(LISTED, cut_inputs=("w",))
    assert [*declared(done.model.graph.input)] == ["x", "w", "v"]
    assert [weight.name for weight in done.model.graph.initializer] == ["v"]


def test_an_output_of_unknown_rank_gets_a_warning():
    text = "g (float[N,M] x) => (float y) { s = Squeeze(x) y = ReduceSum<keepdims=0>(s) }"
    done = optimize(parse_model(text), Settings(outputs=("s",)))
    assert "the rank of output 's' is unknown" in warnings(done)[0]


def test_listed_weights_fold_only_when_frozen_and_a_line_says_so():
    kept, frozen = edited(LISTED), edited(LISTED, freeze_weights=True)
    assert [*declared(kept.model.graph.input)] == ["x", "w", "v"]
    (line,) = warnings(kept)
    assert line.endswith("--freeze-weights would leave 1 nodes instead of 2")
    assert [*declared(frozen.model.graph.input)] == ["x"]
    assert (operators(frozen), warnings(frozen)) == (["Mul"], [])


def test_nothing_is_said_where_freezing_gains_nothing():
    text = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1,2}> { y = Mul(x, w) }"
    assert not warnings(edited(text))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_shapes": {"txt": (1, 4)}}, "unknown input 'txt'; did you mean 'text'"),
        ({"input_shapes": {"text": (1, 5)}}, "only dynamic dimensions can be fixed"),
        ({"input_shapes": {"text": (4,)}}, r"cannot become \[4\]"),
        ({"outputs": ("shifter",)}, "did you mean 'shifted'"),
        ({"outputs": ("scale",)}, "is a node; name its output, 'scaled'"),
        ({"outputs": ("a",), "cut_inputs": ("shifted",)}, "no output depends on 'shifted'"),
    ],
)
def test_an_edit_that_cannot_be_made_fails_the_model(settings, message):
    with pytest.raises(ModelError, match=message):
        optimize(parse_model(TWO_TOWERS), Settings(**settings))


@pytest.mark.slow
def test_a_cut_model_is_measured_beside_the_same_part_of_its_source():
    cost = edited(TWO_TOWERS, cut_inputs=("shifted",), measure=True).result.cost
    assert cost.problem is None and cost.timings


def test_a_value_after_a_local_functions_call_can_be_an_output_or_an_input():
    text = """<ir_version: 9, opset_import: ["": 17, "local": 1]>
        g (float[N,2] x) => (float[N,3] y) <float[2,3] w = {1, 2, 3, 4, 5, 6}> {
            a = local.Squash(x)  h = MatMul(a, w)  y = Relu(h) }
        <domain: "local", opset_import: ["": 17]> Squash (p) => (q) { q = Tanh(p) }"""
    outputs = edited(text, outputs=["h"]).model.graph.output
    assert declared(outputs) == {"h": ["N", 3]}
    assert declared(edited(text, cut_inputs=["h"]).model.graph.input) == {"h": ["N", 3]}
