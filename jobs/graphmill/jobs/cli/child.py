"""Running a command's work in a child process, so that a crash in native code can be reported.

onnxruntime and custom operators can abort or segfault on a bad model, which Python cannot catch.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from graphmill.engine.errors import ModelError
from graphmill.jobs.scratch import scratch_folder

_Answer = TypeVar("_Answer")


class Crashed(ModelError):
    """The child process ended without an answer."""


def in_child(work: Callable[[], _Answer]) -> _Answer:
    """Return or raise what `work` does in a child process. `work` and its answer must pickle."""
    # A fork costs nothing, but Windows has none and macOS's system libraries do not survive one.
    forks = sys.platform == "linux" and hasattr(os, "fork")
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    with scratch_folder() as scratch, receiver:
        child = context.Process(target=_serve, args=(work, sender, str(scratch)))
        child.start()
        sender.close()
        try:
            answer, error = receiver.recv()
        except EOFError:
            child.join()
            raise Crashed(_describe_exit(child.exitcode)) from None
        except KeyboardInterrupt:
            child.kill()
            raise
        finally:
            child.join()
    if error is not None:
        raise error
    return answer  # type: ignore[no-any-return]


def _serve(work: Callable[[], Any], sender: Any, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    tempfile.tempdir = scratch  # which the parent removes, however this process ends
    # Imports and graphs make many objects and little garbage, so it pays to collect seldom.
    gc.set_threshold(200_000, 50, 100)
    try:
        sender.send((work(), None))
    except Exception as error:
        error.add_note(traceback.format_exc())
        sender.send((None, error))
    gc.freeze()  # spares a last collection at exit


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _describe_exit(code: int) -> str:
    """A negative code is a POSIX signal. Windows reports a crash as a large positive one."""
    how = f"exit status {code:#x}" if code > 255 else f"exit status {code}"
    with suppress(ValueError):
        how = signal.Signals(-code).name
    if how == "SIGKILL":
        return "the process was killed (SIGKILL), perhaps for lack of memory"
    return f"onnxruntime or a plugin crashed ({how})"
