"""Looking at, restoring and pinning published versions, from any machine that reaches the state."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from graphmill.engine.errors import ConfigError
from graphmill.jobs.mirror.ownership import Foreign
from graphmill.jobs.mirror.prune import remove_superseded
from graphmill.jobs.mirror.publish import open_mirror
from graphmill.jobs.mirror.rollback import Destination, earlier_versions, roll_back
from graphmill.jobs.mirror.source import SourceChanged
from graphmill.jobs.state.claim import ClaimLost
from graphmill.jobs.state.control import find_places, select
from graphmill.jobs.state.queue import Queue, Record, output_of
from graphmill.jobs.state.runs import ModelResult, amend_last_run, outcome_of_record
from graphmill.jobs.stores import ModelRegistry, open_output


class History:
    def __init__(self, target: str, state: str | None = None) -> None:
        """`target` is a job file or an output."""
        self._output, self._state = find_places(target, state)
        self._queue = Queue(self._state)

    def select(self, patterns: Sequence[str]) -> list[Record]:
        """The models that match and have ever been published. It is an error if there are none."""
        records = select(self._queue, patterns)
        if not (models := [r for r in records if not r.companion and any(r.holdings.versions())]):
            raise ConfigError("none of those models has been published")
        return models

    def pin(self, patterns: Sequence[str], pinned: bool) -> list[Record]:
        """Pin or unpin the models, and return those that it changed."""

        def change(record: Record) -> Record | None:
            while record.holdings.pinned != pinned and (record.holdings.current or not pinned):
                if pinned and record.holdings.writing:
                    raise ConfigError(f"{record.name} is half published; run the job or roll back")
                # A worker that has the model loses its claim, and so publishes nothing.
                state = "finished" if pinned else record.state
                holdings = record.holdings.replace(pinned=pinned)
                if changed := self._queue.advance(record, state=state, holdings=holdings):
                    return changed
                record = self._queue.get(record.name)
            return None

        return self._show([*filter(None, self._queue.store.each(change, self.select(patterns)))])

    def roll_back(
        self, patterns: Sequence[str], to: Destination, adopt: bool, note: Callable[[str], None]
    ) -> list[Record]:
        """Restore and pin the models, and return their new records."""
        chosen = self.select(patterns)
        if to is None and any(map(earlier_versions, chosen)):
            for record in (record for record in chosen if not earlier_versions(record)):
                note(f"{record.name} has no earlier version, and stays as it is")
            chosen = [*filter(earlier_versions, chosen)]
        by_output, restored = defaultdict(list), []
        for record in chosen:
            by_output[self._output_of(record)].append(record)
        others = self._queue.records()
        for record in chosen:
            others.pop(record.name, None)
        try:
            for output, records in by_output.items():
                if isinstance(open_output(output), ModelRegistry):
                    raise ConfigError(f"{output} keeps its own versions; move an alias there")
                neighbours = [r for r in others.values() if self._output_of(r) == output]
                with open_mirror(output, self._queue) as mirror:
                    restored += roll_back(mirror, records, neighbours, to, adopt)
        except (Foreign, SourceChanged) as error:
            raise OSError(str(error)) from None
        except ClaimLost:
            raise OSError("a run has just changed one of these models; try again") from None
        finally:
            self._show(restored)
        outputs = {record.origin: self._output_of(record) for record in restored}
        remove_superseded(self._queue, [*restored, *others.values()], outputs.get, time.sleep)
        return restored

    def _output_of(self, record: Record) -> str:
        return output_of(record.origin, self._state) if record.origin.job else self._output

    def _show(self, records: list[Record]) -> list[Record]:
        """Bring the report up to date, without waiting for the next run."""
        models: list[ModelResult] = [outcome_of_record(record) for record in records]
        amend_last_run(self._state, models)
        return records
