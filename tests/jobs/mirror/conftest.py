import uuid

import pytest

from graphmill.jobs.stores import open_store
from tests.jobs.mirror.site import Site
from tests.jobs.stores import servers


@pytest.fixture(scope="package")
def s3_url(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def local(fleet, local_executor):
    """A job whose output is a folder."""
    return Site(fleet, str(fleet.output))


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def anywhere(request, fleet, local, monkeypatch):
    """A job whose output and state are in a folder, and then in a bucket."""
    if request.param == "folder":
        return local
    url = request.getfixturevalue("s3_url")
    servers.forget_clouds(monkeypatch, fleet.folder)
    for name, value in {**servers.S3_KEYS, "AWS_ENDPOINT_URL": url}.items():
        monkeypatch.setenv(name, value)
    open_store(f"s3://bucket/{uuid.uuid4().hex}").create("ready", b"")  # this makes the bucket
    return Site(fleet, f"s3://bucket/{uuid.uuid4().hex}/output")
