import base64
import hmac
import uuid
from email.utils import formatdate
from http.client import HTTPConnection

import pytest

from graphmill.jobs.stores import open_store
from tests.jobs.stores import servers
from tests.jobs.stores.servers import AZURE_ACCOUNT, AZURE_KEY, S3_KEYS, proxy_to


@pytest.fixture(autouse=True)
def _no_clouds(monkeypatch, tmp_path):
    servers.forget_clouds(monkeypatch, tmp_path)


@pytest.fixture(scope="package")
def s3_port(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(scope="package")
def azure_port(tmp_path_factory):
    with servers.azurite(tmp_path_factory.mktemp("azure")) as port:
        _create_container(port, "bucket")
        yield port


@pytest.fixture
def on_s3(s3_port, monkeypatch):
    """An empty folder in an S3 bucket, and the proxy through which it is reached."""
    with proxy_to(s3_port) as proxy:
        for name, value in {**S3_KEYS, "AWS_ENDPOINT_URL": proxy.url}.items():
            monkeypatch.setenv(name, value)
        open_store(f"s3://bucket/{uuid.uuid4().hex}").create("ready", b"")  # this makes the bucket
        yield open_store(f"s3://bucket/{uuid.uuid4().hex}"), proxy


@pytest.fixture
def on_azure(azure_port, monkeypatch):
    with proxy_to(azure_port) as proxy:
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", AZURE_ACCOUNT)
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{proxy.url}/{AZURE_ACCOUNT}")
        yield open_store(f"az://bucket/{uuid.uuid4().hex}"), proxy


def _create_container(port, name):
    """obstore cannot make a container, so sign that one request by Azure's Shared Key scheme."""
    path = f"/{AZURE_ACCOUNT}/{name}"
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{key}:{value}" for key, value in headers.items())]
    signed = "\n".join([*lines, f"/{AZURE_ACCOUNT}{path}", "restype:container"])
    digest = hmac.digest(base64.b64decode(AZURE_KEY), signed.encode(), "sha256")
    headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(digest).decode()}"
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("PUT", f"{path}?restype=container", headers=headers)
    assert connection.getresponse().status == 201
    connection.close()
