import shutil
import threading
from unittest.mock import Mock

import pytest

from graphmill.jobs.service.history import History
from graphmill.jobs.state.history import OwnedFiles, Version, trim_history
from graphmill.jobs.state.runs import last_runs
from tests.jobs.mirror.site import seed_of


def versions(site, *patterns):
    (model,) = site.cli("history", *patterns, "--json")
    return [(version["number"], version["current"]) for version in model["versions"]]


def test_rollback_restores_the_whole_unit_and_pins_it(anywhere, local_executor):
    site, served = anywhere, {}
    for seed, fault, extra in ((1, "emit", "labels.txt"), (2, "", "vocab.txt"), (3, "emit", "")):
        site.add("m/1/model", seed=seed, fault=fault, data="model.onnx_data")
        site.write("m/config.pbtxt", str(seed))
        for old in site.source.glob("m/1/*.txt"):
            old.unlink()
        if extra:
            site.write(f"m/1/{extra}")
        site.run(prune=True)
        served[seed] = site.contents()
    assert versions(site) == [(3, True), (2, False), (1, False)]

    starts = local_executor.starts
    for number in (2, 1):
        site.cli("rollback", "m/", target=site.output)
        assert site.contents() == served[number]
    assert "no earlier version" in site.cli("rollback", status=2)
    assert last_runs(site.state.location)[0].models[0].pinned
    site.add("m/1/model", seed=4, data="model.onnx_data")
    assert site.run(force=True, prune=True) == {"m/1/model": "cached"}
    assert (site.contents(), local_executor.starts) == (served[1], starts)
    assert site.last.models[0].pinned and "pinned at version 1" in site.cli("status")

    site.cli("rollback", "--to=3")
    assert site.contents() == served[3]
    site.cli("unpin")
    assert (site.run(), site.seed("m/1/model")) == ({"m/1/model": "done"}, 4)


def test_rollback_to_the_source(anywhere):
    site = anywhere
    source = site.add("m", data="weights")
    site.run()
    optimized, whole = site.contents(), source.read_bytes()
    source.write_bytes(whole[:100])
    site.cli("rollback", "--to=source", status=1)
    source.write_bytes(whole)
    site.cli("rollback", "--to=source")
    site.run()
    assert site.contents() == {file.name: file.read_bytes() for file in site.source.iterdir()}
    site.cli("unpin")
    site.run()
    assert site.contents() == optimized


def test_a_changed_configuration_alone_can_be_rolled_back(local):
    local.add("m/1/model")
    for text in ("good", "bad"):
        local.write("m/config.pbtxt", text)
        local.run()
    local.cli("rollback")
    local.run()
    assert local.text("m/config.pbtxt") == "good"
    local.cli("unpin")
    local.run()
    assert (local.text("m/config.pbtxt"), len(local.fleet.seen())) == ("bad", 1)


def test_history_is_bounded_and_an_equal_result_adds_nothing(local):
    for seed in (1, 2, 3, 3):
        local.add("m", seed=seed)
        local.run(history=1, force=True)
    assert versions(local) == [(3, True), (2, False)]
    (kept,) = local.state.list("history")
    (local.state.root / kept).write_text("damaged")
    assert "damaged" in local.cli("rollback", status=1)
    assert local.seed("m") == 3


def test_a_pin_stops_a_worker_that_has_the_model(local):
    def pin_and_let_it_finish():
        local.fleet.child_of("m")
        History(local.output).pin([], True)
        local.fleet.open_gates()

    local.add("m", seed=1)
    local.run(chain="fold")
    local.add("m", seed=2, gated=True)
    threading.Thread(target=pin_and_let_it_finish).start()
    assert (local.run(), local.seed("m")) == ({"m": "cached"}, 1)


def test_rollback_passes_over_a_version_that_was_rolled_back(local):
    local.add("m", seed=1)
    local.run()
    for bad in (2, 3):
        local.add("m", seed=bad)
        local.run()
        local.cli("rollback")
        assert local.seed("m") == 1
        local.cli("unpin")


def test_a_pinned_model_keeps_its_companions_when_its_source_is_renamed(local):
    local.add("old")
    local.write("tokenizer.json", "one")
    local.run()
    local.cli("pin")
    (local.source / "old.onnx").rename(local.source / "new.onnx")
    local.write("tokenizer.json", "two")
    assert (local.run(prune=True), local.text("tokenizer.json")) == ({"new": "held_back"}, "one")
    local.cli("unpin")
    local.run(prune=True)
    assert (local.files(), local.text("tokenizer.json")) == ({"new.onnx", "tokenizer.json"}, "two")


