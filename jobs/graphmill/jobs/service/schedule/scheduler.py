"""The long-lived process: a thread that keeps each job file's schedule, and one HTTP server."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cause
from graphmill.jobs.metrics.export import serving
from graphmill.jobs.metrics.families import Families
from graphmill.jobs.metrics.recorder import Recorder
from graphmill.jobs.redaction import redact
from graphmill.jobs.service.monitoring import fleet_name
from graphmill.jobs.service.schedule.child import RunFailed, run_apart
from graphmill.jobs.service.schedule.turns import ATTEMPTS, Turns
from graphmill.jobs.spec.job import Job, identities_of
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.state.claim import Claim, ClaimLost, claimed
from graphmill.jobs.state.queue import Failure, Record, state_location
from graphmill.jobs.state.runs import ModelResult, Observer, Run, last_runs
from graphmill.jobs.stores import Entry, open_store
from graphmill.jobs.wording import outcome_text, say, warnings_of

_POLL_S = 5.0
_STUCK_S = 600.0
_STARTUP_S = 30.0
"""How long after the start a scrape waits for a state that does not answer."""
_UNRENEWED_S = 120.0
"""Longer than the 90 s for which a bucket retries, so that a run outlasts such an outage."""


def keep_schedules(
    paths: Sequence[Path], listen: str, address: str | None, stop: threading.Event
) -> None:
    """Fire each job at its times until `stop`. Raises ConfigError if no file can be used."""
    families, names = Families(), dict[str, Path]()
    watches = [Watch(path, address, families, names) for path in dict.fromkeys(paths)]
    for watch in watches:
        watch.reread()
    if not any(watch.job for watch in watches):
        raise ConfigError("there is no job to schedule")

    def health() -> dict[str, Any]:
        jobs = [watch.health() for watch in watches]
        return {"healthy": all(job["alive"] for job in jobs), "jobs": jobs}

    deadline = time.monotonic() + _STARTUP_S

    def wait_for_metrics() -> None:
        """Hold back an early scrape, which would otherwise lack the last run's figures."""
        for watch in watches:
            watch.has_looked.wait(deadline - time.monotonic())

    with serving(listen, families.registry, health, wait_for_metrics) as url:
        Log("scheduler").noted(f"serving {url}/metrics and {url}/healthz")
        threads = [threading.Thread(target=w.keep, args=(stop,), daemon=True) for w in watches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


class Watch:
    """One job file in the scheduler. `keep` runs on a thread of its own."""

    def __init__(
        self, path: Path, address: str | None, families: Families, names: dict[str, Path]
    ) -> None:
        """`names` is shared by the watches of one scheduler, and says which file has each name."""
        self.job: Job | None = None
        """The file's last good version."""
        self.file_error: str | None = None
        self.has_looked = threading.Event()
        """Set once the metrics show the job's state, or why they cannot."""
        self._path, self._address, self._families, self._names = path, address, families, names
        self._name, self._log = str(path), Log(str(path))
        self._stamp: object = None
        self._turns: Turns | None = None
        self._recorder: Recorder | None = None
        self._runs_seen: dict[str, Entry] | None = None
        self._error: str | None = None
        self._running = False
        self._alive_at = time.monotonic()

    def keep(self, stop: threading.Event) -> None:
        """Fire the job at its times until `stop`. A fault is logged, and never ends the loop."""
        while not stop.is_set():
            self._alive_at, wait_s = time.monotonic(), _POLL_S
            try:
                self.reread()
                wait_s = self._step(stop)
            except Exception as error:  # the job boundary: a store may be back in a minute
                known = isinstance(error, OSError | ConfigError)
                message = redact(str(error) if known else repr(error))
                if message != self._error:
                    self._log.noted(f"cannot keep the schedule: {message}")
                self._error = message
                self._families.run_error.labels(self._name).set(1)
            self.has_looked.set()
            stop.wait(wait_s)

    def health(self) -> dict[str, Any]:
        due_at = self._turns.due_at if self._turns else float("inf")
        return {
            "name": self._name,
            "alive": time.monotonic() - self._alive_at < _STUCK_S,
            "running": self._running,
            "next_run": time_text(due_at) if due_at < float("inf") else None,
            "error": self.file_error or self._error,
        }

    def reread(self) -> None:
        """Load the file if it has changed. If it is wrong, its last good version stays."""
        stamp = None
        with suppress(OSError):
            status = self._path.stat()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if stamp and stamp == self._stamp and not self.file_error:
            return
        self._stamp = stamp
        try:
            self._adopt(load_job(self._path))
            self.file_error = None
        except ConfigError as error:
            if (message := redact(str(error))) != self.file_error:
                self._log.noted(message + "; keeping the last good version" * bool(self.job))
            self.file_error = message
        self._families.file_error.labels(self._name).set(bool(self.file_error))

    def _adopt(self, job: Job) -> None:
        if not job.schedule:  # also the way to pause a job
            self.job = self._turns = None
            raise ConfigError(f"{self._path}: `schedule` is missing, so the job does not run")
        name, turns = fleet_name(job), Turns(job)
        if (other := self._names.setdefault(name, self._path)) != self._path:
            raise ConfigError(f"{self._path}: {other} is named {name!r} too; give each a `name`")
        if name != self._name or not self._recorder:
            self._families.forget(self._name)
            if name != self._name:
                self._names.pop(self._name, None)
            self._name, self._log, self._recorder = name, Log(name), Recorder(self._families, name)
        self.job = job.model_copy(update={"address": self._address or job.address})
        self._turns, self._runs_seen = turns, None
        self._log.noted(f"scheduled at '{job.schedule}' ({job.timezone})")

    def _step(self, stop: threading.Event) -> float:
        """Fire if it is time, and say how long to wait before the next look."""
        if not (self.job and self._turns and self._recorder):
            return _POLL_S
        if (wait_s := self._turns.next_look_s(time.time())) > 0:
            return min(wait_s, _POLL_S)
        record = self._turns.due(time.time())
        self._families.next_run_at.labels(self._name).set(self._turns.due_at)
        if not (self._turns.runs_elsewhere and self._runs_seen is not None):
            self._show_last_run(self.job, self._recorder)
        if self._error:
            self._families.run_error.labels(self._name).set(0)
        self._error = None
        self.has_looked.set()  # now, because the run below may take hours
        if record is None:
            return 0.0
        queue, attempts = self._turns.queue, record.attempts + 1
        with suppress(ClaimLost), claimed(queue, record, attempts=attempts) as claim:
            self._running = True
            try:
                claim.advance(**self._fire(self.job, self._recorder, claim, stop))
            finally:
                self._running = False
        return 0.0

    def _fire(
        self, job: Job, recorder: Recorder, claim: Claim, stop: threading.Event
    ) -> dict[str, Any]:
        """Run the job, and return the changes to its firing's record."""
        renewed: tuple[Record, float] = (claim.record, time.monotonic())

        def should_stop() -> bool:
            """Stop once another scheduler has taken the firing over, or the state is gone."""
            nonlocal renewed
            self._alive_at = time.monotonic()
            if claim.record is not renewed[0]:
                renewed = (claim.record, self._alive_at)
            is_cut_off = self._alive_at - renewed[1] > _UNRENEWED_S
            return stop.is_set() or claim.is_lost or is_cut_off

        self._log.noted("starting")
        attempts = claim.record.attempts
        try:
            if run_apart(job, [recorder, self._log], should_stop):
                return {"state": "finished"}
        except RunFailed as error:
            recorder.broke_off()
            self._log.noted(f"attempt {attempts} of {ATTEMPTS} broke off: {error}")
            return {"state": "queued", "setback": Failure(cause=Cause.IO, error=redact(str(error)))}
        self._log.noted("interrupted; the run will be taken up again")
        return {"state": "queued", "attempts": attempts - 1}

    def _show_last_run(self, job: Job, recorder: Recorder) -> None:
        """Export the last run's metrics, even if another scheduler or an operator made it."""
        state = state_location(job.output, job.state)
        # A pin, a rollback or a run of some models amends the last run's file under its name.
        if (files := open_store(state).list("runs")) != self._runs_seen:
            recorder.show_last(next(iter(last_runs(state, 1, identities_of(job))), None))
            if self._runs_seen is not None and files.keys() != self._runs_seen.keys():
                self._families.run_error.labels(self._name).set(0)
            self._runs_seen = files


def time_text(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


class Log(Observer):
    """Has a line for each thing done, and none for a model that has not changed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def noted(self, message: str) -> None:
        say(redact(f"{time_text(time.time())} {self._name}: {message}"))

    def planned(self, models: int, to_do: int) -> None:
        self.noted(f"{models} model(s), {to_do} to optimize")

    def retried(self, name: str, cause: str, error: str) -> None:
        self.noted(f"{name}: trying again ({cause}): {error}")

    def finished(self, result: ModelResult) -> None:
        if result.attempts:
            for line in (*warnings_of(result), outcome_text(result)):
                self.noted(f"{result.name}: {line}")

    def ended(self, run: Run) -> None:
        counts = sorted(Counter(model.status for model in run.models).items())
        summary = ", ".join(f"{count} {status}" for status, count in counts)
        self.noted(f"{'stopped' if run.stopped else 'finished'}: {summary}")
