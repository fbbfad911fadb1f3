"""Deciding which of our files no longer belong in the output, and removing them."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from posixpath import dirname

from graphmill.engine.files import DRAFT_SUFFIX
from graphmill.jobs.mirror.content import Archive
from graphmill.jobs.mirror.places import looks_unreachable, version_of
from graphmill.jobs.mirror.publish import open_mirror
from graphmill.jobs.mirror.source import source_exists
from graphmill.jobs.spec.job import UNNAMED, has_ended
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.stores import Folder, ModelRegistry, open_output
from graphmill.jobs.stores.base import folders_above

GONE, LEFT_OUT = "its source is gone", "the job no longer includes it"
OUT_OF_REACH = "its source is missing"
_NUMBER = re.compile(r"[0-9]+")
_DEAD_CLAIM_S = 86400  # nobody takes over a claim on a source that is gone
_Place = tuple[str, str]
"""An output, and a name that several of its models can share."""


@dataclass(frozen=True)
class SourceSurvey:
    """What one job has seen of its sources. Other jobs may share its output and its state."""

    job: str
    outputs: Collection[str]
    """As records spell them."""
    wanted: Mapping[str, Origin]
    """The models and companions that the job mirrors, by the names of their records."""
    models: Collection[str]
    """Those of them that are models."""
    roots: Collection[str]
    listed: Collection[str]
    """The locations of all the files that were listed."""
    unreadable: tuple[str, ...]
    """The locations of the folders that could not be listed."""
    selects: Callable[[Origin], bool]
    """Whether the job's patterns would take this file."""


def follow_moves(survey: SourceSurvey, records: Mapping[str, Record]) -> dict[str, Origin]:
    """Return new origins for the records that were left behind when their source folder moved."""
    moves: dict[tuple[str, str], str | None] = {}
    for name, new in survey.wanted.items():
        old = records[name].origin if name in records else new
        if (
            old.root not in survey.roots
            and old.path == new.path
            and (old.job, old.root) not in moves
        ):
            has_moved = old.job == new.job or source_exists(old) is False
            moves[old.job, old.root] = new.root if has_moved else None
    return {
        name: old.replace(root=root, job=old.job and survey.job)
        for name, record in records.items()
        if name not in survey.wanted and (root := moves.get(((old := record.origin).job, old.root)))
    }


def find_orphans(
    survey: SourceSurvey, records: Mapping[str, Record], takes_over: bool
) -> dict[str, str]:
    """Return the job's records that it no longer wants, by name, each with the reason.

    With `takes_over` the user has declared these records to be this job's. Even then, another
    job that still exists keeps the models whose sources it has.
    """
    orphans = {}
    for name, record in sorted(records.items()):
        if name not in survey.wanted and (reason := _why_orphan(survey, record, takes_over)):
            orphans[name] = reason
    return orphans


def _why_orphan(survey: SourceSurvey, record: Record, takes_over: bool) -> str | None:
    origin, is_ours = record.origin, record.origin.job == survey.job
    if origin.output not in survey.outputs and not (is_ours and origin.variant):
        return None
    if takes_over and (is_ours or has_ended(origin.job) or not source_exists(origin)):
        return LEFT_OUT
    is_below = is_ours and origin.source.startswith(tuple(f"{root}/" for root in survey.roots))
    if not (origin.root in survey.roots or is_below) or origin.source.startswith(survey.unreadable):
        return None
    is_listed = origin.source in survey.listed
    if is_listed or (exists := source_exists(origin)):
        if is_ours and not is_listed and survey.selects(origin):
            return None  # it has come back since the listing, as when a disk is mounted again
        # Format 1 names no job, and copied as companions many files that should not be public.
        is_old_companion = record.companion and not origin.job and survey.selects(origin)
        return LEFT_OUT if is_ours or is_old_companion else None
    # A shell's glob gives a command other sources, and so another identity, once a file is gone.
    both_unnamed = survey.job.startswith(UNNAMED) and (origin.job or UNNAMED).startswith(UNNAMED)
    if not (is_ours or both_unnamed or (has_ended(origin.job) and survey.selects(origin))):
        return None
    return OUT_OF_REACH if exists is None or looks_unreachable(origin) else GONE


