"""Samples change every night, and what is served changes only when it must."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphmill.jobs.report.totals import totals_of
from graphmill.jobs.state.queue import Queue, _file, _series_of
from graphmill.jobs.worker.attempt import Attempt
from tests.jobs.fleet import WIDTH
from tests.jobs.mirror.nights import Nights

SCRIPTED_CLOCK = """
from graphmill.engine.testing.scripted import scripted_target

register_targets = scripted_target(lambda model, feeds: 1e-7 * model.ByteSize()).register_targets
"""


@pytest.fixture
def nights(local):
    nights = Nights(local)
    nights.deploy(seed=1)
    nights.record(day=0)
    assert nights.run() == "done" and nights.is_lossy, nights.result.verification_reason
    return nights


def test_new_samples_are_judged_and_only_drift_builds_again(nights):
    served = nights.model.read_bytes()
    nights.record(day=1, count=1)
    nights.record(day=2, count=2, at=1000)
    assert (nights.run(), nights.result.rejected_samples) == ("cached", 2)
    assert (nights.builds, nights.model.read_bytes()) == (1, served)

    nights.record(day=3, scale=30)
    assert (nights.run(), nights.is_lossy) == ("done", False)
    totals = totals_of(nights.site.last.models)
    assert (totals.drifted, totals.lost_saving) == (1, 1)
    nights.run()
    totals = totals_of(nights.site.last.models)
    assert (totals.drifted, totals.lost_saving) == (0, 1)

    nights.expire()
    nights.record(day=4)
    assert (nights.run(), nights.is_lossy, nights.result.lost_saving) == ("done", True, None)


def test_samples_that_the_job_names_are_judged_in_the_same_way(nights):
    assert nights.run(inputs=str(nights.samples)) == "cached"
    nights.record(day=1, scale=30)
    assert nights.run(inputs=str(nights.samples)) == "done" and nights.result.drift


def test_a_result_stays_while_its_source_does(nights, monkeypatch):
    nights.expire()
    for keys in ({}, {"force": True}):
        assert (nights.run(**keys), nights.is_lossy) == ("cached", True)
        assert "this model has 0" in nights.result.unchecked

    def vanished(*_):
        raise FileNotFoundError("expired meanwhile")

    nights.record(day=1)
    with monkeypatch.context() as patch:
        patch.setattr("graphmill.jobs.planning.samples.Samples.fetch", vanished)
        for policy in ("copy", "omit"):
            assert (nights.run(on_failure=policy), nights.is_lossy) == ("io", True)
    builds = nights.builds
    assert (nights.run(), nights.result.unchecked, nights.builds) == ("cached", None, builds)


@pytest.mark.parametrize("event", ["new source", "lost output"])
def test_a_result_that_must_get_dearer_says_so(nights, event):
    nights.expire()
    nights.deploy(seed=2) if event == "new source" else nights.model.unlink()
    assert (nights.run(), nights.is_lossy) == ("done", False)
    assert "this model has 0" in nights.result.lost_saving
    assert (nights.run(chain="fold"), nights.result.lost_saving) == ("done", None)


def test_a_lossy_result_stays_although_its_exact_phase_is_unverified(nights):
    assert nights.run(verify=False) == "done" and nights.result.verification == "unverified"
    nights.expire()
    assert (nights.run(verify=False, force=True), nights.is_lossy) == ("cached", True)


def test_a_new_version_folder_is_compared_with_the_one_before(local):
    nights, chain = Nights(local), ["fold", "coarse"]
    nights.record(day=0)
    for number in (1, 2):
        nights.deploy(number, f"m/{number}/model")
        local.run(chain=chain, verify=True)
        shutil.rmtree(nights.samples, ignore_errors=True)
    first, second = local.last.models
    assert not first.lost_saving and "this model has 0" in second.lost_saving


def test_a_small_model_stays_when_the_state_and_the_samples_are_lost(nights):
    nights.model.write_bytes(small := nights.model.read_bytes()[:1000])
    nights.site.lose_state()
    nights.expire()
    assert (nights.run(on_failure="copy"), nights.model.read_bytes()) == ("foreign_output", small)
    assert "of the new result's bytes" in nights.result.error
    assert nights.run(adopt=True) == "done"


def test_a_lossy_result_of_the_last_release_must_pass_to_stay(nights, monkeypatch):
    nights.pretend_release_made_it()
    nights.expire()
    assert (nights.run(), nights.is_lossy) == ("unverified", True)
    assert "must be judged again" in nights.result.error

    def crash(*_):
        raise OSError("the build breaks off")

    nights.record(day=1, scale=30)
    monkeypatch.setattr(Attempt, "_optimize", crash)
    assert (nights.run(limits={"attempts": 1}), nights.is_lossy) == ("io", False)


def test_reproducers_stay_in_the_state(local):
    local.add("m", fault="wrong")
    (local.source / "samples").mkdir()
    np.savez(local.source / "samples/a.npz", x=np.ones((1, WIDTH), np.float32))
    assert local.run(verify=True) == {"m": "done"}
    kept = Path(local.last.models[0].blamed[0].reproducer)
    assert local.files() == {"m.onnx"} and kept.is_relative_to(local.state.root)
    assert kept.stat().st_mode & 0o077 == 0 and "inputs.npz" in zipfile.ZipFile(kept).namelist()
    local.add("m")
    local.run(verify=True)
    assert not kept.exists()


def test_a_state_inside_any_output_keeps_no_reproducers(local):
    local.add("m", fault="wrong")
    local.run(verify=True, state="web/.state", variants={"main": {}, "web": {"output": "web"}})
    assert all(model.blamed for model in local.last.models)
    assert not [*(local.fleet.folder / "web").rglob("*.zip")]


def test_the_last_releases_reproducers_leave_the_output_and_never_return(local):
    for seed in (1, 2):
        local.add("m", seed=seed)
        local.run()
    local.put("m.fault-1.zip", "a request")
    file = _file(_series_of("m.onnx"), Queue(local.state.location).number("m.onnx"))
    record = json.loads(local.state.read(file))
    for version in (record["holdings"]["current"], *record["holdings"]["history"]):
        leak = {"m.fault-1.zip": {"stamp": local.store.stat("m.fault-1.zip").stamp}}
        version["files"] = leak | version["files"]
    (local.state.root / file).write_text(json.dumps(record | {"version": 2}))
    local.run()
    assert local.files() == {"m.onnx"}
    local.cli("rollback")
    assert (local.files(), local.seed("m")) == ({"m.onnx"}, 1)


@pytest.mark.slow
def test_a_month_has_one_quantization_for_each_real_version(local):
    """Each day brings samples and the oldest expire. On one night they have all gone."""
    width, quantizations = 512, []
    (local.fleet.folder / "clock.py").write_text(SCRIPTED_CLOCK)
    keys = {"goal": "size", "target": "scripted", "plugins": ["clock.py"]}
    keys["chain"] = ["fold", "quantize"]

    def deploy(gain):
        text = f"g (float[N, {width}] x) => (float[N, {width}] embedding)"
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 17]> {text} {{ embedding = MatMul(x, w) }}'
        )
        noise = np.random.default_rng(0).normal(0, 0.01, (width, width))
        weights = (gain * np.eye(width) + noise).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, local.source / "m/model.onnx")

    def save_samples(day, count):
        (folder := local.source / f"m/samples/{day:02}").mkdir(parents=True)
        for n in range(count):
            x = np.random.default_rng([day, n]).normal(size=(1, width)).astype(np.float32)
            np.savez(folder / f"{n}.npz", x=x)

    for day in range(30):
        if day == 17:
            shutil.rmtree(local.source / "m/samples")
        else:
            save_samples(day, 64 if day in (0, 18) else 16)
            shutil.rmtree(local.source / f"m/samples/{day - 5:02}", ignore_errors=True)
        if gain := {0: 2, 10: 3, 22: 4}.get(day):
            deploy(gain)
        local.run(verify=True, history=2, **keys)
        (result,) = local.last.models
        assert result.verification == "approximate" and not result.drift, day
        assert bool(result.unchecked) == (day == 17)
        quantizations += [day] * (result.status == "done")
    assert quantizations == [0, 10, 22]
    (history,) = local.cli("history", "--json")
    assert [(v["number"], v["verification"]) for v in history["versions"]] == [
        (number, "approximate") for number in (3, 2, 1)
    ]
