"""A pipeline is built by one worker, and goes out whole or not at all."""

from itertools import product

import numpy as np
import pytest

from graphmill.engine.pipeline.parts import ENCODER, MERGED, PARTS
from graphmill.jobs.worker.attempt import Attempt
from graphmill.jobs.worker.isolation import AttemptFailed
from tests.engine.pipeline.models import NOISE, write_pipeline

pytestmark = pytest.mark.slow
BOTH = (ENCODER, MERGED)


@pytest.fixture
def run(local):
    (local.fleet.folder / "noise.py").write_text(NOISE)
    write_pipeline(local.source, BOTH)
    write_requests(local, 64)

    def run(*patterns, **keys):
        return local.run(*patterns, chain=["noise"], plugins=["noise.py"], **keys)

    return run


def write_requests(site, count):
    """Arrays come before the text beside them, and spare each worker loading a tokenizer."""
    np.savez(site.source / "samples.npz", input_ids=[*product(range(5, 9), repeat=3)][:count])


def each(status, parts=BOTH):
    return dict.fromkeys(parts, status)


def test_it_is_built_and_built_again_as_a_whole(local, run):
    write_pipeline(local.source)
    assert run() == each("done", PARTS)
    assert len({model.pipeline.id for model in local.last.models}) == 1
    assert "samples.txt" not in local.files() and run() == each("cached", PARTS)
    (local.source / f"{MERGED}.onnx").touch()
    assert run() == each("cached", PARTS)
    local.store.delete(f"{MERGED}.onnx")
    assert "derived by running its pipeline" in local.cli("run", "--dry-run")
    assert run(f"{ENCODER}.onnx") == each("done", PARTS)
    write_pipeline(local.source, [MERGED], seed=1)
    assert run() == each("done", PARTS)


def test_new_samples_keep_what_holds_on_them(local, run):
    run()
    before = local.contents()
    for count in (48, 4):
        write_requests(local, count)
        assert run() == each("cached") and local.contents() == before
    assert all("runs only 4" in model.unchecked for model in local.last.models)
    assert run(force=True) == each("cached") and local.contents() == before
    for name in ("samples.npz", "samples.txt"):
        (local.source / name).unlink()
    local.cli("run", "--dry-run")
    assert run() == each("cached") and local.contents() == before
    write_requests(local, 64)
    assert run() == each("cached") and not any(model.unchecked for model in local.last.models)


def test_drift_builds_it_again_and_raises_the_alarm(local, run, monkeypatch):
    run()
    call = Attempt._call

    def refuse_or_call(attempt, **request):
        is_recheck = request["call"] == "recheck_pipeline"
        return (False, "planted") if is_recheck else call(attempt, **request)

    monkeypatch.setattr(Attempt, "_call", refuse_or_call)
    write_requests(local, 48)
    assert run() == each("done")
    assert [model.drift for model in local.last.models] == ["planted"] * 2


def test_new_samples_register_no_new_versions(local, run, monkeypatch):
    pytest.importorskip("alembic")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(local.fleet.folder)  # MLflow keeps the artifacts there
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{local.fleet.folder}/mlflow.db")
    keys = {"output": "mlflow-output://pipeline", "state": "state"}
    assert run(**keys) == each("done")
    write_requests(local, 48)
    assert run(**keys) == each("cached") and not any(m.unchecked for m in local.last.models)


def test_a_crash_is_retried_as_a_whole_and_a_failure_publishes_nothing(local, run, monkeypatch):
    call, causes = Attempt._call, ["verification", None, "crash"]

    def fail_or_call(attempt, **request):
        if request["call"] == "optimize_pipeline" and (cause := causes.pop()):
            raise AttemptFailed(cause, "planted")
        return call(attempt, **request)

    monkeypatch.setattr(Attempt, "_call", fail_or_call)
    assert run() == each("done")
    before = local.contents()
    write_pipeline(local.source, BOTH, seed=1)
    assert run() == each("verification") and local.contents() == before and not causes


def test_files_that_were_not_judged_together_stay_back(local, run, monkeypatch):
    deliver = Attempt._deliver

    def from_another_build(attempt, result, paths):
        if result.files[-1].startswith(ENCODER):
            result.pipeline = result.pipeline.model_copy(update={"id": "another"})
        return deliver(attempt, result, paths)

    with monkeypatch.context() as patch:
        patch.setattr(Attempt, "_deliver", from_another_build)
        assert run() == each("held_back") and not local.files()
    assert run() == each("done")
