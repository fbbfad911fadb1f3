"""Temporary folders that do not pile up when their owner is killed."""

import os
import tempfile
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from graphmill.engine.files import remove_abandoned, temporary_folder

_PREFIX = "graphmill-"


def scratch_folder(parent: str | None = None) -> AbstractContextManager[Path]:
    """A private folder, locked while in use. Those that dead processes left are removed."""
    return temporary_folder(Path(parent or tempfile.gettempdir()), _PREFIX)


def sweep(parent: str | None = None) -> None:
    remove_abandoned(Path(parent or tempfile.gettempdir()), _PREFIX)


def used_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total
