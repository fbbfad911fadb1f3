"""Start one of our modules as a child process, and exchange Python objects with it.

This is the one protocol between Graphmill's processes: a `multiprocessing` connection, whose
closing tells either side that the other is gone. `multiprocessing` cannot start the child itself,
because it would import the caller's main script again.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO

import psutil


class ChildProcess:
    """Runs `module` in a session of its own, so that signals to our process group spare it."""

    def __init__(
        self, module: str, env: Mapping[str, str] | None = None, log: IO[bytes] | int | None = None
    ) -> None:
        """`env` adds to our environment. The child's output goes to `log`, or where ours goes."""
        self.connection, theirs = Pipe()
        same_imports = {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                env={**os.environ, **same_imports, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def end(self, grace_s: float) -> int:
        """Ask the child to end, kill what is left of it after `grace_s`, and return its status."""
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_s)
        kill_tree(self.process.pid)
        return self.process.wait()


def connect_to_parent() -> Connection:
    """In a module that `ChildProcess` started, open the connection to its parent."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def kill_tree(leader: int) -> None:
    """Kill a process group, and the leader's descendants that have left the group."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
