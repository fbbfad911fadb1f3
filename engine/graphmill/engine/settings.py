"""What a user can configure for one model."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.goal import GOALS, GoalName
from graphmill.engine.option_types import Names, read_names, split_commas

Math = Literal["safe", "finite", "aggressive"]
MATH_LEVELS: tuple[Math, ...] = get_args(Math)
Phase = Literal["exact", "lossy", "lower", "plan"]
PHASES: tuple[Phase, ...] = get_args(Phase)

INTERFACE_EDITS = ("input_shapes", "outputs", "cut_inputs", "freeze_weights")
LATER_SETTINGS = {"chain", "options", "gates", "goal", "max_loss", "measure", "float16"}
LATER_SETTINGS |= {"target", "batch", "feedback", "metric", "remember"}
"""These reach the exact phase only through its passes and its target, if at all."""
_FLOAT16_CHAIN = (*GOALS["exact"].chain, "float16")
"""What `--float16` puts in place of the goal's chain."""


def _default_chain(given: dict[str, Any]) -> tuple[str, ...]:
    return _FLOAT16_CHAIN if given.get("float16") else GOALS[given.get("goal", "exact")].chain


def _without_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


_ValueNames = Annotated[
    tuple[str, ...], BeforeValidator(split_commas), AfterValidator(_without_repeats)
]
_Sizes = Annotated[
    tuple[Annotated[int, Field(ge=-1, lt=2**63)], ...], BeforeValidator(split_commas)
]


class Options(BaseModel):
    """Typed options that reject unknown keys. A docstring under a field documents it."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @property
    def joins_chain(self) -> bool:
        """Whether these values ask for their pass, which then ends a chain that lacks it."""
        return False


class Group(Options):
    """Passes that run in turn, again and again until none changes the model."""

    passes: tuple[str, ...] = Field(min_length=1)
    """The passes' names, in order."""
    max_rounds: PositiveInt = 10
    """The cap on rounds; 1 runs the group once."""


_Chain = Annotated[tuple[str | Group, ...], BeforeValidator(read_names)]


def stage_names(stage: str | Group) -> tuple[str, ...]:
    """The passes of one entry of a chain."""
    return (stage,) if isinstance(stage, str) else stage.passes


class Verification(Options):
    """How a result is checked against its source."""

    enabled: bool = True
    """With `false`, every change is published unchecked."""
    inputs: tuple[str, ...] = ()
    """Files or folders of samples, which in a job may be in a bucket. By default they are found by
    convention, or else generated. The job key `inputs` is short for this."""
    required: bool = False
    """Fail a model that could not be verified, instead of publishing it unchanged."""
    accept_unverified: bool = False
    """Publish changes that could not be checked, instead of leaving them out. `required` wins."""
    tolerance: float | None = Field(default=None, gt=0, lt=1)
    """The relative error allowed in floats, where that of their type is too tight."""
    libraries: tuple[str, ...] = ()
    """Local paths of onnxruntime custom-operator libraries."""


