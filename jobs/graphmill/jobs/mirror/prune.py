"""Deciding which of our files no longer belong in the output, and removing them."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from posixpath import dirname

from graphmill.engine.files import DRAFT_SUFFIX
from graphmill.jobs.mirror import triton
from graphmill.jobs.mirror.places import looks_unreachable
from graphmill.jobs.mirror.publish import companion_record, open_mirror
from graphmill.jobs.spec.job import UNNAMED
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.stores import Folder, ModelRegistry, open_output, open_source
from graphmill.jobs.stores.base import folders_above

GONE, LEFT_OUT = "its source is gone", "the job no longer includes it"
_DEAD_CLAIM_S = 86400  # nobody takes over a claim on a source that is gone


@dataclass(frozen=True)
class Survey:
    """What one job has seen of its sources. Other jobs may share its output and its state."""

    job: str
    outputs: Collection[str]
    """As records spell them."""
    wanted: Mapping[str, Origin]
    """The models and companions that the job mirrors, by the names of their records."""
    roots: Collection[str]
    listed: Collection[str]
    """The locations of all the files that were listed."""
    unreadable: tuple[str, ...]
    """The locations of the folders that could not be listed."""
    selects: Callable[[Origin], bool]
    """Whether the job's patterns would take this file."""


def follow_moves(survey: Survey, records: Mapping[str, Record]) -> dict[str, Origin]:
    """Return new origins for the records that were left behind when their source folder moved."""
    moves: dict[tuple[str, str], str | None] = {}
    for name, new in survey.wanted.items():
        old = records[name].origin if name in records else new
        if (
            old.root not in survey.roots
            and old.path == new.path
            and (old.job, old.root) not in moves
        ):
            has_moved = old.job == new.job or _exists(old) is False
            moves[old.job, old.root] = new.root if has_moved else None
    return {
        name: old.model_copy(update={"root": root, "job": old.job and survey.job})
        for name, record in records.items()
        if name not in survey.wanted and (root := moves.get(((old := record.origin).job, old.root)))
    }


def find_orphans(survey: Survey, records: Mapping[str, Record], takes_over: bool) -> dict[str, str]:
    """Return the job's records that it no longer wants, by name, each with the reason.

    With `takes_over` the user has declared all these records to be this job's.
    """
    orphans = {}
    for name, record in sorted(records.items()):
        if name not in survey.wanted and (reason := _why_orphan(survey, record, takes_over)):
            orphans[name] = reason
    return orphans


def _why_orphan(survey: Survey, record: Record, takes_over: bool) -> str | None:
    origin, is_ours = record.origin, record.origin.job == survey.job
    if origin.output not in survey.outputs and not (is_ours and origin.variant):
        return None
    if takes_over:
        return LEFT_OUT
    is_below = is_ours and origin.source.startswith(tuple(f"{root}/" for root in survey.roots))
    if not (origin.root in survey.roots or is_below) or origin.source.startswith(survey.unreadable):
        return None
    if origin.source in survey.listed or (exists := _exists(origin)):
        # Format 1 names no job, and copied as companions many files that should not be public.
        is_old_companion = record.companion and not origin.job and survey.selects(origin)
        return LEFT_OUT if is_ours or is_old_companion else None
    if exists is None or looks_unreachable(origin.root, origin.path, origin.folders):
        return None
    # A shell's glob gives a command other sources, and so another identity, once a file is gone.
    both_unnamed = survey.job.startswith(UNNAMED) and (origin.job or UNNAMED).startswith(UNNAMED)
    return GONE if is_ours or both_unnamed or survey.selects(origin) else None


