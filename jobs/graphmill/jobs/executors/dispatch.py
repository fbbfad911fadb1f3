"""Feed queued tasks to an executor until each has an outcome, even if workers or nodes are lost."""

import heapq
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from graphmill.engine.result import Cause, Result
from graphmill.jobs.executors.admission import Admission
from graphmill.jobs.executors.base import Executor, Needs, Outcome
from graphmill.jobs.planning.inventory import Inventory
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.claim import LOOK_S, Heartbeat
from graphmill.jobs.state.queue import Commit, Failure, Record
from graphmill.jobs.state.runs import Notify
from graphmill.jobs.wording import duration_text
from graphmill.jobs.worker.entry import Assignment

_TICK_S = 1.0
_COLLECT_S = 0.2
_FIRST_LOOK_S = 2.0
_QUIET_WAIT_S = 15.0
_DEMAND = 2
"""Tasks of one size that are submitted though no node fits them, for an autoscaler to see."""


@dataclass
class _Pending:
    """A task that has no outcome yet."""

    task: Task
    rank: int
    record: Record
    """The record from which it was last routed."""
    needs: Needs = field(default_factory=Needs)
    lost_workers: int = 0
    seen: Record | None = None
    """The record that we last read while the task was submitted or watched."""
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat(0, LOOK_S))


