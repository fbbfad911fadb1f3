"""A job's listings compared with its records at one moment: what is out of date, and why."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from graphmill.jobs.mirror.prune import find_orphans
from graphmill.jobs.planning.inventory import Inventory, Scope
from graphmill.jobs.planning.task import Task
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.queue import Record


@dataclass(frozen=True)
class Snapshot:
    inventory: Inventory
    records: Mapping[str, Record]

    @classmethod
    def of(cls, job: Job, scope: Scope | None = None) -> Self:
        """List the job's sources, outputs and state. This writes nothing."""
        inventory = Inventory(job, scope)
        return cls(inventory, inventory.records)

    @property
    def scope(self) -> Scope:
        return self.inventory.scope

    def after(self, records: Mapping[str, Record]) -> Self:
        """The same listings, compared with later records."""
        return replace(self, records=records)

    def record(self, name: str) -> Record:
        return self.records.get(name) or Record(name=name)

    def why(self, task: Task) -> str | None:
        """Why the task must be done, or None if its last result stands."""
        record = self.record(task.name)
        if record.holdings.pinned:
            return None
        if reason := task.why_again(record, self.inventory.output_stamps[task.output]):
            return reason
        sources = task.pipeline.parts.values() if task.pipeline else [task]
        if not all(self.inventory.was_read(one.origin, self.record(one.name)) for one in sources):
            return "source changed"
        if record.commit and record.commit.samples_stamp != task.samples_stamp:
            return "samples changed"
        return None if record.state == "finished" else "left unfinished"

    def why_copy(self, name: str) -> str | None:
        """Why a companion must be copied, or None if the output has it."""
        inventory, record = self.inventory, self.record(name)
        origin, holdings = inventory.companions[name].origin, record.holdings
        if not holdings.current:
            return "new"
        if not inventory.was_read(origin, record) or holdings.writing:
            return "source changed"
        if name not in inventory.records or holdings != inventory.records[name].holdings:
            return None  # published since the output was listed
        stamp = inventory.output_stamps[inventory.location_of(origin)].get(origin.target)
        if [stamp] != [file.stamp for file in holdings.files.values()]:
            return "output changed" if stamp else "output missing"
        return None

    def due_companions(self) -> list[str]:
        """The companions of the chosen models that must be copied."""
        models = self.inventory.models
        return [
            name
            for name, file in self.inventory.companions.items()
            if self.why_copy(name) and any(self.scope.has(n, models[n].origin) for n in file.owners)
        ]

    def is_out(self, model: str) -> bool:
        return self.record(model).holdings.current is not None

    def was_listed(self, model: str) -> bool:
        """Whether the output has the model, if only from before the state was lost."""
        task = self.inventory.models[model]
        return self.is_out(model) or task.origin.target in self.inventory.output_stamps[task.output]

    def is_stale(self, model: str) -> bool:
        """Whether the output holds a version of the model that is older than its source."""
        record = self.record(model)
        if not (current := record.holdings.current):
            return False
        if not record.commit or record.commit.digest != current.source_digest:
            return True
        return not self.inventory.was_read(self.inventory.models[model].origin, record)

    def pinned_with(self, companions: Iterable[str]) -> list[str]:
        """The pinned models that are served with these, even if the job no longer has them."""
        origins = (self.inventory.companions[name].origin for name in companions)
        pinned = self.inventory.pinned
        return [
            name for origin in origins for name in pinned.get((origin.output, origin.target), ())
        ]

    def orphans(self) -> dict[str, str]:
        """The job's records that it no longer wants, by name, each with the reason."""
        scope, moved = self.scope, self.inventory.moved
        records = {
            name: record.replace(origin=moved[name]) if name in moved else record
            for name, record in self.records.items()
            if scope.has(name, record.origin)
        }
        # `--adopt PATTERN` alone replaces a hand-made fix, also in a job that always prunes.
        takes_over = bool(scope.adopt and scope.prune and scope.patterns)
        return find_orphans(self.inventory.survey, records, takes_over)
