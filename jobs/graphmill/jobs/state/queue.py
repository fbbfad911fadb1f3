"""The durable queue: one record for each file of the output, kept in the store.

A record is a numbered series, `queue/ID/NUMBER.json`, of which the highest counts. To queue,
claim, renew, commit, cancel or take over is to create the next number if it is absent. Whoever
acts on an outdated record therefore fails, and a store needs no other kind of lock.
"""

import hashlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cause, Result
from graphmill.jobs.redaction import redact
from graphmill.jobs.state.history import Origin, OwnedFiles, from_format_1, from_format_2
from graphmill.jobs.state.stored import Stored, refuse_newer
from graphmill.jobs.stores import Store, normalize, open_store

RENEW_S = 4.0
"""How often a worker renews its claim."""
CLAIM_S = 30.0
"""How long others watch a claim go unrenewed before they take the job over."""

_OLD_FORMAT = re.compile(rb'\{\s*"version": ?([12]),')
_FILE = re.compile(r"queue/(\w+)/(\d+)\.json")


class Failure(Stored):
    cause: str
    error: str

    @classmethod
    def of_storage(cls, error: OSError) -> "Failure":
        return cls(cause=Cause.of_os_error(error), error=redact(str(error)))


class Alarms(BaseModel):
    """What a job has found on comparing a served result with new samples, or with a new result."""

    model_config = ConfigDict(defer_build=True)

    drift: str | None = None
    """How the result that was served failed on the new samples, for which it was built again."""
    lost_saving: str | None = None
    """Why the model costs more to serve than an earlier result of it did."""
    unchecked: str | None = None
    """Why the served result could not be judged on the samples as they are now."""


class Commit(Stored):
    """What a finished job read, and what came of it."""

    result: Result
    run: str
    """The run that made the result."""
    planned_at: float = 0.0
    """When the run that last worked on the job began, and so how recent its settings are."""
    recipe: str
    """A digest of the settings and versions."""
    allowance: str
    """A digest of the limits and of `on_failure`, which matter only after a failure."""
    read: dict[str, str] = Field(default_factory=dict)
    """Stamps by name in the source: the model's, then its external data's (empty if missing)."""
    digest: str = ""
    """A digest of those files' content."""
    modes: tuple[int, ...] = ()
    """Their modes, in a local folder."""
    samples_stamp: str = ""
    samples_digest: str = ""
    """Of the listing and of the content of the samples that were found by convention."""
    fingerprint: str = ""
    """That of the version which the job made, if it made one."""
    obstacles: dict[str, str] = Field(default_factory=dict)
    """The stamps of other people's files that kept the result out of the output."""
    alarms: Alarms = Field(default_factory=Alarms)


class Record(Stored):
    version: Literal[3] = 3
    """Earlier releases refuse it, since they would drop what keeps a rollback in force."""
    name: str
    """The file's name in the output."""
    number: int = 0
    """The place in the series; 0 before anything is stored."""
    state: Literal["queued", "running", "finished", "cancelled"] = "queued"
    source: str = ""
    companion: bool = False
    run: str = ""
    """The run that claimed the job last."""
    host: str = ""
    queued_at: float = 0.0
    updated_at: float = 0.0
    progress: str = ""
    """What the worker was doing when it last renewed its claim."""
    attempts: int = 0
    setback: Failure | None = None
    """Why the last attempt failed."""
    size_bytes: int = 0
    """The model with its external data, once a worker has seen it."""
    commit: Commit | None = None
    """The latest commit, which stays while the job is done again."""
    origin: Origin = Field(default_factory=Origin)
    holdings: OwnedFiles = Field(default_factory=OwnedFiles)

    @property
    def is_claimed(self) -> bool:
        """Whether someone has renewed a claim on it lately, by our clock."""
        return self.state == "running" and abs(time.time() - self.updated_at) < CLAIM_S

    def beside(self, name: str) -> str:
        """The name of the record of another file in the same output."""
        return self.name.removesuffix(self.origin.target) + name


