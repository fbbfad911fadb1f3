"""The places that keep measurements: the user's cache folder, and one that machines share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Protocol

from graphmill.engine.files import atomic_write

_NAME = re.compile(r"\d{4}-\d\d/[0-9a-f]{64}\.json")


class Cache(Protocol):
    """Small files, each in the folder of the month that wrote it. Methods raise OSError."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, content: bytes) -> None:
        """Write or replace a file, and remove those that have expired."""

    def delete(self, name: str) -> None: ...


_shared: ContextVar[tuple[Cache, ...]] = ContextVar("shared_caches", default=())


def kept_months() -> tuple[str, str]:
    """This month and the last, such as `2026-03` and `2026-02`."""
    now = datetime.now(UTC)
    return f"{now:%Y-%m}", f"{now - timedelta(days=now.day):%Y-%m}"


def has_expired(name: str) -> bool:
    """Whether this is the name of one of our files, from before `kept_months`."""
    return bool(_NAME.fullmatch(name)) and name < min(kept_months())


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
        for month in (month for month in self.folder.iterdir() if month.name not in kept_months()):
            for file in month.glob("*.json"):
                if has_expired(f"{month.name}/{file.name}"):
                    file.unlink()

    def delete(self, name: str) -> None:
        (self.folder / name).unlink()
