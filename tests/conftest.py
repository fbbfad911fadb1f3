import os
import signal
from unittest import mock

import pytest

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def operator_library():
    """The path of a real library of custom operators."""
    with mock.patch.dict(os.environ):  # the import would switch child processes to a slow protobuf
        return pytest.importorskip("onnxruntime_extensions").get_library_path()
