"""What a run has to do, and which of its results must go out together.

A worker publishes its model with its changed companions when no other model depends on them. Models
that are parts of each other form a staged unit, and so do published models that share a changed
companion: their workers leave their results in the state, and the driver publishes all or none.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Result
from graphmill.jobs.mirror.prune import OUT_OF_REACH
from graphmill.jobs.planning.snapshot import Snapshot
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.history import Origin
from graphmill.jobs.stores.base import folders_above


@dataclass(frozen=True, eq=False)
class Unit:
    """Models and changed companions that are tied together. All are the names of records."""

    models: frozenset[str]
    companions: frozenset[str] = frozenset()
    is_staged: bool = False


@dataclass(frozen=True)
class Plan:
    snapshot: Snapshot
    to_do: Sequence[Task]
    """In the order of their turns. Each says what its worker is to publish."""
    settled: Sequence[Task]
    put_off: Sequence[Task]
    """Those beyond the run's limit."""
    refused: Mapping[str, Result]
    units: Sequence[Unit]
    displaced: Mapping[str, Sequence[str]]
    """The orphans in a wanted file's way, because a file has become a folder or the reverse."""


def make_plan(now: Snapshot) -> Plan:
    """Decide a run's work. This writes nothing."""
    scope, inventory = now.scope, now.inventory
    chosen = [task for task in inventory.models.values() if scope.has(task.name, task.origin)]
    refused = {n: r for n, r in inventory.refused.items() if scope.has(n, Origin())}
    if scope.patterns and not (chosen or refused or now.orphans()):
        raise ConfigError(f"no model matches {' or '.join(scope.patterns)}")
    due = {task.name: task for task in chosen if now.why(task)}
    settled = {task.name: task for task in chosen if task.name not in due}
    turns = sorted(due.values(), key=lambda t: (-t.recipe.terms.priority, -t.size_bytes, t.source))
    sources = {*[*dict.fromkeys(task.source for task in turns)][: scope.limit]}
    to_do = {task.name: task for task in turns if task.source in sources}

    units = _form_units(now, to_do, [name for name in settled if now.record(name).holdings.staged])
    for unit in units:
        # A staged unit needs an outcome for each of its models, unless all its work is put off.
        if unit.is_staged and (unit.models & to_do.keys() or not unit.models & due.keys()):
            for name in sorted(n for n in unit.models if n not in to_do and n not in settled):
                task = inventory.models[name]
                (to_do if now.why(task) else settled)[name] = task

    unit_of, displaced = {name: u for u in units for name in u.models}, _find_displaced(now)

    def instruct(task: Task) -> Task:
        unit = unit_of.get(task.name)
        if unit and unit.is_staged:
            return replace(task, is_staged=True)
        names = [
            name for name in task.beside(task.origin.companions) if unit and name in unit.companions
        ]
        companions = {**task.companions, **{n: inventory.companions[n].origin for n in names}}
        in_the_way = (old for name in (task.name, *names) for old in displaced.get(name, ()))
        return replace(task, companions=companions, displaces=tuple(dict.fromkeys(in_the_way)))

    put_off = [task for task in turns if task.name not in to_do]
    tasks = [*map(instruct, to_do.values())]
    return Plan(now, tasks, [*settled.values()], put_off, refused, units, displaced)


def _form_units(now: Snapshot, to_do: Iterable[str], waiting: Sequence[str]) -> list[Unit]:
    """`waiting` names the models whose results an earlier run has staged."""
    files, tasks = now.inventory.companions, now.inventory.models
    changed = [name for name in now.due_companions() if not files[name].about.is_loose]
    ties = [*(files[name].owners for name in changed), *([name] for name in waiting)]
    for task in (tasks[name] for name in {*to_do, *chain(*ties)} if tasks[name].origin.parts):
        ties.append([task.name, *filter(tasks.__contains__, task.beside(task.origin.parts))])
    group_of = _join(ties)
    companions: dict[frozenset[str], set[str]] = {models: set() for models in group_of.values()}
    for name in changed:
        companions[group_of[files[name].owners[0]]].add(name)
    units, staged = [], {group_of[name] for name in waiting}
    for models, names in sorted(companions.items(), key=lambda item: min(item[0])):
        may_be_data = any(files[name].about.may_be_data for name in names)
        is_shared = len(models) > 1 and (may_be_data or any(map(now.was_listed, models)))
        has_parts = any(tasks[name].origin.parts for name in models)
        is_staged = is_shared or has_parts or models in staged or bool(now.pinned_with(names))
        units.append(Unit(models, frozenset(names), is_staged))
    return units


def _join(ties: Iterable[Iterable[str]]) -> dict[str, frozenset[str]]:
    """Return each name's group, where ties that share a name make one group."""
    group_of: dict[str, frozenset[str]] = {}
    for tie in ties:
        groups = {group_of.get(name) or frozenset([name]) for name in tie}
        joined = frozenset().union(*groups) if len(groups) > 1 else groups.pop()
        group_of.update(dict.fromkeys(joined, joined))
    return group_of


def _find_displaced(now: Snapshot) -> dict[str, list[str]]:
    wanted, displaced = now.inventory.survey.wanted, defaultdict(list)
    orphans = {
        name: why
        for name, why in now.orphans().items()
        if why != OUT_OF_REACH and not now.records[name].holdings.pinned
    }
    for name in orphans:
        for above in filter(wanted.__contains__, folders_above(name)):
            displaced[above].append(name)
    for name in wanted if orphans else ():
        displaced[name] += filter(orphans.__contains__, folders_above(name))
    return dict(displaced)
