"""Samples are found by convention, are used, and are never published."""

import numpy as np
import onnx
import pytest

from graphmill.jobs.planning.samples import SampleIndex
from graphmill.jobs.stores import Entry
from graphmill.jobs.worker.attempt import Attempt
from tests.jobs.fleet import WIDTH

MODEL = "ranker/1/model.onnx"
BESIDE = [
    "ranker/1/model.samples/a.npz",
    "ranker/1/model.npz",
    "ranker/1/samples/a.npz",
    "ranker/1/test_data_set_0/input_0.pb",
    "ranker/samples.npz",
    "ranker/test_data_set_0/input_0.pb",
]
BY_NAME = ["ranker/1/model/a.npz", "ranker/1.npz", "ranker/test_data_set_3/input_0.pb"]
WARM_UP = f"""max_batch_size: 8  # so the file holds one row
model_warmup [
  {{ name: "zeros" inputs {{ key: "x" value: {{ data_type: TYPE_FP32 dims: {WIDTH} zero_data: true }} }} }},
  {{ name: "real" batch_size: 4
    inputs: {{ key: "x" value {{ data_type: TYPE_FP32, dims: [ {WIDTH} ], input_data_file: "x.raw" }} }} }}
]"""  # noqa: E501
ROW = np.linspace(0, 1, WIDTH, dtype=np.float32)[None]


@pytest.mark.parametrize(("find", "places"), [("beside", BESIDE), ("by_name", BY_NAME)])
def test_the_nearest_samples_are_taken(find, places):
    others = ["samples/a.npz", "other/1/model.npz", "ranker/1/other.npz"]
    for at in range(len(places) + 1):
        index = SampleIndex("root", dict.fromkeys([*places[at:], *others], Entry(1, "stamp")))
        found = (
            index.beside(MODEL)
            if find == "beside"
            else index.by_name(MODEL, frozenset(["ranker/1/other.onnx"]))
        )
        assert (list(found.stamps) if found else []) == places[at : at + 1]


@pytest.mark.parametrize(
    ("files", "of_a", "of_b"),
    [
        ("samples.txt labels.txt a.txt", "samples.txt", "samples.txt"),
        ("samples.txt samples/1.npz a.samples.csv", "a.samples.csv", "samples/1.npz"),
        ("samples/cats/1.jpg samples/notes.md", "samples/cats/1.jpg", "samples/cats/1.jpg"),
        ("samples/a/1.jpg", "samples/a/1.jpg", ""),
        ("samples/srv/a/1.npz samples/srv/old/a/2.npz", "samples/srv/a/1.npz", ""),
        ("samples/one/a/1.npz samples/two/a/1.npz", "", ""),
    ],
)
def test_raw_and_recorded_samples_go_to_their_own_models(files, of_a, of_b):
    index = SampleIndex(
        "root", dict.fromkeys(files.split(), Entry(1, "")), [".txt", ".csv", ".jpg"]
    )
    models = frozenset(["a.onnx", "b.onnx", "old/a.onnx"])
    found = [index.beside(model, models) for model in ("a.onnx", "b.onnx")]
    assert [" ".join(samples.stamps) if samples else "" for samples in found] == [of_a, of_b]


def test_subfolders_count_unless_they_are_another_models():
    days = ["team/2026/01/a.npz", "team/2026/02/a.npz"]
    index = SampleIndex("root", dict.fromkeys([*days, "team/b/a.npz"], Entry(1, "stamp")))
    models = frozenset(["team/a/model.onnx", "team/b/model.onnx"])
    assert list(index.by_name("team/a/model.onnx", models).stamps) == days


@pytest.fixture
def given(monkeypatch):
    """The arrays in the samples that the engine was last given."""
    arrays, call = [], Attempt._call

    def look_and_call(attempt, **request):
        if "settings" in request:
            paths = request["settings"]["verify"]["inputs"]
            arrays[:] = [np.load(path)["x"] if path.endswith(".npz") else path for path in paths]
        return call(attempt, **request)

    monkeypatch.setattr(Attempt, "_call", look_and_call)
    return arrays


def test_samples_count_by_their_content_and_are_never_published(local, given):
    local.add("m")
    (folder := local.source / "samples").mkdir()
    everything = {"sources": {"path": "source", "companions": "*"}, "verify": True}
    for scale, status in ((1, "done"), (1, "cached"), (2, "cached")):
        with (folder / "a.npz").open("wb") as file:
            np.savez(file, x=scale * ROW)
        assert local.run(**everything) == {"m": status}
        np.testing.assert_array_equal(given, [scale * ROW])
    assert local.run(sources="source/*.onnx", verify=True) == {"m": "cached"}
    assert local.files() == {"m.onnx"}

    (data := local.source / "held-out/m/test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(ROW, "x"), data / "input_0.pb")
    np.savez(local.source / "held-out/other.npz", x=ROW)
    assert local.run(**everything, samples="source/held-out") == {"m": "cached"}
    assert (given, local.files()) == ([str(data)], {"m.onnx"})


def test_tritons_warm_up_files_are_samples(local, given):
    local.add("ranker/1/model")
    local.write("ranker/config.pbtxt", WARM_UP)
    local.write("ranker/warmup/x.raw", "short")
    assert local.run() == {"ranker/1/model": "config"}
    assert "config.pbtxt: warm-up request 2" in local.last.models[0].error
    ROW.tofile(local.source / "ranker/warmup/x.raw")
    assert local.run(verify=True) == {"ranker/1/model": "done"}
    np.testing.assert_array_equal(given, [ROW])
