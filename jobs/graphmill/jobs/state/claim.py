"""A worker's hold on one record."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from graphmill.jobs.state.queue import RENEW_S, Queue, Record


class ClaimLost(Exception):
    """Another has changed the record: claimed it first, cancelled it or taken it over."""


class Claim:
    def __init__(self, queue: Queue, record: Record) -> None:
        self.record = record
        self._queue = queue
        self._lock = threading.RLock()
        self._lost = False

    def advance(self, **changes: Any) -> Record:
        with self._lock:
            if self._lost or not (record := self._queue.advance(self.record, **changes)):
                self._lost = True
                raise ClaimLost
            self.record = record
            return record

    def check(self) -> None:
        """Raise if a renewal has failed. Costs nothing."""
        if self._lost:
            raise ClaimLost

    def confirm(self) -> None:
        """Ask the store whether the claim is still ours, before a step that cannot be undone."""
        with self._lock:
            self._lost = self._lost or not self._queue.is_latest(self.record)
        self.check()

    def _renew(self, done: threading.Event) -> None:
        with suppress(ClaimLost):
            while not done.wait(RENEW_S):
                with self._lock, suppress(OSError):  # the store may be back in time
                    if self.record.state == "running":
                        self.advance()


@contextmanager
def claimed(queue: Queue, record: Record, **changes: Any) -> Iterator[Claim]:
    """Claim a queued job, and keep renewing the claim."""
    claim = Claim(queue, record)
    claim.advance(state="running", host=socket.gethostname(), **changes)
    done = threading.Event()
    threading.Thread(target=claim._renew, args=(done,), daemon=True).start()
    try:
        yield claim
    finally:
        done.set()
