"""What became of one model."""

import errno
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from graphmill.engine.goal import GoalName
from graphmill.engine.settings import Phase

Status = Literal["done", "cached", "failed", "cancelled"]
Verdict = Literal["verified", "approximate", "unverified", "failed"]
"""A lossy result is at best `approximate`: within its accuracy budget."""


class Cause(StrEnum):
    """The kinds of failure. Their values are stored in records and used as metric labels."""

    BAD_MODEL = auto()
    PASS = auto()
    VERIFICATION = auto()
    UNVERIFIED = auto()
    TIMEOUT = auto()
    MEMORY = auto()
    SCRATCH = auto()
    TOO_LARGE = auto()
    CRASH = auto()
    WORKER_LOST = auto()
    DISK_FULL = auto()
    IO = auto()
    SOURCE_CHANGED = auto()
    FOREIGN_OUTPUT = auto()
    HELD_BACK = auto()
    CONFIG = auto()
    INTERNAL = auto()

    @classmethod
    def of_os_error(cls, error: OSError) -> "Cause":
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls.DISK_FULL
        return cls.MEMORY if error.errno == errno.ENOMEM else cls.IO


class PassReport(BaseModel):
    """One pass's work on one model, summed over its rounds."""

    model_config = ConfigDict(defer_build=True)

    name: str
    """The pass's name."""
    seconds: float = 0.0
    """The time that it took."""
    nodes_removed: int = 0
    """How many fewer nodes it left."""
    rewrites: dict[str, int] = Field(default_factory=dict)
    """How often each rule fired."""
    warnings: list[str] = Field(default_factory=list)
    """What it gave to `ctx.warn`."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """What it gave to `ctx.metric`."""
    details: dict[str, Any] = Field(default_factory=dict)
    """JSON data that the pass left for the report."""
    error: str | None = None
    """Why the pass was rolled back."""
    is_discarded: bool = False
    """Whether the published model lacks this pass's work, because another candidate was chosen."""


class Judgement(BaseModel):
    """What one gate found of one candidate."""

    model_config = ConfigDict(defer_build=True)

    passed: bool
    """Whether the candidate may be published."""
    reason: str = ""
    """The finding in one line, with its figures."""
    evidence: dict[str, Any] = Field(default_factory=dict)
    """The measurements behind it, as JSON data."""
    gate: str = ""
    """The gate's name. Graphmill fills in this and the phase."""
    phase: Phase = "exact"
    """The phase that made the candidate."""


class Blame(BaseModel):
    """A pass or rule that was left out, because its change was wrong or could not be checked."""

    model_config = ConfigDict(defer_build=True)

    pass_name: str
    rule: str | None = None
    plugin: str
    value: str
    """The first value that differed."""
    reason: str
    reproducer: str | None = None
    """Where a small model that shows the fault is kept. That is never in the output."""
    is_wrong: bool = True
    """False if its change only could not be checked."""

    def __str__(self) -> str:
        rule = f"rule {self.rule} of " if self.rule else ""
        verdict = "is wrong" if self.is_wrong else "could not be verified, and was left out"
        return f"{rule}pass {self.pass_name} (plugin {self.plugin}) {verdict}: {self.reason}"


class Timing(BaseModel):
    """The CPU time of one inference, for the source and for the result."""

    model_config = ConfigDict(defer_build=True)

    workload: str
    """A workload's name, such as `sample`, `large prompt` or `token`, or else `mix`."""
    before_s: float
    after_s: float
    """The CPU seconds of the source and of the result."""
    speedup_low: float
    speedup_high: float
    """Given the noise, the true speed-up lies from `speedup_low` to `speedup_high`."""

    @property
    def speedup(self) -> float:
        """How many times as fast the result is."""
        return self.before_s / self.after_s

    @property
    def saved_s(self) -> float:
        """Negative for a slower result, and 0 where the difference may be noise."""
        return 0.0 if self.speedup_low <= 1 <= self.speedup_high else self.before_s - self.after_s


class OperatorTimes(BaseModel):
    """Where the time of one workload goes, by the operators that the runtime really runs."""

    model_config = ConfigDict(defer_build=True)

    workload: str
    """The workload's name."""
    before_s: dict[str, float]
    after_s: dict[str, float]
    """Seconds by operator."""
    matrix_share_before: float
    matrix_share_after: float
    """The share in matrix products. The rest is all that rewriting the graph could still save."""


class Cost(BaseModel):
    """What the source and the result cost to serve in the target."""

    model_config = ConfigDict(defer_build=True)

    mix: Timing | None = None
    """An average call of the whole traffic."""
    timings: list[Timing] = Field(default_factory=list)
    """The workloads of a typical size."""
    other_sizes: list[Timing] = Field(default_factory=list)
    """The small and the large workloads."""
    profiles: list[OperatorTimes] = Field(default_factory=list)
    """The time by operator."""
    peak_bytes_before: int | None = None
    peak_bytes_after: int | None = None
    """Resident memory of a process that serves only this model."""
    start_before_s: float | None = None
    start_after_s: float | None = None
    """CPU time to open a session."""
    inputs: dict[str, list[int]] = Field(default_factory=dict)
    """The shapes of the inputs that were timed."""
    has_real_inputs: bool = False
    """Whether they were the user's samples, and not generated."""
    problem: str | None = None
    """Why some figures are missing."""

    @property
    def timing(self) -> Timing | None:
        """The model's one figure, which totals use. Records before 0.3.0 have no `mix`."""
        return self.mix or (self.timings[-1] if self.timings else None)


