"""The timings and choices that a job's workers share, so that the fleet measures each once."""

from graphmill.engine.runtime.caches import has_expired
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
            self._is_pruned = True
            names = (file.removeprefix(f"{_FOLDER}/") for file in self._store.list(_FOLDER))
            self._store.each(self.delete, filter(has_expired, names))

    def delete(self, name: str) -> None:
        self._store.delete(f"{_FOLDER}/{name}")
