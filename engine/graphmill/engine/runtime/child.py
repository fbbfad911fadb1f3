"""The one way to run a child process, and to call a function in it.

Parent and child exchange Python objects over a `multiprocessing` connection, whose closing tells
either side that the other is gone. `multiprocessing` does not start the child, because it would
import the caller's main script again, and refuses inside a pool's worker.
"""

import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, TypeVar

from graphmill.engine.errors import ModelError

CAN_FORK = hasattr(os, "fork")
_KILL = 9  # Windows has no name for this signal
_Answer = TypeVar("_Answer")


class Crashed(ModelError):
    """The child process ended without an answer. Its one argument is the exit status."""

    @property
    def was_killed(self) -> bool:
        return bool(self.args[0] == -_KILL)

    def __str__(self) -> str:
        if self.was_killed:
            return "the process was killed (SIGKILL), perhaps for lack of memory"
        status = self.args[0]  # negative for a POSIX signal; large for a crash on Windows
        how = f"exit status {status:#x}" if status > 255 else f"exit status {status}"
        with suppress(ValueError):
            how = signal.Signals(-status).name
        return f"onnxruntime or a plugin crashed ({how})"


class Child:
    """A process that runs `main(connection)`.

    A function runs in a fork of this process. The name of a module stands for that module's
    `main`, which runs in a new interpreter and a session of its own, so that signals to our process
    group spare it. `env` adds to its environment, and its output goes to `log` if that is given.
    """

    def __init__(
        self,
        main: Callable[[Connection], None] | str,
        env: Mapping[str, str] | None = None,
        log: IO[bytes] | int | None = None,
    ) -> None:
        self.connection, theirs = Pipe()
        self._status: int | None = None
        with theirs:
            self._process = _start(main, theirs, env or {}, log) if isinstance(main, str) else None
            self.pid = self._process.pid if self._process else self._fork(main, theirs)

    def call(self, request: Any) -> Any:
        """Return or raise what the child sends back through `answer`. Raises Crashed."""
        try:
            self.connection.send(request)
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            raise Crashed(self.status(wait=True)) from None
        if error is not None:
            raise error
        return result

    def status(self, wait: bool = False) -> int | None:
        """The exit status, or None while the child runs."""
        if self._process:
            return self._process.wait() if wait else self._process.poll()
        if self._status is None:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def kill(self) -> None:
        """End the child at once."""
        if self.status() is None:
            os.kill(self.pid, _KILL)
        self.connection.close()
        self.status(wait=True)

    def end(self, grace_s: float) -> int | None:
        """Hang up on a new interpreter, and kill all that is left of it after `grace_s`."""
        assert self._process
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        kill_tree(self.pid)
        return self.status(wait=True)

    def _fork(self, main: Any, theirs: Connection) -> int:
        _flush_output()  # or the child would print it again
        if pid := os.fork():
            return pid
        status = 1
        try:
            self.connection.close()
            main(theirs)
            status = 0
        except SystemExit as ending:
            status = ending.code if isinstance(ending.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            _flush_output()
            os._exit(status)


def _start(
    module: str, theirs: Connection, env: Mapping[str, str], log: IO[bytes] | int | None
) -> "subprocess.Popen[bytes]":
    handle = theirs.fileno()
    inherited: dict[str, Any] = {"pass_fds": [handle]}
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        inherited = {"close_fds": False}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, module, str(handle)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
        **inherited,
    )


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # it may be missing or closed
            stream.flush()


def answer(parent: Connection, work: Callable[[], Any]) -> None:
    """In a child: send what `work` returns or raises to the parent's `call`."""
    try:
        reply: tuple[Any, Exception | None] = work(), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        reply = None, error
    _flush_output()  # the parent may kill us as soon as it has the reply
    parent.send(reply)


def in_child(work: Callable[[], _Answer], *, fresh: bool = False) -> _Answer:
    """Return or raise what `work` does in a child process. `work` and its answer must pickle.

    A `fresh` child shares no memory with this process, and prints nothing.
    """
    # A fork costs nothing, but Windows has none and macOS's system libraries do not survive one.
    forks = CAN_FORK and sys.platform == "linux" and not fresh
    child = Child(main if forks else __name__, log=subprocess.DEVNULL if fresh else None)
    try:
        return child.call(work)  # type: ignore[no-any-return]
    finally:
        child.kill()


def main(parent: Connection) -> None:
    """The child of `in_child`."""

    def exit_with_parent() -> None:
        parent.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    work = parent.recv()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    answer(parent, work)


def kill_tree(leader: int) -> None:
    """Kill a process group, and the leader's descendants that have left the group."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, _KILL)


if __name__ == "__main__":
    if sys.platform == "win32":
        from multiprocessing.connection import PipeConnection as Connection
    else:
        os.set_inheritable(int(sys.argv[2]), False)
    import_module(sys.argv[1]).main(Connection(int(sys.argv[2])))
