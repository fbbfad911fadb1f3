"""Turn one measure's errors on many calls into findings, with an allowance for chance."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from graphmill.engine.gates.accuracy.measures import CONFIDENCE, Array, Measure, Outputs

_WORST_WEIGHT = 0.3
_STAGE_STARTS = (1, 9, 65, 513)
"""Later calls are also judged in stages, each of which is about eight times the one before."""
_LEAST_GROWTH, _MOST_GROWTH = 2.0, 16.0


@dataclass(frozen=True)
class Finding:
    """One measure of one output."""

    output: str
    """The output's name."""
    measure: str
    """The measure's name."""
    unit: str
    """The unit of the value, the bound and the limit."""
    value: float
    """The mean over the samples."""
    bound: float
    """The value after the allowance for how few the samples are."""
    limit: float
    """The value at which the budget is spent."""
    loss: float
    """How much of the budget `bound` takes. Only from labels is this a share of a task's score."""
    source_value: float | None = None
    """The source's own value, if the measure is a metric that was computed from labels."""
    from_step: int = 0
    """If it is about a stage of the later calls of a model with state, the first of those."""

    def __str__(self) -> str:
        subject = f"{self.measure} of {self.output!r}" if self.output else self.measure
        stage = f" from step {self.from_step}" if self.from_step else ""
        change = "is" if self.source_value is None else f"goes from {self.source_value:.4g} to"
        return (
            f"{subject}{stage} {change} {self.value:.4g}{self.unit} "
            f"(at worst {self.bound:.4g}, limit {self.limit:.4g})"
        )


@dataclass
class Errors:
    """One measure's errors on the calls of some samples."""

    measure: Measure
    _samples: list[list[tuple[Array, int]]] = field(default_factory=list)
    """For each sample and each of its calls, the error of each part and the output's size."""
    _stages: dict[int, list[Array]] = field(default_factory=lambda: defaultdict(list))
    _is_stream: bool = False

    def add(self, step: int, expected: Outputs, actual: Outputs, is_stream: bool) -> None:
        """Measure the next call. Step 0 begins a sample."""
        error = np.atleast_1d(self.measure.error(expected, actual))
        error = np.where(np.isnan(error), math.inf, error)
        if not step:
            self._samples.append([])
        else:
            self._stages[max(start for start in _STAGE_STARTS if start <= step)].append(error)
            self._is_stream = is_stream
        self._samples[-1].append((error, max(expected[self.measure.output].size, 1)))

    def findings(self, max_loss: float) -> list[Finding]:
        """One for all calls together, and one for the worst stage of the later calls."""
        measure, errors = self.measure, self._by_sample()
        means = errors.mean(0)
        # Flips are too rare to have a spread; the smooth measures carry their allowance.
        bounds = [upper_bound(part) for part in errors.T] if measure.is_smooth else means
        worst = int(np.argmax(bounds))
        rows = [(means[worst], max(bounds[worst], measure.least_error), 0), *self._drift()]
        limit = measure.value(max_loss / measure.weight)
        return [
            Finding(
                measure.output,
                measure.name,
                measure.unit,
                measure.value(float(mean)),
                measure.value(float(bound)),
                limit,
                float(bound * measure.weight),
                from_step=step,
            )
            for mean, bound, step in rows
        ]

    def estimate_loss(self) -> float:
        """The mean loss of the worst part, or the loss to which a stream drifts.

        One sample near a decision can outweigh all the others, and says little about how common
        such samples are, so the worst sample counts for less.
        """
        ranked = np.sort(self._by_sample(), axis=0)
        weights = [1.0] * (len(ranked) - 1) + [_WORST_WEIGHT]
        drift = [bound for _, bound, _ in self._drift() if self._is_stream]
        return float(self.measure.weight * max([*np.average(ranked, 0, weights), *drift]))

    def _by_sample(self) -> Array:
        """A row for each sample and a column for each part. Larger calls count for more."""
        means = [
            sum(error * size for error, size in calls) / sum(size for _, size in calls)
            for calls in self._samples
        ]
        return np.array(np.broadcast_arrays(*means))

    def _drift(self) -> list[tuple[float, float, int]]:
        """The mean error, the bound and the first step of the worst stage, if there are stages.

        A stream runs for longer than any script. If its error still grows in the last stage, it
        is taken to grow as much again.
        """
        if not self._stages or not self.measure.has_stages:
            return []
        stages = sorted(self._stages.items())
        means = [float(np.mean(np.broadcast_arrays(*errors), 0).max()) for _, errors in stages]
        bounds = list(means)
        if self._is_stream and len(means) > 1 and means[-1] > _LEAST_GROWTH * means[-2] > 0:
            bounds[-1] *= min(means[-1] / means[-2], _MOST_GROWTH)
        worst = int(np.argmax(bounds))
        return [(means[worst], bounds[worst], stages[worst][0])]


def upper_bound(errors: Array) -> float:
    """The one-sided confidence bound on the mean, by Student's t."""
    if not np.isfinite(errors).all() or len(errors) < 2:
        return math.inf
    z, freedom = NormalDist().inv_cdf(CONFIDENCE), len(errors) - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return float(errors.mean() + t * errors.std(ddof=1) / math.sqrt(len(errors)))
