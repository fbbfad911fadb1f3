"""What a run did, and the last two runs as the state keeps them."""

import gzip
import zlib
from contextlib import suppress
from typing import Literal

from pydantic import Field, ValidationError

from graphmill.engine.result import Result
from graphmill.jobs.state.queue import Stored, refuse_newer
from graphmill.jobs.stores import Store, open_store

_RUNS_KEPT = 2


class ModelResult(Result):
    """One model's outcome in a run. A cached one has the figures of the run that made it."""

    name: str
    """The model's name in the output."""
    attempts: int = 0
    """Attempts that this run counted; 0 if the outcome was known already."""
    digest: str = ""
    """A digest of the source with its external data, if it could be read."""
    known: bool = False
    """The run before reported the same failure of the same file."""


class Run(Stored):
    version: Literal[1] = 1
    id: str
    output: str
    started_at: float
    finished_at: float
    """Seconds since the epoch, like `started_at`."""
    models: list[ModelResult]
    """By name. A companion file is here only if it could not be copied."""
    orphans: list[str] = Field(default_factory=list)
    """Outputs whose source is gone."""
    pruned: bool = False
    """Whether the orphans were removed."""
    stopped: bool = False
    """Whether the run was told to stop before its end."""

    def failures(self, which: Literal["any", "new"] = "any") -> list[ModelResult]:
        failed = (model for model in self.models if model.status == "failed")
        return [model for model in failed if which == "any" or not model.known]


def last_runs(state: str, count: int = _RUNS_KEPT) -> list[Run]:
    """The runs that reached their end, the latest first. Two are kept."""
    store, runs = open_store(state), []
    for file in _files(store)[:count]:
        with suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
            content = gzip.decompress(store.read(file))
            try:
                runs.append(Run.model_validate_json(content))
            except ValidationError:
                refuse_newer(content, store.locate(file))
    return runs


def save_run(state: str, run: Run) -> None:
    store = open_store(state)
    content = gzip.compress(run.model_dump_json().encode(), compresslevel=1)
    store.create(f"runs/{int(run.finished_at * 1000):015}-{run.id}.json.gz", content)
    for file in _files(store)[_RUNS_KEPT:]:
        store.delete(file)


def _files(store: Store) -> list[str]:
    return sorted((file for file in store.list("runs") if file.endswith(".json.gz")), reverse=True)