def still_needed(
    survey: SourceSurvey,
    records: Mapping[str, Record],
    leaving: Mapping[str, str],
    behind: Collection[str],
) -> dict[str, str]:
    """Return those of the `leaving` records that must stay for now, each with the reason.

    `behind` names the models and companions whose latest source the output does not have yet.
    """
    models = {name: record for name, record in records.items() if not record.companion}
    successors, needed = _Successors(survey, records), {}
    waiting = {
        name
        for name, model in models.items()
        if name in behind or any(model.beside(other) in behind for other in model.origin.companions)
    }
    for name, why in leaving.items():
        record = records[name]
        if record.holdings.pinned:
            needed[name] = "it is pinned"
        elif record.state == "running" and record.updated_at > time.time() - _DEAD_CLAIM_S:
            needed[name] = "a run is working on it"
        elif why == OUT_OF_REACH:
            needed[name] = "its disk may not be mounted; name it with --prune --adopt to remove it"
        elif name in models and record.holdings.current:
            if successors.are_unpublished(record.origin):
                needed[name] = "no model that replaces it has been published"
            elif name in waiting or any(record.beside(p) in behind for p in record.origin.parts):
                needed[name] = "the files that it is served with have not been updated"
    served_with, unmanaged = set[str](), set()
    for name, model in models.items():
        if not model.holdings.current or (name in leaving and name not in needed):
            continue
        if name not in survey.wanted:
            unmanaged |= {(model.origin.output, up) for up in folders_above(model.origin.target)}
        if name not in survey.wanted or name in waiting or model.holdings.pinned:
            served_with.update(map(model.beside, model.origin.companions))
    for name in (name for name in leaving if name not in models):
        origin = records[name].origin
        if name in served_with or (origin.output, dirname(origin.target)) in unmanaged:
            needed.setdefault(name, "a model that stays is served with it")
    return needed


class _Successors:
    """The models that a job wants, by the places in which they may replace an orphan."""

    def __init__(self, survey: SourceSurvey, records: Mapping[str, Record]) -> None:
        self._unreadable = survey.unreadable
        self._in_folder: defaultdict[_Place, list[bool]] = defaultdict(list)
        self._of_source: defaultdict[_Place, list[bool]] = defaultdict(list)
        self._releases: defaultdict[_Place, list[tuple[list[int], bool]]] = defaultdict(list)
        for name in survey.models:
            origin = survey.wanted[name]
            is_out = name in records and records[name].holdings.current is not None
            family, numbers = _release_of(origin)
            self._in_folder[_model_folder(origin)].append(is_out)
            self._of_source[origin.output, origin.source].append(is_out)
            self._releases[family].append((numbers, is_out))

    def are_unpublished(self, orphan: Origin) -> bool:
        """Whether some models are to take the orphan's place, and none of them is published.

        They are its later versions (or else the highest one), the models in its folder, or the
        results of its own source under a new name.
        """
        family, numbers = _release_of(orphan)
        releases = self._releases[family]
        later = [is_out for theirs, is_out in releases if theirs > numbers]
        if (version := version_of(orphan.source)) and not any(later):
            later += [False for place in self._unreadable if place.startswith(f"{version[0]}/")]
        groups = (
            later or [is_out for _, is_out in sorted(releases)[-1:]],
            self._in_folder[_model_folder(orphan)],
            self._of_source[orphan.output, orphan.source],
        )
        return any(group and not any(group) for group in groups)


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
            Archive(queue).drop_reproducers(record)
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


def _model_folder(origin: Origin) -> _Place:
    """The folder that a server is given: `ranker` for `ranker/3/model.onnx`."""
    version = version_of(origin.target)
    return origin.output, version[0] if version else dirname(origin.target)


def _release_of(origin: Origin) -> tuple[_Place, list[int]]:
    """Split a name such as `m/2/model.onnx` or `m_v2.onnx` into a pattern and its numbers."""
    if version := version_of(origin.target):
        return (origin.output, version[0]), [version[1]]
    numbers = [*map(int, _NUMBER.findall(origin.target))]
    return (origin.output, _NUMBER.sub("#", origin.target)), numbers
