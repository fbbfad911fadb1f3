import json

import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine.testing import parse_model
from graphmill.jobs import load_job
from graphmill.jobs.cli import main

MODEL = """g (float[?,?] "in:0", float[2] w) => (float[?,?] y) <float[2] w = {1,2}> {
    a = Relu("in:0") b = Mul(a, w) y = Tanh(b) }"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_model(MODEL), "m.onnx")


def graphmill(*arguments):
    return CliRunner().invoke(main, arguments)


def test_the_flags_edit_the_model_and_verify_takes_them_too():
    edits = ["--input-shape", "in:0:[3, 2]", "--cut-inputs=a", "--outputs=b", "--freeze-weights"]
    assert graphmill("optimize", "m.onnx", "-o", "o.onnx", *edits).exit_code == 0
    (shown,) = json.loads(graphmill("inspect", "o.onnx", "--json").stdout)["models"]
    assert (shown["inputs"], shown["outputs"]) == ({"a": "float[3, 2]"}, {"b": "float[3, 2]"})
    assert graphmill("verify", "m.onnx", "o.onnx", *edits).stdout.startswith("verified")
    assert graphmill("verify", "m.onnx", "o.onnx").exit_code == 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--input-shape", "1,3"],
        ["--input-shape", "x:1x3"],
        ["--input-shape", "x:1,,3"],
        ["--input-shape", "x:-2"],
        ["--input-shape", f"x:{2**63}"],
        ["--input-shape", "x:1", "--input-shape", "x:2"],
        ["--outputs", ""],
    ],
)
def test_a_malformed_flag_is_refused(flags):
    assert graphmill("optimize", "m.onnx", "-o", "o.onnx", *flags).exit_code == 2


@pytest.mark.parametrize("flags", ["--outputs a b", "--input-shape in:0:3,2 w:2"])
def test_a_list_with_spaces_is_told_to_repeat_the_flag(flags):
    done = graphmill("optimize", "m.onnx", "-o", "o.onnx", *flags.split())
    assert done.exit_code == 2
    assert "repeat that flag" in done.stderr


def test_job_keys_may_be_lists_or_text(tmp_path):
    (tmp_path / "job.yaml").write_text("""
sources: m.onnx
output: out
input_shapes:
  x: [1, 3]
  z: 2, 4
outputs: a, b
cut_inputs: [c]
freeze_weights: true
""")
    settings = load_job(tmp_path / "job.yaml").settings()
    assert settings.input_shapes == {"x": (1, 3), "z": (2, 4)}
    assert (settings.outputs, settings.cut_inputs) == (("a", "b"), ("c",))
    assert settings.freeze_weights
