"""Seeing to it that a model and its companions go out together, or stay back together.

A worker publishes its model with its changed companions when no other model depends on them. When
several published models share a companion that has changed, they form one unit: their workers only
stage their results, and the driver publishes all of them at once, or none.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from graphmill.engine.result import Cause
from graphmill.jobs.mirror import triton
from graphmill.jobs.mirror.delivery import publish_unit
from graphmill.jobs.mirror.ownership import Foreign
from graphmill.jobs.mirror.publish import Change, Mirror
from graphmill.jobs.mirror.rollback import take
from graphmill.jobs.mirror.source import SourceChanged, check_companions, fetch_companion
from graphmill.jobs.planning.plan import Plan
from graphmill.jobs.planning.task import Task
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.state.claim import ClaimLost
from graphmill.jobs.state.queue import Failure, Record
from graphmill.jobs.stores.base import folders_above

Report = Callable[[Task, Record, Failure | None], None]
"""Takes a model's outcome, and why its result was not published, if it was not."""


@dataclass(eq=False)
class _Unit:
    """Models that are tied together by changed companions. All are the names of records."""

    models: set[str]
    companions: set[str] = field(default_factory=set)
    is_staged: bool = False
    awaited: set[str] = field(default_factory=set)
    """The models that are still being worked on."""
    unreported: dict[str, Record] = field(default_factory=dict)
    """The outcomes that wait for the unit's publication."""


