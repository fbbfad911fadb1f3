"""Repairs before a run plans: moved sources, broken pins, and interrupted publications."""

from collections.abc import Iterable
from contextlib import suppress

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cause
from graphmill.jobs.mirror.delivery import publish_staged, publish_unit
from graphmill.jobs.mirror.ownership import ForeignFiles, is_another_jobs
from graphmill.jobs.mirror.publish import open_mirror
from graphmill.jobs.mirror.rollback import end_rollback, roll_back
from graphmill.jobs.mirror.source import SourceChanged
from graphmill.jobs.planning.snapshot import Snapshot
from graphmill.jobs.state.claim import ClaimLost
from graphmill.jobs.state.queue import Failure, Record
from graphmill.jobs.stores import ModelRegistry, open_output
from graphmill.jobs.stores.base import IN_REGISTRY


class Recovery:
    def __init__(self, listed: Snapshot) -> None:
        self._inventory, self._queue = listed.inventory, listed.inventory.queue
        self._records = dict(listed.records)
        self.now = listed.after(self._records)
        self.broken_pins: dict[str, Failure] = {}
        """The pinned models that the output does not hold as they were pinned."""

    def update_origins(self) -> None:
        """Note where the sources are now, even of records that have nothing else to do."""
        origins = {**self._inventory.survey.wanted, **self._inventory.moved}

        def update(record: Record) -> Record:
            origin = origins[record.name]
            return self._queue.advance(record, origin=origin, source=origin.source) or record

        outdated = [
            record
            for name, record in self._records.items()
            if record.state == "finished" and record.origin != origins.get(name, record.origin)
            if not (record.companion and is_another_jobs(record.origin, origins[name]))
        ]
        self._take(self._queue.store.each(update, outdated))

    def keep_pins(self) -> None:
        """Complete interrupted rollbacks, and put back what has gone of rolled-back models."""
        inventory = self._inventory
        for record in [*self._records.values()]:
            output = inventory.location_of(record.origin)
            is_ours = (
                record.origin.job in inventory.identities and output in inventory.output_stamps
            )
            if not (
                is_ours
                and record.holdings.pinned
                and self.now.scope.has(record.name, record.origin)
            ):
                continue
            missing = self._missing(record, output)
            if record.holdings.rolled_back_to and (missing or record.holdings.is_rolling_back):
                self._restore(output, record)
            elif missing or record.holdings.writing:
                what = (
                    f"{missing} is missing from the output" if missing else "it is half published"
                )
                error = f"it is pinned, and {what}; roll it back or unpin it"
                self.broken_pins[record.name] = Failure(cause=Cause.IO, error=error)
            elif not isinstance(open_output(output), ModelRegistry):
                self._inspect_pin(output, record)

    def commit_published_parts(self) -> None:
        """Record the parts that a killed run had published, but had not recorded with the others.

        A unit's records are committed only once all its files are out, so it must not be undone.
        """
        for task in self._inventory.models.values():
            record = self.now.record(task.name)
            if not (record.holdings.staged and record.holdings.writing) or record.is_claimed:
                continue
            parts = map(self.now.record, task.beside(task.origin.parts))
            if any(_number(part) > _number(record) for part in parts):
                with (
                    suppress(ForeignFiles, OSError, ClaimLost),
                    open_mirror(task.output, self._queue) as mirror,
                ):
                    idle = record.replace(state="finished") if record.state == "running" else record
                    self._take(publish_staged(mirror, [(idle, task.policy)], {}, False, ()))

    def refresh_companions(self) -> None:
        """Settle the companions that were only touched, or that are missing from the output."""
        inventory = self._inventory

        def refresh(name: str) -> Record:
            origin = inventory.companions[name].origin
            with (
                suppress(ForeignFiles, OSError, SourceChanged),
                open_mirror(inventory.location_of(origin), self._queue) as mirror,
            ):
                publish_unit(mirror, [], {name: origin}, only_if_unchanged=True)
                return self._queue.get(name)
            return self._records[name]

        names = [
            name
            for name in self.now.due_companions()
            if name in self._records and not self._records[name].holdings.writing
        ]
        self._take(self._queue.store.each(refresh, names))

    def _inspect_pin(self, output: str, record: Record) -> None:
        """Fail a rolled-back model that was overwritten. A plain pin may hold a hand-made fix."""
        with suppress(OSError), open_mirror(output, self._queue) as mirror:
            mirror.ownership.mark_pin(record)  # a pin of release 0.2 has no mark yet
            if version := record.holdings.rolled_back_to:
                seen = mirror.ownership.inspect(record)
                if changed := [name for name, found in seen.items() if not found.ours]:
                    error = (
                        f"{mirror.store.locate(changed[0])} was changed after the rollback; "
                        f"`rollback --to {version.number} --adopt` restores it"
                    )
                    self.broken_pins[record.name] = Failure(cause=Cause.FOREIGN_OUTPUT, error=error)

    def _missing(self, record: Record, output: str) -> str | None:
        """Name a file that is served with a pinned model, and that no run would copy again."""
        names = [n for n, file in record.holdings.files.items() if file.stamp != IN_REGISTRY]
        for companion in map(self.now.record, map(record.beside, record.origin.companions)):
            file = self._inventory.companions.get(companion.name)
            if not (file and self._inventory.was_read(file.origin, companion)):
                names += companion.holdings.files
        return next((n for n in names if n not in self._inventory.output_stamps[output]), None)

    def _restore(self, output: str, record: Record) -> None:
        # Once its destination is in the record, each model can go there on its own.
        try:
            with open_mirror(output, self._queue) as mirror:
                again = record.replace(holdings=record.holdings.replace(is_rolling_back=True))
                roll_back(mirror, [again], [], None, adopt=False)
            self._take([end_rollback(self._queue, record.name)])
            companions = map(self._queue.get, map(record.beside, record.origin.companions))
            self._take(companion for companion in companions if companion.number)
        except (OSError, ForeignFiles, ConfigError, ClaimLost) as error:
            reason = (
                f"its rollback could not be completed: {str(error) or 'it was changed meanwhile'}"
            )
            self.broken_pins[record.name] = Failure.of_storage(OSError(reason))

    def _take(self, records: Iterable[Record]) -> None:
        self._records.update({record.name: record for record in records})


def _number(record: Record) -> int:
    return record.holdings.current.number if record.holdings.current else 0
