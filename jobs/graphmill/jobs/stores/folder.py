"""A local or mounted folder.

obstore has one too, but it hides some file names, cannot move a file in from outside, and its
tags miss a replacement that keeps the modification time.
"""

import errno
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from graphmill.engine.files import DRAFT_SUFFIX, draft_for, rename_durably
from graphmill.jobs.stores.base import Entry, Store

_In = TypeVar("_In")
_Out = TypeVar("_Out")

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
        with draft_for(self.root / name) as draft:
            draft.write_bytes(content)
            try:
                os.link(draft, self.root / name)
            except FileExistsError:
                return False
        return True

    def put(self, name: str, file: Path, *, move: bool = False) -> None:
        """The file keeps its mode, and gets the group of any new file in that folder."""
        with draft_for(self.root / name) as draft:
            here, there = draft.stat(), file.stat()
            if move and (there.st_dev, there.st_gid) == (here.st_dev, here.st_gid):
                shutil.move(file, draft)
            else:
                draft.chmod(0o600)  # a private file must not be readable while it is copied
                shutil.copy(file, draft)
            rename_durably(draft, self.root / name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.root / name).unlink()
        with suppress(OSError):  # stops at the first folder that holds something
            for parent in Path(name).parents[:-1]:
                (self.root / parent).rmdir()

    def remove_partial(self, names: Iterable[str]) -> None:
        """Remove those of `names` that a killed writer left half written, long enough ago."""
        for path in (self.root / name for name in names if name.endswith(DRAFT_SUFFIX)):
            with suppress(OSError):
                if time.time() - path.stat().st_ctime > _ABANDONED_S:
                    path.unlink()

    def _entry(self, status: os.stat_result) -> Entry:
        stamp = f"{status.st_size:x}-{status.st_mtime_ns:x}"
        return Entry(status.st_size, f"{stamp}-{status.st_ctime_ns:x}" if self._foreign else stamp)
