"""The timings and choices that a job's workers share, so that the fleet measures each once."""

from graphmill.engine.runtime.caches import kept_months
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.stores import open_store

_FOLDER = "measured"


class StateCache:
    """The engine's `Cache` in a job's state, for one build."""

    def __init__(self, state: str) -> None:
        self._store, self._is_pruned = open_store(state), False

    def read(self, name: str) -> bytes:
        return self._store.read(f"{_FOLDER}/{name}")

    def write(self, name: str, content: bytes) -> None:
        with scratch_folder() as scratch:
            (file := scratch / "value").write_bytes(content)
            self._store.put(f"{_FOLDER}/{name}", file)
        if not self._is_pruned:
            self._is_pruned, oldest = True, f"{_FOLDER}/{min(kept_months())}"
            expired = [file for file in self._store.list(_FOLDER) if file < oldest]
            self._store.each(self._store.delete, expired)

    def delete(self, name: str) -> None:
        self._store.delete(f"{_FOLDER}/{name}")
