"""A worker's handles on the fork server and on the children that it forks."""

import signal
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from graphmill.engine.runtime.child import Child, kill_tree

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # threads do not survive a fork
_EXIT_S = 5.0
PROGRESS_FILE = "progress"
"""Lies beside a child's log, and says what it is doing."""


class Answer(NamedTuple):
    """What a child sends back for a call."""

    reply: Any
    went_wrong: bool
    """The reply reports a failed model or pass."""
    is_clean: bool
    """The call left nothing behind in the process."""
    imported: list[str]
    """Modules that the server can import once for all later children."""


class CacheCall(NamedTuple):
    """Sent by a child, in the middle of a call, to have the worker use the job's `Cache`.

    A store's client starts threads, which the child's own forks would lack.
    """

    method: str
    arguments: tuple[Any, ...]


class ForkedChild:
    """One forked process. It starts a little later than this object is made."""

    def __init__(self) -> None:
        self.calls, self.their_calls = Pipe()
        self.status, self.their_status = Pipe()
        self.pid: int | None = None
        self.is_used = False
        """Whether it has answered a call before."""

    def exit_status(self) -> int | None:
        """Wait for the exit status of a child that has hung up. None if the server died too."""
        if self.pid and not self.status.poll(_EXIT_S):
            kill_tree(self.pid)
        with suppress(EOFError, ConnectionError):
            return int(self.status.recv()) if self.status.poll(_EXIT_S) else -signal.SIGKILL
        return None

    def close(self) -> None:
        """Let an idle child exit."""
        self.calls.close()
        self.status.close()

    def kill(self) -> None:
        """End a busy child and all that it started."""
        self.calls.close()
        with suppress(EOFError, ConnectionError):
            if self.pid is None and self.status.poll():
                self.pid = self.status.recv()
            if self.pid and not self.status.poll():  # once it has exited, its id may be another's
                kill_tree(self.pid)
        self.close()


class ForkServer:
    """Provides children to any number of threads. The server starts when first needed."""

    def __init__(self, plugin_files: Sequence[Path] = ()) -> None:
        self._plugin_files = list(plugin_files)
        self._lock = threading.Lock()
        self._server: Child | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._idle: list[ForkedChild] = []
        self._preload: list[str] = []

    def take(self, reuse: bool) -> ForkedChild:
        """An idle child if there is one and `reuse` allows it, or else a new one."""
        with self._lock:
            if reuse and self._idle:
                return self._idle.pop()
            child, server = ForkedChild(), self._running_server()
            preload, self._preload = self._preload, []
            with child.their_calls, child.their_status, suppress(ConnectionError):
                server.connection.send(preload)
                for end in (child.their_calls, child.their_status):
                    send_handle(server.connection, end.fileno(), server.pid)
            return child

    def give_back(self, child: ForkedChild, answer: Answer, reuse: bool) -> None:
        """Keep a child that has answered for a later call, if `reuse` and its state allow it."""
        child.is_used = True
        with self._lock:
            self._preload = sorted({*self._preload, *answer.imported})
            if reuse and answer.is_clean and not answer.went_wrong:
                self._idle.append(child)
            else:
                child.close()

    def last_output(self) -> str:
        """What the server has printed, to explain its death."""
        with self._lock:
            self._log.seek(0)
            return self._log.read().decode(errors="replace")

    def close(self) -> None:
        """End the server and its children."""
        with self._lock:
            self._stop()

    def _running_server(self) -> Child:
        if self._server is None or self._server.status() is not None:
            self._stop()
            self._server = Child(f"{__package__}.forkserver", _ONE_THREAD, self._log)
            with suppress(ConnectionError):
                self._server.connection.send(self._plugin_files)
        return self._server

    def _stop(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._server:
            self._server.end(grace_s=0.5)
            self._server = None


def private_bytes(process: psutil.Process) -> int:
    """Resident memory without mapped files, whose pages the kernel can drop."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
