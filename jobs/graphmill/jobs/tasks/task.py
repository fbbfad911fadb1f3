"""One file's work, as the driver hands it to a worker, and when it need not be done again."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphmill.engine.result import Cause
from graphmill.jobs.spec.job import Terms
from graphmill.jobs.state.queue import Commit

PASSING_CAUSES = frozenset(
    {
        Cause.CONFIG,
        Cause.DISK_FULL,
        Cause.IO,
        Cause.SOURCE_CHANGED,
        Cause.TOO_LARGE,
        Cause.WORKER_LOST,
    }
)
"""Failures that say nothing about the model, so that the next run tries it again."""

_BASE_BYTES = 256 << 20
_COPIES = 3  # of the weights, at the peak of folding or of verifying


@dataclass(frozen=True)
class Attachment:
    """A file or folder that verification reads: the user's inputs, or an operator library."""

    root: str
    name: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    """What many tasks share: all that decides a result, but for the model."""

    terms: Terms
    digest: str
    allowance: str
    attachments: Mapping[str, Attachment]
    versions: Mapping[str, str] = field(default_factory=dict)
    """Those that a worker must have."""


@dataclass(frozen=True)
class Task:
    name: str
    """The file's name in the output."""
    root: str
    path: str
    """The file's name in the source at `root`."""
    size_bytes: int
    recipe: Recipe
    output: str
    state: str
    companion: bool = False

    @property
    def source(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path}"

    def memory_bytes(self, size_bytes: int) -> int:
        """What to ask of Ray. Estimates are rounded, for Ray reuses a worker among equal asks."""
        estimate = _BASE_BYTES + (0 if self.companion else _COPIES * size_bytes)
        step = max(_BASE_BYTES, 1 << (estimate.bit_length() - 4))
        rounded = -(-estimate // step) * step
        return min(rounded, self.recipe.terms.limits.memory or rounded)

    def why_again(self, commit: Commit | None, output_stamps: Mapping[str, str]) -> str | None:
        """Why `commit` no longer stands even if the source is the same, or None if it does."""
        if commit is None:
            return "new"
        if commit.recipe != self.recipe.digest:
            return "settings or versions changed" if commit.recipe else "retry requested"
        if commit.result.cause in PASSING_CAUSES:
            return f"failed last time ({commit.result.cause})"
        if commit.result.status == "failed":
            if commit.allowance != self.recipe.allowance:
                return "failed under other limits"
            if self.recipe.terms.on_failure != "copy":  # failing again would mend nothing
                return None
        for name, stamp in commit.written.items():
            if output_stamps.get(name) != stamp:
                return "output changed" if name in output_stamps else "output missing"
        return None
