"""What a run does, as observers follow it, and the last two runs as the state keeps them."""

import gzip
import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, ValidationError

from graphmill.engine.result import Cause, Result
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.spec.job import UNNAMED
from graphmill.jobs.state.queue import Alarms, Record
from graphmill.jobs.state.stored import Stored, digest_of, refuse_newer
from graphmill.jobs.stores import Store, open_store

_RUNS_KEPT = 2


class ModelResult(Result, Alarms):
    """One model's outcome in a run. A cached one has the figures of the run that made it."""

    name: str
    """The model's name in the output."""
    attempts: int = 0
    """Attempts that this run counted; 0 if the outcome was known already."""
    digest: str = ""
    """A digest of the source with its external data, if it could be read."""
    known: bool = False
    """The run before reported the same failure of the same file."""
    variant: str = ""
    """The name of its variant, if the job has any."""
    pinned: bool = False
    """Runs leave the model as it is. The figures are those of the version in the output."""
    requests_per_day: float | None = None
    """As the job gives it."""


class Run(Stored):
    """The outcome of one run of a job."""

    version: Literal[1] = 1
    """The version of its stored form."""
    id: str
    """Tells it from the job's other runs."""
    job: str = ""
    """The job's identity."""
    output: str
    """The job's output."""
    started_at: float
    """When it began, in seconds since the epoch."""
    finished_at: float
    """When it ended."""
    models: list[ModelResult]
    """In order of name. A companion file is here only if it could not be copied."""
    orphans: list[str] = Field(default_factory=list)
    """Outputs whose source is gone."""
    pruned: bool = False
    """Whether the orphans were removed."""
    stopped: bool = False
    """Whether the run was told to stop before its end."""
    partial: bool = False
    """Whether patterns chose its models. The state then keeps them as part of the last full run."""

    def failures(self, which: Literal["any", "new"] = "any") -> list[ModelResult]:
        """The failed models. `new` leaves out the failures that the run before reported too."""
        failed = (model for model in self.models if model.status == "failed")
        return [model for model in failed if which == "any" or not model.known]


def last_runs(state: str, count: int = _RUNS_KEPT, jobs: Collection[str] = ()) -> list[Run]:
    """A job's runs that reached their end, the latest first. Two are kept.

    `jobs` are the identities that the job has had. By default it is the job that ran last.
    """
    store, runs = open_store(state), []
    for file in _files(store, jobs)[:count]:
        with suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
            content = gzip.decompress(store.read(file))
            try:
                runs.append(Run.model_validate_json(content))
            except ValidationError:
                refuse_newer(content, store.locate(file))
    return runs


def save_run(
    state: str, run: Run, jobs: Collection[str] = (), carry_over: Set[str] = frozenset()
) -> None:
    """`carry_over` names models that the run has put off, whose last outcomes still stand."""
    store, jobs = open_store(state), {run.job, *jobs}
    for last in last_runs(state, 1, jobs) if carry_over else ():
        models = [*run.models, *(model for model in last.models if model.name in carry_over)]
        run = run.replace(models=sorted(models, key=lambda model: model.name))
    content = gzip.compress(run.model_dump_json().encode(), compresslevel=1)
    # Numbers only grow, so that a run whose clock was ahead does not stay the latest.
    taken = (re.match(r"runs/(\d+)-", file) for file in store.list("runs"))
    number = max([int(run.finished_at * 1000), *(int(found[1]) + 1 for found in taken if found)])
    store.create(f"runs/{number:015}-{run.id}{_ending(run.job)}", content)
    for file in _files(store, jobs)[_RUNS_KEPT:]:
        store.delete(file)


