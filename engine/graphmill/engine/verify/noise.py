"""Telling a fault from numerical noise.

The source is run again with its inputs and weights changed by about a rounding error. How far that
moves its own values is the noise.
"""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.values import Feeds, is_float
from graphmill.engine.verify.inputs.roles import COMPARISONS
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.reference import Sample
from graphmill.engine.verify.tolerance import Distance, Tolerance

MARGIN = 4
"""A difference counts as noise if it is at most this many times the measured noise."""
MAX_ERROR, MAX_MEAN_ERROR = 0.5, 0.05
"""A difference above either of these is too large to judge, even if it is within the noise."""
_STEP_FUNCTIONS = {"ArgMax", "ArgMin", "Ceil", "Floor", "Round", "Sign", "TopK", *COMPARISONS}
_TRIALS, _CHEAP_TRIALS = 3, 12
_CHEAP_STEPS, _CHEAP_BYTES = 64, 4 << 20


class Diagnosis(Enum):
    """What a difference beyond the tolerance amounts to."""

    NOISE = auto()
    TOO_SENSITIVE = auto()
    FAULT = auto()


def classify(
    source: Program,
    sample: Sample,
    given: Feeds,
    distances: Mapping[str, Distance],
    tolerance: Tolerance,
) -> dict[str, Diagnosis]:
    """Judge differences in the source's values, which it computes from `given`."""
    noise = dict.fromkeys(distances, (0.0, 0.0))

    def is_unexplained(name: str) -> bool:
        error, mean_error = noise[name]
        distance = distances[name]
        return distance.error > MARGIN * error or distance.mean_error > MARGIN * mean_error

    def is_hopeless(name: str) -> bool:
        """Whether most elements are far off. More trials explain only rare ones that flip a
        step."""
        is_broad = distances[name].share > 0.5 and getattr(sample.values[name], "size", 0) > 64
        return is_broad and distances[name].mean_error > 25 * MARGIN * noise[name][1]

    is_cheap = bool(distances) and _is_cheap(source, sample, given, distances)
    # Windows of one step perturb the inner values too, as each operator's rounding does.
    by_step = is_cheap and not _is_exact_before_step(source, sample, given, distances)
    for trial in range(_CHEAP_TRIALS if is_cheap else _TRIALS):
        left = [
            n for n in distances if is_unexplained(n) and not (trial > by_step and is_hopeless(n))
        ]
        if not left:
            break
        alter = partial(perturb, rng=np.random.default_rng(trial))
        with suppress(RunError):
            for name, value in source.run(given, left, alter, 1 if trial and by_step else None):
                moved = tolerance.distance(sample.values[name], value)
                noise[name] = (
                    max(noise[name][0], moved.error),
                    max(noise[name][1], moved.mean_error),
                )
    return {
        name: Diagnosis.FAULT
        if is_unexplained(name)
        else Diagnosis.TOO_SENSITIVE
        if distance.error > MAX_ERROR or distance.mean_error > MAX_MEAN_ERROR
        else Diagnosis.NOISE
        for name, distance in distances.items()
    }


def perturb(value: Any, rng: np.random.Generator) -> Any:
    """Return `value` with each float off by up to a quarter of its type's own tolerance.

    Whole numbers stay: they are masks, counts and indices far more often than rounded results.
    """
    if not is_float(value) or not value.size:
        return value
    wide = np.float64 if value.itemsize > 4 else np.float32
    noise = rng.uniform(-1, 1, min(value.size, 8191)) * Tolerance().allowed(value) / 4
    factors = np.resize((1 + noise).astype(wide), value.shape)
    with np.errstate(all="ignore"):
        exact = value.astype(wide, copy=False)
        perturbed = np.asarray(factors * exact).astype(value.dtype)
        # A subnormal number has been rounded to a whole step, which is a far larger share of it.
        limits = ml_dtypes.finfo(value.dtype)  # type: ignore[no-untyped-call]
        if (is_subnormal := (np.abs(exact) < float(limits.tiny)) & (exact != 0)).any():
            steps = rng.choice([-1, 1], is_subnormal.sum()) * float(limits.smallest_subnormal)
            perturbed[is_subnormal] = exact[is_subnormal] + steps
        return np.where(np.isinf(perturbed) | (exact == np.rint(exact)), value, perturbed)


def _is_exact_before_step(
    source: Program, sample: Sample, given: Feeds, names: Mapping[str, Any]
) -> bool:
    """Whether an edge case of whole numbers reaches a step function, such as Floor or Greater.

    The source may compute those exactly, so a result that rounds them is wrong and not noisy.
    """
    steps = source.network.needed(names, given)
    if not sample.edge or not any(step.operator in _STEP_FUNCTIONS for step in steps):
        return False
    floats = (value.astype(float) for value in sample.feeds.values() if is_float(value))
    return all(np.array_equal(value, np.rint(value)) for value in floats)


def _is_cheap(source: Program, sample: Sample, given: Feeds, names: Mapping[str, Any]) -> bool:
    network = source.network
    steps = network.needed(names, given)
    weights = (network.constants[n] for s in steps for n in s.reads if n in network.constants)
    values = (sample.values[name] for name in names)
    size = sum(t.size for t in weights) * 4 + sum(getattr(v, "nbytes", 0) for v in values)
    return len(steps) <= _CHEAP_STEPS and size <= _CHEAP_BYTES
