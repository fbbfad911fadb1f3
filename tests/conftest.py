import os
import signal
from unittest import mock

import pytest

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """Tests share their kernel timings with each other, but not with the user."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture
def operator_library():
    """The path of a real library of custom operators."""
    with mock.patch.dict(os.environ):  # the import would switch child processes to a slow protobuf
        return pytest.importorskip("onnxruntime_extensions").get_library_path()
