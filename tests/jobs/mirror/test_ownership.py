"""What is not ours is never destroyed."""

import os
import shutil
import stat
import subprocess
import sys

import pytest

from graphmill.engine import ConfigError
from graphmill.engine.files import DRAFT_SUFFIX
from graphmill.jobs.stores import Folder
from tests.jobs.fleet import files_in
from tests.jobs.mirror.site import seed_of
from tests.jobs.rig import require


def test_other_peoples_files_are_left_until_adopted(anywhere):
    site = anywhere
    site.add("fixed", seed=1)
    site.run()
    site.add("stranger", seed=2)
    for name in ("fixed", "stranger"):
        site.put(f"{name}.onnx", f"by hand: {name}")
    before = site.contents()
    for policy in ("copy", "omit", "omit"):
        outcomes = site.run(on_failure=policy, prune=True)
        assert outcomes == {"fixed": "foreign_output", "stranger": "foreign_output"}
        assert site.contents() == before
    assert all("--adopt" in model.error for model in site.last.models)
    assert site.fleet.times_seen()["fixed"] == 1

    assert site.run("fixed.onnx", adopt=True) == {"fixed": "done"}
    assert (site.seed("fixed"), site.text("stranger.onnx")) == (1, "by hand: stranger")
    site.cli("rollback", "fixed.onnx")
    assert site.text("fixed.onnx") == "by hand: fixed"


def test_a_hand_edited_companion_is_left(anywhere):
    site = anywhere
    site.add("m/1/model", seed=1)
    site.write("m/config.pbtxt", "one")
    site.run()
    site.put("m/config.pbtxt", "by hand")
    assert site.run() == {"m/1/model": "cached", "m/config.pbtxt": "foreign_output"}
    site.add("m/1/model", seed=2)
    assert site.run() == {"m/1/model": "foreign_output"}
    assert (site.seed("m/1/model"), site.text("m/config.pbtxt")) == (1, "by hand")
    assert site.run(adopt=True) == {"m/1/model": "done"}
    assert (site.seed("m/1/model"), site.text("m/config.pbtxt")) == (2, "one")


def test_swapping_source_and_output_destroys_nothing(local):
    local.add("m")
    local.run()
    original = (local.source / "m.onnx").read_bytes()
    assert local.run(sources=local.output, output=str(local.source)) == {"m": "foreign_output"}
    assert (local.source / "m.onnx").read_bytes() == original


def test_our_outputs_are_still_ours_after_the_state_is_lost(anywhere):
    site = anywhere
    for seed in (1, 2):
        site.add("m", seed=seed, data="weights")
        site.write("labels.txt", str(seed))
        assert site.run() == {"m": "done"}
        if not site.store.mark("m.onnx"):
            pytest.skip("needs a file system with extended attributes")
        if seed == 1:
            site.lose_state()
    assert (site.seed("m"), site.text("labels.txt")) == (2, "2")
    assert site.files() == {"m.onnx", "weights", "labels.txt"}
    site.cli("rollback")
    assert (site.seed("m"), site.text("labels.txt")) == (1, "1")


def test_without_marks_equal_bytes_are_ours(local, monkeypatch):
    monkeypatch.setattr(Folder, "mark", lambda *_: "")
    local.add("m", seed=1, data="m.onnx_data")
    local.run()
    local.lose_state()
    assert local.run() == {"m": "done"}
    local.add("m", seed=2, data="m.onnx_data")
    assert (local.run(), local.seed("m")) == ({"m": "done"}, 2)


def test_an_output_and_its_state_can_be_copied_elsewhere(local):
    local.add("m")
    local.run()
    for suffix in ("", ".graphmill"):
        shutil.copytree(
            local.output + suffix, f"{local.output}2{suffix}", copy_function=shutil.copy
        )
    assert local.run(output=f"{local.output}2") == {"m": "cached"}


@pytest.mark.parametrize(("link", "to"), [("output", "source"), ("output/sub", "source/sub")])
def test_a_source_is_never_written_to(local, link, to):
    original = local.add("sub/m").read_bytes()
    (local.fleet.folder / link).parent.mkdir(exist_ok=True)
    (local.fleet.folder / link).symlink_to(local.fleet.folder / to)
    with pytest.raises(ConfigError, match=r"is the source itself|written into a source"):
        local.run(adopt=True)
    assert (local.source / "sub/m.onnx").read_bytes() == original


@pytest.mark.slow
def test_a_bind_mount_of_the_source_is_refused(local):
    require("unshare")
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to mount")
    local.add("m")
    local.fleet.output.mkdir()
    script = 'mount --bind "$1" "$2" && exec "$0" -m graphmill optimize "$1" -o "$2" --adopt'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, local.source, local.output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "is the source itself" in done.stderr


