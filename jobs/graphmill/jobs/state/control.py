"""Looking at and steering a queue from any machine that reaches its store."""

from collections.abc import Callable, Sequence
from pathlib import Path
from posixpath import basename, dirname, join

from graphmill.engine.errors import ConfigError
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Queue, Record, state_location
from graphmill.jobs.stores import normalize


def find_places(target: str, state: str | None = None) -> tuple[str, str]:
    """The locations of the output and of the state, for a job file or an output."""
    if "://" not in target and (Path(target).is_file() or target.endswith((".yaml", ".yml"))):
        job = load_job(target, check_passes=False)  # this machine need not have the plugins
        target, state = job.output, state or job.state
    return normalize(target), state_location(target, state)


def find_state(target: str, state: str | None = None) -> str:
    return find_places(target, state)[1]


def find_queue(target: str, state: str | None = None) -> Queue:
    return Queue(find_state(target, state))


def matches(patterns: Patterns, name: str, origin: Origin) -> bool:
    """Whether the patterns match a record's name, with or without what its variant adds."""
    plain = join(dirname(origin.target), basename(origin.path))
    return any(map(patterns.match, {name, origin.target, plain} - {""}))


def select(queue: Queue, patterns: Sequence[str] = ()) -> list[Record]:
    """The records that match, or all, by name. It is an error if there are none."""
    records = queue.records()
    if not records:
        raise ConfigError(f"no queue at {queue.store.location}: nothing has run, or give --state")
    wanted = Patterns(patterns or ["/"])
    if not (
        chosen := [r for name, r in sorted(records.items()) if matches(wanted, name, r.origin)]
    ):
        raise ConfigError(f"nothing in the queue matches {' or '.join(patterns)}")
    return chosen


def status_of(record: Record) -> str:
    """`queued`, `running`, `cancelled`, `done` or `failed`."""
    finished = record.commit if record.state == "finished" else None
    return finished.result.status if finished else record.state


def retry(queue: Queue, patterns: Sequence[str] = ()) -> list[str]:
    """Queue failed and cancelled jobs for the next run, and return their names."""

    def change(record: Record) -> Record | None:
        commit = record.commit and record.commit.model_copy(update={"recipe": ""})
        return queue.enqueue(record, commit=commit)

    return _change_all(queue, patterns, ("failed", "cancelled"), change)


def cancel(queue: Queue, patterns: Sequence[str] = ()) -> list[str]:
    """Withdraw queued and running jobs from the runs under way, and return their names."""

    def change(record: Record) -> Record | None:
        return queue.advance(record, state="cancelled")

    return _change_all(queue, patterns, ("queued", "running"), change)


def _change_all(
    queue: Queue,
    patterns: Sequence[str],
    statuses: tuple[str, ...],
    change: Callable[[Record], Record | None],
) -> list[str]:
    def apply(record: Record) -> str | None:
        while status_of(record) in statuses:
            if change(record):
                return record.name
            record = queue.get(record.name)
        return None

    # Waiting jobs first, or workers would start them as the running ones are cancelled.
    records = sorted(select(queue, patterns), key=lambda record: record.state == "running")
    return sorted(filter(None, queue.store.each(apply, records)))
