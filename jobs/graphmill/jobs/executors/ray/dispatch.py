"""Feeding queued jobs to Ray, and seeing each one to its end whatever dies on the way."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray

from graphmill.engine.result import Cause, Result
from graphmill.jobs.executors.ray.rollout import Placement, roll_out
from graphmill.jobs.redaction import redact
from graphmill.jobs.state.queue import CLAIM_S, Commit, Failure, Record
from graphmill.jobs.tasks.entry import work
from graphmill.jobs.tasks.observer import Notify
from graphmill.jobs.tasks.plan import Plan
from graphmill.jobs.tasks.task import Task

_TICK_S = 1.0
_WAIT_S = 0.2


@dataclass
class _Pending:
    """A job that has no outcome yet."""

    task: Task
    rank: int
    ref: Any = None
    """Its Ray task, if we have one out."""
    sent_at: float = 0.0
    seen: int = 0
    """The number of the record when we last looked."""
    silent_s: float = 0.0
    """How long its claim has gone unrenewed while we could read the store."""


class Dispatcher:
    """Each job is waiting here, out on Ray, or claimed by another run and watched."""

    def __init__(
        self,
        plan: Plan,
        run: str,
        workers: int | None,
        notify: Notify,
        settle: Callable[[Task, Record], None],
    ) -> None:
        self._plan, self._queue, self._run = plan, plan.queue, run
        self._workers, self._notify, self._settle = workers, notify, settle
        self._pending: dict[str, _Pending] = {}
        self._waiting: list[tuple[int, str]] = []
        self._out: dict[Any, _Pending] = {}
        self._watched: dict[str, _Pending] = {}
        self._ray_faults: Counter[str] = Counter()
        self._nodes: dict[str, dict[str, float]] | None = None
        self._saw_cancel = False
        self._last_shape = (0, 0)
        self._placement = Placement()

    def run(self, tasks: Sequence[Task], stop: threading.Event) -> None:
        """Settle every task, in about this order, or as many as there is time for before `stop`."""
        if not all(task.companion for task in tasks):
            self._placement = roll_out(self._plan.recipes, self._note, stop)
        self._pending = {task.name: _Pending(task, rank) for rank, task in enumerate(tasks)}
        for job in [*self._pending.values()]:
            self._route(job, self._plan.record(job.task))
        ticked = time.monotonic()
        self._look_at_nodes()
        try:
            while self._pending and not stop.is_set():
                self._send()
                if self._out:
                    for ref in ray.wait([*self._out], timeout=_WAIT_S)[0]:
                        self._land(ref)
                elif self._pending:
                    stop.wait(_WAIT_S)
                if self._pending and (elapsed_s := time.monotonic() - ticked) >= _TICK_S:
                    ticked = time.monotonic()
                    self._tick(min(elapsed_s, 2 * _TICK_S))  # time in an outage does not count
        finally:
            self._recall()
            self._notify(lambda observer: observer.queue_changed(0, 0, 0.0))

    def _route(self, job: _Pending, record: Record) -> None:
        """Put a job that is neither waiting nor out where its latest record says."""
        task = job.task
        self._plan.records[task.name] = record
        self._watched.pop(task.name, None)
        job.silent_s = 0.0
        if record.state == "running":
            self._watched[task.name] = job
        elif record.state == "cancelled" or self._is_outcome(task, record):
            self._saw_cancel |= record.state == "cancelled"
            del self._pending[task.name]
            self._settle(task, record)
        elif record.state == "finished":  # by another run, from another source or settings
            self._route(job, self._queue.enqueue(record) or self._queue.get(task.name))
        else:
            heapq.heappush(self._waiting, (job.rank, task.name))

    def _is_outcome(self, task: Task, record: Record) -> bool:
        if record.state != "finished" or not record.commit:
            return False
        if record.run == self._run:
            return True
        same = record.commit.recipe == task.recipe.digest
        return same and self._plan.read_the_same(task, record)

    def _send(self) -> None:
        # Up to as many as can run wait in Ray: they keep workers busy, and show as demand to the
        # autoscaler. The rest wait here, where their order holds.
        cpus = self._cpus()
        window = self._workers if self._workers and self._workers < cpus else max(2 * cpus, 2)
        while self._waiting and len(self._out) < window:
            if not (job := self._pending.get(self._waiting[0][1])):
                heapq.heappop(self._waiting)
                continue
            task, record = job.task, self._plan.record(job.task)
            memory_bytes = task.memory_bytes(max(task.size_bytes, record.size_bytes))
            shape = (task.recipe.terms.threads, memory_bytes)
            if refusal := self._refusal(task, record, *shape):
                shape = (1, 0)
            if len(self._out) > cpus and shape != self._last_shape:
                break  # Ray keeps the order only among equal asks
            heapq.heappop(self._waiting)
            self._last_shape = shape
            remote = _remote(*shape, self._placement)
            job.ref = remote.remote(task, record, self._run, memory_bytes, refusal)
            job.sent_at = time.monotonic()
            self._out[job.ref] = job
            if not (refusal or task.companion):
                self._notify(lambda observer: observer.started(task.name))  # noqa: B023

    def _refusal(self, task: Task, record: Record, cpus: int, memory_bytes: int) -> Failure | None:
        if record.setback and record.attempts >= task.recipe.terms.limits.attempts:
            return record.setback
        nodes = (self._nodes or {}).values()
        if not nodes or any(n["CPU"] >= cpus and n.get("memory", 0) >= memory_bytes for n in nodes):
            return None
        most_bytes = max(node.get("memory", 0) for node in nodes)
        return Failure(
            cause=Cause.TOO_LARGE,
            error=f"needs about {memory_bytes / 2**30:.1f} GiB of memory and {cpus} CPU, which no "
            f"node has (at most {most_bytes / 2**30:.1f} GiB); add a larger node, or ask for "
            "less with limits.memory or threads",
        )

    def _land(self, ref: Any) -> None:
        job = self._out.pop(ref)
        job.ref, name = None, job.task.name
        try:
            record = ray.get(ref)
        except ray.exceptions.RayError as error:
            self._recover(job, _failure_of(error))
            return
        if record and record.state == "queued" and record.attempts > self._attempts(job):
            self._tell_retry(job, record)
        self._route(job, record or self._queue.get(name))

    def _recover(self, job: _Pending, failure: Failure) -> None:
        """Ray lost our task, before or after it had claimed the job."""
        task = job.task
        self._ray_faults[task.name] += 1
        try:
            record = self._queue.get(task.name)
            if record.state == "running" and record.run == self._run:
                record = self._take_back(job, record, failure)
        except OSError as error:
            if (failure := Failure.of_storage(error)).cause != Cause.DISK_FULL:
                raise
        else:
            hopeless = self._ray_faults[task.name] > task.recipe.terms.limits.attempts + 2
            if record.state != "queued" or not hopeless:
                self._route(job, record)
                return
        # No worker gets as far as recording it. The job stays queued for the next run.
        result = Result(source=task.source, status="failed", **dict(failure))
        commit = Commit(result=result, run=self._run, recipe="", allowance="")
        del self._pending[task.name]
        self._settle(task, Record(name=task.name, state="finished", commit=commit))

    def _take_back(self, job: _Pending, record: Record, failure: Failure) -> Record:
        if not (queued := self._queue.advance(record, state="queued", setback=failure)):
            return self._queue.get(record.name)
        self._tell_retry(job, queued)
        return queued

    def _tell_retry(self, job: _Pending, record: Record) -> None:
        if (why := record.setback) and record.attempts < job.task.recipe.terms.limits.attempts:
            self._notify(lambda observer: observer.retried(record.name, why.cause, why.error))

    def _attempts(self, job: _Pending) -> int:
        return self._plan.record(job.task).attempts

    def _tick(self, elapsed_s: float) -> None:
        nodes_changed = self._look_at_nodes()
        long_ago = time.monotonic() - _TICK_S
        jobs = [*self._watched.values()]
        jobs += [job for job in self._out.values() if nodes_changed or job.sent_at < long_ago]
        records = self._queue.store.each(lambda job: self._queue.get(job.task.name), jobs)
        for job, record in zip(jobs, records, strict=True):
            self._inspect(job, record, elapsed_s, nodes_changed)
        if self._saw_cancel:  # one cancelled job suggests more, which need not wait their turn
            for name, record in self._queue.records().items():
                if record.state == "cancelled" and name in self._pending:
                    self._route(self._withdraw(self._pending[name]), record)
            self._saw_cancel = False
        running = min(len(self._out), self._cpus()) + len(self._watched)
        waiting = len(self._pending) - running
        oldest = min((self._plan.records[name].queued_at for name in self._pending), default=0.0)
        wait_s = max(0.0, time.time() - oldest) if waiting else 0.0
        self._notify(lambda observer: observer.queue_changed(waiting, running, wait_s))

    def _inspect(
        self, job: _Pending, record: Record, elapsed_s: float, nodes_changed: bool
    ) -> None:
        """Claims expire by our own clock, so that machines need not agree on the time."""
        if record.state == "running":
            job.silent_s = job.silent_s + elapsed_s if record.number == job.seen else 0.0
            job.seen = record.number
            if job.silent_s >= CLAIM_S:
                lost = Failure(
                    cause=Cause.WORKER_LOST, error=f"the worker on {record.host} fell silent"
                )
                self._route(self._withdraw(job), self._take_back(job, record, lost))
            return
        # Ray may never answer for a task on a frozen node, or for one that the new set of nodes
        # cannot hold. So a task that is not seen to run is sent again.
        moved_on = record.number != self._plan.record(job.task).number
        job.silent_s = job.silent_s + elapsed_s if moved_on else 0.0
        in_doubt = nodes_changed or job.silent_s >= CLAIM_S
        if job.ref is None or in_doubt or record.state == "cancelled":
            if job.ref and record.state == "queued":  # fence it, lest it claim and then be killed
                if not (fenced := self._queue.advance(record)):
                    return
                record = fenced
            self._route(self._withdraw(job), record)

    def _withdraw(self, job: _Pending) -> _Pending:
        if job.ref is not None:
            del self._out[job.ref]
            ray.cancel(job.ref, force=True)
            job.ref = None
        return job

    def _recall(self) -> None:
        """Stop what is out and queue it again, with its attempt given back."""

        def release(job: _Pending) -> None:
            while (record := self._queue.get(job.task.name)).state in ("queued", "running"):
                ours = record.state == "running" and record.run == self._run
                if record.state == "running" and not ours:
                    break
                if self._queue.advance(record, state="queued", attempts=record.attempts - ours):
                    break

        jobs = [self._withdraw(job) for job in [*self._out.values()]]
        self._queue.store.each(release, jobs)

    def _look_at_nodes(self) -> bool:
        """Learn which nodes can work, and say whether they have changed."""
        before = self._nodes
        self._nodes = {
            node["NodeID"]: node["Resources"]
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"] and node["Resources"].get("CPU")
            if node["NodeID"] not in self._placement.avoided
        }
        changed = before.keys() != self._nodes.keys() if before is not None else not self._nodes
        if changed:
            size = f"Ray has {self._cpus()} CPUs on {len(self._nodes)} node(s)"
            self._note(size if self._nodes else "waiting for a node with CPUs to join")
        return changed

    def _note(self, message: str) -> None:
        self._notify(lambda observer: observer.noted(message))

    def _cpus(self) -> int:
        return int(sum(node["CPU"] for node in (self._nodes or {}).values()))


@cache
def _remote(cpus: int, memory_bytes: int, placement: Placement) -> Any:
    # Ray's own retries would hide from our count, and never end for want of memory.
    return ray.remote(num_cpus=cpus, memory=memory_bytes, max_retries=0, **placement.options())(
        work
    )


def _failure_of(error: Exception) -> Failure:
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, OSError):
        return Failure.of_storage(cause)
    first_line = redact(str(cause)).strip().partition("\n")[0][:300]
    return Failure(cause=Cause.WORKER_LOST, error=f"{type(cause).__name__}: {first_line}")
