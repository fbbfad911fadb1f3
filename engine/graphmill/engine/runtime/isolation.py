"""Running onnxruntime in a forked process, so that a crash on a test input is only an error.

Some kernels crash on empty tensors or on values that their model was never meant to see.
"""

import faulthandler
import gc
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from graphmill.engine.runtime.faults import RunError

CAN_FORK = hasattr(os, "fork")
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
        self._child: tuple[int, Connection] | None = None

    def close(self) -> None:
        if self._child:
            os.kill(self._child[0], signal.SIGKILL)
            self._wait(*self._child)

    def __call__(self, *arguments: Any) -> Any:
        if not (CAN_FORK and _is_wanted.get()):
            return self._function(*arguments)
        self._child = pid, connection = self._child or self._fork()
        try:
            connection.send(arguments)
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            if self._wait(pid, connection) == -signal.SIGKILL:
                raise MemoryError("onnxruntime was killed, probably for lack of memory") from None
            raise RunError("onnxruntime crashes") from None
        if error:
            raise error
        return result

    def _fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        if pid := os.fork():
            theirs.close()
            return pid, ours
        try:
            ours.close()
            gc.disable()  # freeing an inherited session would wait for threads that are not here
            _crash_quietly()
            while True:
                arguments = theirs.recv()
                try:
                    theirs.send((self._function(*arguments), None))
                except Exception as error:
                    theirs.send((None, error))
        finally:
            os._exit(0)

    def _wait(self, pid: int, connection: Connection) -> int:
        self._child = None
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _crash_quietly() -> None:
    """A crash here is expected, so it leaves no core file and no message on the user's terminal."""
    import resource  # Windows lacks it

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
