"""What every store must do, on a folder and on real servers; and what only folders do."""

import os

import pytest

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.stores import Folder, normalize, open_store
from tests.jobs.stores.servers import ON_SERVERS


@pytest.fixture(params=["folder", *ON_SERVERS])
def store(request, tmp_path):
    if request.param == "folder":
        return Folder(str(tmp_path / "store"))
    return request.getfixturevalue(request.param)[0]


@pytest.mark.parametrize("name", ["a.onnx", "x/y/a#1", "x/50% [é]+?.onnx"])
def test_folders_and_buckets_behave_alike(store, tmp_path, name):
    assert (store.list(), store.stat(name)) == ({}, None)
    assert store.create(name, b"one")
    assert not store.create(name, b"two")
    first = store.stat(name)
    assert store.list() == {name: first}
    assert bool(store.list(recursive=False)) == ("/" not in name)

    (tmp_path / "file").write_bytes(b"three")
    store.put(name, tmp_path / "file", move=True)
    assert store.fetch(name, tmp_path / "scratch").read_bytes() == store.read(name) == b"three"
    assert store.stat(name).stamp != first.stamp
    store.delete(name)
    store.delete(name)
    with pytest.raises(FileNotFoundError):
        store.read(name)


def test_of_racing_writers_one_creates_the_file(store):
    won = [*store.each(lambda n: store.create("claim", b"%d" % n), range(3))]
    assert won.count(True) == 1
    assert store.read("claim") == b"%d" % won.index(True)


def test_a_copy_keeps_the_content_and_the_mark(store, tmp_path):
    (tmp_path / "file").write_bytes(b"one")
    store.put("a #1", tmp_path / "file", mark="ours 1")
    history, elsewhere = open_store(f"{store.location}.history"), Folder(str(tmp_path / "other"))
    for target in (history, history, elsewhere):
        target.copy_from(store, "a #1", "old/a #1")
    (tmp_path / "file").write_bytes(b"two")
    store.put("a #1", tmp_path / "file")
    assert (store.mark("a #1"), store.mark("missing")) == ("", "")
    for target in (history, elsewhere):
        assert target.list().keys() == {"old/a #1"}
        assert (target.read("old/a #1"), target.mark("old/a #1")) == (b"one", "ours 1")
        with pytest.raises(FileNotFoundError):
            target.copy_from(store, "missing", "b")


def test_a_folder_copies_and_never_links(tmp_path):
    """ONNX's loader refuses external data that has a second hard link."""
    (tmp_path / "m").write_text("model")
    Folder(str(tmp_path / "target")).copy_from(Folder(str(tmp_path)), "m", "copy")
    assert (tmp_path / "m").stat().st_nlink == 1


def test_a_folder_skips_subfolders_and_reports_unreadable_ones(tmp_path, monkeypatch):
    for name in ("a", "locked", "skipped"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "m").touch()

    def scandir(path, real=os.scandir):  # permissions do not hold root back
        if "locked" in path:
            raise PermissionError(13, "Permission denied")
        return real(path)

    folder, errors = Folder(str(tmp_path)), {}
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        found = folder.list(skip=lambda name: name == "skipped", on_error=errors.__setitem__)
        with pytest.raises(PermissionError):
            folder.list()
    assert (found.keys(), errors.keys()) == ({"a/m"}, {"locked"})


def test_a_folder_follows_links_but_not_round_in_circles(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/m.onnx").touch()
    (tmp_path / "real/up").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to("real")
    (tmp_path / "broken").symlink_to("nowhere")
    assert Folder(str(tmp_path)).list().keys() == {"real/m.onnx", "alias/m.onnx"}


@pytest.mark.parametrize("address", ["s3://key:hun/ter2@bucket/x", "az://box/x?sig=hunter2"])
def test_credentials_in_an_address_are_refused_unspoken(address):
    with pytest.raises(ConfigError, match="in the environment") as raised:
        normalize(address)
    assert "ter2" not in str(raised.value)


def test_redaction(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "abc+def/ghi")
    text = "abc+def/ghi at https://me:pw@host/x?a=1&X-Amz-Signature=f00&b=2"
    assert redact(text) == "*** at https://***@host/x?a=1&X-Amz-Signature=***&b=2"


def test_scratch_of_the_dead_is_swept_and_no_other(tmp_path):
    for name in ("graphmill-dead", "graphmill-checkout"):
        (tmp_path / name).mkdir()
    (tmp_path / "graphmill-dead/.in-use").touch()
    with scratch_folder(str(tmp_path)) as live, scratch_folder(str(tmp_path)):
        assert live.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["graphmill-checkout"]