class Metric(Options):
    """A task's score, computed from labels. As text it is `NAME,label=ARRAY,output=OUTPUT`."""

    name: Literal["accuracy", "f1", "average-precision", "rmse", "dice", "perplexity"]
    """Which score to compute."""
    label: str | None = None
    """The samples' array of labels; by default `label`, `labels` or their only other array."""
    output: str | None = None
    """The output to score; by default the first that fits the labels."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, str):
            name, *pairs = split_commas(value)
            value = {"name": name} | dict(pair.partition("=")[::2] for pair in pairs)
        if isinstance(value, dict) and isinstance(name := value.get("name"), str):
            return value | {"name": re.sub("[_ ]", "-", name.lower())}
        return value


_Metrics = Annotated[
    tuple[Metric, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | dict | Metric) else value),
]


class Settings(Options):
    """Everything that decides one model's result."""

    goal: GoalName = "exact"
    """What to minimize: nodes (`exact`), CPU time (`latency`) or bytes (`size`). It picks the chain
    and the gates."""
    max_loss: float = Field(default=0.01, ge=0, lt=1)
    """The share of a task's score that a lossy result may lose. With 0, no lossy pass runs."""
    metric: _Metrics = ()
    """Scores to compute from the samples' labels, in place of the estimated limits: `f1`, `{name:
    f1, label: tags, output: logits}`, or a list of these."""
    target: str | None = None
    """The runtime that the result is for, such as `onnxruntime==1.20`; by default the goal's."""
    float16: bool = False
    """Convert to float16, in place of the goal's own lossy passes."""
    chain: _Chain = Field(default_factory=_default_chain)
    """Passes in order; by default the goal's. Neighbours that edit the graph repeat as a group, and
    `{passes: [a, b], max_rounds: 3}` states such a group."""
    gates: Names = ()
    """Plugins' gates that a candidate must pass, beside the built-in ones."""
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Options by the name of a pass or gate, such as `{layout: {devices: 4}}`."""
    skip: Names = ()
    """Rules or passes to leave out."""
    dims: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Named input dimensions to fix, such as `{batch: 1}`."""
    input_shapes: dict[str, _Sizes] = Field(default_factory=dict)
    """Shapes to fix, such as `{x: [1, 3, 640, 640]}`. -1 leaves a dimension as it is."""
    outputs: _ValueNames = ()
    """The outputs to keep, in order. An inner value that is named here becomes an output."""
    cut_inputs: _ValueNames = ()
    """Inner values that become inputs. What only served to compute them is removed."""
    freeze_weights: bool = False
    """Treat weights that are also listed as inputs as constants."""
    equal_dims: Names = ()
    """Names of input dimensions that are always equal. `a=b` ties two, and `*` means every name."""
    opset: PositiveInt | None = None
    """Raise the model to this version of the standard operators first."""
    math: Math = "safe"
    """What rules may assume about values."""
    strict: bool = False
    """Fail the model when a pass is rolled back or found wrong."""
    verify: Verification = Field(default_factory=Verification)
    """How the result is checked. In a job file, `false` turns that off."""
    threads: PositiveInt = 1
    """The CPUs for each model, which solvers and onnxruntime may use."""
    batch: PositiveInt = 1
    """How many requests the server puts into one call. It decides what is timed."""
    feedback: dict[str, str] | None = None
    """For each input that callers feed back, its output: `{h0: hn}`, or `{}` for none. By default
    they are found by names and shapes."""
    measure: bool = False
    """Measure what the source and the result cost to serve, though the goal is `exact`."""
    remember: bool = True
    """Keep timings and choices, for later models of one architecture."""

    @field_validator("target")
    @classmethod
    def _is_target(cls, target: str | None) -> str | None:
        if target is None:
            return None
        if not (found := re.fullmatch(r"([\w-]+)(?: *(==) *(\d+\.\d+\S*))?", target.strip())):
            raise ValueError("give a name, with any version as in onnxruntime==1.20")
        return "".join(found.groups(""))

    @field_validator("chain")
    @classmethod
    def _has_float16(cls, chain: tuple[str | Group, ...], given: ValidationInfo) -> Any:
        needed = _FLOAT16_CHAIN[-1]
        if given.data.get("float16") and not any(needed in stage_names(s) for s in chain):
            raise ValueError(f"with float16, a chain of your own must name the pass {needed}")
        return chain

    @property
    def is_measured(self) -> bool:
        """Whether the cost is measured, on request or because the goal needs it."""
        return self.measure or self.goal != "exact"

    def dim_group(self, name: str) -> str | None:
        """A name shared by the input dimensions that `equal_dims` makes equal to this one."""
        return dim_group(name, self.equal_dims)


def asks_for_lossy(settings: Settings) -> bool:
    """Whether the goal or a flag asks for a result that may give other answers."""
    return settings.goal != "exact" or settings.float16


def dim_group(name: str, equal_dims: Sequence[str]) -> str | None:
    """The first of the names that `equal_dims` ties to `name`; None if it does not mention it."""
    entries = [{part.strip() for part in entry.split("=")} for entry in equal_dims]
    tied = {name}
    for _ in entries:  # `a=b` and `b=c` tie all three
        tied.update(*(entry for entry in entries if entry & tied))
    return min(tied) if any(entry & {name, "*"} for entry in entries) else None


_Parsed = TypeVar("_Parsed", bound=Options)


def parse_options(kind: type[_Parsed], values: dict[str, Any], owner: str) -> _Parsed:
    """Validate `values`, or say in one line which of `owner`'s options is wrong."""
    if unknown := [key for key in values if key not in kind.model_fields]:
        raise unknown_name(f"{owner} option", unknown[0], kind.model_fields)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join([owner, *map(str, first["loc"])])
        raise ConfigError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from None
