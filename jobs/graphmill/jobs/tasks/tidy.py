"""Removing files and records that no longer serve. Only what we wrote is touched."""

import time
from collections.abc import Iterable, Mapping

from graphmill.jobs.state.queue import Record
from graphmill.jobs.stores import Folder
from graphmill.jobs.tasks.plan import Plan

_DEAD_CLAIM_S = 86400  # nobody takes over a claim on a source that is gone


def tidy(plan: Plan, unwanted: Iterable[Record]) -> None:
    """Remove the `unwanted` records with their files, and files that new results have replaced.

    Replaced files stay until now, so that a server still loading the old model finds its data.
    """
    long_ago = time.time() - _DEAD_CLAIM_S
    leaving = {r.name: r for r in unwanted if r.state != "running" or r.updated_at < long_ago}
    staying = [record for name, record in plan.records.items() if name not in leaving]
    in_use = {name for record in staying if record.commit for name in record.commit.written}

    def remove(files: Mapping[str, str], first: str) -> None:
        stamps = plan.output.stamps(files)
        if stamps.get(first, files.get(first)) != files.get(first):
            return  # someone has changed the model, which may still need the rest
        for name in sorted(files, key=lambda name: name != first):  # never a model without its data
            if name not in in_use and stamps.get(name) == files[name]:
                plan.output.delete(name)

    def drop(record: Record) -> None:
        if plan.queue.is_latest(record):
            if record.commit:
                remove(record.commit.superseded | record.commit.written, record.name)
            plan.queue.forget(record)

    def trim(record: Record) -> None:
        if record.commit and plan.queue.is_latest(record):
            remove(record.commit.superseded, record.name)
            plan.queue.advance(record, commit=record.commit.model_copy(update={"superseded": {}}))

    plan.output.each(drop, leaving.values())
    finished = (record for record in staying if record.state == "finished")
    plan.output.each(trim, [r for r in finished if r.commit and r.commit.superseded])
    if isinstance(plan.output, Folder):
        plan.output.remove_partial(plan.output_stamps)
