"""Running a job from start to end."""

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from posixpath import basename
from typing import Any

from graphmill.jobs.executors.choice import open_executor
from graphmill.jobs.executors.dispatch import Dispatcher
from graphmill.jobs.planning.plan import Plan, make_plan
from graphmill.jobs.planning.snapshot import Scope, Snapshot
from graphmill.jobs.planning.task import Task, group_variants
from graphmill.jobs.service.leftovers import Leftovers
from graphmill.jobs.service.releases import Releases, refresh_companions
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.observer import Observer, notifier
from graphmill.jobs.state.queue import Failure, Record
from graphmill.jobs.state.runs import (
    ModelResult,
    Run,
    amend_last_run,
    last_runs,
    outcome_of_record,
    save_run,
)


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


class _Driver:
    def __init__(
        self, job: Job, scope: Scope, observers: Iterable[Observer], stop: threading.Event
    ) -> None:
        self._job, self._notify, self._stop = job, notifier(observers), stop
        self._id, self._started_at = uuid.uuid4().hex[:12], time.time()
        self._listed = Snapshot.of(job, scope)
        self._inventory = self._listed.inventory
        self._results: dict[str, ModelResult] = {}

    def run(self, prune: bool) -> Run:
        inventory = self._inventory
        plan = make_plan(refresh_companions(self._update_origins()))
        releases = Releases(plan, self._settle, self._note)
        self._report_plan(plan)
        releases.begin()
        self._do(group_variants(plan.to_do), releases)
        stopped = self._stop.is_set()
        releases.end(stopped)
        for name, failure in releases.failures.items():
            source = inventory.companions[name].origin.source
            self._report(ModelResult(name=name, source=source, status="failed", **dict(failure)))
        for task in plan.to_do:
            if task.name not in self._results:
                self._settle(task, Record(name=task.name, state="cancelled", origin=task.origin))
        orphans = [] if stopped else self._tidy(releases.now, prune)
        run = Run(
            id=self._id,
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
                if run.partial and last_runs(inventory.state, 1):
                    copied = {n for n in inventory.companions if not releases.now.why_copy(n)}
                    amend_last_run(
                        inventory.state, run.models, copied.union(orphans if prune else ())
                    )
                else:
                    save_run(inventory.state, run, carry_over={task.name for task in plan.put_off})
            except OSError as error:  # the commits stand, and the caller still gets the results
                self._note(f"the run's summary was not saved: {error}")
        self._notify(lambda observer: observer.ended(run))
        return run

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
                f"{len(left)} other file(s) are not copied ({some}); "
                "--dry-run lists them, and `companions` takes them"
            )
        for name, result in plan.refused.items():
            self._report(ModelResult(**dict(result), name=name))

    def _update_origins(self) -> Snapshot:
        """Note where the sources are now, even of records that have nothing else to do."""
        origins = {**self._inventory.survey.wanted, **self._inventory.moved}
        queue, records = self._inventory.queue, self._listed.records

        def update(record: Record) -> Record:
            origin = origins[record.name]
            return queue.advance(record, origin=origin, source=origin.source) or record

        outdated = [
            record
            for name, record in records.items()
            if record.state == "finished" and record.origin != origins.get(name, record.origin)
        ]
        updated = self._write_each(update, outdated)
        return self._listed.after({**records, **{record.name: record for record in updated}})

    def _do(self, tasks: Sequence[Task], releases: Releases) -> None:
        inventory, job, stop = self._inventory, self._job, self._stop
        if not tasks or stop.is_set():
            return
        records = self._write_each(lambda t: self._enqueue(t, releases.now.record(t.name)), tasks)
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
                releases.settle,
                workers=job.workers,
                max_wait_s=job.max_wait,
                urgent=bool(releases.now.scope.patterns),
            ).run(tasks, records, stop)

    def _write_each(self, write: Callable[[Any], Record], items: Iterable[Any]) -> Iterable[Record]:
        try:
            return self._inventory.queue.store.each(write, items)
        except OSError as error:
            state = self._inventory.state
            remedy = "--state puts it in another bucket, or a folder that allows hard links"
            raise OSError(f"cannot write the queue at {state}: {error}; {remedy}") from error

    def _enqueue(self, task: Task, record: Record) -> Record:
        """Queue a task, unless another run has: that one may be alive, and share it with us."""
        queue = self._inventory.queue
        if self._stop.is_set() or (record.number and record.state in ("queued", "running")):
            return record
        about = {"source": task.source, "origin": task.origin, "companion": False, "size_bytes": 0}
        return queue.enqueue(record, **about) or queue.get(task.name)

    def _settle(self, task: Task, record: Record, unpublished: Failure | None = None) -> None:
        about: dict[str, object] = {"source": task.source, "variant": task.origin.variant}
        about |= {"status": "failed", "output": None, **dict(unpublished)} if unpublished else {}
        model = outcome_of_record(record, self._id).model_copy(update=about)
        model.requests_per_day = task.recipe.terms.requests_per_day
        self._report(model)

    def _report(self, model: ModelResult) -> None:
        if model.status == "failed":
            model.known = (model.name, model.cause, model.digest) in self._known_failures
        self._results[model.name] = model
        self._notify(lambda observer: observer.finished(model))

    @cached_property
    def _known_failures(self) -> set[tuple[str, str | None, str]]:
        """Those of the last run to reach its end: a killed run has told nobody of its own."""
        runs = last_runs(self._inventory.state, 1)
        return {(model.name, model.cause, model.digest) for r in runs for model in r.failures()}

    def _tidy(self, now: Snapshot, prune: bool) -> list[str]:
        """Remove what no longer serves, and return the names of the orphans that pruning takes."""
        orphans = []
        try:
            leftovers = Leftovers(now)
            for name, why in leftovers.orphans.items():
                if name in leftovers.needed:
                    self._note(f"{name}: {why}, but it stays, as {leftovers.needed[name]}")
                else:
                    orphans.append(name)
            leftovers.remove(prune, self._stop)
        except OSError as error:
            self._note(f"old files are left for the next run: {error}")
        return orphans

    def _note(self, message: str) -> None:
        self._notify(lambda observer: observer.noted(message))