def test_a_pin_outlasts_the_name_of_its_variant(local):
    web = {"output": "web"}
    local.add("m", seed=1)
    local.run(variants={"old": web})
    local.cli("pin")
    local.add("m", seed=2)
    assert local.run(variants={"new": web}, prune=True) == {"new:m": "config"}
    assert seed_of(local.fleet.folder / "web/m.onnx") == 1
    local.cli("unpin", "old:m.onnx")
    assert local.run(variants={"new": web}, prune=True) == {"new:m": "done"}
    assert seed_of(local.fleet.folder / "web/m.onnx") == 2


@pytest.fixture
def three_versions(anywhere):
    for seed in (1, 2, 3):
        anywhere.add("m/model", seed=seed, data="model.onnx_data")
        anywhere.write("m/config.json", str(seed))
        anywhere.run()
    return anywhere


@pytest.mark.parametrize("step", ["publish.Mirror._put_all", "prune.open_mirror"])
@pytest.mark.parametrize("then", ["rollback", "run"])
def test_an_interrupted_rollback_is_completed(three_versions, monkeypatch, step, then):
    site = three_versions
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"graphmill.jobs.mirror.{step}", Mock(side_effect=KeyboardInterrupt))
        History(site.output).roll_back([], None, False, print)
    site.cli(then)
    assert (site.seed("m/model"), site.text("m/config.json")) == (2, "2")
    assert site.files() == {"m/model.onnx", "m/model.onnx_data", "m/config.json"}
    site.cli("rollback")
    assert (site.seed("m/model"), site.text("m/config.json")) == (1, "1")


def test_a_rollback_outlasts_its_files_and_its_state(three_versions):
    site = three_versions
    site.cli("rollback")
    served = site.contents()
    for name in served:
        site.store.delete(name)
        assert (site.run(), site.contents()) == ({"m/model": "cached"}, served)
    site.lose_state()
    for _ in range(2):
        assert (site.run()["m/model"], site.contents()) == ("foreign_output", served)
    assert (site.run(adopt=True), site.seed("m/model")) == ({"m/model": "done"}, 3)


def test_a_pinned_model_that_is_missing_fails(local):
    local.add("m")
    local.run()
    local.cli("pin")
    local.store.delete("m.onnx")
    assert local.run() == {"m": "io"} and "missing" in local.last.models[0].error


def test_a_rollback_leaves_the_companion_of_a_model_that_stays(local):
    for seed in (1, 2):
        for name in "ab":
            local.add(name, seed=seed)
        local.write("labels.txt", str(seed))
        local.run()
    assert "roll back all of them" in local.cli("rollback", "a.onnx", status=2)
    assert (local.seed("a"), local.text("labels.txt")) == (2, "2")


def test_a_rollback_outlasts_an_old_backup_of_the_state_and_notices_an_overwrite(local):
    state, backup = local.state.root, local.fleet.folder / "backup"
    local.add("m", seed=1)
    local.run()
    shutil.copytree(state, backup)
    local.add("m", seed=2)
    local.run()
    local.cli("rollback")
    local.put("m.onnx", "overwritten")
    assert local.run() == {"m": "foreign_output"} and "--to 1" in local.last.models[0].error
    local.cli("rollback", "--to", "1", "--adopt")
    assert (local.run(), local.seed("m")) == ({"m": "cached"}, 1)
    shutil.rmtree(state)
    backup.rename(state)
    assert (local.run(), local.seed("m")) == ({"m": "foreign_output"}, 1)
    assert (local.run(adopt=True), local.seed("m")) == ({"m": "done"}, 2)


def test_rebuilds_do_not_push_the_previous_model_out_of_the_history():
    def owned(*sources):
        numbered = reversed([*enumerate(sources, 1)])
        history = [Version(number=n, files={}, source_digest=s, settings="s") for n, s in numbered]
        return OwnedFiles(history=tuple(history))

    def kept(model, *others):
        return [version.number for version in trim_history(model.history, 2, [model, *others])]

    assert kept(owned(*"abb")) == [3, 1]
    assert kept(owned(*"abc")) == [3, 2]
    assert kept(owned(*"abb"), owned(*"abc")) == [3, 2]  # its part has changed each time
