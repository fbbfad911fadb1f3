"""Publishing models and their companions as one step, which a crash may interrupt anywhere."""

import math
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from graphmill.engine.files import DRAFT_SUFFIX
from graphmill.engine.model.external import content_name, data_files, load_time_s, relocate
from graphmill.jobs.mirror.change import Change, Policy
from graphmill.jobs.mirror.content import Archive, Bundle, describe
from graphmill.jobs.mirror.ownership import Ownership
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import OwnedFiles, Version, trim_history
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.stores import Folder, open_store
from graphmill.jobs.stores.base import folders_above

_CONFIRM_EVERY_S = 1.0


class Mirror:
    """One output. `scratch` is a private folder; a bundle's files in it are moved away."""

    def __init__(self, output: str, queue: Queue, scratch: Path) -> None:
        self.store, self.queue, self.scratch = open_store(output), queue, scratch
        self.ownership = Ownership(self.store, queue, scratch)
        self.archive = Archive(queue)
        self._claims: Sequence[Claim] = ()
        self._confirmed_at = 0.0
        self._drafts: list[Path] = []

    def check(self, changes: Iterable[Change]) -> None:
        """Look at the output, and raise ForeignFiles if the changes would replace others' files."""
        for change in changes:
            change.seen = self.ownership.inspect(change.record, change.files)
            if not change.policy.adopt:
                self.ownership.check(change.record, change.seen, change.files)

    def publish(
        self, models: Sequence[Change], companions: Sequence[Change], displaced: Iterable[str] = ()
    ) -> list[OwnedFiles]:
        """Write the changes, and return the holdings to commit for the models, then the companions.

        `displaced` names records whose source has made way for these files, as when a file has
        become a folder. Raises ForeignFiles before anything is written, ClaimLost, or OSError.
        """
        self.check(changes := [*models, *companions])
        leaving = [self.queue.get(name) for name in displaced]
        in_the_way = self._find_room(changes, leaving)
        beside_changes = any(c.differing() or (c.seen and not c.bundle) for c in companions)
        # The parts of a model get a new version together, so that a rollback finds them matching.
        parts = [change for change in models if change.record.origin.parts]
        parts_change = any(part.replaces() for part in parts)
        self._claims, self._confirmed_at = [change.claim for change in models], time.monotonic()
        try:
            for change in models:
                self._prepare_interim(change)
            self._reserve_space(changes)
            for change in models:
                retire = beside_changes or (parts_change if change in parts else change.replaces())
                # Even without a history, several records' files can only be put back from copies.
                self._announce(change, retire and bool(change.policy.history or len(changes) > 1))
            for change in companions:
                self._announce(change, retire=False)
            for name in in_the_way:
                self.store.delete(name)
            self._write(models, companions)
        finally:
            while self._drafts:
                self._drafts.pop().unlink(missing_ok=True)
        return [self._holdings_after(c, parts if c in parts else [c]) for c in changes]

    def withdraw(self, claim: Claim, policy: Policy) -> OwnedFiles:
        """Take a model out of the output and into its history, unless someone has changed it."""
        change = Change(claim, None, Policy(history=policy.history))
        change.seen = self.ownership.inspect(claim.record)
        self._announce(change, retire=bool(policy.history))
        claim.confirm()
        if not self.remove(claim.record):
            return claim.record.holdings
        return OwnedFiles(history=claim.record.holdings.history)

    def remove(self, record: Record, spare: Iterable[str] = ()) -> bool:
        """Remove a record's files, except those in `spare` and those that someone has changed.

        Returns False, and removes nothing, if that is the graph, which may need the other files.
        """
        seen, graph = self.ownership.inspect(record), record.origin.target
        if graph in seen and not seen[graph].ours:
            return False
        for name in sorted(seen.keys() - {*spare}, key=lambda name: name != graph):
            if seen[name].ours:
                self.store.delete(name)
        return True

    def settle_data_names(
        self, record: Record, paths: Mapping[str, Path], in_source: Callable[[str], bool]
    ) -> dict[str, Path]:
        """Rename a data file after its content, if another model has its name or may need it.

        Models can share a data file in their source, but their results cannot. `in_source` says
        whether the source has a file of some name beside the model.
        """
        graph = record.origin.target
        folder, renamed = dirname(graph), {}
        for data in data_files(paths[graph]) if len(paths) > 1 else ():
            namesake = "".join(data.partition(".onnx")[:2])
            if namesake == basename(graph) or (name := join(folder, data)) not in paths:
                continue
            is_anothers = namesake != data and in_source(namesake)
            if is_anothers or not self.ownership.reserve(record, name):
                renamed[data] = content_name(basename(graph), paths[name])
        if not renamed:
            return dict(paths)
        names = {join(folder, old): join(folder, new) for old, new in renamed.items()}
        settled = {names.get(name, name): path for name, path in paths.items()}
        return settled | {graph: relocate(paths[graph], self.new_folder() / "graph", renamed)}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def _find_room(self, changes: Sequence[Change], leaving: Sequence[Record]) -> list[str]:
        """Return our files that must go because a file becomes a folder, or a folder a file."""
        new = [name for change in changes for name in change.files]
        nested = [
            old
            for change in changes
            for old, seen in change.seen.items()
            if seen.ours and old not in change.files and any(_nests(old, name) for name in new)
        ]
        for record in leaving:
            nested += [name for name, seen in self.ownership.inspect(record).items() if seen.ours]
        for name in new:
            self.ownership.check_room(name, nested)
        return nested

    def _prepare_interim(self, change: Change) -> None:
        graph = change.record.origin.target
        if not change.bundle or graph not in change.seen or len(change.files) == 1:
            return
        paths, folder = change.bundle.paths, dirname(graph)
        in_use, differing = {*change.seen, *change.record.holdings.files}, change.differing()
        renamed = {
            data: content_name(basename(graph), paths[name])
            for data in data_files(paths[graph])
            if (name := join(folder, data)) in in_use and name in differing
        }
        if renamed:
            work = self.new_folder()
            change.interim = {
                join(folder, new): paths[join(folder, old)] for old, new in renamed.items()
            }
            change.deferred = [*(join(folder, old) for old in renamed), graph]
            change.interim[graph] = relocate(paths[graph], work / "graph", renamed)

    def _reserve_space(self, changes: Sequence[Change]) -> None:
        """Copy all new files to a local output's disk first, so a full disk changes nothing."""
        store = self.store
        count = sum(len(change.differing()) for change in changes)
        if not isinstance(store, Folder) or count < 2 or not any(c.seen for c in changes):
            return

        def draft(name: str, path: Path, may_move: bool) -> Path:
            folder = next(up for up in folders_above(name) if (store.root / up).is_dir())
            hidden = join(folder, f".{uuid.uuid4().hex}{DRAFT_SUFFIX}")
            self._drafts.append(store.root / hidden)
            store.put(hidden, path, move=may_move and path.is_relative_to(self.scratch))
            return store.root / hidden

        for change in changes:
            change.interim = {
                name: draft(name, path, False) for name, path in change.interim.items()
            }
            if bundle := change.bundle:
                drafts = {
                    name: draft(name, bundle.paths[name], True) for name in change.differing()
                }
                change.bundle = Bundle(bundle.version, {**bundle.paths, **drafts})

    def _announce(self, change: Change, retire: bool) -> None:
        """Record what is about to be written, and copy the version that it replaces."""
        before = change.record.holdings
        digests = [(name, change.files[name].digest) for name in change.differing()]
        digests += [(name, describe(path).digest) for name, path in change.interim.items()]
        writing = dict(before.writing)
        for name, digest in digests:
            writing[name] = (*writing.get(name, ()), digest)
        # After a crash the history has the version already, with its own companions.
        is_resumed = bool(before.writing) or before.is_retired
        retired = self._as_served(change) if retire and not is_resumed else None
        history = (retired, *before.history) if retired else before.history
        if digests or retired:
            change.claim.advance(holdings=before.replace(writing=writing, history=history))
        if history and (retired or is_resumed):
            served = {**history[0].files, **history[0].companions}
            for name, stamp in self.store.stamps(served).items():
                if stamp == served[name].stamp:
                    self.archive.keep(self.store, name, served[name])

    def _as_served(self, change: Change) -> Version | None:
        """The model as the output holds it now, with its companions, if it is whole."""
        record, seen = change.record, change.seen
        current, graph = record.holdings.current, record.origin.target
        names = [*(current.files if current else (name for name in change.files if name in seen))]
        if graph not in names or not seen.keys() >= {*names}:
            return None
        companions = {}
        for name in record.origin.companions:
            other = self.queue.get(record.beside(name))
            if found := self.ownership.inspect(other, [name]).get(name):
                companions[name] = found.file
        files = {name: seen[name].file for name in names}
        if current and all(seen[name].ours for name in names):
            return current.replace(files=files, companions=companions)
        number = record.holdings.next_number
        return Version(number=number, kind="adopted", files=files, companions=companions)

    def _write(self, models: Sequence[Change], companions: Sequence[Change]) -> None:
        """Write the files in an order that lets a reader find all that a graph needs.

        Data and new companions come before the graphs. Companions that replace others come after
        them, so that an error is unlikely to leave a new companion beside an old graph.
        """
        for change in models:
            for name in change.differing():
                if name not in (change.record.origin.target, *change.deferred):
                    self._put(change, name)
            for name in [*change.interim][:-1]:
                self._put(change, name, change.interim[name])
        for change in companions:
            if not change.seen:
                self._put_all(change)
        for change in models:
            if (graph := change.record.origin.target) in change.interim:
                self._put(change, graph, change.interim[graph])
            elif graph in change.differing():
                self._put(change, graph)
        for change in companions:
            if not change.bundle:
                self.remove(change.record)
            elif change.seen:
                self._put_all(change)
        if waits_s := [self._load_time_s(change) for change in models if change.deferred]:
            self._wait_for_readers(max(waits_s))
        for change in models:
            for name in change.deferred:
                self._put(change, name)

    def _wait_for_readers(self, seconds: float) -> None:
        """Raises ClaimLost if the run is stopped or the model is taken from us meanwhile."""
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(left_s, _CONFIRM_EVERY_S / 4))
            for claim in self._claims:
                claim.check()
        self._confirmed_at = -math.inf

    def _put_all(self, change: Change) -> None:
        for name in change.differing():
            self._put(change, name)

    def _put(self, change: Change, name: str, interim: Path | None = None) -> None:
        assert change.bundle
        if time.monotonic() - self._confirmed_at > _CONFIRM_EVERY_S:
            for claim in self._claims:
                claim.confirm()
            self._confirmed_at = time.monotonic()
        path = interim or change.bundle.paths[name]
        file = describe(interim) if interim else change.files[name]
        mark = self.ownership.mark(change.record, file)
        may_move = path in self._drafts or (not interim and path.is_relative_to(self.scratch))
        self.store.put(name, path, move=may_move, mark=mark)
        change.written[name] = file.replace(stamp=self.store.stamps([name]).get(name, ""))

    def _holdings_after(self, change: Change, parts: Sequence[Change]) -> OwnedFiles:
        before = change.record.holdings
        if change.bundle:
            version = change.bundle.version
            stamps = {name: seen.file.stamp for name, seen in change.seen.items()}
            files = {
                name: change.written.get(name) or file.replace(stamp=stamps[name])
                for name, file in version.files.items()
            }
        elif before.current and not change.record.companion:
            version, files = before.current.replace(number=0), before.current.files
        else:
            return OwnedFiles(history=before.history)
        if version.number:  # restored
            about: Mapping[str, Any] = {}
        elif before.current and not before.is_retired and not change.written:
            about = {"number": before.current.number, "published_at": before.current.published_at}
        else:
            number = max(part.record.holdings.next_number for part in parts)
            about = {"number": number, "published_at": time.time()}
        current = version.replace(**about, files=files, companions={})
        ours = {name: seen.file for name, seen in change.seen.items() if seen.ours}
        superseded = {n: file for n, file in (ours | change.written).items() if n not in files}
        history = [old for old in before.history if old.number != current.number]
        return before.replace(
            current=current,
            staged=None,
            writing={},
            history=trim_history(
                history, change.policy.history, [p.record.holdings for p in parts]
            ),
            superseded=superseded,
            load_time_s=self._load_time_s(change),
        )

    def _load_time_s(self, change: Change) -> float:
        if change.policy.load_time_s is not None:
            return change.policy.load_time_s
        versions = ([seen.file for seen in change.seen.values()], change.files.values())
        size_bytes = max(sum(file.size_bytes for file in files) for files in versions)
        return load_time_s(size_bytes, remote=not isinstance(self.store, Folder))


@contextmanager
def open_mirror(output: str, queue: Queue) -> Iterator[Mirror]:
    with scratch_folder() as scratch:
        yield Mirror(output, queue, scratch)


def _nests(one: str, other: str) -> bool:
    return one.startswith(f"{other}/") or other.startswith(f"{one}/")
