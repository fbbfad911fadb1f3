"""What the published models cost to serve, summed over a fleet, before and after."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename, dirname
from typing import NamedTuple

from graphmill.engine.gates.verdict import accuracy_evidence
from graphmill.engine.result import Cost, PipelineResult, Timing
from graphmill.jobs.state.runs import ModelResult
from graphmill.jobs.wording import size_text, time_text

_DAYS_IN_A_MONTH = 30


class Pair(NamedTuple):
    before: float
    after: float


@dataclass(frozen=True)
class Sum:
    """One figure, summed over the models that have it."""

    models: int
    before: float
    after: float


@dataclass(frozen=True)
class Savings:
    variant: str
    cpu_s: Sum
    """One inference of each measured model."""
    monthly_cpu_hours: Sum
    """Of the measured models that have `requests_per_day`."""
    size_bytes: Sum
    peak_bytes: Sum

    def rows(self) -> Iterator[tuple[str, Sum, str, str]]:
        """Each figure that some model has: its label, its sum, and the two amounts as text."""
        for label, total, text in (
            ("Inference CPU time", self.cpu_s, time_text),
            ("CPU hours a month", self.monthly_cpu_hours, hours_text),
            ("Size", self.size_bytes, size_text),
            ("Peak memory", self.peak_bytes, size_text),
        ):
            if total.models:
                yield label, total, text(total.before), text(total.after)


def savings_of(models: Iterable[ModelResult]) -> list[Savings]:
    """One for each variant, since a server runs only one of a model's variants."""
    variants = defaultdict(list)
    for model in _as_served([model for model in models if model.status in ("done", "cached")]):
        variants[model.variant].append(model)
    return [
        Savings(
            variant,
            *(
                _sum([*map(figure, variants[variant])])
                for figure in (cpu_s, monthly_cpu_hours, size_bytes, peak_bytes)
            ),
        )
        for variant in sorted(variants)
    ]


def pipelines_of(
    models: Iterable[ModelResult],
) -> Iterator[tuple[PipelineResult, list[ModelResult]]]:
    """Each pipeline, with the results of its files."""
    files = defaultdict(list)
    for model in models:
        if model.pipeline:
            files[dirname(model.name), model.pipeline.id].append(model)
    return ((own[0].pipeline, own) for own in files.values() if own[0].pipeline)


def _as_served(models: Sequence[ModelResult]) -> Iterator[ModelResult]:
    """The models, with one for each pipeline: its first route, whose files a server loads."""
    yield from (model for model in models if not model.pipeline)
    for pipeline, files in pipelines_of(models):
        route = pipeline.routes[0]
        peaks = _sum([peak_bytes(file) for file in files if basename(file.name) in route.files])
        cost = Cost(mix=route.timing)
        if peaks.models == len(route.files):
            cost.peak_bytes_before, cost.peak_bytes_after = int(peaks.before), int(peaks.after)
        sizes = {"bytes_before": route.bytes_before, "bytes_after": route.bytes_after}
        yield files[0].model_copy(update={"cost": cost, **sizes})


def _sum(pairs: Sequence[Pair | None]) -> Sum:
    known = [*filter(None, pairs)]
    return Sum(len(known), sum(pair.before for pair in known), sum(pair.after for pair in known))


def timing_of(model: ModelResult) -> Timing | None:
    return model.cost.timing if model.cost else None


def cpu_s(model: ModelResult) -> Pair | None:
    """A difference that may be noise counts as none."""
    timing = timing_of(model)
    return Pair(timing.before_s, timing.before_s - timing.saved_s) if timing else None


def monthly_cpu_hours(model: ModelResult) -> Pair | None:
    if model.requests_per_day is None or (cpu := cpu_s(model)) is None:
        return None
    hours = model.requests_per_day * _DAYS_IN_A_MONTH / 3600
    return Pair(cpu.before * hours, cpu.after * hours)


def size_bytes(model: ModelResult) -> Pair | None:
    return _pair(model.bytes_before, model.bytes_after)


def peak_bytes(model: ModelResult) -> Pair | None:
    cost = model.cost
    return _pair(cost.peak_bytes_before, cost.peak_bytes_after) if cost else None


def _pair(before: float | None, after: float | None) -> Pair | None:
    return None if before is None or after is None else Pair(before, after)


def workload_timings(model: ModelResult) -> list[Timing]:
    return [*model.cost.timings, *model.cost.other_sizes] if model.cost else []


def is_slower(model: ModelResult) -> bool:
    """Whether the published model is measurably slower than its source on any workload."""
    return any(timing.saved_s < 0 for timing in workload_timings(model))


def speedup_of(model: ModelResult) -> float | None:
    """The model's one speed. A difference that may be noise counts as none."""
    return times.before / times.after if (times := cpu_s(model)) else None


def budget_used(model: ModelResult) -> float | None:
    """The share of the accuracy budget that the worst measure takes; 0 for an exact result."""
    if (evidence := accuracy_evidence(model)).get("budget"):
        return float(evidence["loss"] / evidence["budget"])
    return 0.0 if model.verification == "verified" else None


def hours_text(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
