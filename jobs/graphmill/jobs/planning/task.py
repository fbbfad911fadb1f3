"""One model's work, as the driver hands it to a worker, and when it need not be done again."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from graphmill.engine.result import Cause
from graphmill.jobs.mirror.change import Policy
from graphmill.jobs.planning.samples import Samples
from graphmill.jobs.spec.job import Terms
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Commit, Record
from graphmill.jobs.stores.base import IN_REGISTRY

TRANSIENT_CAUSES = frozenset(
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
# A lossy phase also holds activations and several sessions. They weigh most for a convolutional
# model, whose weights are small: ResNet-50 has 0.1 GB of them and peaks at 0.8.
_CALIBRATION_COPIES, _CALIBRATION_BYTES = 5, 512 << 20


@dataclass(frozen=True)
class Attachment:
    """A file or folder to read: the user's inputs, an operator library, or an option's file."""

    root: str
    name: str
    files: tuple[str, ...]
    content: Mapping[str, bytes] = field(default_factory=dict)
    """Each file's bytes, if they are sent along."""


@dataclass(frozen=True)
class Recipe:
    """What many tasks share: everything that decides a result, except the model and its samples."""

    terms: Terms
    digest: str
    """The cache key."""
    allowance: str
    """A digest of the limits and of `on_failure`, which matter only after a failure."""
    attachments: Mapping[str, Attachment]
    versions: Mapping[str, str] = field(default_factory=dict)
    """The versions of Graphmill and of the plugins that a worker must have."""
    option_files: Mapping[tuple[str, str], str | list[str]] = field(default_factory=dict)
    """The attachments that options name, by pass and option."""
    settings: str = ""
    """A digest of what the user asks for. Unlike the cache key, an upgrade leaves it as it is."""
    inputs: str = ""
    """A digest of the samples that the job names, if it names any. They are not in the key."""
    is_lossy: bool = False


@dataclass(frozen=True)
class Pipeline:
    """The files that are built and judged together."""

    parts: Mapping[str, "Task"]
    samples_stamp: str
    is_outdated: bool
    """Whether all must be built again, because one file's settings or output have changed."""


@dataclass(frozen=True)
class Task:
    name: str
    """The name of its record: the name in the output, after `VARIANT:` for a variant's output."""
    origin: Origin
    size_bytes: int
    recipe: Recipe
    output: str
    state: str
    samples: Samples | None = None
    planned_at: float = 0.0
    """When the run began, and so how recent its settings are."""
    force: bool = False
    adopt: bool = False
    companions: Mapping[str, Origin] = field(default_factory=dict)
    """The changed companions to publish with the model, by the names of their records."""
    companion_stamps: Mapping[str, str] = field(default_factory=dict)
    """The stamps that its companions had when the run was planned, by name in the source."""
    configurations: tuple[Origin, ...] = ()
    """Its companions that describe its inputs and outputs to a server."""
    is_staged: bool = False
    """Leave the result in the state, for the driver to publish with the model's neighbours."""
    displaces: tuple[str, ...] = ()
    """Records whose files are in the way, because a file has become a folder or the reverse."""
    predecessor: str = ""
    """For `ranker/3/model.onnx`, the record of `ranker/2/model.onnx`, to compare their savings."""
    is_state_served: bool = False
    """Whether the state lies inside one of the job's outputs."""
    pipeline: Pipeline | None = None
    followers: tuple["Task", ...] = ()
    """What this task's worker does too: the model's other variants, or its pipeline's files."""

    @property
    def source(self) -> str:
        return self.origin.source

    @property
    def samples_stamp(self) -> str:
        if self.pipeline:
            return self.pipeline.samples_stamp
        return (self.samples.stamp if self.samples else "") + self.recipe.inputs

    def beside(self, names: Iterable[str]) -> list[str]:
        """The names of the records of other files in the same output."""
        return [self.name.removesuffix(self.origin.target) + name for name in names]

    @property
    def policy(self) -> Policy:
        return Policy(self.recipe.terms.history, self.adopt, self.recipe.terms.load_time)

    @property
    def is_state_private(self) -> bool:
        """Whether what is made from a request is as safe in the state as the request itself."""
        if "://" not in self.state or self.is_state_served:
            return not self.is_state_served
        # We cannot tell who may read a bucket, so it must be the one that holds the samples.
        places = [*self.recipe.terms.verify.inputs, *([self.samples.root] if self.samples else [])]
        return all(place.split("/")[:3] == self.state.split("/")[:3] for place in places)

    def memory_bytes(self, size_bytes: int) -> int:
        """The memory to reserve. It is rounded, since Ray reuses workers only for equal amounts."""
        estimate = _BASE_BYTES + _COPIES * size_bytes
        if self.recipe.is_lossy:
            estimate += min(_CALIBRATION_BYTES, _CALIBRATION_COPIES * size_bytes)
        step = max(_BASE_BYTES, 1 << (estimate.bit_length() - 4))
        rounded = -(-estimate // step) * step
        return min(rounded, self.recipe.terms.limits.memory or rounded)

    def why_again(self, record: Record, output_stamps: Mapping[str, str]) -> str | None:
        """Why the record's result no longer stands even if the source is the same, or None."""
        commit, holdings = record.commit, record.holdings
        if commit is None:
            return "new"
        if self.force:
            return "forced"
        if commit.recipe != self.recipe.digest:
            return "settings or versions changed" if commit.recipe else "retry requested"
        if self.pipeline and self.pipeline.is_outdated:
            return "its pipeline is built again"
        if holdings.writing or holdings.is_retired:
            return "left unfinished"
        if commit.result.status == "failed":
            if reason := self._why_try_again(commit, output_stamps):
                return reason
            if not commit.fingerprint:  # no copy was published, so another try would change nothing
                return None
        if holdings.staged and holdings.staged.fingerprint == commit.fingerprint:
            return None
        if (
            holdings.staged
            or not holdings.current
            or holdings.current.fingerprint != commit.fingerprint
        ):
            return "another version is in the output"
        for name, file in holdings.files.items():
            if file.stamp not in (output_stamps.get(name), IN_REGISTRY):
                return "output changed" if name in output_stamps else "output missing"
        return None

    def _why_try_again(self, commit: Commit, output_stamps: Mapping[str, str]) -> str | None:
        cause = commit.result.cause
        moved = any(output_stamps.get(name) != stamp for name, stamp in commit.obstacles.items())
        cleared = cause == Cause.FOREIGN_OUTPUT and (self.adopt or moved or not commit.obstacles)
        if cause in TRANSIENT_CAUSES or cleared:
            return f"failed last time ({cause})"
        return "failed under other limits" if commit.allowance != self.recipe.allowance else None


def group_variants(tasks: Iterable[Task]) -> list[Task]:
    """Make a pipeline's files, or a model's variants that suit one node, followers of the last."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        terms = task.recipe.terms
        place = (task.source, terms.threads, terms.limits.memory, terms.resources, terms.labels)
        names = task.pipeline and [part.name for part in task.pipeline.parts.values()]
        groups.setdefault(repr(names or place), []).append(task)
    return [
        task
        for *followers, leader in groups.values()
        for task in (replace(leader, followers=tuple(followers)), *followers)
    ]
