"""A default result is no worse an input to other tools than its source was.

Small models and a few real ones always run. For a whole corpus, name its folder, which holds
NAME.onnx and NAME.inputs.npz:

    GRAPHMILL_CORPUS=FOLDER pytest -m slow tests/downstream
"""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphmill.engine import Settings, load_plugins, optimize
from graphmill.engine.build.source import open_source
from graphmill.engine.testing import parse_model
from tests.downstream.ocr import ocr_model
from tests.downstream.tools import TOOLS, measure, regressions, run_onnxruntime
from tests.plugins.layout.hub import download

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (find_spec("cv2") and find_spec("openvino")), reason="needs OpenCV 4 and OpenVINO"
    ),
]

CORPUS = sorted(Path(os.environ.get("GRAPHMILL_CORPUS") or os.devnull).glob("*.onnx"))

# Each has a tool that must work on the source, or the case would show nothing. In the text, an
# initializer `NAME_2x3` is drawn at random in that shape; a trailing letter makes a copy of it.
SMALL = {
    "two-unsqueezes": (
        "opencv",
        """g (float[2,3] x) => (float[1,2,1,3] y) <int64[1] zero = {0}, int64[1] two = {2}> {
            r = Relu(x) a = Unsqueeze(r, zero) b = Unsqueeze(a, two) y = Tanh(b) }""",
    ),
    "padded-pool": (
        "opencv",
        """g (float[1,3,8,8] x) => (float[1,3,8,8] y) <int64[8] pads = {0,0,1,1,0,0,1,1}> {
            p = Pad(x, pads) y = AveragePool<kernel_shape=[3,3]>(p) }""",
    ),
    "equal-biases": (
        "quantize_static",
        """g (float[1,4,8,8] x) => (float[1,4,4,4] y) {
            c = Conv(x, w_4x4x3x3, bias_4a) r = Relu(c) y = Conv(r, v_4x4x3x3, bias_4b) }""",
    ),
    "dense-layers": (
        "quantize_4_bit",
        """g (float[2,64] x) => (float[2,64] y) {
            m = MatMul(x, w_64x64) a = Add(m, bias_64) r = Relu(a) y = MatMul(r, v_64x64) }""",
    ),
    "recurrent": (
        "opencv",
        """g (float[5,1,4] x) => (float[5,1,1,3] y) <int64[3] size = {1,1,3}> {
            h = ConstantOfShape<value=float[1]{0}>(size)
            y, end_h, end_c = LSTM<hidden_size=3>(x, w_1x12x4, r_1x12x3, bias_1x24, "", h, h) }""",
    ),
}


def small_model(text):
    model = parse_model(text, opset=13)
    for name in sorted(set(re.findall(r"\b[a-z]+_\d[\dx]*[a-z]?\b", text))):
        stem = name.rstrip("ab")
        shape = [int(size) for size in stem.rpartition("_")[2].split("x")]
        values = np.random.default_rng([*stem.encode()]).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def faults(source, feeds, tools, folder, must_work=()):
    """For each tool that does worse on the result than on `source`, how it does."""
    result = folder / "result.onnx"
    optimize(source, Settings(verify={"enabled": False}), output=result)
    expected, found = run_onnxruntime(source, feeds), {}
    for tool in tools:
        before = measure(tool, source, feeds, expected)
        assert tool not in must_work or regressions(before, "no result"), f"{tool}: {before}"
        after = before if isinstance(before, str) else measure(tool, result, feeds, expected)
        print(f"{source.stem} {tool}: {before} -> {after}")
        if worse := regressions(before, after):
            found[tool] = worse
    return found


def with_fixed_inputs(source, feeds, folder):
    """OpenCV 4 reads hardly any model that has dynamic dimensions."""
    shapes = {name: array.shape for name, array in feeds.items()}
    with open_source(source, Settings(input_shapes=shapes), load_plugins()) as opened:
        return Path(shutil.copytree(opened.reference.parent, folder / "fixed"), source.name)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", SMALL)
def test_small_models(name, tmp_path):
    tool, text = SMALL[name]
    onnx.save(model := small_model(text), source := tmp_path / f"{name}.onnx")
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    assert not faults(source, {"x": noise(*shape)}, TOOLS, tmp_path, must_work=[tool])


def test_a_text_direction_classifier(tmp_path):
    feeds = {"x": noise(16, 3, 48, 192)}  # one pair of scores would make the errors a lottery
    source = with_fixed_inputs(ocr_model("cls"), feeds, tmp_path)
    tools = ["opencv", "openvino", "quantize_static"]
    assert not faults(source, feeds, tools, tmp_path, must_work=tools[:2])


def test_minilm(tmp_path):
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 16))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    tools = ["openvino", "quantize_4_bit", "transformer_optimizer"]
    assert not faults(Path(download("minilm")), feeds, tools, tmp_path, must_work=tools)


@pytest.mark.parametrize("source", CORPUS, ids=lambda path: path.stem)
def test_the_corpus(source, tmp_path):
    feeds = dict(np.load(source.with_suffix(".inputs.npz")))
    found = faults(source, feeds, TOOLS, tmp_path)
    fixed = faults(with_fixed_inputs(source, feeds, tmp_path), feeds, ["opencv"], tmp_path)
    assert (found, fixed) == ({}, {})
