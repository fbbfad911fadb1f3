"""A local or mounted folder.

obstore has one too, but it hides some file names, cannot move a file in from outside, and its
tags miss a replacement that keeps the modification time.
"""

import errno
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from graphmill.jobs.stores.base import Entry, Store

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_PARTIAL_SUFFIX = ".graphmill-partial"
_ABANDONED_S = 3600


class Folder(Store):
    def __init__(self, location: str, *, foreign: bool = False) -> None:
        """Others may replace a `foreign` folder's files and keep their size and time.

        Its stamps therefore cover the change time too, which also moves with mere permissions.
        """
        super().__init__(location)
        self._foreign = foreign
        self.root = Path(location)

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        return dict(self._walk(f"{folder}/" if folder else "", recursive, frozenset()))

    def _walk(
        self, prefix: str, recursive: bool, above: frozenset[tuple[int, int]]
    ) -> Iterator[tuple[str, Entry]]:
        try:
            with os.scandir(f"{self.location}/{prefix}") as scan:
                children = [*scan]
        except (FileNotFoundError, NotADirectoryError):
            return
        for child in children:
            if child.name == "lost+found" or (self._foreign and child.name.startswith(".")):
                continue  # of no use, often large, and not always ours to read
            try:
                status = child.stat()
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ELOOP):  # just removed, or a broken link
                    continue
                raise
            identity = (status.st_dev, status.st_ino)
            if stat.S_ISREG(status.st_mode):
                yield prefix + child.name, self._entry(status)
            elif recursive and stat.S_ISDIR(status.st_mode) and identity not in above:
                yield from self._walk(f"{prefix}{child.name}/", True, above | {identity})

    def stat(self, name: str) -> Entry | None:
        try:
            status = (self.root / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return self._entry(status) if stat.S_ISREG(status.st_mode) else None

    def fetch(self, name: str, scratch: Path) -> Path:
        return self.root / name

    def each(self, action: Callable[[_In], _Out], items: Iterable[_In]) -> Iterable[_Out]:
        return [action(item) for item in items]  # threads only slow a local disk's callers

    def read(self, name: str) -> bytes:
        return Path(f"{self.location}/{name}").read_bytes()

    def create(self, name: str, content: bytes) -> bool:
        with self._partial(name) as partial:
            partial.write_bytes(content)
            try:
                os.link(partial, self.root / name)
            except FileExistsError:
                return False
        return True

    def put(self, name: str, file: Path, *, move: bool = False) -> None:
        with self._partial(name) as partial:
            if move and file.stat().st_dev == partial.parent.stat().st_dev:
                shutil.move(file, partial)
            else:
                shutil.copyfile(file, partial)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(self.root / name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.root / name).unlink()
        with suppress(OSError):  # stops at the first folder that holds something
            for parent in Path(name).parents[:-1]:
                (self.root / parent).rmdir()

    def remove_partial(self, names: Iterable[str]) -> None:
        """Remove those of `names` that a killed writer left half written, long enough ago."""
        for path in (self.root / name for name in names if name.endswith(_PARTIAL_SUFFIX)):
            with suppress(OSError):
                if time.time() - path.stat().st_ctime > _ABANDONED_S:
                    path.unlink()

    @contextmanager
    def _partial(self, name: str) -> Iterator[Path]:
        """A hidden path beside `name`, to write to before the file takes its name."""
        partial = (self.root / name).with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
        while True:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # `delete` has just removed the empty folder
                partial.touch()
                break
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)

    def _entry(self, status: os.stat_result) -> Entry:
        stamp = f"{status.st_size:x}-{status.st_mtime_ns:x}"
        return Entry(status.st_size, f"{stamp}-{status.st_ctime_ns:x}" if self._foreign else stamp)
