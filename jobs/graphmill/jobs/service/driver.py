"""Running a job from start to end."""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from posixpath import basename

from graphmill.jobs.executors.choice import open_executor
from graphmill.jobs.executors.dispatch import Dispatcher
from graphmill.jobs.planning.inventory import Scope
from graphmill.jobs.planning.plan import Plan, make_plan
from graphmill.jobs.planning.snapshot import Snapshot
from graphmill.jobs.planning.task import Task, group_variants
from graphmill.jobs.service.cleanup import Cleanup
from graphmill.jobs.service.publisher import UnitPublisher
from graphmill.jobs.service.recovery import Recovery
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.queue import Failure, Record
from graphmill.jobs.state.runs import (
    ModelResult,
    Observer,
    Run,
    amend_last_run,
    last_runs,
    notifier,
    outcome_of_record,
    save_run,
)
from graphmill.jobs.wording import count_text

_ALARMS = {
    "drift": "the served result failed on the new samples",
    "lost_saving": "it has lost its saving",
    "unchecked": "the served result stays, but could not be judged",
}


def run_job(
    job: Job,
    *,
    limit: int | None = None,
    prune: bool = False,
    patterns: Sequence[str] = (),
    force: bool = False,
    adopt: bool = False,
    observers: Iterable[Observer] = (),
    stop: threading.Event | None = None,
) -> Run:
    """Bring the job's output up to date with its sources, and say what became of each model.

    Only the models that match `patterns` are worked on, and at most `limit` of them. `force` redoes
    them, `adopt` replaces other people's files, and `prune` removes the outputs whose source is
    gone. `stop` ends the run within a second or two, and leaves the rest queued. Workers are
    started only if there is work. A model's failure is in the result; a wrong job raises
    ConfigError, and a store or cluster that is out of reach raises OSError.
    """
    scope = Scope(patterns, limit, force, adopt, prune)
    return _Driver(job, scope, observers, stop or threading.Event()).run(prune or job.prune)


def _text_of(job: Job) -> bytes | None:
    with suppress(OSError):
        return Path(job._file).read_bytes() if job._file else None
    return None


