"""What became of one model."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Status = Literal["done", "cached", "failed", "cancelled"]
Verdict = Literal["verified", "unverified", "failed"]


class PassReport(BaseModel):
    """One pass's work on one model, summed over its rounds."""

    model_config = ConfigDict(defer_build=True)

    name: str
    seconds: float = 0.0
    nodes_removed: int = 0
    rewrites: dict[str, int] = Field(default_factory=dict)
    """How often each rule fired."""
    warnings: list[str] = Field(default_factory=list)
    metrics: dict[str, float] = Field(default_factory=dict)
    details: dict[str, Any] = Field(default_factory=dict)
    """JSON data that the pass left for the report."""
    error: str | None = None
    """Why the pass was rolled back."""


class Result(BaseModel):
    """The outcome for one model. Node counts include subgraphs and leave out Constant nodes."""

    model_config = ConfigDict(defer_build=True)

    source: str
    output: str | None = None
    status: Status
    verification: Verdict = "unverified"
    verification_reason: str | None = None
    error: str | None = None
    cause: str | None = None
    """The kind of failure, from a short fixed list, such as `bad_model` or `verification`."""
    nodes_before: int | None = None
    nodes_after: int | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    operators_before: dict[str, int] = Field(default_factory=dict)
    operators_after: dict[str, int] = Field(default_factory=dict)
    passes: list[PassReport] = Field(default_factory=list)
    files: list[str] = Field(default_factory=list)
    """All that was written, relative to the output's folder. The model itself comes last."""
    seconds: float = 0.0
