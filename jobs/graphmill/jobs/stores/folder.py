"""A local or mounted folder.

obstore can read local folders too, but it hides some file names, cannot move a file in from
outside, and its ETags miss a replacement that keeps the modification time.
"""

import errno
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from graphmill.engine.files import DRAFT_SUFFIX, draft_for, rename_durably
from graphmill.jobs.stores.base import Entry, Store

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_ABANDONED_S = 3600
_MARK_ATTRIBUTE = "user.graphmill"


class Folder(Store):
    def __init__(self, location: str, *, foreign: bool = False) -> None:
        """Open a folder. A `foreign` one is written by others, as a source is.

        Others may replace a file and keep its size and modification time, so stamps in a foreign
        folder also include the change time (ctime). That one moves with a `chmod` too.
        """
        super().__init__(location)
        self._foreign = foreign
        self.root = Path(location)

    def list(
        self,
        folder: str = "",
        recursive: bool = True,
        *,
        skip: Callable[[str], bool] = lambda name: False,
        on_error: Callable[[str, OSError], None] | None = None,
    ) -> dict[str, Entry]:
        """List files, following links. Subfolders whose name `skip` accepts are not entered.

        If `on_error` is given, it is told of each file or subfolder that cannot be read, and the
        listing goes on.
        """
        entries: dict[str, Entry] = {}

        def walk(prefix: str, above: frozenset[tuple[int, int]]) -> None:
            for child in self._children(prefix):
                name = prefix + child.name
                try:
                    status = child.stat()
                    identity = (status.st_dev, status.st_ino)
                    is_new_folder = stat.S_ISDIR(status.st_mode) and identity not in above
                    if stat.S_ISREG(status.st_mode):
                        entries[name] = self._entry(status)
                    elif recursive and is_new_folder and not skip(name):
                        walk(f"{name}/", above | {identity})
                except OSError as error:
                    if error.errno in (errno.ENOENT, errno.ELOOP):  # just removed, or a broken link
                        continue
                    if on_error is None:
                        raise
                    on_error(name, error)

        walk(f"{folder}/" if folder else "", frozenset())
        return entries

    def _children(self, prefix: str) -> Sequence[os.DirEntry[str]]:
        # `lost+found` and a source's hidden folders hold no models, and may be large or unreadable.
        with suppress(FileNotFoundError, NotADirectoryError):
            with os.scandir(f"{self.location}/{prefix}") as scan:
                children = [child for child in scan if child.name != "lost+found"]
            return [c for c in children if not (self._foreign and c.name.startswith("."))]
        return []

    def stat(self, name: str) -> Entry | None:
        try:
            status = (self.root / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return self._entry(status) if stat.S_ISREG(status.st_mode) else None

    def fetch(self, name: str, scratch: Path) -> Path:
        return self.root / name

    def each(self, action: Callable[[_In], _Out], items: Iterable[_In]) -> Iterable[_Out]:
        return [action(item) for item in items]  # on a local disk, threads are slower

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

    def put(self, name: str, file: Path, *, move: bool = False, mark: str = "") -> None:
        """The file keeps its mode, and gets the group of any new file in that folder."""
        with draft_for(self.root / name) as draft:
            here, there = draft.stat(), file.stat()
            if move and (there.st_dev, there.st_gid) == (here.st_dev, here.st_gid):
                shutil.move(file, draft)
            else:
                draft.chmod(0o600)  # a private file must not be readable while it is copied
                shutil.copy(file, draft)
            _set_mark(draft, mark)
            rename_durably(draft, self.root / name)

    def mark(self, name: str) -> str:
        with suppress(OSError, AttributeError):  # not every system has extended attributes
            return os.getxattr(self.root / name, _MARK_ATTRIBUTE).decode(errors="replace")
        return ""

    def set_mark(self, name: str, mark: str) -> None:
        _set_mark(self.root / name, mark)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.root / name).unlink()
        with suppress(OSError):  # stops at the first folder that holds something
            for parent in Path(name).parents[:-1]:
                (self.root / parent).rmdir()

    def remove_partial(self, names: Iterable[str]) -> None:
        """Remove those of `names` that are drafts, left an hour ago by a writer that was killed."""
        for path in (self.root / name for name in names if name.endswith(DRAFT_SUFFIX)):
            with suppress(OSError):
                if time.time() - path.stat().st_ctime > _ABANDONED_S:
                    path.unlink()

    def _entry(self, status: os.stat_result) -> Entry:
        stamp = f"{status.st_size:x}-{status.st_mtime_ns:x}"
        return Entry(status.st_size, f"{stamp}-{status.st_ctime_ns:x}" if self._foreign else stamp)


def _set_mark(file: Path, mark: str) -> None:
    """Set the mark, or remove one that a moved or copied file has brought along."""
    with suppress(OSError, AttributeError):  # not every system has extended attributes
        if mark:
            os.setxattr(file, _MARK_ATTRIBUTE, mark.encode())
        else:
            os.removexattr(file, _MARK_ATTRIBUTE)
