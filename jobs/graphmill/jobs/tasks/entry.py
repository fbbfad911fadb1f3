"""What runs in a Ray task: claim a job, try it once, and record how that went."""

from functools import cache
from typing import Any

from graphmill.engine.result import Cause
from graphmill.jobs.executors.ray.session import restore_home
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.spec.job import Limits
from graphmill.jobs.state.claim import Claim, ClaimLost, claimed
from graphmill.jobs.state.queue import Failure, Queue, Record
from graphmill.jobs.tasks.attempt import Attempt, Outgrown, Reported
from graphmill.jobs.tasks.isolation import Isolator, Setback
from graphmill.jobs.tasks.task import Task

_WORTH_REPEATING = frozenset(
    {Cause.CRASH, Cause.DISK_FULL, Cause.IO, Cause.SOURCE_CHANGED, Cause.WORKER_LOST}
)


@cache
def _isolator() -> Isolator:
    """One for the life of the worker, so that its fork server stays warm."""
    return Isolator()


def describe() -> Any:
    """The versions and plugin faults of this worker's fork server, which is then warm."""
    restore_home()
    with scratch_folder() as scratch:
        return _isolator().call({"call": "describe"}, Limits(), scratch, lambda: None)


def work(
    task: Task, record: Record, run: str, admitted_bytes: int, refusal: Failure | None
) -> Record | None:
    """Return the record as we left it, or None if it is no longer ours.

    With a `refusal` the model has failed already, and only `on_failure` remains to be done.
    """
    restore_home()
    queue, attempts = Queue(task.state), record.attempts + (refusal is None)
    try:
        with (
            scratch_folder() as scratch,
            claimed(queue, record, run=run, attempts=attempts, source=task.source) as claim,
        ):
            attempt = Attempt(task, claim, scratch, _isolator())
            if refusal:
                return claim.advance(state="finished", commit=attempt.fail(refusal))
            return _try(task, attempt, claim, admitted_bytes)
    except ClaimLost:
        return None


def _try(task: Task, attempt: Attempt, claim: Claim, admitted_bytes: int) -> Record:
    attempts = claim.record.attempts
    try:
        commit = attempt.run(admitted_bytes)
    except Outgrown:
        return claim.advance(state="queued", attempts=attempts - 1, size_bytes=attempt.size_bytes)
    except (Setback, OSError) as error:
        failure = error.failure if isinstance(error, Setback) else Failure.of_storage(error)
        if failure.cause in _WORTH_REPEATING and attempts < task.recipe.terms.limits.attempts:
            return claim.advance(state="queued", setback=failure)
        commit = attempt.fail(failure, error.result if isinstance(error, Reported) else None)
    return claim.advance(state="finished", commit=commit)
