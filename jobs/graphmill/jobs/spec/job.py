"""A job: which models to optimize, how, and where the results go."""

import hashlib
import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from graphmill.engine import option_types
from graphmill.engine.errors import unknown_name
from graphmill.engine.settings import Options, Settings
from graphmill.jobs.spec.cron import check_expression, check_timezone
from graphmill.jobs.spec.outlets import Outlets, check_file

UNNAMED = "sources:"
"""Begins the identity of a job that has neither a name nor a file."""
OnFailure = Literal["keep", "copy", "omit"]
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", value)) and match[2] in _SECONDS:
        return float(match[1]) * _SECONDS[match[2]]
    raise ValueError("expected a time such as 90s, 20m or 2h")


def _at_least_1_mb(size_bytes: int) -> int:
    if size_bytes < 10**6:
        raise ValueError("expected a size with its unit, such as 500MB or 4GiB")
    return size_bytes


def _listed(value: Any, single: type | tuple[type, ...] = str) -> Any:
    return [value] if isinstance(value, single) else value


def _paths_as_text(value: Any) -> Any:
    """A caller in Python may give a Path wherever a job file has text."""
    if isinstance(value, dict):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_paths_as_text, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]
Pause = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]
Size = Annotated[option_types.Size, AfterValidator(_at_least_1_mb)]
Strings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_listed)]


class Source(Options):
    """A place that holds models."""

    path: str
    """A folder, file or glob, local or at a store's address, such as `s3://bucket/prefix`."""
    include: Strings = ()
    """Patterns of the models to take; by default every `.onnx` file."""
    exclude: Strings = ()
    """Patterns of the models and companion files to leave."""
    into: str = ""
    """The folder of the output that mirrors this source."""
    companions: bool | Strings = Field(default=True, union_mode="left_to_right")
    """Copy the files that a model server needs. Patterns take more files, and `false` none."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else _paths_as_text(value)

    @field_validator("into")
    @classmethod
    def _within_output(cls, into: str) -> str:
        if into.startswith("/") or ".." in into.split("/"):
            raise ValueError("expected a folder inside the output")
        return "/".join(part for part in into.split("/") if part not in ("", "."))


class Limits(Options):
    """What one model may use."""

    time: Seconds = 3600.0
    """Wall-clock time for the chain and its verification: seconds, or `90s`, `20m`, `2h`."""
    memory: Size | None = None
    """Resident memory, without mapped files: `500MB`, `4GiB`."""
    scratch: Size | None = None
    """Temporary disk under `TMPDIR`, for downloads and the unpublished result."""
    attempts: PositiveInt = 3
    """Tries after a crash, a lost worker or a storage fault. A bad file gets one."""


class Terms(Settings):
    """The engine's settings for one model, and how the queue treats it."""

    priority: int = 0
    """Higher goes first. Among equals, larger models go first."""
    limits: Limits = Field(default_factory=Limits)
    """What one model may use."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Ray resources to hold while the model is worked on, such as `{bench: 1}`."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Ray label selectors for the node on which the model is worked on."""
    on_failure: OnFailure = "keep"
    """For a failed model, `keep` the last result, `copy` the source if it loads, or `omit` it."""
    history: int = Field(default=3, ge=0, le=100)
    """How many earlier versions of the model to keep in the state, from 0 to 100."""
    load_time: Pause | None = None
    """How long a reader may take to load a model with external data; by default set by its size."""
    samples: str | None = None
    """A folder or bucket that holds samples under the models' names."""
    requests_per_day: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The model's traffic, from which the report works out the CPU hours saved."""

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, values: Any) -> Any:
        """`verify: false`, `inputs:` beside `dims:`, and one name for a list of one."""
        if not isinstance(values, dict):
            return values
        values = _paths_as_text(values)
        if isinstance(values.get("verify"), bool):
            values["verify"] = {"enabled": values["verify"]}
        if "inputs" in values and isinstance(verify := values.get("verify", {}), dict):
            if "inputs" in verify:
                raise ValueError("inputs are given twice")
            values["verify"] = {**verify, "inputs": values.pop("inputs")}
        if isinstance(verify := values.get("verify"), dict) and "inputs" in verify:
            values["verify"] = {**verify, "inputs": _listed(verify["inputs"])}
        return values

    def settings(self) -> Settings:
        """The part of these keys that the engine takes."""
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})


class Override(Terms):
    """Settings for some models. Tables are merged into the job's, and other values replace."""

    match: Strings = Field(min_length=1)
    """A pattern or a list of them, for the models' names in the output."""
    variants: Strings = ()
    """The variants that it applies to; by default all."""


class Variant(Terms):
    """One of several results for each model, with settings that are laid over the job's."""

    output: str | None = None
    """Its own folder or bucket. If every variant has one, the job's defaults to the first."""
    suffix: str = Field(default="", pattern=r"^[\w.-]*$")
    """Added before `.onnx`, as in `model_small.onnx`. Files that are named after the model
    follow."""


