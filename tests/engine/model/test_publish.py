"""What one file's result does to the folder that it is written to."""

import os
import shutil
import stat
import threading

import numpy as np
import onnx
import pytest

from graphmill.engine import ConfigError, Settings, load_plugins
from graphmill.engine.build import optimize_file
from graphmill.engine.model import publish
from graphmill.engine.model.external import data_files
from tests.jobs.fleet import answers, files_in, tiny_model

REGISTRY = load_plugins()
CHUNKS = ["model.onnx_data", "model.onnx_data_1", "model.onnx_data_2"]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(publish, "load_time_s", lambda _: 0)


def write(folder, seed, data=()):
    """A model with one layer's weights in each data file."""
    model = tiny_model(seed, layers=len(data) or 1)
    folder.mkdir(exist_ok=True)
    for name, tensor in zip(data, model.graph.initializer[::2], strict=False):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, name)
        tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def optimize(source, output):
    result = optimize_file(source, output, Settings(), REGISTRY)
    assert result.status == "done", result.error
    return result


def assert_same(one, other):
    np.testing.assert_allclose(answers(one), answers(other), atol=1e-5)


@pytest.mark.parametrize(
    ("data", "name", "expected"),
    [
        (CHUNKS, "model.onnx", CHUNKS),
        (CHUNKS, "fast.onnx", [chunk.replace("model", "fast") for chunk in CHUNKS]),
        (["a.bin", "parts/b.bin"], "model.onnx", ["a.bin", "parts/b.bin"]),
        (["a.bin", "parts/b.bin"], "fast.onnx", ["fast.onnx_data", "fast.onnx_data_1"]),
    ],
)
def test_data_keeps_its_names_and_its_split(tmp_path, data, name, expected):
    output = tmp_path / "out" / name
    for seed in (1, 2):
        optimize(source := write(tmp_path / "in", seed, data), output)
        assert data_files(output) == expected
        assert files_in(output.parent) == {name, *expected}
        assert_same(source, output)


def test_a_reader_that_has_opened_the_old_graph_still_finds_its_data(tmp_path, monkeypatch):
    output, waits = tmp_path / "out/model.onnx", []
    optimize(write(tmp_path / "in", 1, CHUNKS), output)
    old_data = [output.with_name(name).read_bytes() for name in CHUNKS]

    def look(_):
        waits.append([output.with_name(name).read_bytes() for name in CHUNKS] == old_data)
        assert_same(source, output)
        return 0

    monkeypatch.setattr(publish, "load_time_s", look)
    optimize(source := write(tmp_path / "in", 2, CHUNKS), output)
    assert waits == [True, False]


@pytest.mark.parametrize("data", [CHUNKS[:1], ()])
def test_a_backup_of_the_old_result_keeps_its_data(tmp_path, data):
    output = tmp_path / "out/model.onnx"
    optimize(write(tmp_path / "old", 1, CHUNKS[:1]), output)
    backup = shutil.copy(output, output.with_name("model.onnx.bak"))
    optimize(write(tmp_path / "new", 2, data), output)
    assert_same(tmp_path / "old/model.onnx", backup)
    assert_same(tmp_path / "new/model.onnx", output)


def test_a_file_that_merely_has_the_datas_name_is_left(tmp_path):
    (tmp_path / "weights.bin").write_text("theirs")
    optimize(source := write(tmp_path / "in", 1, ["weights.bin"]), tmp_path / "model.onnx")
    assert (tmp_path / "weights.bin").read_text() == "theirs"
    assert_same(source, tmp_path / "model.onnx")


def test_a_new_file_gets_the_sources_mode_and_an_old_one_keeps_its_own(tmp_path):
    (source := write(tmp_path / "in", 1)).chmod(0o600)
    for mode in (0o600, 0o664):
        optimize(source, output := tmp_path / "out.onnx")
        assert stat.S_IMODE(output.stat().st_mode) == mode
        output.chmod(0o664)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.onnx"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_bytes()), daemon=True)
    reader.start()
    optimize(source := write(tmp_path / "in", 1), pipe)
    reader.join(10)
    assert_same(source, read[0])
    with pytest.raises(ConfigError, match="not a regular file"):
        optimize(write(tmp_path / "in", 1, CHUNKS), pipe)
    assert pipe.is_fifo()


def test_only_real_locations_count_as_data(tmp_path):
    model = tiny_model(1)
    onnx.helper.set_model_props(model, {"location": "Oslo"})
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "zeros.onnx").write_bytes(bytes(1 << 20))
    assert data_files(tmp_path / "m.onnx") == data_files(tmp_path / "zeros.onnx") == []


def test_results_under_other_names_share_the_exact_phase(tmp_path):
    source = write(tmp_path / "in", 1, CHUNKS)
    (shared := tmp_path / "shared").mkdir()
    first, second, other = (
        optimize_file(source, tmp_path / name, Settings(math=math), REGISTRY, shared)
        for name, math in (("a.onnx", "safe"), ("b.onnx", "safe"), ("c.onnx", "finite"))
    )
    assert first.passes == second.passes != other.passes  # down to the seconds that they took
    assert second.files == [*(chunk.replace("model", "b") for chunk in CHUNKS), "b.onnx"]
    assert_same(source, tmp_path / "b.onnx")
