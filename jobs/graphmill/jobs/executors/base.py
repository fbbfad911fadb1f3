"""The interface between the dispatcher and whatever runs its tasks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cause
from graphmill.jobs.redaction import redact
from graphmill.jobs.state.queue import Failure, Record
from graphmill.jobs.worker.entry import Assignment

Autoscaler = Literal["none", "idle", "launching"]
Outcome = Record | Failure | None
"""The record as the worker left it, why the worker was lost, or None if it lost its claim."""


@dataclass(frozen=True)
class Needs:
    """What a task asks of a node."""

    cpus: int = 1
    memory_bytes: int = 0
    resources: tuple[tuple[str, float], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        parts = [f"{self.cpus} CPU"]
        parts += [f"about {self.memory_bytes / 2**30:.1f} GiB of memory"] * bool(self.memory_bytes)
        parts += [f"{amount:g} {name}" for name, amount in self.resources]
        parts += [f"the label {key}={value}" for key, value in self.labels]
        return " and ".join(parts)


@dataclass(frozen=True)
class Node:
    """A machine that can run tasks, with all of its resources, free or not."""

    id: str
    cpus: float
    memory_bytes: float
    resources: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)

    def fits(self, needs: Needs) -> bool:
        return (
            self.cpus >= needs.cpus
            and self.memory_bytes >= needs.memory_bytes
            and all(self.resources.get(name, 0) >= amount for name, amount in needs.resources)
            and all(_selects(selector, self.labels.get(key)) for key, selector in needs.labels)
        )


class Executor(Protocol):
    """Runs assignments on workers. It neither orders nor retries them: the dispatcher does."""

    def nodes(self) -> list[Node]:
        """The nodes that can take tasks now."""

    def autoscaler(self) -> Autoscaler:
        """Whether there is an autoscaler, and whether it is starting nodes now."""

    def submit(self, assignment: Assignment, needs: Needs, at_once: bool = False) -> None:
        """Run the assignment when a node has room, or with `at_once` even if all CPUs are busy."""

    def collect(self, timeout_s: float) -> list[tuple[str, Outcome]]:
        """The tasks that have ended, by name. Waits up to `timeout_s` for the first."""

    def cancel(self, name: str) -> None:
        """End a task that was submitted. `collect` does not report it."""


def failure_of(error: BaseException) -> Failure:
    """Describe the error that ended a worker's task before it had recorded an outcome."""
    if isinstance(error, OSError):
        return Failure.of_storage(error)
    first_line = redact(str(error)).strip().partition("\n")[0][:300]
    if isinstance(error, ConfigError):  # as when the worker lacks a store's client or credentials
        return Failure(cause=Cause.CONFIG, error=f"on the worker: {first_line}")
    return Failure(cause=Cause.WORKER_LOST, error=f"{type(error).__name__}: {first_line}")


def _selects(selector: str, value: str | None) -> bool:
    """Apply one of Ray's label selectors: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    wanted = selector.removeprefix("!")
    listed = re.fullmatch(r"in\((.*)\)", wanted)
    return (value in (listed[1].split(",") if listed else [wanted])) == (wanted == selector)