class Job(Terms):
    """All that a job file says."""

    version: Literal[1] = 1
    """The version of this format."""
    sources: Annotated[
        tuple[Source, ...], BeforeValidator(partial(_listed, single=(str, dict, Source)))
    ] = Field(min_length=1)
    """One source or a list of them. Each is a path, or a table of a source's keys."""
    output: str
    """The folder or bucket that mirrors the sources."""
    state: str | None = None
    """Where the queue and the history are kept; by default `OUTPUT.graphmill`."""
    plugins: Strings = ()
    """Plugin wheels and `.py` files, which are sent to the workers."""
    overrides: tuple[Override, ...] = ()
    """Settings for some of the models. They apply in order, so the last match wins."""
    variants: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Variant] = Field(
        default_factory=dict
    )
    """Several results for each model, by the variant's name."""
    prune: bool = False
    """Remove our outputs whose source is gone or no longer included."""
    fail_on: Literal["any", "new"] = "any"
    """Whether `any` failure gives exit status 1, or only a `new` one, which the last run lacked."""
    workers: PositiveInt | None = None
    """Models at a time; by default as many as there are CPUs."""
    address: str | None = None
    """The Ray cluster to join; by default `RAY_ADDRESS`, or else none."""
    executor: Literal["auto", "local", "ray"] = "auto"
    """Where models run: `local`, `ray`, or `auto`, which does a small run without Ray."""
    max_wait: Seconds = 1800.0
    """How long to wait for a cluster, or for a node with room for a model: seconds, or `30m`."""
    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """The job's name in metrics, logs and the report; by default that of the output folder."""
    schedule: Annotated[str, AfterValidator(check_expression)] | None = None
    """Five cron fields, six with seconds first, or `@hourly`, `@daily`, `@weekly` or `@monthly`.
    Quote one that starts with `*` or `@`."""
    timezone: Annotated[str, AfterValidator(check_timezone)] = "UTC"
    """The schedule's IANA time zone."""
    metrics: Outlets = Field(default_factory=Outlets)
    """Where the run's metrics go."""
    report: Annotated[str, AfterValidator(check_file)] | None = None
    """An `.html`, `.json` or `.csv` file, local or in a bucket, written after each finished run."""

    _file: str | None = PrivateAttr(default=None)
    """The job file that it was read from."""

    @model_validator(mode="before")
    @classmethod
    def _first_variants_output(cls, values: Any) -> Any:
        """A job needs no `output` if each variant has one."""
        if isinstance(values, dict) and isinstance(variants := values.get("variants"), dict):
            outputs = [
                v.get("output") if isinstance(v, dict) else getattr(v, "output", None)
                for v in variants.values()
            ]
            if outputs and all(outputs):
                return {"output": os.fspath(outputs[0] or ""), **values}
        return values

    @model_validator(mode="after")
    def _known_variants(self) -> Self:
        for name in (name for override in self.overrides for name in override.variants):
            if name not in self.variants:
                raise ValueError(
                    f"an override has an {unknown_name('variant', name, self.variants)}"
                )
        return self

    def terms(self, overrides: tuple[Terms, ...] = ()) -> Terms:
        """The terms of a model, given its variant, if any, and then the overrides that match it."""
        values: dict[str, Any] = {}
        for layer in (self, *overrides):
            given = layer.model_dump(include=set(Terms.model_fields), exclude_unset=True)
            values = _merged(values, given)
        return Terms.model_validate(values)


def identity_of(job: Job) -> str:
    """The name that tells this job's records from those of others in its output or its state."""
    if job.name or job._file:
        # Each `ray job submit` unpacks the job file into a new folder.
        return job.name or re.sub(r".*/working_dir_files/[^/]*/", "", job._file or "")
    names = [name for source in job.sources for name in (source.path, *source.include)]
    return UNNAMED + hashlib.sha256(repr(names).encode()).hexdigest()[:16]


def identities_of(job: Job) -> set[str]:
    """The job's identity, and the one that it had before it was given a name."""
    return {identity_of(job), identity_of(job.model_copy(update={"name": None}))}


def has_ended(identity: str) -> bool:
    """Whether this job will not run again, as far as is known: it had no file, or that is gone."""
    is_gone = identity.startswith("/") and not Path(identity).exists()
    return is_gone or not identity or identity.startswith(UNNAMED)


def folder_of(job: Job) -> Path | None:
    """The folder of the job's file, at which its relative paths start."""
    return Path(job._file).parent if job._file else None


def files_of(job: Job) -> list[str]:
    """The locations of the files that the job itself reads or writes, other than models."""
    layers = (job, *job.overrides, *job.variants.values())
    inputs = [path for layer in layers for path in (*layer.verify.inputs, layer.samples)]
    return [*filter(None, (job._file, job.report, job.metrics.file, *job.plugins, *inputs))]


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = _merged(below[key], value) if both_tables else value
    return merged
