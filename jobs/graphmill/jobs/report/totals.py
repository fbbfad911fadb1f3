"""Sums over a fleet, on which the metrics and the report must agree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from graphmill.jobs.report.savings import is_slower
from graphmill.jobs.state.runs import ModelResult

OUTCOMES = ("failed", "cancelled", "unverified", "approximate", "verified")
"""Worst first."""


def outcome_of(model: ModelResult) -> str:
    """A published model's verdict, or else its status."""
    return model.verification if is_published(model) else model.status


def is_published(model: ModelResult) -> bool:
    return model.status in ("done", "cached")


@dataclass(frozen=True)
class Totals:
    """Sizes are those of the published models, cached ones included."""

    outcomes: dict[str, int]
    cached: int
    new_failures: int
    wrong_results: int
    """Models for which verification caught a pass changing the answers."""
    unchanged: int
    """Models that went out as they came, because no change to them could be verified."""
    short_of_samples: int
    slower: int
    pinned: int
    drifted: int
    """Models that this run built again, because their result failed on new samples."""
    lost_saving: int
    unchecked: int
    rejected_samples: int
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int


def totals_of(models: Sequence[ModelResult]) -> Totals:
    counts = Counter(map(outcome_of, models))
    published = [*filter(is_published, models)]
    return Totals(
        outcomes={outcome: counts[outcome] for outcome in OUTCOMES},
        cached=sum(model.status == "cached" for model in models),
        new_failures=sum(model.status == "failed" and not model.known for model in models),
        wrong_results=sum(model.verification == "failed" or bool(model.blamed) for model in models),
        unchanged=sum(model.is_passed_through for model in published),
        short_of_samples=sum(bool(model.needs_samples) for model in published),
        slower=sum(map(is_slower, published)),
        pinned=sum(model.pinned for model in models),
        drifted=sum(bool(model.drift and model.attempts) for model in models),
        lost_saving=sum(bool(model.lost_saving) for model in models),
        unchecked=sum(bool(model.unchecked) for model in published),
        rejected_samples=sum(model.rejected_samples for model in published),
        nodes_before=sum(model.nodes_before or 0 for model in published),
        nodes_after=sum(model.nodes_after or 0 for model in published),
        bytes_before=sum(model.bytes_before or 0 for model in published),
        bytes_after=sum(model.bytes_after or 0 for model in published),
    )
