"""Claims on queue records: holding one, and noticing that its holder has died."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from graphmill.jobs.state.queue import CLAIM_S, RENEW_S, Queue, Record

LOOK_S = 25.0
"""The longest pause between two looks at someone else's claim. Each look costs store requests."""
_CONFIRM_S = 120.0


class ClaimLost(Exception):
    """Someone else has changed the record: claimed it first, cancelled it or taken it over."""


class Claim:
    """The right to work on one record and to write its next version."""

    def __init__(self, queue: Queue, record: Record, cancelled: threading.Event | None) -> None:
        self.record = record
        self.progress: Callable[[], str] = str
        """Gives the text that each renewal stores."""
        self._queue, self._cancelled = queue, cancelled
        self._lock = threading.RLock()
        self._lost = False
        self._confirmed_at = time.time()

    @property
    def is_lost(self) -> bool:
        """As far as is known without asking the store."""
        return self._lost or bool(self._cancelled and self._cancelled.is_set())

    def advance(self, **changes: Any) -> Record:
        """Store the record with these changes, or raise ClaimLost."""
        with self._lock:
            self.check()
            return self._hold(self._queue.advance(self.record, progress="", **changes))

    def check(self) -> None:
        """Raise ClaimLost if the claim is known to be lost. Costs no request."""
        if self.is_lost:
            raise ClaimLost

    def confirm(self) -> None:
        """Ask the store whether the claim is still ours, before a step that cannot be undone."""
        with self._lock:
            self._lost = self._lost or not self._queue.is_latest(self.record)
            self._confirmed_at = time.time()
        self.check()

    def _hold(self, record: Record | None) -> Record:
        if record is None:
            self._lost = True
            raise ClaimLost
        self.record = record
        return record

    def _keep_renewing(self, done: threading.Event) -> None:
        with suppress(ClaimLost):
            while not done.wait(RENEW_S):
                with self._lock, suppress(OSError):  # the store may be back in time
                    if self.record.state == "running":
                        self._renew()

    def _renew(self) -> None:
        """`Queue.renew` can miss a takeover, so confirm every late renewal and some others."""
        self.check()
        renewed_at = self.record.updated_at
        self._hold(self._queue.renew(self.record.replace(progress=self.progress())))
        now = time.time()
        if now - renewed_at > CLAIM_S / 2 or now - self._confirmed_at > _CONFIRM_S:
            self.confirm()


@contextmanager
def claimed(
    queue: Queue, record: Record, cancelled: threading.Event | None = None, **changes: Any
) -> Iterator[Claim]:
    """Claim a queued record, and keep renewing the claim until the end or until `cancelled`."""
    claim = Claim(queue, record, cancelled)
    claim.advance(state="running", host=socket.gethostname(), **changes)
    done = threading.Event()
    threading.Thread(target=claim._keep_renewing, args=(done,), daemon=True).start()
    try:
        yield claim
    finally:
        done.set()


class Heartbeat:
    """Tells from occasional looks at a record's number whether its claim is still being renewed.

    It uses our own clock, so that machines need not agree on the time. The pauses between looks
    double up to LOOK_S, which keeps a long wait cheap.
    """

    def __init__(
        self, number: int, first_pause_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._number, self._clock = number, clock
        self._silent_s, self._was_late = 0.0, False
        self._backoff_s = self._pause_s = first_pause_s
        self._looked_at = clock()

    @property
    def next_look_s(self) -> float:
        """The time until the next look is due."""
        return self._looked_at + self._pause_s - self._clock()

    @property
    def has_stopped(self) -> bool:
        return self._silent_s >= CLAIM_S

    def saw(self, number: int) -> bool:
        """Note the record's number as just read, and return whether it has changed."""
        elapsed_s, self._looked_at = self._clock() - self._looked_at, self._clock()
        changed, self._number = number != self._number, number
        is_late = elapsed_s > self._pause_s + RENEW_S
        if changed:
            self._silent_s = 0.0
        elif is_late and not self._was_late:
            # The store may have been away, which kept the holder out too. Give it time to renew.
            self._silent_s = min(self._silent_s + elapsed_s, max(0.0, CLAIM_S - 2 * RENEW_S))
        else:
            self._silent_s += elapsed_s if is_late else min(elapsed_s, self._pause_s)
        self._was_late = is_late
        self._backoff_s = min(2 * self._backoff_s, LOOK_S)
        left_s = CLAIM_S - self._silent_s
        self._pause_s = min(self._backoff_s, left_s) if left_s > 0 else self._backoff_s
        return changed
