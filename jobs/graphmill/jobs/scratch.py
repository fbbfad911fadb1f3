"""Temporary folders that do not pile up when their owner is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "graphmill-"
_MARK = ".in-use"


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """A private folder, locked while in use. Those that dead processes left are removed."""
    sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "lock").rename(folder / _MARK)  # so that it is never seen unlocked
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: str | None = None) -> None:
    for folder in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _MARK).open() as lock:
            if folder.lstat().st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)


def used_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total
