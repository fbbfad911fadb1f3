"""What a rerun notices, and runs of some models only."""

import json
import shutil
import threading

from graphmill.jobs import load_job, run
from graphmill.jobs.state.queue import _series_of
from graphmill.jobs.state.runs import last_runs
from graphmill.jobs.stores import open_source
from tests.jobs.fleet import WIDTH, wait_for


def test_the_data_of_a_linked_model_is_watched(local):
    real = local.add("../store/m", seed=1, data="weights")
    (local.source / "m.onnx").symlink_to(real)
    assert (local.run(), local.run(), local.seed("m")) == ({"m": "done"}, {"m": "cached"}, 1)
    real.with_name("weights").write_bytes(bytes(4 * WIDTH * WIDTH))
    assert local.run() == {"m": "done"}
    assert not any(local.store.read("weights"))


def test_force_redoes_a_model(local):
    local.add("m")
    local.run()
    local.cli("run", "--force")
    assert local.fleet.times_seen() == {"m": 2}


def test_results_of_the_last_release_are_redone_and_can_be_restored(anywhere):
    site, data = anywhere, "m.onnx.0123456789abcdef.data"
    old = site.add("../old/m", seed=1, data=data)
    site.add("m", seed=2, data="m.onnx_data")
    for name in ("labels.txt", "key.pem"):
        site.write(name)
        shutil.copy(site.source / name, old.parent)
    for file in old.parent.iterdir():
        site.store.put(file.name, file)
    units = {"m.onnx": [data, "m.onnx"], "labels.txt": ["labels.txt"], "key.pem": ["key.pem"]}
    for name, files in units.items():
        source = str(site.source / name)
        commit = {"result": {"source": source, "status": "done"}, "run": "r", "recipe": "0.1.0"}
        commit |= {"allowance": "", "written": site.store.stamps(files), "superseded": {}}
        commit["read"] = open_source(str(site.source)).stamps([name])
        record = {"version": 1, "name": name, "number": 3, "state": "finished", "source": source}
        record |= {"companion": name != "m.onnx", "commit": commit}
        site.state.create(f"queue/{_series_of(name)}/3.json", json.dumps(record).encode())

    assert (site.run(prune=True), site.seed("m")) == ({"m": "done"}, 2)
    assert site.files() == {"m.onnx", "m.onnx_data", "labels.txt"}
    site.cli("rollback")
    assert (site.seed("m"), site.files()) == (1, {"m.onnx", data, "labels.txt"})


def test_patterns_do_some_models_and_leave_the_report_whole(local):
    for name in ("ranker/1/model", "other"):
        local.add(name, seed=1)
    local.run()
    for name in ("ranker/1/model", "other"):
        local.add(name, seed=2)
    assert [m["name"] for m in local.cli("run", "ranker/*", "--json")] == ["ranker/1/model.onnx"]
    assert (local.seed("ranker/1/model"), local.seed("other")) == (2, 1)
    (whole,) = last_runs(local.state.location)
    assert [model.name for model in whole.models] == ["other.onnx", "ranker/1/model.onnx"]
    assert whole.models[1].digest != whole.models[0].digest != ""
    assert whole.models[1].digest != local.last.models[1].digest
    assert "no model matches" in local.cli("run", "nothing", status=2)


def test_a_later_run_of_one_model_goes_ahead_and_is_not_undone(local):
    local.add("slow", layers=2, gated=True)
    local.add("urgent", seed=1)
    job, nightly = load_job(local.job(workers=1)), []
    thread = threading.Thread(target=lambda: nightly.append(run(job)))
    thread.start()
    local.fleet.child_of("slow")
    assert local.run("urgent.onnx", dims={"N": 1}) == {"urgent": "done"}
    assert local.files() == {"urgent.onnx"}
    local.fleet.open_gates()
    wait_for(lambda: nightly)
    assert [model.status for model in nightly[0].models] == ["done", "cached"]
    assert local.fleet.times_seen() == {"slow": 1, "urgent": 1}