class Units:
    def __init__(self, plan: Plan, report: Report, note: Callable[[str], None]) -> None:
        """Find the units, and add to the plan's work what the chosen models cannot go without."""
        self._plan, self._report, self._note = plan, report, note
        self.failures: dict[str, Failure] = {}
        """The companions that could not be published and that no model's outcome accounts for."""
        self._pinned: dict[tuple[str, str], list[str]] = {}
        """The pinned models, by the output and the name of each of their companions."""
        for record in plan.pinned.values():
            for name in record.origin.companions:
                self._pinned.setdefault((record.origin.output, name), []).append(record.name)
        self._displaced = self._find_displaced()
        changed = [name for name in plan.companions if self._is_due(name)]
        plan.queue.store.each(self._refresh, [name for name in changed if name in plan.records])
        self._of: dict[str, _Unit] = {}
        for name in (name for name in changed if plan.why_copy(name)):
            if not plan.companions[name].about.is_loose:
                self._tie(plan.companions[name].owners).companions.add(name)
        for task in plan.settled:
            if plan.record(task).holdings.staged:
                self._tie([task.name]).is_staged = True
        self._open = set(self._of.values())
        self._pull_in_neighbours()

    def begin(self) -> list[Task]:
        """Report the models that need no work, and return the tasks for the others."""
        plan = self._plan
        for task in plan.to_do:
            if unit := self._of.get(task.name):
                unit.awaited.add(task.name)
        for task in plan.settled:
            self._settle(task, plan.record(task))
        for unit in sorted((u for u in self._open if not u.awaited), key=lambda u: min(u.models)):
            self._release(unit)
        return [*map(self._instruct, plan.to_do)]

    def settle(self, task: Task, record: Record) -> None:
        """Take a task's outcome, and publish its unit if that was the last one awaited."""
        self._settle(task, record)
        if unit := self._of.get(task.name):
            unit.awaited.discard(task.name)
            if not unit.awaited:
                self._release(unit)

    def end(self, stopped: bool) -> None:
        """Publish the loose companions, and report what a stopped run has left staged."""
        plan = self._plan
        for unit in self._open:
            for name, record in unit.unreported.items():
                self._report(
                    plan.models[name], record.model_copy(update={"state": "cancelled"}), None
                )
        for name, file in plan.companions.items() if not stopped else ():
            if file.about.is_loose and self._is_due(name) and any(map(self._is_out, file.owners)):
                if failure := self._publish([], [name]):
                    self.failures[name] = failure
                else:
                    triton.mirror_empty_versions(file.origin, plan.location_of(file.origin))

    def _is_due(self, companion: str) -> bool:
        plan = self._plan
        owners = (plan.models[name] for name in plan.companions[companion].owners)
        return bool(plan.why_copy(companion)) and any(
            plan.is_chosen(t.name, t.origin) for t in owners
        )

    def _is_out(self, model: str) -> bool:
        return self._plan.record(self._plan.models[model]).holdings.current is not None

    def _was_listed(self, model: str) -> bool:
        """Whether the output has the model, if only from before the state was lost."""
        task = self._plan.models[model]
        return self._is_out(model) or task.origin.target in self._plan.output_stamps[task.output]

    def _refresh(self, name: str) -> None:
        """Settle a companion that was only touched, or that is missing from the output."""
        plan, origin = self._plan, self._plan.companions[name].origin
        with suppress(Foreign, OSError, SourceChanged), scratch_folder() as scratch:
            mirror = Mirror(plan.location_of(origin), plan.queue, scratch)
            publish_unit(mirror, [], {name: origin}, only_if_unchanged=True)
            self._reread([name])

    def _reread(self, companions: Iterable[str]) -> None:
        """Take in what has been published for these companions since the plan was made."""
        plan = self._plan
        for name in companions:
            record = plan.queue.get(name)
            if record.number and record != plan.records.get(name):
                plan.records[name] = record
                stamps = plan.output_stamps[plan.location_of(plan.companions[name].origin)]
                stamps.update({n: file.stamp for n, file in record.holdings.files.items()})

    def _tie(self, models: Iterable[str]) -> _Unit:
        """Return the unit of all these models, merging those that they are in."""
        units = {self._of.setdefault(name, _Unit({name})) for name in models}
        largest = max(units, key=lambda unit: len(unit.models))
        for unit in units - {largest}:
            largest.models |= unit.models
            largest.companions |= unit.companions
            self._of.update(dict.fromkeys(unit.models, largest))
        return largest

    def _pull_in_neighbours(self) -> None:
        plan = self._plan
        to_do, known = {t.name for t in plan.to_do}, {t.name for t in (*plan.to_do, *plan.settled)}
        put_off = {task.name for task in plan.put_off}
        for unit in sorted(self._open, key=lambda unit: min(unit.models)):
            may_be_data = any(plan.companions[n].about.may_be_data for n in unit.companions)
            is_shared = len(unit.models) > 1 and (
                may_be_data or any(map(self._was_listed, unit.models))
            )
            if is_shared or self._pinned_with(unit.companions):
                unit.is_staged = True
                if not unit.models & to_do and unit.models & put_off:
                    continue
                for task in (plan.models[name] for name in sorted(unit.models - known)):
                    (plan.to_do if plan.why(task) else plan.settled).append(task)
        to_do = {task.name for task in plan.to_do}
        plan.put_off = [task for task in plan.put_off if task.name not in to_do]

    def _instruct(self, task: Task) -> Task:
        """Tell a task what to publish."""
        plan, unit = self._plan, self._of.get(task.name)
        if unit and unit.is_staged:
            return replace(task, is_staged=True)
        names = [name for name in self._companions_of(task) if unit and name in unit.companions]
        companions = {**task.companions, **{name: plan.companions[name].origin for name in names}}
        return replace(task, companions=companions, displaces=self._displaces([task.name, *names]))

    def _companions_of(self, task: Task) -> Iterator[str]:
        prefix = task.name.removesuffix(task.origin.target)
        return (prefix + name for name in task.origin.companions)

    def _settle(self, task: Task, record: Record) -> None:
        if record.state == "finished" and record.holdings.staged and not record.holdings.pinned:
            if task.name not in self._of:  # staged by another run
                self._open.add(self._tie([task.name]))
            self._of[task.name].unreported[task.name] = record
        else:
            self._report(task, record, None)

    def _release(self, unit: _Unit) -> None:
        """Publish what a unit has left to publish, now that all its models have an outcome."""
        plan, staged = self._plan, sorted(unit.unreported)
        self._open.discard(unit)
        self._reread(unit.companions)
        data, present = plan.data_of(unit.models), {*staged, *filter(self._is_out, unit.models)}
        companions = [
            name
            for name in sorted(unit.companions)
            if plan.why_copy(name) and plan.companions[name].origin.source not in data
            if not present.isdisjoint(plan.companions[name].owners)
        ]
        failures: dict[str, Failure | None] = {}
        if companions and (blocker := self._blocker(unit, companions)):
            reason = f"{companions[0]} has changed, and must stay as it is for {blocker}"
            held = Failure(cause=Cause.HELD_BACK, error=f"its result is ready, but {reason}")
            # A result that was made from the same source as the last one suits the old companions.
            failures = {
                n: held for n in staged if plan.is_stale(plan.models[n]) or not self._is_out(n)
            }
            if not failures:
                self._note(reason)
            models, companions = [name for name in staged if name not in failures], []
        else:
            models = sorted(present) if companions else staged
        if (models or companions) and (failure := self._publish(models, companions)):
            failures |= {name: failure for name in models if name in staged}
            if not staged and not self._has_failed(unit, failure):
                named = [n for n in companions if plan.companions[n].origin.target in failure.error]
                self.failures[(named or companions)[0]] = failure
        for name in staged:
            self._report(plan.models[name], plan.records[name], failures.get(name))

    def _has_failed(self, unit: _Unit, failure: Failure) -> bool:
        commits = (self._plan.record(self._plan.models[name]).commit for name in unit.models)
        return any(commit and commit.result.error == failure.error for commit in commits)

    def _blocker(self, unit: _Unit, companions: list[str]) -> str | None:
        """Name a model for whose sake the companions must not change, and say why."""
        plan = self._plan
        tasks = [plan.models[name] for name in sorted(unit.models - unit.unreported.keys())]
        newest: defaultdict[str, int] = defaultdict(lambda: -1)
        for name in unit.models:
            if (self._is_out(name) or name in unit.unreported) and (
                version := triton.version_of(name)
            ):
                newest[version[0]] = max(newest[version[0]], version[1])
        for task in tasks:
            version = triton.version_of(task.name)
            if plan.is_stale(task) and not plan.record(task).holdings.pinned:
                return f"{task.name}, which has no result for its new source"
            if not self._is_out(task.name) and self._would_change_under(task, companions):
                return f"{task.name}, which is in the output and has no result"
            if version and 0 <= newest[version[0]] < version[1]:
                return f"the older versions of {task.name}, which has no result"
        pinned = self._pinned_with(companions)
        pinned += [task.name for task in tasks if plan.record(task).holdings.pinned]
        return f"{pinned[0]}, which is pinned" if pinned else None

    def _would_change_under(self, task: Task, companions: list[str]) -> bool:
        """Whether these differ from the files beside a model that no record accounts for."""
        plan, own = self._plan, {*self._companions_of(task)}
        if not self._was_listed(task.name):
            return False
        try:
            with scratch_folder() as scratch:
                mirror = Mirror(task.output, plan.queue, scratch)
                if not mirror.store.stat(task.origin.target):
                    return False
                for name in own.intersection(companions):
                    new = fetch_companion(plan.companions[name].origin, mirror.new_folder())[0]
                    files = new.version.files
                    seen = mirror.ownership.inspect(Record(name=name), files)
                    if any(old.file.digest != files[n].digest for n, old in seen.items()):
                        return True
        except (OSError, SourceChanged):
            return True
        return False

    def _pinned_with(self, companions: Iterable[str]) -> list[str]:
        """The pinned models that are served with these, even if the job no longer has them."""
        origins = (self._plan.companions[name].origin for name in companions)
        return [name for o in origins for name in self._pinned.get((o.output, o.target), ())]

    def _publish(self, models: list[str], companions: list[str]) -> Failure | None:
        plan = self._plan
        origins = {name: plan.companions[name].origin for name in companions}
        output = (
            plan.models[models[0]].output if models else plan.location_of(origins[companions[0]])
        )
        try:
            for origin in origins.values():
                check_companions(origin.root, {origin.path: plan.stamp_of(origin)})
            with ExitStack() as stack:
                mirror = Mirror(output, plan.queue, stack.enter_context(scratch_folder()))
                changes = [self._change(stack, mirror, plan.models[name]) for name in models]
                displaced = self._displaces([*models, *companions])
                held = publish_unit(mirror, changes, origins, plan.scope.adopt, displaced)
                for name, change, holdings in zip(models, changes, held, strict=True):
                    state = plan.records[name].state
                    plan.records[name] = change.claim.advance(state=state, holdings=holdings)
            self._reread(companions)
        except Foreign as error:
            return Failure(cause=Cause.FOREIGN_OUTPUT, error=str(error))
        except SourceChanged as error:
            return Failure(cause=Cause.SOURCE_CHANGED, error=str(error))
        except ClaimLost:
            return Failure(cause=Cause.HELD_BACK, error="another run or a rollback has taken over")
        except OSError as error:
            return Failure.of_storage(error)
        return None

    def _change(self, stack: ExitStack, mirror: Mirror, task: Task) -> Change:
        record = self._plan.record(task)
        staged = record.holdings.staged
        bundle = mirror.archive.bundle(staged, mirror.scratch) if staged else None
        return Change(take(stack, mirror, record), bundle, task.policy)

    def _find_displaced(self) -> dict[str, list[str]]:
        """Index the orphans by the wanted file that they are in, and by their name as a folder."""
        plan, displaced = self._plan, defaultdict(list)
        for name in plan.orphans():
            if not plan.records[name].holdings.pinned:
                for above in folders_above(name):
                    if above in plan.survey.wanted:
                        displaced[above].append(name)
                displaced[f"{name}/"].append(name)
        return displaced

    def _displaces(self, names: Iterable[str]) -> tuple[str, ...]:
        places = [
            place for name in names for place in (name, *map("{}/".format, folders_above(name)))
        ]
        return tuple(dict.fromkeys(n for place in places for n in self._displaced.get(place, ())))
