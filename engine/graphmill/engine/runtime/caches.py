"""The places that keep measurements: the user's cache folder, and one that machines share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from shutil import rmtree
from typing import Protocol

from graphmill.engine.files import atomic_write


class Cache(Protocol):
    """Small files, each in the folder of the month that wrote it. Methods raise OSError."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, content: bytes) -> None:
        """Write or replace a file, and remove those from before `kept_months`."""

    def delete(self, name: str) -> None: ...


_shared: ContextVar[tuple[Cache, ...]] = ContextVar("shared_caches", default=())


def kept_months() -> tuple[str, str]:
    """This month and the last, such as `2026-03` and `2026-02`."""
    now = datetime.now(UTC)
    return f"{now:%Y-%m}", f"{now - timedelta(days=now.day):%Y-%m}"


def caches() -> list[Cache]:
    """The shared cache comes first, because it also has what other machines learned later."""
    found = list(_shared.get())
    with suppress(RuntimeError):  # this user has no home folder
        folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        found.append(_UserCache(Path(folder, "graphmill", "measured")))
    return found


@contextmanager
def sharing_measurements(cache: Cache) -> Iterator[None]:
    token = _shared.set((cache,))
    try:
        yield
    finally:
        _shared.reset(token)


@dataclass(frozen=True)
class _UserCache:
    folder: Path

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        with atomic_write(self.folder / name) as draft:
            draft.write_bytes(content)
        for month in self.folder.glob("*/"):
            if month.name < min(kept_months()):
                rmtree(month)

    def delete(self, name: str) -> None:
        (self.folder / name).unlink()
