import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from obstore.store import MemoryStore

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.stores import Folder, bucket, normalize


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Folder(str(tmp_path / "store"))
    monkeypatch.setattr(bucket, "from_url", lambda *_, **__: MemoryStore())
    return bucket.Bucket("s3://bucket/prefix")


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


@pytest.fixture
def scripted_s3(monkeypatch):
    """A bucket on loopback, and the list of statuses and bodies with which it will answer."""
    script = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = script.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_HEAD = do_PUT = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-real-one")
        yield bucket.Bucket("s3://bucket"), script
        server.shutdown()


def test_answers_that_follow_a_retry_keep_their_meaning(scripted_s3):
    store, script = scripted_s3
    script += [(503, ""), (404, "")]
    with pytest.raises(FileNotFoundError):
        store.read("a")
    for stored, created in (("ours", True), ("theirs", False)):
        script += [(503, ""), (412, ""), (200, stored)]
        assert store.create("a", b"ours") is created


def test_a_buckets_folder_markers_are_not_files(scripted_s3):
    store, script = scripted_s3
    about = "<Size>0</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
    keys = "".join(f"<Contents><Key>{key}</Key>{about}</Contents>" for key in ("m/", "m/1/"))
    script += [(200, f"<ListBucketResult>{keys}</ListBucketResult>"), (404, "")]
    assert store.list() == {}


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
