"""MLflow's registry, on a real server."""

import shutil
import uuid
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cost, Result, Timing
from graphmill.jobs import run, stores
from graphmill.jobs.stores import open_output, open_source, open_store
from tests.jobs.fleet import WIDTH, answers, files_in, tiny_model
from tests.jobs.mirror.site import seed_of
from tests.jobs.stores.servers import mlflow_server, proxy_to

pytestmark = pytest.mark.slow
X = np.linspace(-1, 1, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)


@pytest.fixture(scope="module")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(scope="module")
def proxy(server_folder):
    with mlflow_server(server_folder) as port, proxy_to(port) as proxy:
        yield proxy


@pytest.fixture
def mlflow(proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    stores._open.cache_clear()
    yield pytest.importorskip("mlflow")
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
        options = {"name": "m", "registered_model_name": name, "pip_requirements": []} | options
        return mlflow.onnx.log_model(tiny_model(seed), **options)


def night(fleet, prune=False, force=False, **keys):
    """Run a job in a process that has seen nothing yet, and give each model's cause or status."""
    stores._open.cache_clear()
    job = fleet.job_file(**{"chain": "fold", "state": str(fleet.folder / "state"), **keys})
    return {m.name: m.cause or m.status for m in run(job, prune=prune, force=force).models}


def registered(client, name):
    """How many versions a model has, and the one with the alias `fast`."""
    versions = client.search_model_versions(f"name = '{name}'")
    return len(versions), int(client.get_registered_model(name).aliases["fast"])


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


@pytest.mark.parametrize("fault", ["empty", "unlisted", "unread"])
def test_a_version_that_cannot_be_read_fails_and_is_not_pruned(
    mlflow, client, proxy, server_folder, fleet, local_executor, fault
):
    good, bad = f"good-{fault}", f"bad-{fault}"
    for model in (good, bad):
        logged = log(mlflow, model, 1)
        client.set_registered_model_alias(model, fault, "1")
    night(fleet, sources=f"mlflow://@{fault}")
    served = files_in(fleet.output)
    assert {f"{bad}/model.onnx", f"{bad}/MLmodel"} <= served

    if fault == "empty":
        shutil.rmtree(next(server_folder.glob(f"artifacts/*/models/{logged.model_id}")))
    else:
        file = "/artifacts/requirements.txt" if fault == "unread" else ""
        proxy.fail("GET", 503, containing=logged.model_id + file, times=100)
    outcome = night(fleet, prune=True, sources=f"mlflow://@{fault}")
    assert outcome == {f"{good}/model.onnx": "cached", f"{bad}/model.onnx": "io"}
    assert files_in(fleet.output) == served
    client.delete_registered_model(bad)


def test_a_redo_adds_no_twin_and_leaves_an_alias_that_was_moved_back(
    mlflow, client, fleet, local_executor
):
    def after(champion, **options):
        client.set_registered_model_alias("redone", "live", str(champion))
        outcome = night(fleet, sources="mlflow://redone@live", output=output, **options)
        assert outcome == {"redone/model.onnx": "done"}
        return registered(client, "redone")

    output = "mlflow-output://cpu@fast"
    for seed in (1, 2, 3):
        log(mlflow, "redone", seed)
    assert (after(1), after(2)) == ((4, 4), (5, 5))
    client.set_registered_model_alias("redone", "fast", "4")
    assert after(2, force=True) == (5, 4)
    shutil.rmtree(fleet.folder / "state")
    assert after(2) == (5, 4)
    assert after(2, opset=19) == (6, 4)  # another result of the source that was turned down
    assert after(3) == (7, 7)
    assert after(1) == (7, 4)
    served = open_output(output).fetch("redone/model.onnx", fleet.desk)
    assert seed_of(served) == 1


def test_an_alias_that_was_moved_back_before_an_upgrade_stays(
    mlflow, client, fleet, local_executor
):
    job = {"output": "mlflow-output://cpu@fast"}
    for seed in (1, 2):
        fleet.add("upgraded", seed=seed)
        night(fleet, **job)
    client.delete_registered_model_tag("upgraded", "graphmill.alias.fast")
    client.delete_model_version_tag("upgraded", "2", "graphmill.source_digest")
    client.set_registered_model_alias("upgraded", "fast", "1")
    night(fleet, force=True, **job)
    assert registered(client, "upgraded") == (2, 1)
    fleet.add("upgraded", seed=3)
    night(fleet, **job)
    assert registered(client, "upgraded") == (3, 3)


def test_a_lost_answer_or_other_timings_add_no_twin(mlflow, client, proxy, tmp_path):
    onnx.save(tiny_model(1), tmp_path / "once.onnx")
    files = {name: tmp_path / name for name in ("once.onnx", "once.quantize.json")}
    result = Result(source="/m/once.onnx", status="done")
    output = open_output("mlflow-output://cpu@fast")
    files["once.quantize.json"].write_text("1.01")
    proxy.fail("POST", "reset after", containing="model-versions/create")
    with pytest.raises(OSError, match="Connection"):
        output.register("once.onnx", files, result)
    files["once.quantize.json"].write_text("0.99")
    output.register("once.onnx", files, result)
    assert registered(client, "once") == (1, 1)


def test_no_request_is_registered(mlflow, client, fleet, local_executor, tmp_path):
    request = np.full((2, WIDTH), 0.7654321, np.float32)
    folder = fleet.source / "private"
    mlflow.onnx.save_model(tiny_model(1), folder, input_example={"x": request}, pip_requirements=[])
    fleet.add("private/model", fault="wrong")
    (folder / "samples").mkdir()
    np.savez(folder / "samples/1.npz", x=request)
    for file in ("model.samples.json", "user_tokens.json", "requests.log"):
        fleet.write(f"private/{file}", str(request.tolist()))
    outcome = night(fleet, output="mlflow-output://cpu", chain=["faulty", "fold"])
    assert outcome == {"private/model.onnx": "done"}
    version = Path(
        mlflow.artifacts.download_artifacts("models:/private/1", dst_path=tmp_path / "v")
    )
    environment = {"conda.yaml", "python_env.yaml", "requirements.txt", "registered_model_meta"}
    assert files_in(version) - environment == {"MLmodel", "model.onnx"}
    assert mlflow.pyfunc.load_model(version).predict({"x": X})["y0"].shape == X.shape


def test_the_signature_follows_an_edit(mlflow, fleet, local_executor):
    signature = mlflow.models.infer_signature({"x": X}, {"y0": X})
    log(mlflow, "edited", 1, signature=signature)
    edits = {"sources": "mlflow://edited", "cut_inputs": "a0", "outputs": "y0,a0"}
    assert night(fleet, **edits) == {"edited/model.onnx": "config"}  # a folder gets only copies
    output = "mlflow-output://cpu@fast"
    fleet.folder.joinpath("state").rename(fleet.folder / "earlier")
    assert night(fleet, **edits, output=output) == {"edited/model.onnx": "done"}
    loaded = mlflow.pyfunc.load_model("models:/edited@fast")
    np.testing.assert_allclose(loaded.predict({"a0": X})["y0"], np.tanh(X), atol=1e-6)
    assert loaded.metadata.get_output_schema().input_names() == ["y0", "a0"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_database", [False, True])
def test_aliases_and_stages_are_found(mlflow, fleet, local_executor, monkeypatch, is_database):
    if is_database:
        pytest.importorskip("alembic")
        monkeypatch.chdir(fleet.folder)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{fleet.folder}/mlflow.db")
    client = mlflow.MlflowClient()
    for seed in (1, 2, 3):
        log(mlflow, "staged", seed)
    client.set_registered_model_alias("staged", "live", "1")
    client.transition_model_version_stage("staged", "2", "Production")
    assert [version_in(f"mlflow://staged@{end}") for end in ("live", "Production")] == [1, 2]

    job = {"sources": "mlflow://staged@Production", "output": "mlflow-output://cpu@fast"}
    assert night(fleet, **job) == {"staged/model.onnx": "done"}
    client.transition_model_version_stage("staged", "4", "Production")
    assert night(fleet, **job) == {"staged/model.onnx": "cached"}
    assert len(mlflow.onnx.load_model("models:/staged@fast").graph.node) == 3
    for address, message in {
        "staged@Staging": "no version has the alias, stage, number or tag Staging",
        "staged/Production": "as in mlflow://staged@Production",
        "stage": "the registry has no version of stage",
    }.items():
        with pytest.raises(ConfigError, match=message):
            night(fleet, sources=f"mlflow://{address}")


def test_a_deleted_experiment_stays_deleted(mlflow, client, server_folder, fleet, local_executor):
    fleet.add("orphan")
    night(fleet, output="mlflow-output://cpu@fast")
    first = client.get_run(client.get_model_version("orphan", "1").run_id).info
    client.delete_experiment(first.experiment_id)
    shutil.rmtree(server_folder / "artifacts" / first.experiment_id / first.run_id)  # as gc does
    assert night(fleet, force=True, output="mlflow-output://cpu@fast") == {"orphan.onnx": "done"}
    assert registered(client, "orphan") == (2, 2)
    assert client.get_experiment(first.experiment_id).lifecycle_stage == "deleted"
    assert len(mlflow.onnx.load_model("models:/orphan@fast").graph.node) == 3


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
