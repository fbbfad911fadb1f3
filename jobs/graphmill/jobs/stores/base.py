"""What a job needs from a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Entry(NamedTuple):
    """A file as a listing shows it."""

    size_bytes: int
    stamp: str
    """Changes whenever the content may have."""


def folders_above(name: str) -> Iterator[str]:
    """From the nearest to the top, which is the empty name."""
    while name:
        name = name.rpartition("/")[0]
        yield name


class Readable(ABC):
    """Files by name, which is a path with forward slashes. Every fault is an OSError."""

    def __init__(self, location: str) -> None:
        self.location = location

    def locate(self, name: str) -> str:
        """The path or address by which users know the file."""
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        """The files in `folder`, by their full names; none if it does not exist."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None:
        """The file's entry, or None if it does not exist."""

    @abstractmethod
    def fetch(self, name: str, scratch: Path) -> Path:
        """A local path of the file: `scratch/name`, unless it can be read where it is."""

    def stamps(self, names: Iterable[str]) -> dict[str, str]:
        """The stamps of those of `names` that exist."""
        return {name: entry.stamp for name in names if (entry := self.stat(name))}

    def each(self, action: Callable[[_In], _Out], items: Iterable[_In]) -> Iterable[_Out]:
        """Map `action`, which waits on this store, over many items."""
        pool = ThreadPoolExecutor(32)
        try:
            return [*pool.map(action, items)]
        finally:
            pool.shutdown(cancel_futures=True)


class Store(Readable):
    """A place that can be written too. A file appears whole or not at all."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """The content of a small file, or FileNotFoundError."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Write a small file unless it exists. Of callers that race, one gets True."""

    @abstractmethod
    def put(self, name: str, file: Path, *, move: bool = False) -> None:
        """Write or replace a file. With `move`, the caller has no more use for `file`."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""