class RouteResult(BaseModel):
    """The files of a pipeline that one server loads, judged and timed together."""

    model_config = ConfigDict(defer_build=True)

    files: list[str]
    bytes_before: int
    bytes_after: int
    accuracy: Judgement
    timing: Timing | None = None
    """One request, from the encoder's input to the last token."""


class PipelineResult(BaseModel):
    """What became of a pipeline. Each of its files' results has the same."""

    model_config = ConfigDict(defer_build=True)

    id: str
    """A digest of the files that were judged together."""
    routes: list[RouteResult]
    """Totals use the first, as Optimum does."""


class Result(BaseModel):
    """The outcome for one model. Node counts include subgraphs and leave out Constant nodes."""

    model_config = ConfigDict(defer_build=True)

    source: str
    """Where the model came from."""
    source_digest: str | None = Field(default=None, exclude=True)
    """A digest of the source's content, in the result that a model registry is given."""
    output: str | None = None
    """Where the result went."""
    status: Status
    """`done`, `cached`, `failed` or `cancelled`."""
    goal: GoalName = "exact"
    """The goal that the result was made for."""
    target: str = "standard"
    """The runtime that it was made for."""
    min_onnxruntime: str | None = None
    """The oldest onnxruntime that is known to load the result, such as `1.18`."""
    published: Literal["source"] | Phase = "exact"
    """The phase whose candidate was chosen, or `source` if the gates accepted none."""
    gates: list[Judgement] = Field(default_factory=list)
    """Every judgement in order, those on refused candidates included."""
    verification: Verdict = "unverified"
    """`verified`, `approximate` (lossy, and within its budget), `unverified` or `failed`."""
    verification_reason: str | None = None
    """Why the model is not verified, or what qualifies its being verified."""
    needs_samples: str | None = None
    """Why the lossy phase was left out for want of real samples, and what to bring."""
    rejected_samples: int = 0
    """How many samples the accuracy gate passed over, because the source itself fails on them."""
    coverage: float | None = None
    """The share of the source's nodes that verification ran."""
    blamed: list[Blame] = Field(default_factory=list)
    """Rules and passes that gave wrong answers, and were left out. Each has `pass_name`, `rule`,
    `plugin`, `value`, `reason`, `reproducer` and `is_wrong`."""
    left_out: list[Blame] = Field(default_factory=list)
    """Rules and passes whose changes could not be checked. Wrong ones are in `blamed`."""
    error: str | None = None
    """Why the model failed."""
    cause: str | None = None
    """The kind of failure: a value of `Cause`, such as `bad_model` or `verification`."""
    nodes_before: int | None = None
    nodes_after: int | None = None
    """The nodes of the source and of the result."""
    bytes_before: int | None = None
    bytes_after: int | None = None
    """Their sizes, with external data."""
    cost: Cost | None = None
    """Measured on request, and for the goals `latency` and `size`."""
    pipeline: PipelineResult | None = None
    """For a file of a pipeline, its `id` and its `routes`. Each route has `files`, `bytes_before`,
    `bytes_after`, the verdict on `accuracy`, and the `timing` of one request."""
    operators_before: dict[str, int] = Field(default_factory=dict)
    operators_after: dict[str, int] = Field(default_factory=dict)
    """Their nodes by operator."""
    passes: list[PassReport] = Field(default_factory=list)
    """What each pass did."""
    files: list[str] = Field(default_factory=list)
    """All that was written, relative to the output's folder. The model itself comes last."""
    seconds: float = 0.0
    """The wall-clock time that the model took."""
    cpu_seconds: float = 0.0
    """The CPU time that the build took."""

    @property
    def is_lossy(self) -> bool:
        """Whether a lossy pass changed what went out. Its verdict may still be `unverified`."""
        is_lowered = any(j.gate == "accuracy" and j.phase == "lower" for j in self.gates)
        return self.published == "lossy" or (self.published == "lower" and is_lowered)

    @property
    def is_passed_through(self) -> bool:
        """Whether the source went out unchanged, because no change to it could be verified."""
        is_unverified = self.verification == "unverified" and self.coverage is not None
        return self.status != "failed" and self.published == "source" and is_unverified


def unmeasured_result(receipt: Path, problem: str) -> Result | None:
    """The result of a build that ended while it measured the cost. None if it ended before."""
    if not receipt.exists():
        return None
    result = Result.model_validate_json(receipt.read_bytes())
    return result.model_copy(update={"cost": Cost(problem=problem)})