def state_location(output: str, state: str | None = None) -> str:
    """Beside the output by default: a model server would take a folder inside it for a model."""
    if state is not None:
        return normalize(state)
    output = normalize(output)
    if re.fullmatch(r"/|\w+://[^/]*", output):
        raise ConfigError(f"there is no place beside {output} for the queue; give one as --state")
    return f"{output}.graphmill"


def output_of(origin: Origin, state: str) -> str:
    """The location of the output that holds a record's files."""
    return origin.output or state.removesuffix(".graphmill")


class Queue:
    def __init__(self, location: str) -> None:
        self.store: Store = open_store(location)

    def records(self) -> dict[str, Record]:
        """Every record, by name."""
        series = _by_series(self.store.list("queue"))
        found = self.store.each(lambda item: self._latest(*item), series.items())
        return {record.name: record for record in found if record.name}

    def get(self, name: str) -> Record:
        series = _series_of(name)
        return self._latest(series, self._numbers(series)).replace(name=name)

    def advance(self, record: Record, **changes: Any) -> Record | None:
        """Store `record` with these changes, unless someone else has changed it since."""
        series, number = _series_of(record.name), record.number + 1
        new = record.replace(**changes, number=number, updated_at=time.time())
        if not self.store.create(_file(series, number), new.model_dump_json().encode()):
            return None
        # Old numbers are deleted, so ours may have been free although later ones exist.
        numbers = self._numbers(series)
        for old in numbers[:-1]:
            self.store.delete(_file(series, old))
        return new if numbers[-1:] == [number] else None

    def renew(self, record: Record) -> Record | None:
        """Like `advance` without changes, but without the cost of listing the series.

        So it can succeed on a record that others have changed twice since. That leaves their
        newer number in force, and `is_latest` tells.
        """
        series, number = _series_of(record.name), record.number + 1
        new = record.replace(number=number, updated_at=time.time())
        if not self.store.create(_file(series, number), new.model_dump_json().encode()):
            return None
        with suppress(OSError):  # the next `advance` removes it
            self.store.delete(_file(series, record.number))
        return new

    def number(self, name: str) -> int:
        """The latest record's number, for one request. It is 0 if there is none."""
        return max(self._numbers(_series_of(name)), default=0)

    def is_latest(self, record: Record) -> bool:
        return self._numbers(_series_of(record.name))[-1:] == [record.number]

    def enqueue(self, record: Record, **changes: Any) -> Record | None:
        """Queue a job afresh, with all of its attempts."""
        fresh = {"state": "queued", "queued_at": time.time(), "attempts": 0, "setback": None}
        return self.advance(record, **fresh, **changes)

    def forget(self, record: Record) -> None:
        series = _series_of(record.name)
        for number in self._numbers(series):
            if number <= record.number:
                self.store.delete(_file(series, number))

    def _numbers(self, series: str) -> list[int]:
        return _by_series(self.store.list(f"queue/{series}"))[series]

    def _latest(self, series: str, numbers: list[int]) -> Record:
        while numbers:
            file = _file(series, numbers[-1])
            try:
                content = self.store.read(file)
                return _parse(content)
            except FileNotFoundError:  # superseded since the listing
                numbers = self._numbers(series)
            except (ValueError, KeyError):  # damaged, as by a power cut: the job is done again
                refuse_newer(content, self.store.locate(file), newest=3)
                return Record(name="", number=numbers[-1])
        return Record(name="")


def _parse(content: bytes) -> Record:
    if not (old := _OLD_FORMAT.match(content)):
        return Record.model_validate_json(content)
    fields = from_format_1(json.loads(content)) if old[1] == b"1" else json.loads(content)
    record = Record.model_validate({**fields, "version": 3})
    return record.replace(holdings=from_format_2(record.holdings))


def _series_of(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


def _file(series: str, number: int) -> str:
    return f"queue/{series}/{number}.json"


def _by_series(files: Iterable[str]) -> defaultdict[str, list[int]]:
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    for match in filter(None, map(_FILE.fullmatch, files)):
        numbers[match[1]].append(int(match[2]))
    for series in numbers.values():
        series.sort()
    return numbers
