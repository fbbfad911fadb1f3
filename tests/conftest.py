import os
import signal
import uuid
from unittest import mock

import pytest

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    """Keeps kernel timings out of the user's own cache."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield os.environ["XDG_CACHE_HOME"]


@pytest.fixture(autouse=True)
def empty_cache(cache_folder, monkeypatch):
    """No test finds the timings of another."""
    monkeypatch.setenv("XDG_CACHE_HOME", f"{cache_folder}/{uuid.uuid4()}")
    monkeypatch.setenv("XDG_STATE_HOME", f"{cache_folder}/state")


@pytest.fixture
def operator_library():
    """The path of a real library of custom operators."""
    with mock.patch.dict(os.environ):  # the import would switch child processes to a slow protobuf
        return pytest.importorskip("onnxruntime_extensions").get_library_path()
