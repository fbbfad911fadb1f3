"""Deciding, from listings and records alone, what a run has to do and why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphmill.engine.errors import ConfigError
from graphmill.jobs.mirror.prune import Survey, find_orphans, follow_moves
from graphmill.jobs.planning.inventory import Inventory
from graphmill.jobs.planning.task import Task
from graphmill.jobs.spec.job import Job
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.state.control import matches
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Record


@dataclass(frozen=True)
class Scope:
    """What one run does with a job."""

    patterns: Sequence[str] = ()
    """Work only on the models that match."""
    limit: int | None = None
    force: bool = False
    adopt: bool = False
    prune: bool = False
    """Whether this run was asked to prune, whatever the job file says."""


class Plan(Inventory):
    """A job compared with its records. Making one writes nothing."""

    def __init__(self, job: Job, scope: Scope | None = None) -> None:
        super().__init__(job)
        self.scope = scope or Scope()
        self._patterns = Patterns(self.scope.patterns)
        self.survey = self._survey(self._roots)
        self.moved = follow_moves(self.survey, self.records)
        """New origins for the records that a moved source has left behind."""
        self._choose_work()

    def is_chosen(self, name: str, origin: Origin) -> bool:
        return not self.scope.patterns or matches(self._patterns, name, origin)

    def why(self, task: Task) -> str | None:
        """Why the task must be done, or None if its last result stands."""
        record = self.record(task)
        if record.holdings.pinned:
            return None
        if reason := task.why_again(record, self.output_stamps[task.output]):
            return reason
        if not self.read_the_same(task, record):
            return "source changed"
        if record.commit and record.commit.samples_stamp != task.samples_stamp:
            return "samples changed"
        return None if record.state == "finished" else "left unfinished"

    def why_copy(self, name: str) -> str | None:
        """Why a companion must be copied, or None if the output has it."""
        origin, record = self.companions[name].origin, self.records.get(name)
        if not (record and record.holdings.current):
            return "new"
        if not self._has_read(origin, record) or record.holdings.writing:
            return "source changed"
        stamp = self.output_stamps[self.location_of(origin)].get(origin.target)
        if [stamp] != [file.stamp for file in record.holdings.files.values()]:
            return "output changed" if stamp else "output missing"
        return None

    def read_the_same(self, task: Task, record: Record) -> bool:
        """Whether the record's commit was made from the files that were listed."""
        return self._has_read(task.origin, record)

    def is_stale(self, task: Task) -> bool:
        """Whether the output holds a version of the model that is older than its source."""
        record = self.record(task)
        if not (current := record.holdings.current):
            return False
        if not record.commit or record.commit.digest != current.source_digest:
            return True
        return not self.read_the_same(task, record)

    def orphans(self) -> dict[str, str]:
        """The job's records that it no longer wants, by name, each with the reason."""
        records = {
            name: record.model_copy(update={"origin": self.moved[name]})
            if name in self.moved
            else record
            for name, record in self.records.items()
            if self.is_chosen(name, record.origin)
        }
        return find_orphans(self.survey, records)

    def _has_read(self, origin: Origin, record: Record) -> bool:
        read = record.commit.read if record.commit else {}
        entries = {name: self._listings[origin.root].entry(name) for name in read}
        stamps = {name: entry.stamp if entry else "" for name, entry in entries.items()}
        return origin.path in read and stamps == read

    def _choose_work(self) -> None:
        chosen = [task for name, task in self.models.items() if self.is_chosen(name, task.origin)]
        if self.scope.patterns:
            self.refused = {n: r for n, r in self.refused.items() if self._patterns.match(n)}
            if not (chosen or self.refused or self.orphans()):
                raise ConfigError(f"no model matches {' or '.join(self.scope.patterns)}")
        for task in chosen if self.scope.force or self.scope.adopt else ():
            self.models[task.name] = replace(task, force=self.scope.force, adopt=self.scope.adopt)
        chosen = [self.models[task.name] for task in chosen]
        reasons = {task.name: self.why(task) for task in chosen}
        self.settled = [task for task in chosen if not reasons[task.name]]
        to_do = [task for task in chosen if reasons[task.name]]
        to_do.sort(key=lambda task: (-task.recipe.terms.priority, -task.size_bytes, task.source))
        sources = {*[*dict.fromkeys(task.source for task in to_do)][: self.scope.limit]}
        self.to_do = [task for task in to_do if task.source in sources]
        self.put_off = [task for task in to_do if task.source not in sources]

    def _survey(self, roots: set[str]) -> Survey:
        wanted = {name: task.origin for name, task in self.models.items()}
        wanted |= {name: file.origin for name, file in self.companions.items()}
        listings, scope = self._listings.values(), self.scope
        # `--adopt PATTERN` alone replaces a hand-made fix, also in a job that always prunes.
        takes_over = scope.adopt and scope.prune and scope.patterns
        return Survey(
            job=self._identity,
            outputs={*self.output_stamps, *(origin.output for origin in wanted.values())},
            wanted=wanted,
            roots=roots,
            listed={one.store.locate(name) for one in listings for name in one.names},
            unreadable=tuple(one.store.locate(name) for one in listings for name in one.unreadable),
            selects=lambda o: any(f.root == o.root and f.selects(o.path) for f in self._found),
            claims=lambda record: bool(takes_over) and self.is_chosen(record.name, record.origin),
        )
