"""What a run redoes, what it leaves in the output, and what it tells."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from click.testing import CliRunner

from graphmill.engine.errors import ConfigError
from graphmill.jobs.cli import main
from graphmill.jobs.executors import dispatch, local
from graphmill.jobs.service.driver import run_job
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.state import claim as claims
from graphmill.jobs.state.control import JobState
from graphmill.jobs.state.queue import Queue, state_location
from graphmill.jobs.state.runs import Observer, last_runs
from graphmill.jobs.stores import Folder, open_source
from tests.jobs.fleet import WIDTH, answers, files_in, install_faulty_plugin

pytestmark = pytest.mark.usefixtures("local_executor")


def run(fleet, prune=False, limit=None, **keys):
    fleet.last = run_job(load_job(fleet.job_file(**keys)), prune=prune, limit=limit)
    return {m.name.removesuffix(".onnx"): m.cause or m.status for m in fleet.last.models}


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def state_of(fleet):
    return state_location(str(fleet.output))


def test_only_what_changed_is_done_again(fleet, local_executor):
    for name in ("same", "touched", "edited", "deleted"):
        fleet.add(name)
    assert set(run(fleet).values()) == {"done"}
    (fleet.output / "same.onnx").chmod(0o600)
    assert set(run(fleet).values()) == {"cached"}
    assert local_executor.starts == 1

    (fleet.source / "touched.onnx").touch()
    before = (fleet.source / "edited.onnx").stat()
    os.utime(fleet.add("edited"), ns=(before.st_atime_ns, before.st_mtime_ns))
    (fleet.output / "deleted.onnx").unlink()
    redone = dict.fromkeys(("edited", "deleted"), "done")
    assert run(fleet) == {"same": "cached", "touched": "cached", **redone}
    assert fleet.times_seen() == {"same": 1, "touched": 1, **dict.fromkeys(redone, 2)}
    fleet.assert_published("same", "touched", *redone)
    run(fleet)
    assert local_executor.starts == 2


def test_a_source_that_goes_a_b_a(fleet):
    for seed in (1, 2, 1):
        fleet.add("m", seed=seed, data="weights")
        assert run(fleet) == {"m": "done"}
        fleet.assert_published("m")


@pytest.mark.parametrize("fault", ["", "segfault"], ids=["optimized", "copied"])
def test_a_reader_finds_one_whole_version_after_every_write(fleet, monkeypatch, fault):
    versions = [answers(fleet.add("m", data="weights", layers=2))]
    run(fleet, on_failure="copy")
    model, found = fleet.output / "m.onnx", []

    def reading_after(write):
        def write_and_read(*arguments, **keywords):
            write(*arguments, **keywords)
            if model.exists():
                now = answers(model)
                found.append([np.allclose(now, one, atol=1e-5) for one in versions].index(True))

        return write_and_read

    monkeypatch.setattr(Folder, "put", reading_after(Folder.put))
    monkeypatch.setattr(Folder, "delete", reading_after(Folder.delete))
    for _ in range(2):
        versions.append(answers(fleet.add("m", data="weights", layers=2, fault=fault)))
        run(fleet, on_failure="copy")
    assert found == sorted(found) and set(found) == {0, 1, 2}


def test_changed_external_data_alone_is_noticed(fleet):
    fleet.add("m", data="weights")
    run(fleet)
    (fleet.source / "weights").write_bytes(np.full(WIDTH * WIDTH, 0.1, np.float32).tobytes())
    assert run(fleet) == {"m": "done"}
    fleet.assert_published("m")


def test_external_data_that_arrives_late(fleet):
    fleet.add("m", data="weights")
    (fleet.source / "weights").rename(fleet.folder / "weights")
    assert run(fleet) == {"m": "bad_model"}
    (fleet.folder / "weights").rename(fleet.source / "weights")
    assert run(fleet) == {"m": "done"}


def test_identical_files_under_two_names(fleet):
    shutil.copy(fleet.add("a"), fleet.source / "b.onnx")
    assert run(fleet) == {"a": "done", "b": "done"}
    fleet.assert_published("a", "b")


def test_a_verified_run_after_an_unverified_one(fleet):
    fleet.add("m")
    for verify, verdict in ((False, "unverified"), (True, "verified")):
        assert run(fleet, verify=verify) == {"m": "done"}
        assert fleet.last.models[0].verification == verdict


def test_settings_and_plugin_versions_count_but_inputs_and_limits_do_not(fleet, site, fork_server):
    fleet.add("m")
    inputs = fleet.folder / "inputs.npz"
    for value, status in enumerate(("done", "cached")):  # new inputs only judge the result
        np.savez(inputs, x=np.full((2, WIDTH), value, np.float32))
        assert run(fleet, inputs=inputs.name) == {"m": status}
    assert run(fleet, inputs=inputs.name, priority=3, limits={"time": "5m"}) == {"m": "cached"}
    assert run(fleet, math="finite") == {"m": "done"}
    install_faulty_plugin(site, version="2.0")
    assert run(fleet, math="finite") == {"m": "config"}  # the warm worker still has the old one
    fork_server.close()
    assert run(fleet, math="finite") == {"m": "done"}


def test_priority_comes_first_then_size_and_a_limit_takes_the_first(fleet):
    for name, layers in (("small", 1), ("large", 3), ("medium", 2), ("urgent", 1)):
        fleet.add(name, layers=layers)
    overrides = [{"match": "urg*", "priority": 1, "dims": {"N": 2}}]
    assert run(fleet, limit=3, overrides=overrides).keys() == {"urgent", "large", "medium"}
    run(fleet, overrides=overrides)
    assert [name for name, _ in fleet.seen()] == ["urgent", "large", "medium", "small"]


def test_the_report_keeps_the_models_that_a_limit_puts_off(fleet):
    for name in "ab":
        fleet.add(name)
    run(fleet)
    assert run(fleet, limit=1, dims={"N": 2}) == {"a": "done"}
    assert [model.name for model in last_runs(state_of(fleet))[0].models] == ["a.onnx", "b.onnx"]


def test_a_wrong_result_is_not_published(fleet):
    fleet.add("m", fault="wrong")
    assert run(fleet, strict=True) == {"m": "verification"}
    assert not files_in(fleet.output)


def test_a_known_failure_is_not_repeated_until_it_is_retried(fleet, local_executor):
    fleet.add("crash", fault="segfault")
    job = fleet.job_file(fail_on="new", limits={"attempts": 2})
    assert "NEW: crash.onnx failed (crash)" in cli("run", job, status=1).stderr
    assert "known: crash.onnx failed (crash)" in cli("run", job).stderr
    cli("run", job, "--fail-on=any", status=1)
    assert (fleet.times_seen(), local_executor.starts) == ({"crash": 2}, 1)

    assert "1 failed" in cli("status", job).stdout
    cli("retry", fleet.output)
    assert "1 queued" in cli("status", fleet.output).stdout
    cli("run", job)
    assert fleet.times_seen() == {"crash": 4}
    fleet.add("crash", fault="segfault")
    cli("run", job, status=1)


def test_a_model_past_its_scratch_limit_passes_under_a_larger_one(fleet):
    fleet.add("m", fault="bulky")
    assert run(fleet, limits={"scratch": "2MB"}) == {"m": "scratch"}
    assert run(fleet, limits={"scratch": "20MB"}) == {"m": "done"}


def test_admission_counts_external_data_of_any_name(fleet):
    fleet.add("m", data="weights")
    os.truncate(fleet.source / "weights", 1 << 40)
    assert run(fleet) == {"m": "too_large"}
    assert not fleet.seen()


@pytest.mark.parametrize("policy", ["keep", "copy", "omit"])
def test_on_failure(fleet, policy):
    fleet.add("m/1/model", data="weights")
    fleet.write("m/config.pbtxt")
    run(fleet, on_failure=policy)
    model = fleet.output / "m/1/model.onnx"
    last, last_files = answers(model), files_in(fleet.output)
    source = fleet.add("m/1/model", data="weights", fault="segfault")
    for _ in range(2):
        assert run(fleet, on_failure=policy) == {"m/1/model": "crash"}
        expected = {"keep": last_files, "copy": files_in(fleet.source), "omit": set()}
        assert files_in(fleet.output) == expected[policy]
    if policy != "omit":
        np.testing.assert_array_equal(answers(model), last if policy == "keep" else answers(source))
    fleet.add("m/1/model").with_name("weights").unlink()
    assert run(fleet, on_failure=policy) == {"m/1/model": "done"}
    assert files_in(fleet.output) == {"m/1/model.onnx", "m/config.pbtxt"}


def test_the_output_mirrors_a_triton_repository(fleet):
    fleet.add("bert/1/model", fault="emit")
    fleet.add("draft/1/model")
    for name in ("bert/config.pbtxt", "draft/config.pbtxt", "flow/config.pbtxt", ".git/HEAD"):
        fleet.write(name)
    (fleet.source / "flow/1").mkdir()
    sources = [{"path": str(fleet.source), "include": "bert/**/*.onnx"}]
    assert run(fleet, sources=sources) == {"bert/1/model": "done"}
    mirrored = {"bert/1/model.onnx", "bert/config.pbtxt", "flow/config.pbtxt"}
    assert files_in(fleet.output) == {*mirrored, "bert/1/model.plan/rank0.txt"}
    assert (fleet.output / "flow/1").is_dir()

    fleet.write("bert/config.pbtxt", "changed")
    fleet.add("bert/1/model")
    run(fleet, sources=sources)
    assert files_in(fleet.output) == mirrored
    assert (fleet.output / "bert/config.pbtxt").read_text() == "changed"


def test_the_state_does_not_grow_with_the_nights(fleet):
    ids = []
    for night in range(5):
        fleet.add("m")
        fleet.write(f"junk{night}.onnx")
        run(fleet)
        (fleet.source / f"junk{night}.onnx").unlink()
        ids.append(fleet.last.id)
    assert len(files_in(fleet.folder / "output.graphmill")) == 7  # 2 records, 2 runs, 3 versions
    assert [kept.id for kept in last_runs(state_of(fleet))] == [ids[4], ids[3]]


def test_an_output_inside_the_source_is_not_input(fleet):
    fleet.add("m")
    for status in ("done", "cached"):
        assert run(fleet, output=str(fleet.source / "out")) == {"m": status}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output": "source"}, "is the source itself"),
        ({"output": "."}, "would be written into a source"),
        ({"output": "source/m.onnx"}, "is a file"),
        ({"output": "s3://bucket"}, "--state"),
        ({"output": "hf://a/b"}, "can only be a source"),
        ({"output": "/tmp/ray/s/runtime_resources/working_dir_files/p/out"}, "would be lost"),
        ({"sources": "nowhere"}, "not found"),
        ({"sources": "desk"}, "no .onnx file"),
        ({"sources": ["source", "source/source"]}, "would both become m.onnx"),
    ],
)
def test_jobs_that_would_do_harm_are_refused(fleet, keys, message):
    fleet.add("m")
    fleet.add("source/m")
    with pytest.raises(ConfigError, match=message):
        run(fleet, **keys)


def test_a_name_that_is_not_text_fails_alone(fleet):
    shutil.copy(fleet.add("m"), fleet.source / os.fsdecode(b"caf\xe9.onnx"))
    assert sorted(run(fleet).values()) == ["bad_model", "done"]


def test_a_dry_run_says_why_and_writes_nothing(fleet):
    fleet.add("old")
    fleet.add("edited")
    run(fleet)
    fleet.add("new")
    fleet.add("edited")
    before = files_in(fleet.folder)
    plan = json.loads(cli("run", fleet.job_file(), "--dry-run", "--json").stdout)["models"]
    reasons = {"new.onnx": "new", "edited.onnx": "source changed", "old.onnx": "unchanged"}
    assert {row["name"]: row["reason"] for row in plan} == reasons
    assert files_in(fleet.folder) == before


def test_a_glob_brings_only_its_models_and_their_namesakes(fleet):
    for name in ("voice", "other", "sub/voice"):
        fleet.add(name)
    fleet.write("voice.onnx.json")
    fleet.write("holiday.jpg")
    cli("optimize", fleet.source / "v*.onnx", "-o", fleet.output)
    assert files_in(fleet.output) == {"voice.onnx", "voice.onnx.json"}
    cli("optimize", *fleet.source.rglob("voice.onnx"), "-o", fleet.output)
    assert files_in(fleet.output) == {"voice.onnx", "voice.onnx.json", "sub/voice.onnx"}


class OnFirstResult(Observer):
    def __init__(self, action):
        self.actions = [action]

    def finished(self, result):
        while self.actions:
            self.actions.pop()()


@pytest.mark.parametrize("how", ["stop", "cancel"])
def test_what_is_stopped_or_cancelled_is_done_by_the_next_run(fleet, how, monkeypatch):
    for name in "abcd":
        fleet.add(name, gated=name == "b")
    stop = threading.Event()

    def action():
        fleet.child_of("b")
        stop.set() if how == "stop" else cli("cancel", fleet.output)

    monkeypatch.setattr(claims, "RENEW_S", 0.1)
    observers = [OnFirstResult(lambda: 1 / 0), OnFirstResult(action)]
    first = run_job(load_job(fleet.job_file()), observers=observers, stop=stop)
    assert [model.status for model in first.models] == ["done", *["cancelled"] * 3]
    fleet.open_gates()
    assert run(fleet) == {"a": "cached", **dict.fromkeys("bcd", "done")}
    assert fleet.times_seen() == {"a": 1, "b": 2, "c": 1, "d": 1}


def test_a_silent_claim_is_taken_over_and_its_holder_cannot_commit(fleet, monkeypatch):
    monkeypatch.setattr(claims, "CLAIM_S", 0.1)
    monkeypatch.setattr(dispatch, "_FIRST_LOOK_S", 0.05)
    monkeypatch.setattr(dispatch, "_TICK_S", 0.05)
    fleet.add("m")
    queue = Queue(state_of(fleet))
    claim = queue.advance(queue.get("m.onnx"), state="running", run="dead", attempts=1)
    assert run(fleet) == {"m": "done"}
    assert fleet.last.models[0].attempts == 2
    assert queue.advance(claim, state="finished") is None


def test_a_worker_that_has_just_lost_its_claim_publishes_nothing(fleet):
    def cancel_and_let_it_finish():
        fleet.child_of("m")
        JobState(str(fleet.output)).cancel()
        fleet.open_gates()

    fleet.add("m", gated=True)
    threading.Thread(target=cancel_and_let_it_finish).start()
    assert run(fleet) == {"m": "cancelled"}
    assert not files_in(fleet.output)


def test_a_job_that_no_worker_can_start_fails_rather_than_loops(fleet, monkeypatch):
    monkeypatch.setattr(local, "work", lambda *_: 1 / 0)
    fleet.add("m")
    assert run(fleet) == {"m": "worker_lost"}


@pytest.mark.slow
def test_a_repository_on_the_hub(fleet):
    repository = "hf://Xenova/all-MiniLM-L6-v2"
    try:
        open_source(repository).list()
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    sources = [{"path": repository, "include": "model_quantized.onnx"}]
    for status in ("done", "cached"):
        assert run(fleet, sources=sources, chain="fold") == {"onnx/model_quantized": status}
    assert {"onnx/model_quantized.onnx", "tokenizer.json"} < files_in(fleet.output)
    assert "onnx/model.onnx" not in files_in(fleet.output)