def still_needed(
    survey: Survey, records: Mapping[str, Record], leaving: Collection[str], stale: Collection[str]
) -> dict[str, str]:
    """Return those of the `leaving` records that must stay for now, each with the reason.

    `stale` names the published models that are older than their source.
    """
    models = {name: record for name, record in records.items() if not record.companion}
    successors: dict[tuple[str, str], bool] = {}
    for name in models.keys() & survey.wanted.keys():
        place = _model_folder(models[name].origin)
        successors[place] = successors.get(place, False) or bool(models[name].holdings.current)
    needed, long_ago = {}, time.time() - _DEAD_CLAIM_S
    for name in leaving:
        record = records[name]
        if record.holdings.pinned:
            needed[name] = "it is pinned"
        elif record.state == "running" and record.updated_at > long_ago:
            needed[name] = "a run is working on it"
        elif (
            name in models
            and record.holdings.current
            and successors.get(_model_folder(record.origin)) is False
        ):
            needed[name] = "no model that replaces it has been published"
    served_with, unmanaged = set(), set()
    for name, model in models.items():
        if not model.holdings.current or (name in leaving and name not in needed):
            continue
        if name not in survey.wanted:
            unmanaged |= {(model.origin.output, up) for up in folders_above(model.origin.target)}
        if name not in survey.wanted or name in stale or model.holdings.pinned:
            served_with |= {companion_record(model, other) for other in model.origin.companions}
    for name in (name for name in leaving if name not in models):
        origin = records[name].origin
        if name in served_with or (origin.output, dirname(origin.target)) in unmanaged:
            needed.setdefault(name, "a model that stays is served with it")
    return needed


def tidy(
    queue: Queue,
    records: Mapping[str, Record],
    leaving: Collection[str],
    output_of: Callable[[Origin], str | None],
    wait: Callable[[float], bool],
) -> list[Record]:
    """Remove the `leaving` records with their files, and the files of replaced versions.

    `output_of` gives None for a record that is another job's. `wait` sleeps, and returns True if
    the run was stopped meanwhile. Returns the records that remain.
    """
    staying = {name: record for name, record in records.items() if name not in leaving}
    in_use = _files_in_use(staying.values())

    def drop(record: Record) -> None:
        if (output := output_of(record.origin)) and queue.is_latest(record):
            if not isinstance(open_output(output), ModelRegistry):
                with open_mirror(output, queue) as mirror:
                    mirror.remove(record, in_use[record.origin.output])
            queue.forget(record)

    # Models go first, so that a server never finds one without its configuration.
    for companions in (False, True):
        queue.store.each(drop, [records[n] for n in leaving if records[n].companion == companions])
    remove_superseded(queue, [*staying.values()], output_of, wait)
    return [*staying.values()]


def remove_superseded(
    queue: Queue,
    records: Collection[Record],
    output_of: Callable[[Origin], str | None],
    wait: Callable[[float], bool | None],
) -> None:
    """Remove the files of replaced versions, once their readers have had time to finish."""
    in_use = _files_in_use(records)

    def remove(record: Record) -> None:
        if not (output := output_of(record.origin)) or not queue.is_latest(record):
            return
        with open_mirror(output, queue) as mirror:
            if mirror.remove(record, in_use[record.origin.output]):
                queue.advance(record, holdings=record.holdings.replace(superseded={}))

    due = [r for r in records if r.state == "finished" and r.holdings.superseded]
    due = [record for record in due if not record.holdings.writing]
    waits_s = ((r.holdings.load_time_s or 0) - max(0.0, time.time() - r.updated_at) for r in due)
    if not wait(max([0.0, *waits_s])):
        queue.store.each(remove, due)


def remove_drafts(output: Folder, listed: Iterable[str], queue: Queue) -> None:
    """Remove the half-written files that killed workers left before this run listed the output."""
    if drafts := [name for name in listed if name.endswith(DRAFT_SUFFIX)]:
        if any(record.state == "running" for record in queue.records().values()):
            output.remove_partial(drafts)  # only those too old to be a live worker's
        else:
            output.each(output.delete, drafts)


def _files_in_use(records: Iterable[Record]) -> defaultdict[str, set[str]]:
    """The names of the current files, by output. A renamed model can share one with its past."""
    in_use: defaultdict[str, set[str]] = defaultdict(set)
    for record in records:
        in_use[record.origin.output].update(record.holdings.files)
    return in_use


def _model_folder(origin: Origin) -> tuple[str, str]:
    """Where a server looks for this model: in Triton's case, above the folders of its versions."""
    version = triton.version_of(origin.target)
    return origin.output, version[0] if version else dirname(origin.target)


def _exists(origin: Origin) -> bool | None:
    """Whether the source exists, or None if it is out of reach."""
    try:
        return open_source(origin.root or "/").stat(origin.path) is not None
    except OSError:
        return None
