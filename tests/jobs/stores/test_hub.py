"""The Hugging Face Hub, as imitated on loopback by a server that speaks its two protocols."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from graphmill.engine.errors import ConfigError
from graphmill.jobs.planning.discover import SourceContents
from graphmill.jobs.spec.job import Source
from graphmill.jobs.stores import hub, open_source, open_store
from tests.jobs.stores.servers import serving

REPOSITORIES = {
    ("models", "main"): {"config.json": b"{}", "onnx/a.onnx": b"main", "onnx/b 1.onnx": b"b"},
    ("models", "refs/pr/7"): {"onnx/a.onnx": b"proposed"},
    ("models", "feature/x"): {"onnx/a.onnx": b"feature"},
    ("datasets", "main"): {"onnx/a.onnx": b"in a data set"},
}
"""The files of `me/repo`, by kind of repository and revision."""


def described(path, content):
    about = {"type": "file", "path": path, "size": len(content)}
    about["oid"] = hashlib.sha1(content).hexdigest()
    if path.endswith(".onnx"):
        about["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content)}
    return about


class MockHub(BaseHTTPRequestHandler):
    def answer(self):
        url = urlsplit(self.path)
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        is_api = parts[0] == "api"
        self.requests.append("listing" if is_api else "file")
        if fault := self.faults and self.faults.pop():
            return self.released.wait() if fault == "hang" else self.send(fault)
        parts = parts[is_api:]
        kind = parts.pop(0) if parts[0] in ("models", "datasets") else "models"
        owner, repository, _, revision, *path = parts
        if (owner, repository) != ("me", "repo"):
            return self.send(404, {"X-Error-Code": "RepoNotFound"})
        if (files := REPOSITORIES.get((kind, revision))) is None:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        path = "/".join(path)
        return self.tree(files, path, parse_qs(url.query)) if is_api else self.file(files, path)

    def tree(self, files, folder, query):
        """One file to a page."""
        prefix, recursive = f"{folder}/".lstrip("/"), query["recursive"][0].lower() == "true"
        names = [name for name in files if name.startswith(prefix)]
        if not names:
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        names = [name for name in names if recursive or "/" not in name[len(prefix) :]]
        at = int(query.get("cursor", [0])[-1])
        following = f'<{constants.ENDPOINT}{self.path}&cursor={at + 1}>; rel="next"'
        page = [described(name, files[name]) for name in names[at : at + 1]]
        self.send(200, {"Link": following} if names[at + 1 :] else {}, json.dumps(page).encode())

    def file(self, files, path):
        if path not in files:
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        about = described(path, files[path])
        headers = {"X-Repo-Commit": "c" * 40, "ETag": f'"{about["oid"]}"'}
        if "lfs" in about:
            headers["X-Linked-ETag"] = f'"{about["lfs"]["oid"]}"'
        self.send(200, headers, files[path])

    def send(self, status, headers=None, body=b""):
        self.send_response_only(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_GET = do_HEAD = answer


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch):
    class Handler(MockHub):
        requests, faults, released = [], [], threading.Event()

    with serving(Handler) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        for switch in ("TELEMETRY", "IMPLICIT_TOKEN"):
            monkeypatch.setattr(constants, f"HF_HUB_DISABLE_{switch}", True)
        yield Handler
        Handler.released.set()


@pytest.mark.parametrize(
    ("address", "name", "content"),
    [
        ("hf://me/repo", "onnx/a.onnx", b"main"),
        ("hf://models/me/repo/onnx", "b 1.onnx", b"b"),
        ("hf://datasets/me/repo", "onnx/a.onnx", b"in a data set"),
        ("hf://me/repo@refs/pr/7", "onnx/a.onnx", b"proposed"),
        ("hf://me/repo@refs/pr/7/onnx/a.onnx", "a.onnx", b"proposed"),
        ("hf://me/repo@refs%2Fpr%2F7/onnx", "a.onnx", b"proposed"),
        ("hf://me/repo@feature%2Fx/**/a.onnx", "onnx/a.onnx", b"feature"),
    ],
)
def test_addresses_mean_what_they_do_on_the_hub(tmp_path, address, name, content):
    found = SourceContents(Source(path=address), (), {})
    assert name in found.models
    assert open_source(found.root).fetch(name, tmp_path).read_bytes() == content


def test_files_cost_no_listing(mock_hub, tmp_path):
    repository = open_source("hf://me/repo")
    entries = repository.list()
    assert entries.keys() == REPOSITORIES["models", "main"].keys()
    mock_hub.requests.clear()
    assert {name: repository.stat(name) for name in entries} == entries
    assert repository.stat("onnx/none.onnx") is None
    repository.fetch("config.json", tmp_path)
    assert set(mock_hub.requests) == {"file"}


@pytest.mark.parametrize("fault", ["hang", 429])
def test_a_request_that_hangs_or_is_throttled_is_sent_again(mock_hub, monkeypatch, fault):
    monkeypatch.setattr(hub, "SILENCE_S", 0.2)
    monkeypatch.setattr("time.sleep", lambda _: None)
    repository = open_source("hf://me/repo/onnx")
    mock_hub.faults.append(fault)
    entry = repository.list()["a.onnx"]
    mock_hub.faults.append(fault)
    assert repository.stat("a.onnx") == entry


@pytest.mark.parametrize("address", ["hf://me/other", "hf://me/repo@v9"])
def test_a_missing_repository_or_revision_is_not_taken_for_an_empty_one(address):
    for call in (open_source(address).list, lambda: open_source(address).stat("a.onnx")):
        with pytest.raises(OSError, match=r"(Repository|Revision) Not Found"):
            call()


@pytest.mark.parametrize("address", ["hf://me", "hf://datasets/me", "hf://buckets/me/b"])
def test_an_address_without_a_repository_is_refused(address):
    with pytest.raises(ConfigError, match="OWNER/REPO"):
        open_source(address)


def test_the_hub_is_no_output():
    with pytest.raises(ConfigError, match="can only be a source"):
        open_store("hf://me/repo")
