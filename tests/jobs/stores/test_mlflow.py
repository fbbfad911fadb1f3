"""MLflow's registry, on a real server."""

import os
import shutil
import uuid

import numpy as np
import onnx
import pytest

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cost, Result, Timing
from graphmill.jobs import run, stores
from graphmill.jobs.stores import open_output, open_source, open_store
from tests.jobs.fleet import WIDTH, answers, tiny_model
from tests.jobs.stores.servers import mlflow_server

pytestmark = pytest.mark.slow
X = np.linspace(-1, 1, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    mlflow = pytest.importorskip("mlflow")
    folder = tmp_path_factory.mktemp("mlflow")
    with mlflow_server(folder) as port, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        yield mlflow
    stores._open.cache_clear()


@pytest.fixture
def client(mlflow):
    return mlflow.MlflowClient()


@pytest.fixture
def name():
    return f"it's #{uuid.uuid4().hex[:6]}"


def log(mlflow, name, seed, **options):
    """Register a version as MLflow's users do."""
    with mlflow.start_run():
        mlflow.onnx.log_model(
            tiny_model(seed), name="m", registered_model_name=name, pip_requirements=[], **options
        )


def version_in(address):
    """The number of the version that an address stands for, or None."""
    entries = open_source(address).list().values()
    return next((int(entry.stamp.partition("-")[0]) for entry in entries), None)


def register_copy(source, output, tmp_path):
    store = open_source(source)
    files = {file: store.fetch(file, tmp_path) for file in store.list()}
    (model,) = [file for file in files if file.endswith(".onnx")]
    open_output(output).register(model, files, Result(source=store.locate(model), status="done"))


def test_versions_are_chosen_by_name_alias_number_or_tag_and_never_ours(
    mlflow, client, name, tmp_path
):
    for seed in (1, 2, 3):
        log(mlflow, name, seed)
    client.set_registered_model_alias(name, "live", "1")
    client.set_model_version_tag(name, "2", "serving", "cpu")
    register_copy(f"mlflow://{name}@live", "mlflow-output://x", tmp_path)
    client.set_model_version_tag(name, "4", "serving", "cpu")
    expected = {"": 3, "@live": 1, "@2": 2, "@serving=cpu": 2, "@4": None, "@none": None}
    assert {end: version_in(f"mlflow://{name}{end}") for end in expected} == expected
    assert (version_in("mlflow://@live"), version_in("mlflow://@serving=cpu")) == (1, 2)
    assert version_in("mlflow://nobody@live") is None
    assert client.get_registered_model(name).aliases.keys() == {"live"}

    client.set_registered_model_alias(name, "live", "4")
    assert version_in(f"mlflow://{name}@live") == 1
    entry = open_source("mlflow://@live").list()[f"{name}/model.onnx"]
    assert open_source(f"mlflow://@live/{name}").stat("model.onnx") == entry


def test_a_registered_model_comes_back_as_a_version_that_mlflow_runs(
    mlflow, client, fleet, local_executor
):
    def outcome():
        (model,) = run(job).models
        assert not model.error
        return model.status, len(client.search_model_versions("name = 'ranker'"))

    def predicted(selector):
        return mlflow.pyfunc.load_model(f"models:/ranker{selector}").predict({"x": X})["y0"]

    signature = mlflow.models.ModelSignature(
        mlflow.types.Schema([mlflow.types.TensorSpec(X.dtype, (-1, WIDTH), "x")])
    )
    log(mlflow, "ranker", 1, signature=signature)
    client.set_registered_model_alias("ranker", "champion", "1")
    state = fleet.folder / "state"
    job = fleet.job_file(
        sources="mlflow://@champion",
        output="mlflow-output://cpu@optimized",
        state=str(state),
        chain=["fold", "inplace"],
        options={"inplace": {"dims": {"N": 1}}},
        report=str(fleet.folder / "report.html"),
    )
    assert outcome() == ("done", 2)
    np.testing.assert_allclose(predicted("@optimized"), predicted("@champion"), atol=1e-6)
    assert len(mlflow.onnx.load_model("models:/ranker/2").graph.node) == 3
    assert mlflow.models.get_model_info("models:/ranker/2").signature == signature
    wanted = {"source_version": "1", "verdict": "verified", "nodes_before": "4", "nodes_after": "3"}
    tags = client.get_model_version("ranker", "2").tags
    assert {key: tags[f"graphmill.{key}"] for key in wanted} == wanted
    assert client.get_registered_model("ranker").aliases == {"champion": "1", "optimized": "2"}
    assert (fleet.folder / "report.html").exists()

    assert outcome() == ("cached", 2)
    client.set_registered_model_alias("ranker", "champion", "2")
    assert outcome() == ("cached", 2)
    shutil.rmtree(state)
    assert outcome() == ("done", 2)

    log(mlflow, "ranker", 2)
    client.set_registered_model_alias("ranker", "champion", "3")
    assert outcome() == ("done", 4)
    np.testing.assert_allclose(predicted("@optimized"), predicted("/3"), atol=1e-6)

    run(fleet.job_file(sources="mlflow://ranker", chain="fold"))
    from_folder = mlflow.pyfunc.load_model(fleet.output / "ranker").predict({"x": X})["y0"]
    assert (fleet.output / "ranker/python_env.yaml").exists()  # `mlflow models serve` needs it
    np.testing.assert_allclose(from_folder, predicted("/3"), atol=1e-6)


def test_other_kinds_of_model_are_passed_over(mlflow, client, name):
    with mlflow.start_run() as run:
        mlflow.log_text("weights", "m/model.pkl")
    client.create_registered_model(name)
    client.create_model_version(name, f"{run.info.artifact_uri}/m", run.info.run_id)
    assert open_source("mlflow://@latest").list(name) == {}


def test_a_model_from_a_folder_is_registered_once_and_loads(mlflow, client, tmp_path):
    onnx.save(tiny_model(1), tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    (tmp_path / "labels.txt").write_text("cat")
    files = {f"team/{file}": tmp_path / file for file in ("a.onnx", "a.data")}
    files["labels.txt"] = tmp_path / "labels.txt"
    timing = Timing(workload="sample", before_s=3, after_s=2, speedup_low=1.4, speedup_high=1.6)
    result = Result(source="/m/a.onnx", status="done", cost=Cost(timings=[timing]))
    for output in ("mlflow-output://cpu", "mlflow-output://cpu@fast"):
        open_output(output).register("team/a.onnx", files, result)
    (version,) = client.search_model_versions("name = 'team.a'")
    assert version.tags["graphmill.speedup"] == "1.50"
    assert open_output(output).list("team") == {
        "team/a.onnx": open_output(output).stat("team/a.onnx")
    }
    assert open_output("mlflow-output://gpu").list() == {}
    loaded = mlflow.pyfunc.load_model("models:/team.a@fast")
    np.testing.assert_array_equal(loaded.predict({"x": X})["y0"], answers(tmp_path / "a.onnx"))


@pytest.mark.parametrize(
    ("opener", "address", "message"),
    [
        (open_source, "mlflow://", "expected mlflow://NAME"),
        (open_source, "mlflow-output://cpu", "can only be an output"),
        (open_output, "mlflow://ranker", "can only be a source"),
        (open_output, "mlflow-output://cpu/folder", "expected mlflow-output://LABEL"),
        (open_output, "mlflow-output://cpu@latest", "reserves the alias"),
        (open_store, "mlflow-output://cpu.graphmill", "give `state`"),
    ],
)
def test_wrong_addresses_are_explained(mlflow, opener, address, message):
    with pytest.raises(ConfigError, match=message):
        opener(address)
