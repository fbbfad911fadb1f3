"""A run's last step: removing the files and records that are no longer needed."""

import threading
from collections.abc import Collection
from posixpath import dirname

from graphmill.jobs.mirror import prune
from graphmill.jobs.mirror.content import Archive
from graphmill.jobs.mirror.ownership import drop_reservations
from graphmill.jobs.planning.snapshot import Snapshot
from graphmill.jobs.state.history import Origin
from graphmill.jobs.stores import Folder, ModelRegistry, open_output
from graphmill.jobs.stores.base import folders_above


class Cleanup:
    """The job's records that it no longer wants. Finding them writes nothing."""

    def __init__(self, now: Snapshot) -> None:
        self._records, self._inventory = now.records, now.inventory
        unwanted = now.orphans()
        self.orphans = {name: why for name, why in unwanted.items() if self._has_files(name)}
        """Those that have files in an output, each with the reason why it is an orphan."""
        behind = {
            name for name in now.inventory.models if now.is_stale(name) or not now.is_out(name)
        }
        files = now.inventory.companions.items()
        behind |= {name for name, file in files if not file.about.is_loose and now.why_copy(name)}
        self.needed = prune.still_needed(now.inventory.survey, now.records, unwanted, behind)
        """Those that pruning leaves for now, each with the reason."""
        self._empty = unwanted.keys() - self.orphans.keys()

    def remove(self, with_orphans: bool, stop: threading.Event) -> None:
        """Remove empty records, replaced files, and companions whose models have all gone."""
        queue = self._inventory.queue
        leaving = {*self._empty, *(self.orphans if with_orphans else ())} - self.needed.keys()
        leaving.update(self._unused_companions(leaving))
        staying = prune.tidy(queue, self._records, leaving, self._output, stop.wait)
        Archive(queue).collect(staying)
        drop_reservations(queue)
        for location, stamps in self._inventory.output_stamps.items():
            if isinstance(store := open_output(location), Folder):
                prune.remove_drafts(store, stamps, queue)

    def _has_files(self, name: str) -> bool:
        record = self._records[name]
        output = open_output(self._inventory.location_of(record.origin))
        return not isinstance(output, ModelRegistry) and bool(
            output.stamps(record.holdings.names())
        )

    def _output(self, origin: Origin) -> str | None:
        survey = self._inventory.survey
        is_ours = origin.output in survey.outputs or (origin.variant and origin.job == survey.job)
        return self._inventory.location_of(origin) if is_ours else None

    def _unused_companions(self, leaving: Collection[str]) -> list[str]:
        """The companions whose models are all gone. Triton fails on a configuration alone."""
        served = set[object]()
        for name, record in self._records.items():
            is_served = record.holdings.names() or record.state in ("queued", "running")
            if not record.companion and name not in leaving and is_served:
                served |= {name}
                if name not in self._inventory.models:  # it may be served with any file above it
                    served |= {
                        (record.origin.output, up) for up in folders_above(record.origin.target)
                    }
        return [
            name
            for name, file in self._inventory.companions.items()
            if name in self._records and served.isdisjoint(file.owners)
            if (file.origin.output, dirname(file.origin.target)) not in served
        ]
