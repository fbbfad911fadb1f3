"""Decide when a job fires, so that several schedulers fire it only once.

A job's latest firing is a queue record, which schedulers claim as workers claim models. Its
`queued_at` is when the job last fired. Any number of times missed since then make one run.
"""

import time
from collections.abc import Callable

from graphmill.jobs.service.monitoring import fleet_name
from graphmill.jobs.spec.cron import next_firing
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.claim import Heartbeat
from graphmill.jobs.state.queue import Queue, Record, state_location

ATTEMPTS = 3
"""Tries for one firing whose run breaks off."""
RETRY_S = 300.0
_MOST_SKEW_S = 86400.0
_IDLE_LOOK_S = 60.0
_FIRST_LOOK_S = 2.0


class Turns:
    def __init__(self, job: Job, monotonic: Callable[[], float] = time.monotonic) -> None:
        assert job.schedule
        self.queue = Queue(f"{state_location(job.output, job.state)}/schedule")
        self.due_at = float("inf")
        """When the job should next start, as of the last look."""
        self._name, self._schedule, self._timezone = fleet_name(job), job.schedule, job.timezone
        self._monotonic = monotonic
        self._looked_at = -float("inf")
        self._heartbeat: Heartbeat | None = None
        """Follows the claim of another scheduler while that one runs the job."""

    @property
    def runs_elsewhere(self) -> bool:
        return self._heartbeat is not None and not self._heartbeat.has_stopped

    def next_look_s(self, now: float) -> float:
        """The time until `due` is worth calling again. Each call costs store requests."""
        if self._heartbeat and self.runs_elsewhere:
            return self._heartbeat.next_look_s
        return min(self.due_at - now, self._looked_at + _IDLE_LOOK_S - self._monotonic())

    def due(self, now: float) -> Record | None:
        """The record to claim if the job should start now, and nobody is running it."""
        record = self.queue.get(self._name)
        if not record.queued_at or record.queued_at > now + _MOST_SKEW_S:
            # Counting starts here: for a new job, or after a clock that was far ahead.
            self.queue.advance(record, state="finished", queued_at=now, attempts=0)
            record = self.queue.get(self._name)
        self.due_at = next_firing(self._schedule, self._timezone, record.queued_at or now)
        self._looked_at = self._monotonic()
        if self._is_held(record):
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
        self._looked_at = -float("inf")  # look again as soon as the run is over
        return record.model_copy(update={"queued_at": at, "attempts": attempts, "setback": None})

    def _is_held(self, record: Record) -> bool:
        """Whether a scheduler has claimed the firing, and may still be alive."""
        if record.state != "running":
            self._heartbeat = None
        elif self._heartbeat is None:
            self._heartbeat = Heartbeat(record.number, _FIRST_LOOK_S, self._monotonic)
        else:
            self._heartbeat.saw(record.number)
        return self.runs_elsewhere
