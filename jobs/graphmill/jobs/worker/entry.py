"""What a worker does with a task: claim its record, try it once, and record the outcome."""

import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphmill.engine.result import Cause
from graphmill.jobs.planning.task import Task
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.state.claim import Claim, ClaimLost, claimed
from graphmill.jobs.state.measurements import StateCache
from graphmill.jobs.state.queue import Failure, Queue, Record
from graphmill.jobs.worker.attempt import Attempt, ModelFailed, NeedsMoreMemory
from graphmill.jobs.worker.children import ForkServer
from graphmill.jobs.worker.isolation import AttemptFailed, Isolator, read_progress
from graphmill.jobs.worker.pipeline import PipelineWork
from graphmill.jobs.worker.workspace import Workspace

_WORTH_REPEATING = frozenset(
    {Cause.CRASH, Cause.DISK_FULL, Cause.IO, Cause.SOURCE_CHANGED, Cause.WORKER_LOST}
)
_SMALL_BYTES = 8 << 20  # for a larger model, a new child costs little beside the work


@dataclass(frozen=True)
class Assignment:
    """A task as the driver hands it to a worker."""

    task: Task
    record: Record
    """The queued record to claim."""
    run: str
    admitted_bytes: int
    """The memory that was set aside for the task."""
    refusal: Failure | None = None
    """Why the model has failed already, so that only `on_failure` remains to be done."""


def work(
    assignment: Assignment, server: ForkServer, cancelled: threading.Event | None = None
) -> Record | None:
    """Do the assignment and return its new record, or None if the claim on it was lost.

    Setting `cancelled` gives the claim up, so that nothing more is published.
    """
    try:
        with scratch_folder() as scratch, _claim(assignment, cancelled) as claim:
            claim.progress = partial(read_progress, scratch)
            if pipeline := assignment.task.pipeline:
                shared = PipelineWork(pipeline, scratch)
                return _work_on_pipeline(assignment, claim, shared, server, cancelled)
            space = Workspace(assignment.task, scratch)
            # The other variants come first, while our claim shows the driver that we are alive.
            for task in () if assignment.refusal else assignment.task.followers:
                record = Queue(task.state).get(task.name)
                if record.state == "queued" and not record.attempts:
                    follower = replace(assignment, task=task, record=record)
                    with suppress(ClaimLost), _claim(follower, cancelled) as its_claim:
                        its_claim.advance(**_try(follower, its_claim, space, server))
            return claim.advance(**_try(assignment, claim, space, server))
    except ClaimLost:
        return None


def _work_on_pipeline(
    assignment: Assignment,
    claim: Claim,
    shared: PipelineWork,
    server: ForkServer,
    cancelled: threading.Event | None,
) -> Record:
    """The other files are claimed only once the work is done, so that a retry finds them queued."""
    changes = _try(assignment, claim, shared.space_of(assignment.task), server, shared)
    result = changes["commit"].result if "commit" in changes else None
    refusal = None
    if result and result.status == "failed":
        refusal = Failure(cause=result.cause or Cause.INTERNAL, error=result.error or "")
    for task in assignment.task.followers if result else ():
        if (record := Queue(task.state).get(task.name)).state == "queued":
            follower = replace(assignment, task=task, record=record, refusal=refusal)
            with suppress(ClaimLost), _claim(follower, cancelled) as own:
                own.advance(**_try(follower, own, shared.space_of(task), server, shared))
    return claim.advance(**changes)


def _claim(
    assignment: Assignment, cancelled: threading.Event | None
) -> AbstractContextManager[Claim]:
    task, record = assignment.task, assignment.record
    about = {"run": assignment.run, "source": task.source, "origin": task.origin}
    attempts = record.attempts + (assignment.refusal is None)
    return claimed(Queue(task.state), record, cancelled, attempts=attempts, **about)


def _may_share_a_child(task: Task, claim: Claim, space: Workspace) -> bool:
    if task.recipe.terms.verify.libraries:  # they cannot be unloaded
        return False
    if space.exact_phase:  # repeating a call in a new child would not replace what is kept there
        return False
    return max(task.size_bytes, claim.record.size_bytes) <= _SMALL_BYTES


def _try(
    assignment: Assignment,
    claim: Claim,
    space: Workspace,
    server: ForkServer,
    pipeline: PipelineWork | None = None,
) -> dict[str, Any]:
    """Make one attempt, and return the changes to its record."""
    task, attempts = assignment.task, claim.record.attempts
    isolator = Isolator(server, _may_share_a_child(task, claim, space), StateCache(task.state))
    attempt = Attempt(task, claim, space, isolator, pipeline)
    if assignment.refusal:
        return {"state": "finished", **attempt.fail(assignment.refusal)}
    try:
        outcome = attempt.run(assignment.admitted_bytes)
    except NeedsMoreMemory:
        size_bytes = (pipeline or space.source).size_bytes
        return {"state": "queued", "attempts": attempts - 1, "size_bytes": size_bytes}
    except (AttemptFailed, OSError) as error:
        failure = error.failure if isinstance(error, AttemptFailed) else Failure.of_storage(error)
        if failure.cause in _WORTH_REPEATING and attempts < task.recipe.terms.limits.attempts:
            return {"state": "queued", "setback": failure}
        outcome = attempt.fail(failure, error.result if isinstance(error, ModelFailed) else None)
    return {"state": "finished", **outcome}
