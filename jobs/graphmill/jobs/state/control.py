"""Looking at and steering a job's queue from any machine that reaches its store."""

from collections.abc import Callable, Sequence
from pathlib import Path
from posixpath import basename, dirname, join

from graphmill.engine.errors import ConfigError
from graphmill.jobs.spec.job import has_ended, identities_of
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Queue, Record, output_of, state_location
from graphmill.jobs.state.runs import last_runs
from graphmill.jobs.stores import normalize


class JobState:
    """The part of a state that a command may reach. Other jobs may share the state."""

    def __init__(self, target: str, state: str | None = None) -> None:
        """`target` is a job file, or an output, which stands for all the jobs that write to it."""
        self.job, self._target = None, target
        if "://" not in target and (Path(target).is_file() or target.endswith((".yaml", ".yml"))):
            self.job = load_job(target, check_passes=False)  # we need not have its plugins
            target, state = self.job.output, state or self.job.state
        self.output, self.location = normalize(target), state_location(target, state)
        self.queue = Queue(self.location)

    def output_of(self, record: Record) -> str:
        return output_of(record.origin, self.location) if record.origin.job else self.output

    def identities(self) -> set[str]:
        """Those under which the state keeps the job's runs."""
        own = identities_of(self.job) if self.job else set()
        if own and last_runs(self.location, 1, own):
            return own
        return own | self._jobs_among([*self.queue.records().values()])

    def select(self, patterns: Sequence[str] = ()) -> list[Record]:
        """The job's records that match, or all, by name. It is an error if there are none."""
        if not (records := [record for _, record in sorted(self.queue.records().items())]):
            raise ConfigError(f"no queue at {self.location}: nothing has run, or give --state")
        jobs, wanted = self._jobs_among(records), Patterns(patterns or ["/"])
        if not (records := [record for record in records if record.origin.job in ("", *jobs)]):
            raise ConfigError(
                f"the models in {self.location} belong to other jobs than {self._target}"
            )
        if not (chosen := [r for r in records if matches(wanted, r.name, r.origin)]):
            raise ConfigError(f"nothing in the queue matches {' or '.join(patterns)}")
        return chosen

    def retry(self, patterns: Sequence[str] = ()) -> list[str]:
        """Queue failed and cancelled jobs for the next run, and return their names."""

        def change(record: Record) -> Record | None:
            commit = record.commit and record.commit.replace(recipe="")
            return self.queue.enqueue(record, commit=commit)

        return self._change_all(patterns, ("failed", "cancelled"), change)

    def cancel(self, patterns: Sequence[str] = ()) -> list[str]:
        """Withdraw queued and running jobs from the runs under way, and return their names."""

        def change(record: Record) -> Record | None:
            return self.queue.advance(record, state="cancelled")

        return self._change_all(patterns, ("queued", "running"), change)

    def _jobs_among(self, records: Sequence[Record]) -> set[str]:
        origins = [record.origin for record in records]
        if not self.job:
            # An output may be spelt otherwise here than where its job runs.
            here = {r.origin.job for r in records if self.output_of(r) == self.output}
            return here or {origin.job for origin in origins}
        if own := identities_of(self.job) & {origin.job for origin in origins}:
            return own
        # A job is known by its file's path, which may have changed or be another on this machine.
        sources = tuple(f"{normalize(source.path)}/" for source in self.job.sources)
        return {
            origin.job
            for origin in origins
            if basename(origin.job) == basename(self._target) or origin.source.startswith(sources)
            if has_ended(origin.job)
        }

    def _change_all(
        self,
        patterns: Sequence[str],
        statuses: tuple[str, ...],
        change: Callable[[Record], Record | None],
    ) -> list[str]:
        def apply(record: Record) -> str | None:
            while status_of(record) in statuses:
                if change(record):
                    return record.name
                record = self.queue.get(record.name)
            return None

        # Waiting jobs first, or workers would start them as the running ones are cancelled.
        records = sorted(self.select(patterns), key=lambda record: record.state == "running")
        return sorted(filter(None, self.queue.store.each(apply, records)))


def matches(patterns: Patterns, name: str, origin: Origin) -> bool:
    """Whether the patterns match a record's name, with or without what its variant adds."""
    plain = join(dirname(origin.target), basename(origin.path))
    return any(map(patterns.match, {name, origin.target, plain} - {""}))


def status_of(record: Record) -> str:
    """`queued`, `running`, `cancelled`, `done` or `failed`."""
    finished = record.commit if record.state == "finished" else None
    return finished.result.status if finished else record.state
