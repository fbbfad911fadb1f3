"""Running a job from start to end."""

import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property

from graphmill.engine.result import Cause, Result
from graphmill.jobs.executors.base import Executor
from graphmill.jobs.executors.choice import open_executor
from graphmill.jobs.executors.dispatch import Dispatcher
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.queue import Record
from graphmill.jobs.state.runs import ModelResult, Run, last_runs, save_run
from graphmill.jobs.tasks.observer import Observer, notifier
from graphmill.jobs.tasks.plan import Plan
from graphmill.jobs.tasks.task import Task
from graphmill.jobs.tasks.tidy import tidy


def run_job(
    job: Job,
    *,
    limit: int | None = None,
    prune: bool = False,
    observers: Iterable[Observer] = (),
    stop: threading.Event | None = None,
) -> Run:
    """Bring the job's output up to date with its sources, and say what became of each model.

    At most `limit` models are worked on. `prune` removes the outputs whose source is gone. Setting
    `stop` ends the run within a second or two, and leaves the rest queued. Workers are
    started only if there is work. A model's failure is in the result; a wrong job raises
    ConfigError, and a store or cluster that is out of reach raises OSError.
    """
    return _Driver(job, limit, observers, stop or threading.Event()).run(prune)


class _Driver:
    def __init__(
        self, job: Job, limit: int | None, observers: Iterable[Observer], stop: threading.Event
    ) -> None:
        self._job, self._notify, self._stop = job, notifier(observers), stop
        self._id, self._started_at = uuid.uuid4().hex[:12], time.time()
        self._plan = Plan(job, limit)
        self._results: dict[str, ModelResult] = {}
        self._executor: Executor | None = None
        self._cleanup = ExitStack()

    def run(self, prune: bool) -> Run:
        plan = self._plan
        self._report_plan()
        with self._cleanup:
            self._do(plan.to_do)
            served = {name for name in self._results if self._in_output(name)}
            companions = plan.companions(served)
            if not any(result.status == "cancelled" for result in self._results.values()):
                self._do([task for task in companions.values() if plan.why(task)])
        for task in plan.to_do:
            if task.name not in self._results:
                self._report(task.name, Result(source=task.source, status="cancelled"))
        stopped = self._stop.is_set()
        orphans = [] if stopped else self._tidy(prune)
        run = Run(
            id=self._id,
            output=plan.output.location,
            started_at=self._started_at,
            finished_at=time.time(),
            models=[self._results[name] for name in sorted(self._results)],
            orphans=orphans,
            pruned=prune and not stopped,
            stopped=stopped,
        )
        if not stopped:
            try:
                save_run(plan.state, run)
            except OSError as error:  # the commits stand, and the caller still gets the results
                self._note(f"the run's summary was not saved: {error}")
        self._notify(lambda observer: observer.ended(run))
        return run

    def _report_plan(self) -> None:
        plan = self._plan
        models = len(plan.settled) + len(plan.to_do) + len(plan.misnamed)
        self._notify(lambda observer: observer.planned(models, len(plan.to_do)))
        for note in plan.notes:
            self._note(note)
        if plan.put_off:
            self._note(f"{len(plan.put_off)} more are left for a run without a limit")
        for task in plan.settled:
            self._settle(task, plan.record(task))
        for source in plan.misnamed:
            name = source.encode(errors="backslashreplace").decode()
            error = "its name is not UTF-8; rename it"
            self._report(
                name, Result(source=name, status="failed", cause=Cause.BAD_MODEL, error=error)
            )

    def _do(self, tasks: Sequence[Task]) -> None:
        plan = self._plan
        if not tasks or self._stop.is_set():
            return
        try:
            plan.records |= {r.name: r for r in plan.queue.store.each(self._enqueue, tasks)}
        except OSError as error:
            remedy = "--state puts it in another bucket, or a folder that allows hard links"
            raise OSError(f"cannot write the queue at {plan.state}: {error}; {remedy}") from error
        if self._stop.is_set():
            return
        job, stop = self._job, self._stop
        if self._executor is None:
            opening = open_executor(job, tasks, plan.recipes, self._note, stop)
            try:
                self._executor = self._cleanup.enter_context(opening)
            except InterruptedError:  # by `stop`
                return
        Dispatcher(
            self._executor,
            plan,
            self._id,
            self._notify,
            self._settle,
            workers=job.workers,
            max_wait_s=job.max_wait,
        ).run(tasks, stop)

    def _enqueue(self, task: Task) -> Record:
        """Queue a task, unless another run has: that one may be alive, and share it with us."""
        queue, record = self._plan.queue, self._plan.record(task)
        if self._stop.is_set() or (record.number and record.state in ("queued", "running")):
            return record
        about = {"source": task.source, "companion": task.companion, "size_bytes": 0}
        return queue.enqueue(record, **about) or queue.get(task.name)

    def _settle(self, task: Task, record: Record) -> None:
        commit = record.commit
        if record.state == "cancelled" or commit is None:
            result, more = Result(source=task.source, status="cancelled"), {}
        elif commit.run == self._id:
            result, more = commit.result, {"digest": commit.digest, "attempts": record.attempts}
        else:
            status = "failed" if commit.result.status == "failed" else "cached"
            result, more = commit.result, {"digest": commit.digest, "status": status}
        if not task.companion or result.status == "failed":
            self._report(task.name, result, source=task.source, **more)

    def _report(self, name: str, result: Result, **more: object) -> None:
        model = ModelResult.model_validate({**dict(result), **more, "name": name})
        if model.status == "failed":
            model.known = (name, model.cause, model.digest) in self._known_failures
        self._results[name] = model
        self._notify(lambda observer: observer.finished(model))

    @cached_property
    def _known_failures(self) -> set[tuple[str, str | None, str]]:
        """Those of the last run to reach its end: a killed run has told nobody of its own."""
        runs = last_runs(self._plan.state, 1)
        return {(model.name, model.cause, model.digest) for r in runs for model in r.failures()}

    def _in_output(self, name: str) -> bool:
        record = self._plan.records.get(name)
        return bool(record and record.commit and name in record.commit.written)

    def _tidy(self, prune: bool) -> list[str]:
        """Remove what no longer serves, and return the names of the outputs without a source."""
        plan = self._plan
        gone = plan.orphans()
        orphans = {record.name for record in gone if plan.has_files(record)}
        unwanted = [record for record in gone if prune or record.name not in orphans]
        read = plan.read_by_models()  # copied as companions before a model's worker had read it
        unwanted += [r for r in plan.records.values() if r.companion and r.source in read]
        served = set(filter(self._in_output, plan.models))
        if len(served) < len(plan.models):  # a server would stumble on a configuration left alone
            lonely = plan.companions(plan.models).keys() - plan.companions(served).keys()
            unwanted += [plan.records[name] for name in lonely if name in plan.records]
        try:
            tidy(plan, unwanted)
        except OSError as error:
            self._note(f"old files are left for the next run: {error}")
        return sorted(orphans)

    def _note(self, message: str) -> None:
        self._notify(lambda observer: observer.noted(message))
