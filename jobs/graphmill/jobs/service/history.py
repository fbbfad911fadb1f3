"""Looking at, restoring and pinning published versions, from any machine that reaches the state."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from graphmill.engine.errors import ConfigError
from graphmill.jobs.mirror.ownership import ForeignFiles
from graphmill.jobs.mirror.prune import remove_superseded
from graphmill.jobs.mirror.publish import open_mirror
from graphmill.jobs.mirror.rollback import Destination, earlier_versions, end_rollback, roll_back
from graphmill.jobs.mirror.source import SourceChanged
from graphmill.jobs.state.claim import ClaimLost
from graphmill.jobs.state.control import JobState
from graphmill.jobs.state.queue import Record
from graphmill.jobs.state.runs import amend_last_run, outcome_of_record
from graphmill.jobs.stores import ModelRegistry, open_output


class History:
    def __init__(self, target: str, state: str | None = None) -> None:
        """`target` is a job file or an output."""
        self._state = JobState(target, state)
        self._queue = self._state.queue

    def select(self, patterns: Sequence[str]) -> list[Record]:
        """The models that match and have ever been published. It is an error if there are none."""
        records = self._state.select(patterns)
        if not (models := [r for r in records if not r.companion and any(r.holdings.versions())]):
            raise ConfigError("none of those models has been published")
        return models

    def pin(self, patterns: Sequence[str], pinned: bool) -> list[Record]:
        """Pin or unpin the models with their parts, and return those that it changed."""

        def change(record: Record) -> Record | None:
            while record.holdings.pinned != pinned and (record.holdings.current or not pinned):
                if pinned and record.holdings.writing:
                    raise ConfigError(f"{record.name} is half published; run the job or roll back")
                # A worker that has the model loses its claim, and so publishes nothing.
                state = "finished" if pinned else record.state
                holdings = record.holdings.replace(
                    pinned=pinned, rolled_back_to=None, is_rolling_back=False
                )
                if changed := self._queue.advance(record, state=state, holdings=holdings):
                    return changed
                record = self._queue.get(record.name)
            return None

        changed = [*filter(None, self._queue.store.each(change, self._with_parts(patterns)))]
        self._show(changed)
        for output, records in self._by_output(changed).items():
            if not isinstance(open_output(output), ModelRegistry):
                with open_mirror(output, self._queue) as mirror:
                    mirror.store.each(mirror.ownership.mark_pin, records)
        return changed

    def roll_back(
        self, patterns: Sequence[str], to: Destination, adopt: bool, note: Callable[[str], None]
    ) -> list[Record]:
        """Restore and pin the models with their parts, and return their new records."""
        chosen = self._with_parts(patterns)
        can_go_back = [r for r in chosen if earlier_versions(r) or r.holdings.is_rolling_back]
        if to is None and can_go_back:
            for name in sorted({r.name for r in chosen} - {r.name for r in can_go_back}):
                note(f"{name} has no earlier version, and stays as it is")
            chosen = can_go_back
        names, restored = {record.name for record in chosen}, []
        others = [record for name, record in self._queue.records().items() if name not in names]
        try:
            for output, records in self._by_output(chosen).items():
                if isinstance(open_output(output), ModelRegistry):
                    raise ConfigError(f"{output} keeps its own versions; move an alias there")
                neighbours = self._by_output(others)[output]
                with open_mirror(output, self._queue) as mirror:
                    restored += roll_back(mirror, records, neighbours, to, adopt)
        except (ForeignFiles, SourceChanged) as error:
            raise OSError(str(error)) from None
        except ClaimLost:
            raise OSError("a run has just changed one of these models; try again") from None
        finally:
            self._show(restored)
        outputs = {record.origin: self._state.output_of(record) for record in restored}
        remove_superseded(self._queue, [*restored, *others], outputs.get, time.sleep)
        return [end_rollback(self._queue, record.name) for record in restored]

    def _with_parts(self, patterns: Sequence[str]) -> list[Record]:
        chosen = {record.name: record for record in self.select(patterns)}
        parts = {record.beside(part) for record in chosen.values() for part in record.origin.parts}
        found = map(self._queue.get, sorted(parts - chosen.keys()))
        return [*chosen.values(), *(record for record in found if record.holdings.current)]

    def _by_output(self, records: Sequence[Record]) -> defaultdict[str, list[Record]]:
        grouped = defaultdict(list)
        for record in records:
            grouped[self._state.output_of(record)].append(record)
        return grouped

    def _show(self, records: Sequence[Record]) -> None:
        """Bring each job's report up to date, without waiting for its next run."""
        for job in {record.origin.job for record in records}:
            models = [outcome_of_record(record) for record in records if record.origin.job == job]
            amend_last_run(self._state.location, models, [job])
