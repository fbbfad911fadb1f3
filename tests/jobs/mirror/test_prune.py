import shutil

import pytest

from graphmill.jobs.state.queue import Queue


def test_pruning_removes_what_is_gone_or_excluded_unless_someone_changed_it(anywhere):
    site = anywhere
    for name in ("stays", "excluded", "gone/m", "taken-over", "pinned"):
        site.add(name, fault="emit")
    site.write("gone/labels.txt")
    site.run()
    site.cli("pin", "pinned.onnx")
    shutil.rmtree(site.source / "gone")
    for name in ("taken-over.onnx", "pinned.onnx"):
        (site.source / name).unlink()
    for name in ("theirs.onnx", "taken-over.onnx"):
        site.put(name, "not ours")
    before, sources = site.files(), {"path": "source", "exclude": "excl*"}

    site.run(sources=sources)
    orphans = ["excluded.onnx", "gone/labels.txt", "gone/m.onnx", "taken-over.onnx"]
    assert (site.last.orphans, site.files()) == (orphans, before)
    job = site.job(sources=sources)
    job.write_text(job.read_text() + "prune: true\n")  # as a scheduled job asks for it
    site.cli("run")
    assert site.files() == {name for name in before if not name.startswith(("gone/", "excl"))}
    assert Queue(site.state.location).records().keys() == {"stays.onnx", "pinned.onnx"}


def test_a_moved_source_loses_only_what_was_deleted(anywhere):
    site = anywhere
    for name in ("a", "b", "c"):
        site.add(f"{name}/1/model")
        site.write(f"{name}/config.pbtxt")
    site.run()
    moved = site.source.rename(site.source.with_name("moved"))
    shutil.rmtree(moved / "c")
    assert set(site.run(sources="moved", file="renamed.yaml").values()) == {"cached"}
    shutil.rmtree(moved / "b")
    site.run(sources="moved", file="renamed.yaml", prune=True)
    assert site.files() == {"a/1/model.onnx", "a/config.pbtxt"}


def test_pruning_leaves_other_jobs_and_unreachable_sources(local):
    folder = local.fleet.folder
    for name in ("m", "mounted/m", "emptied/m", "../disk/m", "b/m", "../far/far", "../apart/apart"):
        local.add(name)
    (local.source / "linked").symlink_to(folder / "disk")
    ours = {"sources": {"path": "source", "exclude": "b/"}}
    local.run(**ours)
    local.run(file="b.yaml", sources={"path": "source", "include": "b/"})
    local.run(file="far.yaml", sources="far")
    local.run(file="apart.yaml", sources="apart", output="output2", state="output.graphmill")
    before = local.files()
    for name in ("disk", "far", "apart", "source/mounted"):
        (folder / name).rename(folder / f"{name.replace('/', '-')}-away")
    (local.source / "mounted").mkdir()
    (local.source / "emptied/m.onnx").unlink()

    local.run(**ours, prune=True)
    assert local.files() == before - {"emptied/m.onnx"}
    assert "apart.onnx" in Queue(local.state.location).records()
    job = local.job(**ours)
    job.write_text(job.read_text() + "prune: true")
    local.cli("run", "*", "--adopt")
    assert local.files() == before - {"emptied/m.onnx"}
    local.run("far.onnx", "b/", **ours, prune=True, adopt=True)  # b's job and source still exist
    assert local.files() == before - {"emptied/m.onnx", "far.onnx"}


def test_jobs_that_share_a_state_cannot_take_each_others_names(local):
    local.add("m", seed=1)
    local.add("../second/m", seed=2)
    local.run()
    other = {"sources": "second", "output": "output2", "state": "output.graphmill"}
    assert local.run(file="other.yaml", **other, prune=True) == {"m": "config"}
    assert (local.run(), local.seed("m")) == ({"m": "cached"}, 1)


def test_a_triton_model_is_not_emptied_while_its_new_version_fails(anywhere):
    site = anywhere
    site.add("m/1/model")
    site.write("m/config.pbtxt", "for 1")
    site.run()
    before = site.contents()
    shutil.rmtree(site.source / "m/1")
    site.write("m/2/model.onnx", "truncated")
    site.write("m/config.pbtxt", "for 2")
    assert site.run(prune=True) == {"m/2/model": "bad_model"}
    assert site.contents() == before
    site.add("m/2/model")
    site.run(prune=True)
    assert site.files() == {"m/2/model.onnx", "m/config.pbtxt"}


def test_a_shell_glob_prunes_the_file_that_it_no_longer_names(local):
    for names in ("abc", "ab"):
        sources = [local.add(name, seed=1) for name in names]
        local.cli("optimize", *sources[1:], "-o", local.output, "--prune", target=sources[0])
        assert local.files() == {f"{name}.onnx" for name in names}
        sources[-1].unlink()


@pytest.mark.parametrize("name", ["m/{}/model", "m_v{}"])
def test_the_served_version_stays_until_a_later_one_is_out(local, name):
    for number in (1, 2):
        local.add(name.format(number))
    local.run()
    (local.source / f"{name.format(2)}.onnx").unlink()
    local.write(f"{name.format(10)}.onnx", "truncated")
    local.run(prune=True)
    assert local.files() == {f"{name.format(number)}.onnx" for number in (1, 2)}
    local.add(name.format(10))
    local.run(prune=True)
    assert local.files() == {f"{name.format(number)}.onnx" for number in (1, 10)}


@pytest.mark.parametrize("marker", [".not-mounted", "NOT_MOUNTED", "m/README"])
def test_a_mount_point_with_a_marker_is_not_taken_for_a_deletion(local, marker):
    for name in ("local", "disk/m/model"):
        local.add(name)
    local.run()
    (local.source / "disk").rename(local.fleet.folder / "away")
    local.write(f"disk/{marker}")
    assert "may not be mounted" in local.cli("run", "--prune")
    assert "disk/m/model.onnx" in local.files()
    local.cli("run", "disk/", "--prune", "--adopt")
    assert local.files() == {"local.onnx"}


def test_a_run_does_not_prune_what_has_come_back_since_it_began(local):
    local.add("other")
    model = local.add("m")
    local.run()
    away = model.rename(local.fleet.folder / "away")
    local.run(prune=True, meanwhile=lambda: away.rename(model))
    assert "m.onnx" in local.files()
    local.run(prune=True, sources={"path": "source", "exclude": "m.onnx"}, meanwhile=local.job)
    assert "m.onnx" in local.files()


def test_a_source_that_goes_out_of_reach_is_not_omitted(local):
    model = local.add("m")
    local.run()
    model.touch()
    outcomes = local.run(on_failure="omit", limits={"attempts": 1}, meanwhile=model.unlink)
    assert (outcomes, local.files()) == ({"m": "source_changed"}, {"m.onnx"})


def test_a_model_stays_until_it_is_out_under_its_new_name(local):
    local.add("m/model")
    local.run()
    local.write("m/model.onnx", "truncated")
    local.run(prune=True, sources={"path": "source", "into": "new"})
    assert local.files() == {"m/model.onnx"}


def test_a_version_stays_while_the_highest_that_remains_has_failed(local):
    for number in (1, 5):
        local.add(f"m/{number}/model")
    local.run()
    shutil.rmtree(local.source / "m/5")
    local.write("m/3/model.onnx", "truncated")
    local.run(prune=True)
    assert "m/5/model.onnx" in local.files()
