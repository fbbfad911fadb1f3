"""Files on their way to an output, and the archive that keeps earlier ones."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphmill.engine.result import Result
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import File, Kind, OwnedFiles, Version
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Readable, Store

PERMISSIONS = 0o777
"""The bits of a mode that are mirrored. A set-user-ID bit would let others run it as us."""


def content_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def describe(path: Path) -> File:
    status = path.stat()
    mode = status.st_mode & PERMISSIONS
    return File(digest=content_digest([path]), size_bytes=status.st_size, mode=mode)


def fetch_apart(store: Readable, name: str, scratch: Path) -> Path:
    """Fetch a file into a folder of its own, where no other file can have its name."""
    return store.fetch(name, Path(tempfile.mkdtemp(dir=scratch)))


@dataclass(frozen=True)
class Bundle:
    """A version that is ready to be published, with a local file for each of its names."""

    version: Version
    paths: Mapping[str, Path]

    @classmethod
    def of(
        cls, paths: Mapping[str, Path], kind: Kind, source_digest: str, result: Result | None = None
    ) -> "Bundle":
        """The graph comes last in `paths`."""
        files = {name: describe(path) for name, path in paths.items()}
        # The passes' reports can be large, and a record holds several versions.
        brief = result and result.model_copy(update={"passes": []})
        return cls(
            Version(kind=kind, files=files, source_digest=source_digest, result=brief), paths
        )


class Archive:
    """The files of earlier and staged versions, kept in the state under their digests.

    A record names a digest before its file is added, so `collect` never takes one that is in use.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue, self._store = queue, queue.store

    def keep(self, output: Store, name: str, file: File) -> None:
        """Copy a file of an output, unless the archive has it."""
        if not self._store.stat(_blob(file)):
            self._store.copy_from(output, name, _blob(file))

    def add(self, bundle: Bundle) -> None:
        for name, file in bundle.version.files.items():
            self._store.put(_blob(file), bundle.paths[name])

    def stage(self, claim: Claim, bundle: Bundle) -> OwnedFiles:
        """Keep a result in the state, to be published later with the rest of its unit."""
        record = claim.advance(holdings=claim.record.holdings.replace(staged=bundle.version))
        self.add(bundle)
        return record.holdings

    def bundle(self, version: Version, scratch: Path) -> Bundle:
        """Fetch a version's files, or raise OSError if one is missing or damaged."""
        paths = {}
        for name, file in version.files.items():
            if not self._store.stat(_blob(file)):
                raise OSError(f"{name}: its copy {self._store.locate(_blob(file))} is missing")
            paths[name] = private_copy(fetch_apart(self._store, _blob(file), scratch), scratch)
            if content_digest([paths[name]]) != file.digest:
                raise OSError(f"{name}: its copy {self._store.locate(_blob(file))} is damaged")
            if file.mode is not None:
                paths[name].chmod(file.mode)
        return Bundle(version, paths)

    def keep_reproducers(self, record: Record, result: Result, is_private: bool) -> None:
        """Put a result's reproducers in place of the record's earlier ones.

        They are dropped unless the state `is_private` enough for the requests that they can hold.
        """
        self.drop_reproducers(record)
        for blame in result.blamed:
            path, blame.reproducer = blame.reproducer and Path(blame.reproducer), None
            if path and is_private:
                self._store.put(name := f"{_faults(record)}/{path.name}", path)
                blame.reproducer = self._store.locate(name)

    def drop_reproducers(self, record: Record) -> None:
        if record.commit and (
            record.commit.result.blamed or record.commit.result.status == "failed"
        ):
            self._store.each(self._store.delete, self._store.list(_faults(record)))

    def collect(self, known: Iterable[Record]) -> None:
        """Remove the files that no record names. Records are read only if `known` leaves any."""
        unused = set(self._store.list("history")) - _blobs_of(known)
        if unused := {name for name in unused if "/." not in name}:
            self._store.each(self._store.delete, unused - _blobs_of(self._queue.records().values()))


def private_copy(path: Path, scratch: Path) -> Path:
    """Return a file in `scratch` with this content and mode, which may be moved or changed."""
    if path.is_relative_to(scratch):
        return path
    scratch.mkdir(exist_ok=True)
    copy = shutil.copyfile(path, Path(tempfile.mkdtemp(dir=scratch), path.name))
    copy.chmod(path.stat().st_mode & PERMISSIONS)
    return copy


def _faults(record: Record) -> str:
    return f"faults/{digest_of(record.name)}"


def _blob(file: File) -> str:
    return f"history/{file.digest}"


def _blobs_of(records: Iterable[Record]) -> set[str]:
    return {f"history/{digest}" for record in records for digest in record.holdings.archived()}
