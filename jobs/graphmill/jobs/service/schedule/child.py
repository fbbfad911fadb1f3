"""Run one job in a child process, which relays its events to the scheduler's observers.

Ray ends a driver's whole process when the cluster's head dies, and a scheduler must outlive that.
A new process also picks up changed plugins, and leaves no idle Ray between runs.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from operator import methodcaller
from typing import Any, cast

from graphmill.engine.errors import ConfigError
from graphmill.engine.runtime.child import Child
from graphmill.jobs.service.driver import run_job
from graphmill.jobs.service.monitoring import monitoring
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.runs import Observer, Run, notifier

_GRACE_S = 20.0
_POLL_S = 0.2


class RunFailed(Exception):
    """The run ended with an error, or its process died."""


def run_apart(job: Job, observers: Iterable[Observer], should_stop: Callable[[], bool]) -> bool:
    """Run `job` in a child process, and return whether it finished. Raises RunFailed.

    `should_stop` is asked several times a second, and stops the run by returning True.
    """
    notify, child = notifier(observers), Child(__name__)
    run: Run | None = None
    try:
        with suppress(EOFError, ConnectionError):
            child.connection.send(job)
            while not should_stop():
                if child.connection.poll(_POLL_S):
                    event, arguments = child.connection.recv()
                    if event == "error":
                        raise RunFailed(*arguments)
                    run = arguments[0] if event == "ended" else run
                    notify(methodcaller(event, *arguments))
            notify(lambda observer: observer.queue_changed(0, 0, 0.0))
            return bool(run and not run.stopped)
    finally:
        status = child.end(_GRACE_S)
    if run is None:
        raise RunFailed(f"the run's process ended with status {status}")
    return not run.stopped


class _Relay:
    """An observer that sends each event to the scheduler."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, event: str) -> Callable[..., None]:
        def send(*arguments: Any) -> None:
            with suppress(OSError):  # the scheduler is gone, and we are stopping
                self._connection.send((event, arguments))

        return send


def main(connection: Connection) -> None:
    job, relay, stop = connection.recv(), _Relay(connection), threading.Event()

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