@pytest.mark.parametrize("state", [None, "elsewhere"])
def test_outputs_are_never_input(local, state):
    local.add("m")
    (local.source / "linked").symlink_to("one")
    (local.source / "latest.onnx").symlink_to("one/m.onnx")
    other = {"output": str(local.source / "two"), "sources": str(local.source / "m.onnx")}
    other |= {"state": state} if state else {}
    for status in ("done", "cached"):
        assert local.run(file="other.yaml", **other) == {"m": status}
        assert local.run(output=str(local.source / "one")) == {"m": status}


def test_files_keep_their_mode_and_take_the_folders_group(local):
    group = 4242 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    local.fleet.output.mkdir()
    os.chown(local.output, -1, group)
    local.fleet.output.chmod(0o2775)
    local.add("sub/m", data="weights")
    local.write("sub/labels.txt")
    for modes in ((0o640, 0o600, 0o444), (0o600, 0o644, 0o600)):
        wanted = dict(zip(("sub/m.onnx", "sub/weights", "sub/labels.txt"), modes, strict=True))
        for name, mode in wanted.items():
            (local.source / name).chmod(mode)
        local.run()
        found = {name: (local.fleet.output / name).stat() for name in local.files()}
        assert {name: stat.S_IMODE(status.st_mode) for name, status in found.items()} == wanted
        assert {status.st_gid for status in found.values()} == {group}


def test_a_file_becomes_a_folder_and_a_file_again(anywhere):
    site = anywhere
    site.add("other")
    site.add("model", seed=1)
    site.run()
    (site.source / "model.onnx").unlink()
    site.add("model.onnx/inner", seed=2)
    assert site.run() == {"model.onnx/inner": "done", "other": "cached"}
    assert site.files() == {"model.onnx/inner.onnx", "other.onnx"}
    shutil.rmtree(site.source / "model.onnx")
    site.add("model", seed=3)
    assert site.run() == {"model": "done", "other": "cached"}
    assert (site.files(), site.seed("model")) == ({"model.onnx", "other.onnx"}, 3)


def test_someone_elses_folder_is_not_cleared_for_a_file(local):
    local.add("m")
    local.put("m.onnx/notes.txt", "theirs")
    assert local.run(adopt=True) == {"m": "foreign_output"}
    assert local.files() == {"m.onnx/notes.txt"}


def test_a_killed_workers_draft_does_not_stay(local):
    local.add("m")
    local.put(f"sub/.0123{DRAFT_SUFFIX}", "half")
    local.run()
    assert [path.name for path in local.fleet.output.iterdir()] == ["m.onnx"]


def test_an_unreadable_folder_fails_only_its_own_models(local, monkeypatch):
    for name in ("fine", "locked/known"):
        local.add(name, seed=1)
    local.run()
    for name in ("unknown/m", "skipped/m"):
        local.add(name)
    scandir = os.scandir

    def refusing(path):  # as a mode would, were we not root
        if any(f"source/{name}" in str(path) for name in ("locked", "unknown", "skipped")):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        outcomes = local.run(sources={"path": "source", "exclude": "skipped/"}, prune=True)
    assert outcomes == {"fine": "cached", "locked/known": "io", "unknown": "io"}
    assert seed_of(local.fleet.output / "locked/known.onnx") == 1
    assert files_in(local.fleet.output) == {"fine.onnx", "locked/known.onnx"}


def test_a_job_touches_only_its_own_models(local):
    folder = local.fleet.folder
    for seed in (1, 2):
        for job in "ab":
            local.add(f"../{job}/{job}", seed=seed)
            local.run(file=f"{job}.yaml", sources=job)
    local.cli("rollback", "*", target=folder / "a.yaml")
    assert (local.seed("a"), local.seed("b")) == (1, 2)
    for command in ("report", "status", "history"):
        models = local.cli(command, "--json", target=folder / "a.yaml")
        assert [model["name"] for model in models] == ["a.onnx"]
    assert len(local.cli("status", "--json", target=local.output)) == 2

    local.add("../c/b", seed=3)
    assert local.run(file="c.yaml", sources="c") == {"b": "foreign_output"}
    assert "other jobs" in local.cli("rollback", target=folder / "c.yaml", status=2)
    assert local.run(file="d.yaml", sources="b", chain="fold") == {"b": "foreign_output"}
    assert local.run(file="b.yaml", sources="b", name="renamed") == {"b": "cached"}
    assert (local.run(file="c.yaml", sources="c", adopt=True), local.seed("b")) == (
        {"b": "done"},
        3,
    )


def test_a_job_does_not_replace_anothers_companion(local):
    for job in "ab":
        local.add(f"../{job}/{job}")
        local.write(f"../{job}/labels.txt", job)
    local.run(file="a.yaml", sources="a")
    assert local.run(file="b.yaml", sources="b") == {"b": "foreign_output"}
    assert (local.files(), local.text("labels.txt")) == ({"a.onnx", "labels.txt"}, "a")
