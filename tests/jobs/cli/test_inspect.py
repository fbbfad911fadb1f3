import json

import numpy as np
import onnx
from click.testing import CliRunner

from graphmill.jobs.cli import main


def inspect(*arguments):
    return CliRunner().invoke(main, ["inspect", *map(str, arguments)])


def test_json_counts_weights_and_external_data(fleet):
    path = fleet.add("a", layers=2, data="a.data")
    (model,) = json.loads(inspect(path, "--json").stdout)["models"]
    assert model["operators"] == {"MatMul": 2, "Identity": 2, "Add": 2, "Tanh": 2}
    assert model["weight_bytes"] == {"float": 2 * 4 * (32 * 32 + 32)}
    assert (model["inputs"], model["external_data"]) == ({"x": "float[N, 32]"}, ["a.data"])
    assert model["size_bytes"] == sum(file.stat().st_size for file in fleet.source.iterdir())


def test_two_models_stand_side_by_side(fleet):
    output = inspect(fleet.add("a", layers=3), fleet.add("b")).stdout
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert {"nodes 12 4 -8", "Tanh 3 1 -2", "y2 float[N, 32] - differs"} <= set(rows)


def test_subgraphs_count_and_names_do_not_steer_the_terminal(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g (bool c, seq(float[2]) s) => (float y) {
        y = If(c) <then_branch = a () => (float p) { p = Constant<value = float {1}>() },
                   else_branch = b () => (float q) { q = RandomNormal<shape = [1]>() }>
    }""")
    model.producer_name = "[red]\x1b[2J"
    onnx.save(model, path := tmp_path / "a.onnx")
    rows = [" ".join(line.split()) for line in inspect(path).stdout.splitlines()]
    assert {"subgraphs 2", "RandomNormal 1", "weights 1", "producer [red]\\x1b[2J"} <= set(rows)


def test_a_file_that_is_no_model_is_named(tmp_path):
    (path := tmp_path / "a.onnx").write_text("<html>")
    result = inspect(path)
    assert result.exit_code == 1
    assert "a.onnx: not an ONNX model" in result.output


def test_a_zip_maps_type_is_told_in_words(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["ai.onnx.ml": 1]>
    g (float[N, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
    }""")
    onnx.save(model, path := tmp_path / "a.onnx")
    assert "sequence of map from int64 to float" in inspect(path).stdout


def test_a_profile_shows_the_time_by_operator(fleet, tmp_path):
    np.savez(tmp_path / "s.npz", x=np.ones((64, 32), np.float32))
    words = fleet.add("a"), "--profile", "--inputs", tmp_path / "s.npz"
    (model,) = json.loads(inspect(*words, "--json").stdout)["models"]
    found = model["profiles"]["sample"]
    assert found["inputs"] == {"x": [64, 32]} and found["matrix_share"] > 0
    assert "Identity" not in found["by_operator"]  # the runtime has removed it
    assert "in matrix products" in inspect(*words, fleet.add("b", layers=2)).stdout


def test_a_profile_is_not_taken_on_other_inputs_than_those_given(fleet, tmp_path):
    np.savez(tmp_path / "s.npz", z=np.ones(3))
    outcome = inspect(fleet.add("a"), "--profile", "--inputs", tmp_path / "s.npz")
    assert outcome.exit_code and "runs on none of the samples" in outcome.output
