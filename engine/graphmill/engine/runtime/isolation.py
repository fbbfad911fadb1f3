"""Running onnxruntime in a forked process, so that a crash on a test input is only an error.

Some kernels crash on empty tensors or on values that their model was never meant to see.
"""

import faulthandler
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from graphmill.engine.runtime import child
from graphmill.engine.runtime.child import Child, Crashed, answer
from graphmill.engine.runtime.faults import RunError

_is_wanted = ContextVar("isolation", default=True)


@contextmanager
def without_isolation() -> Iterator[None]:
    """Save the cost of forking. For a caller that repeats the work, with it, after a crash."""
    token = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(token)


class Isolated:
    """Calls `function` in a child process, which keeps its state until it is closed or crashes.

    Arguments, results and exceptions are pickled. Where the system cannot fork, the function is
    called in this process.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._child: Child | None = None

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None

    def __call__(self, *arguments: Any) -> Any:
        if not (child.CAN_FORK and _is_wanted.get()):
            return self._function(*arguments)
        self._child = self._child or Child(self._serve)
        try:
            return self._child.call(arguments)
        except Crashed as crash:
            self.close()
            if crash.was_killed:
                raise MemoryError("onnxruntime was killed, probably for lack of memory") from None
            raise RunError("onnxruntime crashes") from None

    def _serve(self, parent: Connection) -> None:
        gc.disable()  # freeing an inherited session would wait for threads that are not here
        _crash_quietly()
        while True:
            answer(parent, partial(self._function, *parent.recv()))


def _crash_quietly() -> None:
    """A crash here is expected, so it leaves no core file and no message on the user's terminal."""
    import resource  # Windows lacks it

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
