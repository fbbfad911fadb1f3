"""Whose turn it is. A job's latest firing is a queue record that schedulers claim as workers do.

The record's `queued_at` is when the job last fired. However many times have passed since then,
they add up to one run.
"""

import time
from collections.abc import Callable

from graphmill.jobs.service.monitoring import fleet_name
from graphmill.jobs.spec.cron import next_firing
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.queue import CLAIM_S, Queue, Record, state_location

ATTEMPTS = 3
"""Tries for one firing whose run breaks off."""
RETRY_S = 300.0
_MOST_SKEW_S = 86400.0


class Turns:
    def __init__(self, job: Job, monotonic: Callable[[], float] = time.monotonic) -> None:
        assert job.schedule
        self.queue = Queue(f"{state_location(job.output, job.state)}/schedule")
        self.due_at = float("inf")
        """When the job should next start, as of the last look."""
        self._name, self._schedule, self._timezone = fleet_name(job), job.schedule, job.timezone
        self._monotonic = monotonic
        self._seen = (0, 0.0)
        """The number of a running record, and when we first saw it."""

    def due(self, now: float) -> Record | None:
        """The record to claim if the job should start now, and nobody is running it."""
        record = self.queue.get(self._name)
        if not record.queued_at or record.queued_at > now + _MOST_SKEW_S:
            # Counting starts here: for a new job, or after a clock that was far ahead.
            self.queue.advance(record, state="finished", queued_at=now, attempts=0)
            record = self.queue.get(self._name)
        self.due_at = next_firing(self._schedule, self._timezone, record.queued_at or now)
        if record.state == "running" and not self._is_abandoned(record):
            return None
        if self.due_at <= now:
            return self._fired(record, now, attempts=0)
        if record.state == "finished" or record.attempts >= ATTEMPTS:
            return None
        if record.setback and now < record.updated_at + RETRY_S:
            self.due_at = min(self.due_at, record.updated_at + RETRY_S)
            return None
        return self._fired(record, max(now, record.queued_at), record.attempts)

    def _fired(self, record: Record, at: float, attempts: int) -> Record:
        return record.model_copy(update={"queued_at": at, "attempts": attempts, "setback": None})

    def _is_abandoned(self, record: Record) -> bool:
        """By our own clock, so that machines need not agree on the time."""
        if self._seen[0] != record.number:
            self._seen = (record.number, self._monotonic())
        return self._monotonic() - self._seen[1] >= CLAIM_S