class _Driver:
    def __init__(
        self, job: Job, scope: Scope, observers: Iterable[Observer], stop: threading.Event
    ) -> None:
        self._job, self._notify, self._stop = job, notifier(observers), stop
        self._id, self._started_at = uuid.uuid4().hex[:12], time.time()
        self._job_text = _text_of(job)
        self._recovery = Recovery(Snapshot.of(job, scope))
        self._inventory = self._recovery.now.inventory
        self._results: dict[str, ModelResult] = {}

    def run(self, prune: bool) -> Run:
        inventory, recovery = self._inventory, self._recovery
        with self._writing_queue():
            recovery.update_origins()
        recovery.keep_pins()
        recovery.commit_published_parts()
        recovery.refresh_companions()
        plan = make_plan(recovery.now)
        publisher = UnitPublisher(plan, self._settle, self._note, prune)
        self._report_plan(plan)
        publisher.begin()
        self._do(group_variants(plan.to_do), publisher)
        stopped = self._stop.is_set()
        publisher.end(stopped)
        unreported = {n: why for n, why in recovery.broken_pins.items() if n not in self._results}
        for name, failure in (publisher.failures | unreported).items():
            source = inventory.survey.wanted.get(name, publisher.now.record(name).origin).source
            self._report(ModelResult(name=name, source=source, status="failed", **dict(failure)))
        for task in plan.to_do:
            if task.name not in self._results:
                self._settle(task, Record(name=task.name, state="cancelled", origin=task.origin))
        if prune and _text_of(self._job) != self._job_text:
            # The new file may want a model again that this run would remove.
            self._note("the job file was edited during the run, so pruning is left to the next")
            prune = False
        orphans = [] if stopped else self._tidy(publisher.now, prune)
        run = Run(
            id=self._id,
            job=inventory.survey.job,
            output=inventory.output.location,
            started_at=self._started_at,
            finished_at=time.time(),
            models=[self._results[name] for name in sorted(self._results)],
            orphans=orphans,
            pruned=prune and not stopped,
            stopped=stopped,
            partial=bool(plan.snapshot.scope.patterns),
        )
        if not stopped:
            try:
                self._save(run, plan, publisher.now)
            except OSError as error:  # the commits stand, and the caller still gets the results
                self._note(f"the run's summary was not saved: {error}")
        self._notify(lambda observer: observer.ended(run))
        return run

    def _save(self, run: Run, plan: Plan, now: Snapshot) -> None:
        state, jobs = self._inventory.state, self._inventory.identities
        if run.partial and last_runs(state, 1, jobs):
            copied = {name for name in self._inventory.companions if not now.why_copy(name)}
            amend_last_run(state, run.models, jobs, copied.union(run.orphans if run.pruned else ()))
        else:
            save_run(state, run, jobs, carry_over={task.name for task in plan.put_off})

    def _report_plan(self, plan: Plan) -> None:
        models = len(plan.settled) + len(plan.to_do) + len(plan.refused)
        self._notify(lambda observer: observer.planned(models, len(plan.to_do)))
        for note in self._inventory.notes:
            self._note(note)
        if plan.put_off:
            self._note(f"{len(plan.put_off)} more are left for a run without a limit")
        if left := self._inventory.left_behind:
            some = ", ".join(map(basename, left[:3])) + ", ..." * (len(left) > 3)
            self._note(
                f"not copied: {count_text(len(left), 'other file')} ({some}); "
                "if a server needs one, name it in the job key `companions`"
            )
        for name, result in plan.refused.items():
            self._report(ModelResult(**dict(result), name=name))

    def _do(self, tasks: Sequence[Task], publisher: UnitPublisher) -> None:
        inventory, job, stop = self._inventory, self._job, self._stop
        if not tasks or stop.is_set():
            return
        with self._writing_queue():
            enqueue = partial(self._enqueue, publisher.now)
            records = inventory.queue.store.each(enqueue, tasks)
        if stop.is_set():
            return
        with ExitStack() as cleanup:
            try:
                executor = cleanup.enter_context(
                    open_executor(job, tasks, inventory.recipes, self._note, stop)
                )
            except InterruptedError:  # by `stop`
                return
            Dispatcher(
                executor,
                inventory,
                self._id,
                self._notify,
                publisher.settle,
                workers=job.workers,
                max_wait_s=job.max_wait,
                urgent=bool(publisher.now.scope.patterns),
            ).run(tasks, records, stop)

    @contextmanager
    def _writing_queue(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            state = self._inventory.state
            remedy = "--state puts it in another bucket, or a folder that allows hard links"
            raise OSError(f"cannot write the queue at {state}: {error}; {remedy}") from error

    def _enqueue(self, now: Snapshot, task: Task) -> Record:
        """Queue a task, unless another run has done so. If that run is alive, both share it."""
        queue, record = self._inventory.queue, now.record(task.name)
        if self._stop.is_set() or (record.number and record.state in ("queued", "running")):
            return record
        about = {"source": task.source, "origin": task.origin, "companion": False, "size_bytes": 0}
        return queue.enqueue(record, **about) or queue.get(task.name)

    def _settle(self, task: Task, record: Record, unpublished: Failure | None = None) -> None:
        unpublished = unpublished or self._recovery.broken_pins.get(task.name)
        about: dict[str, object] = {"source": task.source, "variant": task.origin.variant}
        about |= {"status": "failed", "output": None, **dict(unpublished)} if unpublished else {}
        model = outcome_of_record(record, self._id).model_copy(update=about)
        model.requests_per_day = task.recipe.terms.requests_per_day
        for alarm, meaning in _ALARMS.items() if record.run == self._id else ():
            if message := getattr(model, alarm):
                self._note(f"{model.name}: {meaning}: {message}")
        self._report(model)

    def _report(self, model: ModelResult) -> None:
        if model.status == "failed":
            model.known = (model.name, model.cause, model.digest) in self._known_failures
        self._results[model.name] = model
        self._notify(lambda observer: observer.finished(model))

    @cached_property
    def _known_failures(self) -> set[tuple[str, str | None, str]]:
        """The failures of the last run that finished. A killed run has not reported its own."""
        runs = last_runs(self._inventory.state, 1, self._inventory.identities)
        return {(model.name, model.cause, model.digest) for r in runs for model in r.failures()}

    def _tidy(self, now: Snapshot, prune: bool) -> list[str]:
        """Remove unneeded files, and return the names of the orphans that pruning takes."""
        orphans = []
        try:
            cleanup = Cleanup(now)
            for name, why in cleanup.orphans.items():
                if name in cleanup.needed:
                    self._note(f"{name}: {why}, but it stays, as {cleanup.needed[name]}")
                else:
                    orphans.append(name)
            cleanup.remove(prune, self._stop)
        except OSError as error:
            self._note(f"old files are left for the next run: {error}")
        return orphans

    def _note(self, message: str) -> None:
        self._notify(lambda observer: observer.noted(message))
