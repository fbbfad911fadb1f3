"""A run's last step: removing the files and records that no longer serve."""

import threading
from collections.abc import Collection
from posixpath import dirname

from graphmill.jobs.mirror import prune
from graphmill.jobs.mirror.content import Archive
from graphmill.jobs.mirror.ownership import drop_reservations
from graphmill.jobs.planning.plan import Plan
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.state.history import Origin
from graphmill.jobs.stores import Folder, ModelRegistry, open_output
from graphmill.jobs.stores.base import folders_above


class Leftovers:
    """The job's records that it no longer wants. Finding them writes nothing."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        unwanted = plan.orphans()
        self.orphans = {name: why for name, why in unwanted.items() if self._has_files(name)}
        """Those that have files in an output, each with the reason why it is an orphan."""
        stale = {name for name, task in plan.models.items() if plan.is_stale(task)}
        self.needed = prune.still_needed(plan.survey, plan.records, unwanted, stale)
        """Those that pruning leaves for now, each with the reason."""
        self._empty = unwanted.keys() - self.orphans.keys()

    def remove(self, with_orphans: bool, stop: threading.Event) -> None:
        """Remove empty records, replaced files, and companions whose models have all gone."""
        plan = self._plan
        leaving = {*self._empty, *(self.orphans if with_orphans else ())} - self.needed.keys()
        leaving.update(self._lonely(leaving))
        with scratch_folder() as scratch:
            staying = prune.tidy(
                plan.queue, plan.records, leaving, self._output, scratch, stop.wait
            )
        Archive(plan.queue).collect(staying)
        drop_reservations(plan.queue)
        for location, stamps in plan.output_stamps.items():
            if isinstance(store := open_output(location), Folder):
                prune.remove_drafts(store, stamps, plan.queue)

    def _has_files(self, name: str) -> bool:
        record = self._plan.records[name]
        output = open_output(self._plan.location_of(record.origin))
        return not isinstance(output, ModelRegistry) and bool(
            output.stamps(record.holdings.names())
        )

    def _output(self, origin: Origin) -> str | None:
        survey = self._plan.survey
        is_ours = origin.output in survey.outputs or (origin.variant and origin.job == survey.job)
        return self._plan.location_of(origin) if is_ours else None

    def _lonely(self, leaving: Collection[str]) -> list[str]:
        """A server would stumble on a configuration without its model."""
        plan, served = self._plan, set[object]()
        for name, record in plan.records.items():
            is_served = record.holdings.names() or record.state in ("queued", "running")
            if not record.companion and name not in leaving and is_served:
                served |= {name}
                if name not in plan.models:  # it may be served with any file above it
                    served |= {
                        (record.origin.output, up) for up in folders_above(record.origin.target)
                    }
        return [
            name
            for name, file in plan.companions.items()
            if name in plan.records and served.isdisjoint(file.owners)
            if (file.origin.output, dirname(file.origin.target)) not in served
        ]
