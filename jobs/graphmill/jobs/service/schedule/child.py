"""One run in a process of its own, which tells the scheduler's observers all that happens.

Ray ends a driver's whole process when the cluster's head dies, and a scheduler must outlive that.
A fresh process also picks up new plugins, and leaves no idle Ray between runs.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from operator import methodcaller
from typing import Any, cast

from graphmill.engine.errors import ConfigError
from graphmill.jobs.service.driver import run_job
from graphmill.jobs.service.monitoring import monitoring
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.runs import Run
from graphmill.jobs.tasks.observer import Observer, notifier

_GRACE_S = 20.0
_POLL_S = 0.2


class BrokeOff(Exception):
    """The run did not reach its end."""


def run_apart(job: Job, observers: Iterable[Observer], should_stop: Callable[[], bool]) -> bool:
    """Whether the run finished before `should_stop`, which is asked often. Raises BrokeOff."""
    notify, (ours, theirs) = notifier(observers), Pipe()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the scheduler, which passes it on
        )
    run: Run | None = None
    try:
        with ours, suppress(EOFError, ConnectionError):
            ours.send(job)
            while not should_stop():
                if ours.poll(_POLL_S):
                    event, arguments = ours.recv()
                    if event == "error":
                        raise BrokeOff(*arguments)
                    run = arguments[0] if event == "ended" else run
                    notify(methodcaller(event, *arguments))
            notify(lambda observer: observer.queue_changed(0, 0, 0.0))
            return bool(run and not run.stopped)
    finally:  # the closed pipe has told the child to stop
        try:
            child.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if run is None:
        raise BrokeOff(f"the run's process ended with status {child.returncode}")
    return not run.stopped


class _Relay:
    """Stands for the scheduler's observers."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, event: str) -> Callable[..., None]:
        def send(*arguments: Any) -> None:
            with suppress(OSError):  # the scheduler is gone, and we are stopping
                self._connection.send((event, arguments))

        return send


def _main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection, stop = Connection(descriptor), threading.Event()
    job, relay = connection.recv(), _Relay(connection)

    def stop_with_scheduler() -> None:
        connection.poll(None)
        stop.set()
        time.sleep(_GRACE_S)  # end before another scheduler takes over, whatever hangs
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=stop_with_scheduler, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    try:
        with monitoring(job) as monitors:
            run_job(job, observers=[*monitors, cast(Observer, relay)], stop=stop)
    except (ConfigError, OSError) as error:
        relay.error(str(error))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