def outcome_of_record(record: Record, run: str = "") -> ModelResult:
    """A finished record's outcome, which counts as cached unless `run` made it."""
    commit, served = record.commit, record.holdings.current
    about: dict[str, Any] = {
        "name": record.name,
        "source": record.source,
        "variant": record.origin.variant,
    }
    if record.holdings.pinned and served:
        is_latest = commit and commit.fingerprint == served.fingerprint
        result = commit.result if commit and is_latest else served.result
        if not result or result.status != "done":
            result = Result(source=record.source, status="done", published="source")
        about |= {"status": "cached", "pinned": True, "digest": served.source_digest}
    elif record.state == "cancelled" or commit is None:
        result = Result(source=record.source, status="cancelled")
    else:
        result, about["digest"] = commit.result, commit.digest
        about |= dict(commit.alarms)
        if run and commit.run == run:
            about["attempts"] = record.attempts
        elif result.status != "failed":
            about["status"] = "cached"
        if record.holdings.staged and result.status != "failed":
            error = "its result is ready, and waits for the models that share its companions"
            about |= {"status": "failed", "cause": Cause.HELD_BACK, "error": error, "output": None}
    return ModelResult.model_validate({**dict(result), **about})


def amend_last_run(
    state: str,
    models: Sequence[ModelResult],
    jobs: Collection[str] = (),
    drop: Set[str] = frozenset(),
) -> None:
    """Put these outcomes into the last run, so that the fleet's report is current and whole.

    `drop` names the files about which the report has nothing more to say.
    """
    store = open_store(state)
    if not (models or drop) or not (runs := last_runs(state, 1, jobs)):
        return
    by_name = {model.name: model for model in runs[0].models if model.name not in drop}
    for model in models:
        known = by_name.get(model.name, model)
        rate = model.requests_per_day or known.requests_per_day
        by_name[model.name] = model.model_copy(update={"requests_per_day": rate})
    models = [by_name[name] for name in sorted(by_name)]
    orphans = [name for name in runs[0].orphans if name not in drop]
    run = runs[0].replace(models=models, orphans=orphans)
    with scratch_folder() as scratch:
        (scratch / "run").write_bytes(
            gzip.compress(run.model_dump_json().encode(), compresslevel=1)
        )
        store.put(_files(store, jobs)[0], scratch / "run")


def _files(store: Store, jobs: Collection[str]) -> list[str]:
    """The files of a job's runs, the latest first. Those of release 0.2 name no job."""
    names = sorted((name for name in store.list("runs") if name.endswith(".json.gz")), reverse=True)
    endings = {name: name[name.index(".") :] for name in names}
    wanted = {".json.gz", *(map(_ending, jobs) if jobs else [*endings.values()][:1])}
    return [name for name in names if endings[name] in wanted]


def _ending(job: str) -> str:
    """Commands count as one job, because a shell's glob gives each another identity."""
    key = digest_of(UNNAMED if job.startswith(UNNAMED) else job)[:12]
    return f".{key}.json.gz" if job else ".json.gz"


class Observer:
    """Override what you need. Calls come from the thread that runs the job, and should be quick."""

    def planned(self, models: int, to_do: int) -> None:
        """The sources hold this many models, and so many of them need work."""

    def queue_changed(self, waiting: int, running: int, oldest_wait_s: float) -> None:
        """Called about once a second while there is work, and with zeros at the end."""

    def started(self, name: str) -> None:
        """An attempt has been handed to the executor."""

    def progressed(self, name: str, text: str) -> None:
        """What is being done to a model that takes long. Called about twice a minute for each."""

    def retried(self, name: str, cause: str, error: str) -> None:
        """An attempt came to nothing, and there will be another."""

    def finished(self, result: ModelResult) -> None:
        """Called once for each model. A cache hit has the status `cached`."""

    def noted(self, message: str) -> None:
        """Something that an operator would want in the log."""

    def ended(self, run: Run) -> None:
        """The run is over. Not called if it raises."""


Notify = Callable[[Callable[[Observer], None]], None]


def notifier(observers: Iterable[Observer]) -> Notify:
    """A function that tells each observer. One that raises is logged, and never fails the run."""
    listed = tuple(observers)

    def notify(tell: Callable[[Observer], None]) -> None:
        for observer in listed:
            try:
                tell(observer)
            except Exception as error:
                logging.getLogger(__name__).warning("%s: %r", type(observer).__name__, error)

    return notify
