"""The public names, which are imported from `graphmill.jobs`."""

import threading
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from graphmill.jobs.platforms import require_linux
from graphmill.jobs.spec.job import Job, Limits, Override, Source, Variant
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.state.runs import ModelResult, Observer, Run
from graphmill.jobs.stores import Entry, ModelRegistry, Readable, Store

__all__ = [
    "Entry",
    "Job",
    "Limits",
    "ModelRegistry",
    "ModelResult",
    "Observer",
    "Override",
    "Readable",
    "Run",
    "Source",
    "Store",
    "Variant",
    "load_job",
    "run",
]


def run(
    job: Job | str | PathLike[str],
    *,
    limit: int | None = None,
    prune: bool = False,
    patterns: Sequence[str] = (),
    force: bool = False,
    adopt: bool = False,
    observers: Iterable[Observer] = (),
    stop: threading.Event | None = None,
) -> Run:
    """Do what `graphmill run` does with a job or its file, metrics and report included.

    A model's failure is in the result. A wrong job raises ConfigError, and a store or cluster
    that is out of reach raises OSError.
    """
    require_linux("running a job")
    from graphmill.jobs.service.driver import run_job
    from graphmill.jobs.service.monitoring import monitoring

    job = job if isinstance(job, Job) else load_job(Path(job))
    with monitoring(job) as monitors:
        return run_job(
            job,
            limit=limit,
            prune=prune,
            patterns=patterns,
            force=force,
            adopt=adopt,
            observers=[*observers, *monitors],
            stop=stop,
        )
