"""Telling our files in an output from other people's.

A file is ours if a record has its stamp or its digest. Where no record knows its name, as after
the state was lost, it is ours if it bears the mark that we store with each file we write.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from graphmill.jobs.mirror.content import describe, fetch_apart
from graphmill.jobs.mirror.source import source_exists
from graphmill.jobs.spec.job import UNNAMED, has_ended
from graphmill.jobs.state.history import File, Origin
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Folder, Store
from graphmill.jobs.stores.base import folders_above

_PINNED = "-pinned"
"""Ends the mark of a pinned model's graph, so that the pin outlives the state."""


class ForeignFiles(Exception):
    """The output holds files that we may not replace."""

    def __init__(self, stamps: Mapping[str, str], reason: str) -> None:
        super().__init__(reason)
        self.stamps = dict(stamps)


class OutputFile(NamedTuple):
    """A file that the output holds."""

    file: File
    ours: bool


class Ownership:
    def __init__(self, output: Store, queue: Queue, scratch: Path) -> None:
        self._output, self._queue, self._scratch = output, queue, scratch

    def mark(self, record: Record, file: File) -> str:
        """Say which output a file was written to, and which state and record wrote this content."""
        writer = digest_of(self._queue.store.location, record.origin.target, file.digest)
        return f"{_output_mark(self._output.location)}-{writer}"

    def mark_pin(self, record: Record) -> None:
        """Let the graph's mark say whether the model is pinned, unless it has no mark of ours."""
        if graph := record.holdings.files.get(name := record.origin.target):
            found = self._output.mark(name)
            wanted = self.mark(record, graph) + _PINNED * record.holdings.pinned
            if found and found != wanted and found.split("-")[:2] == wanted.split("-")[:2]:
                self._output.set_mark(name, wanted)

    def inspect(self, record: Record, names: Iterable[str] = ()) -> dict[str, OutputFile]:
        """Look at the record's files and at `names`. Those that do not exist are left out."""
        holdings, seen = record.holdings, {}
        for name in sorted({*holdings.names(), *names}):
            if not (entry := self._output.stat(name)):
                continue
            known = [*filter(None, (holdings.files.get(name), holdings.superseded.get(name)))]
            same = next((file for file in known if file.stamp == entry.stamp), None)
            file = same if same and same.digest else self._read(name, entry.stamp)
            digests = {file.digest for file in known} | set(holdings.writing.get(name, ()))
            if digests:
                ours = same is not None or file.digest in digests
            else:
                ours = self._output.mark(name) == self.mark(record, file)
            seen[name] = OutputFile(file, ours)
        return seen

    def check(
        self, record: Record, seen: Mapping[str, OutputFile], new: Mapping[str, File]
    ) -> None:
        """Raise ForeignFiles unless each of the `new` files is absent, ours, or there already."""
        if (graph := record.origin.target) in seen and not record.holdings.pinned:
            self._check_lost_pin(record, seen[graph].file)
        foreign = {
            name: seen[name].file.stamp
            for name, file in new.items()
            if name in seen and not seen[name].ours and seen[name].file.digest != file.digest
        }
        if foreign:
            name = [*foreign][-1]
            known = name in record.holdings.files
            what = "was changed after Graphmill wrote it" if known else "is not this job's file"
            remedy = "--adopt replaces it, with a copy in the history unless `history` is 0"
            raise ForeignFiles(foreign, f"{self._output.locate(name)} {what}; {remedy}")

    def _check_lost_pin(self, record: Record, graph: File) -> None:
        """Raise ForeignFiles if the state has forgotten a pin: it was lost, or is an old backup."""
        name = record.origin.target
        mark, is_known = self._output.mark(name), name in record.holdings.names()
        if mark == self.mark(record, graph) + _PINNED or (not is_known and mark.endswith(_PINNED)):
            reason = "was pinned, but the state has lost the pin; --adopt lets runs update it again"
            stamps = {} if is_known else {name: graph.stamp}  # an `unpin` may be under way
            raise ForeignFiles(stamps, f"{self._output.locate(name)} {reason}")

    def check_room(self, name: str, removable: Iterable[str]) -> None:
        """Raise ForeignFiles if a folder stands where the file `name` goes, or a file above it."""
        if not isinstance(self._output, Folder) or (self._output.root / name).is_file():
            return
        path, ours = self._output.root / name, set(removable)
        blocking = [up for up in folders_above(name) if up and self._output.stat(up)]
        if path.is_dir():
            blocking += self._output.list(name)
        elif os.path.lexists(path):
            blocking.append(name)
        if foreign := [other for other in blocking if other not in ours]:
            where = self._output.locate(foreign[0])
            raise ForeignFiles({}, f"{where} is in the way of {name}; move it elsewhere")

    def reserve(self, record: Record, name: str) -> bool:
        """Whether this model may use a data file's name that its neighbours could want too."""
        if name in record.holdings.names():
            return True
        if seen := self.inspect(record, [name]).get(name):
            return seen.ours
        store, key = self._queue.store, f"names/{digest_of(record.origin.output, name)}"
        if store.create(key, record.name.encode()):
            return True
        with suppress(FileNotFoundError):
            holder = self._queue.get(store.read(key).decode())
            staged = holder.holdings.staged.files if holder.holdings.staged else {}
            if holder.name == record.name:
                return True
            if holder.state == "running" or name in (*holder.holdings.names(), *staged):
                return False
            store.delete(key)
        return store.create(key, record.name.encode())

    def _read(self, name: str, stamp: str) -> File:
        path = fetch_apart(self._output, name, self._scratch)
        file = describe(path)
        if not isinstance(self._output, Folder):
            path.unlink()
            return file.replace(stamp=stamp, mode=None)
        return file.replace(stamp=stamp)


def is_another_jobs(old: Origin, new: Origin, same_settings: bool = True) -> bool:
    """Whether a file that was published from `old` belongs to another job than `new` does.

    A renamed or moved job has a new identity. It counts as the same job if it has the same source
    and settings, or if the old job has ended and that one's source is the same or gone.
    """
    if old.job in ("", new.job):
        return False
    if old.source == new.source:
        return not (same_settings or has_ended(old.job))
    return not (has_ended(old.job) and source_exists(old) is False)


def another_jobs_error(origin: Origin) -> str:
    job = "another command" if origin.job.startswith(UNNAMED) else f"the job {origin.job}"
    return f"{job} has published {origin.target} from {origin.source}; --adopt takes it over"


def drop_reservations(queue: Queue) -> None:
    """Forget who reserved which data names, once the files themselves hold those names."""
    if reserved := queue.store.list("names"):
        records = queue.records().values()
        if not any(record.state == "running" or record.holdings.staged for record in records):
            queue.store.each(queue.store.delete, reserved)


def outputs_among(source: Store, models: Collection[str]) -> set[str]:
    """Find the folders of a source that some job has as its output, by the marks on its models."""
    outputs: set[str] = set()
    for name in sorted(models):
        folders = [*filter(None, folders_above(name))]
        # Asking a bucket costs a request, so ask only about what looks like a mirrored model.
        is_copy = any(name.removeprefix(f"{folder}/") in models for folder in folders)
        if folders and outputs.isdisjoint(folders) and (is_copy or isinstance(source, Folder)):
            mark = source.mark(name).partition("-")[0]
            outputs.update(up for up in folders if mark and _output_mark(source.locate(up)) == mark)
    return outputs


@lru_cache(maxsize=64)
def _output_mark(location: str) -> str:
    return digest_of(location if "://" in location else os.path.realpath(location))[:16]
