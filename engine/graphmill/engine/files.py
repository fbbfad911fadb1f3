"""Writing files atomically, and temporary folders that do not outlive a killed process."""

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

try:
    import fcntl
except ImportError:  # Windows, where a file is locked simply by being open
    fcntl = None  # type: ignore[assignment]

STAGING_PREFIX = ".graphmill-"
"""Begins the name of the folder in which a result is written before it is published."""
DRAFT_SUFFIX = ".graphmill-partial"
_IN_USE = ".in-use"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Its content replaces `path` in one step, unless the block raises.

    A replaced file keeps its mode, a link is followed, and a device or pipe is written to.
    """
    near = Path(tempfile.gettempdir(), path.name) if is_special(path) else path.resolve()
    with draft_for(near) as draft:
        yield draft
        replace_content(path, draft)


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """Yield an empty hidden file beside `path`, and remove it unless it has been renamed."""
    draft = path.with_name(f".{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    while True:
        draft.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # another process has just removed the empty folder
            draft.touch()
            break
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def replace_content(path: Path, draft: Path) -> None:
    """Give `path` the content of `draft`, as `atomic_write` describes."""
    if is_special(path):
        with draft.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        return
    with suppress(FileNotFoundError):
        shutil.copymode(path, draft)
    rename_durably(draft, path.resolve())


def rename_durably(draft: Path, path: Path) -> None:
    """Flush `draft` to disk and rename it, so that a power cut leaves the old or the new file."""
    with draft.open("r+b" if sys.platform == "win32" else "rb") as file:  # as each needs to flush
        os.fsync(file.fileno())
    draft.replace(path)


def is_special(path: Path) -> bool:
    """Whether `path` is a device, pipe or socket, which a rename would destroy."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def temporary_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a private folder that is locked while in use. Abandoned ones are removed first."""
    remove_abandoned(parent, prefix)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with (folder / (_IN_USE if sys.platform == "win32" else "lock")).open("wb") as lock:
            if fcntl:
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "lock").rename(folder / _IN_USE)  # so that it is never seen unlocked
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove this user's temporary folders whose process has died."""
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # raised for a folder that is in use, or not one of ours
            if sys.platform == "win32":
                (folder / _IN_USE).unlink()
                shutil.rmtree(folder, ignore_errors=True)
            elif fcntl and folder.lstat().st_uid == os.getuid():
                with (folder / _IN_USE).open("rb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)