class Dispatcher:
    """Each pending task is in one of four places.

    It is *waiting* here for its turn, *parked* here until a node that fits it joins, *submitted*
    to the executor, or claimed by another run and *watched*.
    """

    def __init__(
        self,
        executor: Executor,
        inventory: Inventory,
        run: str,
        notify: Notify,
        settle: Callable[[Task, Record], None],
        *,
        workers: int | None,
        max_wait_s: float,
        urgent: bool = False,
    ) -> None:
        """An `urgent` run has one task at a time start without waiting for a free CPU."""
        self._executor, self._inventory, self._queue = executor, inventory, inventory.queue
        self._run, self._notify, self._settle = run, notify, settle
        self._workers, self._max_wait_s, self._urgent = workers, max_wait_s, urgent
        self._admission = Admission(executor, max_wait_s, self._note)
        self._pending: dict[str, _Pending] = {}
        self._waiting: list[tuple[int, str]] = []
        self._parked: dict[Needs, list[_Pending]] = {}
        self._submitted: dict[str, _Pending] = {}
        self._watched: dict[str, _Pending] = {}
        self._last_needs = Needs()
        self._ahead = ""
        """The task that was last allowed to start without a free CPU."""
        self._saw_cancel = False
        self._progress_at, self._told_of_wait = time.monotonic(), False

    def run(self, tasks: Sequence[Task], records: Iterable[Record], stop: threading.Event) -> None:
        """Bring every task to an outcome, in about this order, until `stop` is set."""
        self._pending = {
            task.name: _Pending(task, rank, record)
            for rank, (task, record) in enumerate(zip(tasks, records, strict=True))
        }
        followers = {follower.name for task in tasks for follower in task.followers}
        for job in [job for name, job in self._pending.items() if name not in followers]:
            self._route(job, job.record)
        ticked_at = time.monotonic()
        try:
            while self._pending and not stop.is_set():
                self._submit_waiting()
                for name, outcome in self._executor.collect(_COLLECT_S if self._pending else 0):
                    self._receive(self._submitted.pop(name), outcome)
                if self._pending and not stop.is_set() and time.monotonic() - ticked_at >= _TICK_S:
                    ticked_at = time.monotonic()
                    self._tick()
        finally:
            self._recall()
            self._notify(lambda observer: observer.queue_changed(0, 0, 0.0))

    def _route(self, job: _Pending, record: Record) -> None:
        """Settle, watch or queue a task that is not submitted, as its latest record says."""
        task = job.task
        job.record = job.seen = record
        self._watched.pop(task.name, None)
        if record.state == "running":
            job.heartbeat = Heartbeat(record.number, _FIRST_LOOK_S)
            self._watched[task.name] = job
        elif not record.number:  # a later run has pruned it
            self._conclude(task, record.replace(state="cancelled"))
        elif claim := self._inventory.other_jobs_claim(task, record):
            self._give_up(task, Failure(cause=Cause.FOREIGN_OUTPUT, error=claim))
        elif record.state == "cancelled" or self._is_outcome(task, record):
            self._saw_cancel |= record.state == "cancelled"
            self._conclude(task, record)
        elif record.state == "finished":  # by another run, from another source or settings
            self._route(job, self._queue.enqueue(record) or self._queue.get(task.name))
        else:
            heapq.heappush(self._waiting, (job.rank, task.name))

    def _conclude(self, task: Task, record: Record) -> None:
        """Report a task's outcome, and then route its followers, which the same worker was
        given."""
        del self._pending[task.name]
        self._settle(task, record)
        for job in filter(None, (self._pending.get(other.name) for other in task.followers)):
            self._route(job, self._queue.get(job.task.name))

    def _is_outcome(self, task: Task, record: Record) -> bool:
        if record.state != "finished" or not record.commit:
            return False
        # A run that began after ours has newer settings and sources, and its result stands.
        if record.run == self._run or task.planned_at < record.commit.planned_at:
            return True
        same = record.commit.recipe == task.recipe.digest
        return same and self._inventory.was_read(task.origin, record)

    def _submit_waiting(self) -> None:
        while self._waiting:
            if not (job := self._pending.get(self._waiting[0][1])):  # cancelled meanwhile
                heapq.heappop(self._waiting)
            elif not self._place(job):
                return

    def _place(self, job: _Pending) -> bool:
        """Submit or park the first waiting task. Returns False if it has to go on waiting."""
        task, record = job.task, job.record
        needs = _needs_of(task, record)
        exhausted = record.attempts >= task.recipe.terms.limits.attempts
        refusal = (record.setback if exhausted else None) or self._admission.refusal(needs)
        assignment = Assignment(task, record, self._run, needs.memory_bytes, refusal)
        job.needs = needs = Needs() if refusal else needs
        fits = self._admission.fits(needs)
        if fits and not self._has_room(needs):
            return False
        heapq.heappop(self._waiting)
        if fits or sum(other.needs == needs for other in self._submitted.values()) < _DEMAND:
            self._submit(job, assignment, fits)
        else:
            self._parked.setdefault(needs, []).append(job)
        return True

    def _has_room(self, needs: Needs) -> bool:
        """Whether to submit one more task.

        Up to one task for each CPU waits in the executor. That keeps workers busy and shows an
        autoscaler our demand. The rest wait here, where their order holds.
        """
        cpus, count = self._admission.cpus, len(self._runnable())
        if self._workers and self._workers < cpus:
            return count < self._workers
        # Ray keeps the order only among tasks with equal needs.
        return count <= cpus or (count < 2 * cpus and needs == self._last_needs)

    def _runnable(self) -> list[_Pending]:
        return [job for job in self._submitted.values() if self._admission.fits(job.needs)]

    def _submit(self, job: _Pending, assignment: Assignment, fits: bool) -> None:
        name = job.task.name
        at_once = self._urgent and fits and self._ahead not in self._submitted
        self._executor.submit(assignment, job.needs, at_once)
        self._submitted[name], self._last_needs = job, job.needs
        self._ahead = name if at_once else self._ahead
        job.heartbeat = Heartbeat(assignment.record.number, LOOK_S)
        if not assignment.refusal:
            self._notify(lambda observer: observer.started(name))

    def _receive(self, job: _Pending, outcome: Outcome) -> None:
        self._progress_at, self._told_of_wait = time.monotonic(), False
        if isinstance(outcome, Failure) and outcome.cause == Cause.TOO_LARGE:
            self._admission.rule_out(job.needs)
            self._route(job, job.record)
            self._unpark()
        elif isinstance(outcome, Failure):
            self._recover(job, outcome)
        else:
            attempts = job.record.attempts
            if outcome and outcome.state == "queued" and outcome.attempts > attempts:
                self._tell_retry(job, outcome)
            self._route(job, outcome or self._queue.get(job.task.name))

    def _recover(self, job: _Pending, failure: Failure) -> None:
        """Deal with a worker that was lost, before or after it had claimed the task."""
        task = job.task
        job.lost_workers += 1
        try:
            record = self._queue.get(task.name)
            if record.state == "running" and record.run == self._run:
                record = self._take_back(job, record, failure)
        except OSError as error:
            if (failure := Failure.of_storage(error)).cause != Cause.DISK_FULL:
                raise
        else:
            hopeless = job.lost_workers > task.recipe.terms.limits.attempts + 2
            if record.state != "queued" or not hopeless:
                self._route(job, record)
                return
        # No worker gets as far as recording the failure. The task stays queued for the next run.
        self._give_up(task, failure)

    def _give_up(self, task: Task, failure: Failure) -> None:
        """Report a failure, and leave the task's record as it is."""
        result = Result(source=task.source, status="failed", **dict(failure))
        commit = Commit(result=result, run=self._run, recipe="", allowance="")
        self._conclude(task, Record(name=task.name, state="finished", commit=commit))

    def _take_back(self, job: _Pending, record: Record, failure: Failure) -> Record:
        if not (queued := self._queue.advance(record, state="queued", setback=failure)):
            return self._queue.get(record.name)
        self._tell_retry(job, queued)
        return queued

    def _tell_retry(self, job: _Pending, record: Record) -> None:
        if (why := record.setback) and record.attempts < job.task.recipe.terms.limits.attempts:
            self._notify(lambda observer: observer.retried(record.name, why.cause, why.error))

    def _tick(self) -> None:
        """Once a second: follow the nodes, look at the claims that are due, and report."""
        if nodes_changed := self._admission.refresh():
            self._note(f"the cluster now has {self._admission.cpus} CPU(s)")
        unfit = [job for job in self._submitted.values() if not self._admission.fits(job.needs)]
        refused = [job for job in unfit if self._admission.refusal(job.needs)]
        self._look_at(self._submitted.values() if nodes_changed else refused, resubmit=True)
        claims = (*self._submitted.values(), *self._watched.values())
        self._look_at(job for job in claims if job.heartbeat.next_look_s <= 0)
        if nodes_changed or not self._parked.keys() <= {j.needs for j in self._submitted.values()}:
            self._unpark()
        if self._saw_cancel:  # one cancelled task suggests more, which need not wait their turn
            for name, record in self._queue.records().items():
                if record.state == "cancelled" and name in self._pending:
                    self._route(self._withdraw(self._pending[name]), record)
            self._saw_cancel = False
        self._limit_wait_for_cpus()
        self._report_queue()

    def _unpark(self) -> None:
        while self._parked:
            for job in self._parked.popitem()[1]:
                heapq.heappush(self._waiting, (job.rank, job.task.name))

    def _look_at(self, jobs: Iterable[_Pending], resubmit: bool = False) -> None:
        """Read these tasks' records and act on them. `resubmit` withdraws those not started."""

        def read(job: _Pending) -> Record | None:
            """Read a task's record. Saves the request, and gives None, if our own worker renewed
            it."""
            name, seen = job.task.name, job.seen
            if not job.heartbeat.saw(number := self._queue.number(name)):
                return seen if seen and seen.number == number else self._queue.get(name)
            renewed = seen and seen.state == "running" and name in self._submitted and not resubmit
            is_long = job.task.recipe.terms.goal != "exact"  # so its progress is worth a request
            return None if renewed and not is_long else self._queue.get(name)

        jobs = [*jobs]
        for job, record in zip(jobs, self._queue.store.each(read, jobs), strict=True):
            if record:
                job.seen = record
                self._inspect(job, record, resubmit)

    def _inspect(self, job: _Pending, record: Record, resubmit: bool) -> None:
        is_watched = job.task.name in self._watched
        if record.state == "running":
            if record.progress:
                self._notify(lambda observer: observer.progressed(record.name, record.progress))
            if job.heartbeat.has_stopped:
                error = f"the worker on {record.host} stopped renewing its claim"
                lost = Failure(cause=Cause.WORKER_LOST, error=error)
                self._route(self._withdraw(job), self._take_back(job, record, lost))
            elif record.run != self._run and not is_watched:
                self._route(self._withdraw(job), record)
            return
        # Ray may never answer for a task on a frozen node, or for one that the new set of nodes
        # cannot hold. So a task that is not seen to run is submitted again.
        unanswered = self._has_started(job) and job.heartbeat.has_stopped
        if is_watched or resubmit or unanswered or record.state == "cancelled":
            if record.state == "queued" and not is_watched:
                # A new number keeps a late worker from claiming it just before it is killed.
                if not (fenced := self._queue.advance(record)):
                    return
                record = fenced
            self._route(self._withdraw(job), record)

    def _has_started(self, job: _Pending) -> bool:
        return bool(job.seen and job.seen.number != job.record.number)

    def _limit_wait_for_cpus(self) -> None:
        """Say so when others keep the cluster busy, and raise TimeoutError after `max_wait`."""
        patience_s = min(self._max_wait_s / 2, _QUIET_WAIT_S)
        waited_s = time.monotonic() - self._progress_at
        is_overdue = waited_s >= (self._max_wait_s if self._told_of_wait else patience_s)
        if is_overdue and not any(map(self._has_started, self._runnable())):
            self._look_at(self._runnable())
        if not (jobs := self._runnable()) or any(map(self._has_started, jobs)):
            self._progress_at, self._told_of_wait = time.monotonic(), False
        elif is_overdue:
            limit, needs = duration_text(self._max_wait_s), jobs[0].needs
            if self._told_of_wait:
                raise TimeoutError(f"the cluster had no room for {limit}; raise max_wait")
            self._note(f"waiting up to {limit} (max_wait) for a node to have {needs} free")
            self._told_of_wait = True

    def _report_queue(self) -> None:
        running = min(len(self._runnable()), self._admission.cpus) + len(self._watched)
        waiting = len(self._pending) - running
        oldest = min((job.record.queued_at for job in self._pending.values()), default=0.0)
        wait_s = max(0.0, time.time() - oldest) if waiting else 0.0
        self._notify(lambda observer: observer.queue_changed(waiting, running, wait_s))

    def _withdraw(self, job: _Pending) -> _Pending:
        if self._submitted.pop(job.task.name, None):
            self._executor.cancel(job.task.name)
        return job

    def _recall(self) -> None:
        """Stop the submitted tasks and queue them again, without counting their attempts."""

        def release(job: _Pending) -> None:
            while (record := self._queue.get(job.task.name)).state in ("queued", "running"):
                ours = record.state == "running" and record.run == self._run
                if record.state == "running" and not ours:
                    break
                if self._queue.advance(record, state="queued", attempts=record.attempts - ours):
                    break

        jobs = [self._withdraw(job) for job in [*self._submitted.values()]]
        others = (self._pending.get(task.name) for job in jobs for task in job.task.followers)
        self._queue.store.each(release, [*jobs, *filter(None, others)])

    def _note(self, message: str) -> None:
        self._notify(lambda observer: observer.noted(message))


def _needs_of(task: Task, record: Record) -> Needs:
    terms = task.recipe.terms
    return Needs(
        terms.threads,
        task.memory_bytes(max(task.size_bytes, record.size_bytes)),
        tuple(sorted(terms.resources.items())),
        tuple(sorted(terms.labels.items())),
    )
