"""Finding the constants in changed nodes that cap a size, where no sample has reached the cap."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.verify.comparison import Comparison
from graphmill.engine.verify.inputs.roles import COMPARISONS
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.reference import Sample

MAX_LIMIT, MAX_SMALL_LIMIT = 2048, 1 << 16
"""The largest cap that is tested, and the same for a model that is cheap to run."""
_MIN_LIMIT = 3
_BOUNDS = {"Clip", "Max", "Min", "Mod", *COMPARISONS}


@dataclass(frozen=True)
class Limit:
    value: int
    seen: tuple[int, ...]
    """The size that is held against it, in each sample."""


def unreached_limits(
    comparison: Comparison, samples: Sequence[Sample], is_small: bool
) -> list[Limit]:
    """The limits on sizes that differ between `samples` and are past the limit in none."""
    reference, kept = comparison.reference, comparison.segments.kept
    sides: list[tuple[Network, Any, Callable[[Sample, list[str]], Feeds]]] = [
        (reference.program.network, set(kept.values()), reference.values),
        (comparison.program.network, kept, comparison.result_values),
    ]
    limits, most = [], MAX_SMALL_LIMIT if is_small else MAX_LIMIT
    for network, same, values_in in sides:
        steps = (step for step in network.steps if step not in same)
        bounds = [bound for step in steps for bound in _bounds(network, step) if bound[1] <= most]
        with suppress(RunError):
            values = [values_in(sample, [name for name, *_ in bounds]) for sample in samples]
            for name, limit, measure in bounds:
                seen = tuple(measure(each[name]) for each in values)
                if len(set(seen)) > 1 and 0 < max(seen) <= limit:
                    limits.append(Limit(limit, seen))
    return sorted(set(limits), key=lambda limit: (limit.value, limit.seen))


def limited_values(network: Network, steps: Sequence[NetworkStep]) -> list[str]:
    """The values that `unreached_limits` will read for these steps."""
    return [name for step in steps for name, *_ in _bounds(network, step)]


def _bounds(network: Network, step: NetworkStep) -> Iterator[tuple[str, int, Callable[[Any], int]]]:
    """Each value that `step` holds against a constant, the constant, and how to measure it."""
    found: list[tuple[str, Any, Callable[[Any], int]]] = []
    if step.operator == "Slice":
        starts, ends, axes = (
            step.attribute(name) or network.numbers(step.operand(position))
            for position, name in enumerate(("starts", "ends", "axes"), start=1)
        )
        for bounds in (starts, ends):
            for bound, axis in zip(bounds, axes or range(len(bounds)), strict=False):
                found.append((step.reads[0], abs(bound), partial(_length, axis)))
    elif step.operator in _BOUNDS:
        numbers = [number for name in step.reads for number in network.numbers(name)]
        found += [(name, n, _largest) for name in step.reads for n in numbers if type(n) is int]
    for name, limit, measure in found:
        if name in network.varying and _MIN_LIMIT <= limit <= MAX_SMALL_LIMIT:
            yield name, limit, measure


def _length(axis: int, value: Any) -> int:
    return int(value.shape[axis]) if -value.ndim <= axis < value.ndim else 0


def _largest(value: Any) -> int:
    return int(np.max(value, initial=0))
