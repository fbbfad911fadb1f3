"""The interfaces of a store: one to read files, one to write them, and one to register models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from io import UnsupportedOperation
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from graphmill.jobs.scratch import scratch_folder

if TYPE_CHECKING:
    from graphmill.engine.result import Result

IN_REGISTRY = "in a registry"
"""Recorded for a file in a registered version, where only the model itself has a stamp."""

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Entry(NamedTuple):
    """A file's size and version, as `list` and `stat` report them."""

    size_bytes: int
    """The file's size."""
    stamp: str
    """Text that changes whenever the content may have changed, such as an ETag. Never empty."""


def folders_above(name: str) -> Iterator[str]:
    """Yield the folders that hold `name`, from the nearest to the top, whose name is empty."""
    while name:
        name = name.rpartition("/")[0]
        yield name


class Readable(ABC):
    """A place that files can be read from, which is all that a source needs.

    A file's name is its path below `location`, with forward slashes. Every method raises OSError
    when the place is out of reach, and may be called from several threads at once.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        """The place's path or address."""

    def locate(self, name: str) -> str:
        """Return the file's full path or address."""
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        """List the files in `folder` by their full names. A missing folder has none."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None:
        """Return the entry that `list` would give for the file, or None if it does not exist."""

    @abstractmethod
    def fetch(self, name: str, scratch: Path) -> Path:
        """Download the file to `scratch/name`, unless it is local already, and return its path."""

    def discover(
        self, recursive: bool, on_error: Callable[[str, OSError], None]
    ) -> dict[str, Entry]:
        """List a job's source. Each folder that cannot be read is reported to `on_error`.

        The models in such a folder then fail and are not pruned, while the others go on.
        """
        return self.list(recursive=recursive)

    def stamps(self, names: Iterable[str]) -> dict[str, str]:
        """Return the stamps of those of `names` that exist."""
        return {name: entry.stamp for name in names if (entry := self.stat(name))}

    def each(self, action: Callable[[_In], _Out], items: Iterable[_In]) -> Iterable[_Out]:
        """Call `action`, which makes requests to this store, on many items concurrently."""
        pool = ThreadPoolExecutor(32)
        try:
            return [*pool.map(action, items)]
        finally:
            pool.shutdown(cancel_futures=True)


class Store(Readable):
    """A place that can also be an output or hold the state. No file is ever seen half written."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return the content of a small file, or raise FileNotFoundError."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Write a small file unless it exists, and return whether this call wrote it.

        The queue relies on this being atomic: of several callers with different content, exactly
        one gets True.
        """

    @abstractmethod
    def put(self, name: str, file: Path, *, move: bool = False, mark: str = "") -> None:
        """Write or replace a file. With `move`, the store may take `file` instead of copying it.

        `mark` is a short ASCII text to keep with the file. A store without metadata ignores it.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""

    def mark(self, name: str) -> str:
        """Return the mark that the file was put with, or "" if it has none or does not exist."""
        return ""

    def set_mark(self, name: str, mark: str) -> None:
        """Give a file another mark."""
        with scratch_folder() as scratch:
            self.put(name, self.fetch(name, scratch), mark=mark)

    def copy_from(self, other: Readable, name: str, new_name: str) -> None:
        """Copy the file `name` of `other`, with its mark, to `new_name` in this store."""
        mark = other.mark(name) if isinstance(other, Store) else ""
        with scratch_folder() as scratch:
            self.put(new_name, other.fetch(name, scratch), mark=mark)


class ModelRegistry(Readable):
    """An output that keeps versions of whole models, so that nothing is replaced or removed.

    `list` and `stat` show one entry for each model, whose stamp stands for its latest version.
    """

    @abstractmethod
    def register(self, name: str, files: Mapping[str, Path], result: Result) -> None:
        """Add a version of the model `name` that holds all of `files`, or add nothing.

        `files` gives local paths by name in the output: the model, its external data, its plans
        and its companion files.
        """

    def fetch(self, name: str, scratch: Path) -> Path:
        """Download the latest result with its data, so that it can be judged on new samples."""
        raise UnsupportedOperation(
            f"{self.locate(name)}: results cannot be read back from a registry"
        )
