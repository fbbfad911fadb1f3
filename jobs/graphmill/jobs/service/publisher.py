"""Publishing each unit as soon as all its models have an outcome, or holding it back whole."""

from collections.abc import Callable, Iterable, Sequence

from graphmill.engine.result import Cause
from graphmill.jobs.mirror import triton
from graphmill.jobs.mirror.delivery import (
    differ_in_output,
    is_half_published,
    publish_staged,
    undo_staged,
)
from graphmill.jobs.mirror.ownership import ForeignFiles
from graphmill.jobs.mirror.places import version_of
from graphmill.jobs.mirror.publish import open_mirror
from graphmill.jobs.mirror.registration import register_staged
from graphmill.jobs.mirror.source import SourceChanged, check_companions
from graphmill.jobs.planning.pipelines import judged_apart
from graphmill.jobs.planning.plan import Plan, Unit
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.claim import ClaimLost
from graphmill.jobs.state.queue import Failure, Record
from graphmill.jobs.stores import ModelRegistry, open_output

Report = Callable[[Task, Record, Failure | None], None]
"""Takes a model's outcome, and why its result was not published, if it was not."""


class UnitPublisher:
    def __init__(
        self, plan: Plan, report: Report, note: Callable[[str], None], prunes: bool
    ) -> None:
        self._plan, self._inventory = plan, plan.snapshot.inventory
        self._report, self._note, self._prunes = report, note, prunes
        self._records = dict(plan.snapshot.records)
        self.now = plan.snapshot.after(self._records)
        """Follows the records as the run changes them."""
        self.failures: dict[str, Failure] = {}
        """The companions that could not be published and that no model's outcome accounts for."""
        self._unit_of = {name: unit for unit in plan.units for name in unit.models}
        to_do = {task.name for task in plan.to_do}
        self._awaited = {unit: to_do.intersection(unit.models) for unit in plan.units}
        """For each unit that has not been released, the models that are still being worked on."""
        self._staged: set[str] = set()
        """The models whose outcomes wait for their unit's publication."""

    def begin(self) -> None:
        """Report the models that need no work, and release the units that await none."""
        for task in self._plan.settled:
            self._take(task, self.now.record(task.name))
        for unit in [unit for unit, awaited in self._awaited.items() if not awaited]:
            self._release(unit)

    def settle(self, task: Task, record: Record) -> None:
        """Take a task's outcome, and publish its unit if that was the last one awaited."""
        self._records[task.name] = record
        self._take(task, record)
        if (unit := self._unit_of.get(task.name)) in self._awaited:
            self._awaited[unit].discard(task.name)
            if not self._awaited[unit]:
                self._release(unit)

    def end(self, stopped: bool) -> None:
        """Publish the loose companions, and report what a stopped run has left staged."""
        inventory = self._inventory
        for name in sorted(self._staged):
            cancelled = self._records[name].replace(state="cancelled")
            self._report(inventory.models[name], cancelled, None)
        for name in () if stopped else self.now.due_companions():
            file = inventory.companions[name]
            if file.about.is_loose and any(map(self.now.is_out, file.owners)):
                if failure := self._publish([], [name]):
                    self.failures[name] = failure
                else:
                    triton.mirror_empty_versions(file.origin, inventory.location_of(file.origin))

    def _take(self, task: Task, record: Record) -> None:
        if record.state == "finished" and record.holdings.staged and not record.holdings.pinned:
            self._staged.add(task.name)
            if task.name not in self._unit_of:  # staged by another run
                self._unit_of[task.name] = unit = Unit(frozenset([task.name]))
                self._awaited[unit] = set()
        else:
            self._report(task, record, None)

    def _release(self, unit: Unit) -> None:
        """Publish what a unit has left to publish, now that all its models have an outcome."""
        now, files, tasks = self.now, self._inventory.companions, self._inventory.models
        del self._awaited[unit]
        self._reread(unit.companions)
        staged = sorted(unit.models & self._staged)
        self._staged -= unit.models
        data = self._inventory.data_of(unit.models, self._records)
        present = {*staged, *filter(now.is_out, unit.models)}
        companions = [
            name
            for name in sorted(unit.companions)
            if now.why_copy(name) and files[name].origin.source not in data
            if not present.isdisjoint(files[name].owners)
        ]
        failures: dict[str, Failure] = {}
        if reason := self._waits_for(unit, staged, companions):
            held = Failure(cause=Cause.HELD_BACK, error=f"its result is ready, but {reason}")
            # A result that was made from the same source as the last one suits the old companions.
            failures = {
                name: held
                for name in staged
                if now.is_stale(name) or not now.is_out(name) or tasks[name].origin.parts
            }
            if not failures:
                self._note(reason)
            models, companions = [name for name in staged if name not in failures], []
        else:
            has_parts = any(tasks[name].origin.parts for name in staged)
            models = sorted(present) if companions or has_parts else staged
        if (models or companions) and (failure := self._publish(models, companions)):
            failures |= {name: failure for name in models if name in staged}
            commits = (now.record(name).commit for name in unit.models)
            if not staged and not any(c and c.result.error == failure.error for c in commits):
                named = [name for name in companions if files[name].origin.target in failure.error]
                self.failures[(named or companions)[0]] = failure
        if reason or failures or not self.failures.keys().isdisjoint(companions):
            self._undo(sorted(present))
        for name in staged:
            self._report(tasks[name], self._records[name], failures.get(name))

    def _waits_for(self, unit: Unit, staged: list[str], companions: list[str]) -> str | None:
        """Why the unit's new results must stay back, or None if they may go out."""
        if companions and (blocker := self._needs_old_companions(unit, staged, companions)):
            return f"{companions[0]} has changed, and must stay as it is for {blocker}"
        parts = (part for name in staged if (part := self._missing_part(name, staged)))
        if part := next(parts, None):
            return f"it works together with {part}"
        for pipeline in filter(None, (self._inventory.models[name].pipeline for name in staged)):
            holdings = (self.now.record(task.name).holdings for task in pipeline.parts.values())
            versions = (held.staged or held.current for held in holdings)
            if judged_apart(version.result if version else None for version in versions):
                return "not all the files of its pipeline have a result that was judged with it"
        return None

    def _missing_part(self, model: str, staged: list[str]) -> str | None:
        """Name a part that the output would hold in a version that does not match the model's."""
        now, inventory = self.now, self._inventory
        task = inventory.models[model]
        others = [name for name in task.beside(task.origin.parts) if name not in staged]
        gone = [name for name in others if name not in inventory.models and now.is_out(name)]
        for name in others:
            if now.record(name).holdings.pinned:
                return f"{name}, which is pinned"
            if name in inventory.refused:
                return f"{name}, which has no result"
            if name in gone and not self._prunes and now.is_stale(model):
                return f"{name}, which the job no longer has; --prune removes it"
            if name not in inventory.models:
                continue
            if now.is_stale(name):
                return f"{name}, which has no result for its new source"
            if not now.is_out(name) and (gone or now.was_listed(name) or version_of(name)):
                return f"{name}, which has no result"
        return None

    def _needs_old_companions(
        self, unit: Unit, staged: list[str], companions: list[str]
    ) -> str | None:
        """Name a model for whose sake the companions must not change, and say why."""
        now, others = self.now, sorted(unit.models.difference(staged))
        ready = (*staged, *filter(now.is_out, others))
        newest = dict(sorted(filter(None, map(version_of, ready))))
        for name in others:
            version = version_of(name)
            if now.is_stale(name) and not now.record(name).holdings.pinned:
                return f"{name}, which has no result for its new source"
            if self._is_misconfigured(name):
                return f"{name}, whose result does not fit it"
            if not now.is_out(name) and self._would_change_under(name, companions):
                return f"{name}, which is in the output and has no result"
            if version and newest.get(version[0], version[1]) < version[1]:
                return f"the older versions of {name}, which has no result"
        pinned = now.pinned_with(companions) + [n for n in others if now.record(n).holdings.pinned]
        return f"{pinned[0]}, which is pinned" if pinned else None

    def _is_misconfigured(self, model: str) -> bool:
        commit, task = self.now.record(model).commit, self._inventory.models[model]
        has_failed = commit is not None and commit.result.cause == Cause.CONFIG
        return has_failed and bool(task.configurations) and self.now.is_out(model)

    def _would_change_under(self, model: str, companions: list[str]) -> bool:
        """Whether these differ from the files beside a model that no record accounts for."""
        task, files = self._inventory.models[model], self._inventory.companions
        if not self.now.was_listed(model):
            return False
        origins = [
            files[name].origin for name in task.beside(task.origin.companions) if name in companions
        ]
        try:
            with open_mirror(task.output, self._inventory.queue) as mirror:
                is_there = mirror.store.stat(task.origin.target) is not None
                return is_there and differ_in_output(mirror, origins)
        except (OSError, SourceChanged):
            return True

    def _publish(self, models: Sequence[str], companions: Sequence[str]) -> Failure | None:
        inventory = self._inventory
        origins = {name: inventory.companions[name].origin for name in companions}
        output = inventory.location_of(inventory.survey.wanted[(*models, *companions)[0]])
        records = [(self._records[name], inventory.models[name].policy) for name in models]
        displaced = {
            n for name in (*models, *companions) for n in self._plan.displaced.get(name, ())
        }
        try:
            if isinstance(registry := open_output(output), ModelRegistry):
                for name in models:
                    record, beside = self._records[name], inventory.models[name].companions
                    self._records[name] = register_staged(registry, inventory.queue, record, beside)
                return None
            for origin in origins.values():
                check_companions(origin.root, {origin.path: inventory.stamp_of(origin)})
            with open_mirror(output, inventory.queue) as mirror:
                done = publish_staged(mirror, records, origins, self.now.scope.adopt, displaced)
            self._records |= {record.name: record for record in done}
            self._reread(companions)
        except ForeignFiles as error:
            return Failure(cause=Cause.FOREIGN_OUTPUT, error=str(error))
        except SourceChanged as error:
            return Failure(cause=Cause.SOURCE_CHANGED, error=str(error))
        except ClaimLost:
            return Failure(cause=Cause.HELD_BACK, error="another run or a rollback has taken over")
        except OSError as error:
            return Failure.of_storage(error)
        return None

    def _undo(self, models: Sequence[str]) -> None:
        """Put back the files of a unit that an error or a crash has left half published."""
        queue = self._inventory.queue
        for task in (self._inventory.models[name] for name in models):
            record = queue.get(task.name)
            if (
                record.state != "running"
                and not record.holdings.pinned
                and is_half_published(record)
            ):
                try:
                    with open_mirror(task.output, queue) as mirror:
                        self._records[task.name] = undo_staged(mirror, record, task.policy)
                    self._reread(task.beside(task.origin.companions))
                except (OSError, ForeignFiles, ClaimLost) as error:
                    self._note(f"{task.name} is half published until the next run: {error}")

    def _reread(self, companions: Iterable[str]) -> None:
        records = map(self._inventory.queue.get, companions)
        self._records |= {record.name: record for record in records if record.number}
