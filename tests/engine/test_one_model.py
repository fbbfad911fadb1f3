import json

import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

from graphmill.engine import ConfigError, ModelError, Settings, one_model, optimize
from graphmill.jobs.cli import main
from tests.manual import furnish


@pytest.fixture
def source(tmp_path):
    furnish(tmp_path)
    return tmp_path / "model.onnx"


def figures(result):
    """Less what depends on the clock and on where the files are."""
    passes = [{**report, "seconds": 0} for report in result["passes"]]
    varying = dict.fromkeys(["seconds", "cpu_seconds", "source", "output", "files"])
    return {**result, **varying, "passes": passes}


def test_every_kind_of_model_gives_what_the_command_line_does(source, tmp_path):
    flags = ["--chain=fold,patterns,inplace", "--dim=batch=2", "--json"]
    printed = CliRunner().invoke(
        main, ["optimize", str(source), f"-o{tmp_path}/cli/m.onnx", *flags]
    )
    (expected,) = json.loads(printed.stdout)["models"]
    content = (tmp_path / "cli/m.onnx").read_bytes()
    settings = Settings(chain=["fold", "patterns", "inplace"], dims={"batch": 2})

    written = optimize(str(source), settings, output=tmp_path / "call/m.onnx")
    assert written.model.read_bytes() == content and written.result.files == expected["files"]
    assert expected["verification"] == "verified" and expected["nodes_after"] == 4

    for model in (source, proto := onnx.load(source)):
        done = optimize(model, settings)
        assert done.model == onnx.load_from_string(content)
        assert figures(done.result.model_dump(mode="json")) == figures(expected)
        assert done.emitted[".memory.csv"] == (tmp_path / "cli/m.memory.csv").read_bytes()
    assert proto == onnx.load(source)

    model = ir.load(source)
    before = ir.to_proto(model)
    lean = optimize(model, settings).model
    assert [node.op_type for node in lean.graph] == ["MatMul", "Add", "Relu", "MatMul"]
    assert ir.to_proto(model) == before


def test_external_weights_come_back_in_memory(source, tmp_path):
    expected, split = optimize(source).model, tmp_path / "split.onnx"
    onnx.save(onnx.load(source), split, save_as_external_data=True, location="split.data")
    for done in (optimize(split), optimize(ir.load(split))):
        proto = done.model if isinstance(done.model, onnx.ModelProto) else ir.to_proto(done.model)
        weights = [{t.raw_data for t in model.graph.initializer} for model in (proto, expected)]
        assert weights[0] == weights[1] and not done.emitted
    with pytest.raises(ModelError, match="external data is not loaded"):
        optimize(onnx.load(split, load_external_data=False))


def test_a_proto_too_large_for_one_message_takes_another_way(source, monkeypatch):
    monkeypatch.setattr(one_model, "MAX_FILE_BYTES", 100)
    proto = onnx.load(source)
    assert optimize(proto).result.verification == "verified"
    assert proto == onnx.load(source)


def test_faults_raise_and_write_nothing(source, tmp_path):
    with pytest.raises(ModelError, match=r"^the model: (?!.*source\.onnx)"):
        optimize(onnx.ModelProto(ir_version=10), output=tmp_path / "out.onnx")
    with pytest.raises(ModelError, match=r"absent\.onnx"):
        optimize(tmp_path / "absent.onnx")
    with pytest.raises(ConfigError, match="did you mean 'fold'"):
        optimize(source, Settings(chain=["fodl"]))
    with pytest.raises(TypeError, match="output="):
        optimize(source, "out.onnx")
    assert not (tmp_path / "out.onnx").exists()
