"""Running a command's work in a child process, so that a crash in native code can be reported.

onnxruntime and custom operators can abort or segfault on a bad model, which Python cannot catch.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from graphmill.engine.runtime import child
from graphmill.engine.runtime.memory import rare_collections
from graphmill.jobs.scratch import scratch_folder

_Answer = TypeVar("_Answer")


def in_child(work: Callable[[], _Answer]) -> _Answer:
    """Do `work` in a child process, whose temporary files go however it ends. Raises Crashed."""
    with scratch_folder() as scratch:
        return child.in_child(partial(_work_in, str(scratch), work))


@rare_collections()
def _work_in(scratch: str, work: Callable[[], _Answer]) -> _Answer:
    tempfile.tempdir = scratch
    return work()
