"""Ranges of values that ordinary samples do not reach, some drawn from a graph's constants."""

from collections.abc import Callable

import numpy as np

from graphmill.engine.runtime.values import Array

Range = Callable[[Array, Array, np.random.Generator], Array]
"""Takes the graph's constants and an ordinary input, and returns other values of that shape."""


def _near(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    """Values on both sides of the constants, among ordinary ones."""
    factors = rng.choice([0.97, 1.03, 1.3, 2.3, -1.03], like.shape) * rng.uniform(0.99, 1.01)
    near = rng.choice(constants, like.shape) * factors
    return np.where(rng.random(like.shape) < 0.7, near, like)


def _multiples(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    """The rounded constants, their multiples, and their neighbours."""
    factors = rng.choice([0, 0, 1, 1, 1, 2, 3, 5, 7], like.shape)
    multiples = rng.choice(np.rint(constants), like.shape) * factors
    return np.asarray(multiples + rng.choice([0] * 8 + [-1, 1], like.shape))


def _counts(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    """Counts, whose sums tie with each other or land exactly on a threshold."""
    return rng.integers(0, rng.choice([4, 12, 40]), like.shape)


def _halves(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    return rng.integers(-5, 6, like.shape) / 2


def _bits(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    return rng.integers(0, 2, like.shape)


def _scaled(factor: float, half_factor: float) -> Range:
    """Scale the ordinary values, by `half_factor` in 16 bits, where squares soon overflow."""
    return lambda constants, like, rng: like * (factor if like.itemsize > 2 else half_factor)


RANGES: list[tuple[str, Range]] = [
    ("values near the graph's constants", _near),
    ("whole numbers", _multiples),
    ("very small values", _scaled(1e-3, 0.05)),
    ("counts", _counts),
    ("large values", _scaled(30, 8)),
    ("ties", _bits),
    ("halves", _halves),
]
"""Each range with its description."""
EXTREME_RANGES: list[tuple[str, Range]] = [
    ("tiny values", _scaled(1e-5, 0.02)),
    ("very large values", _scaled(2000, 20)),
]
WHOLE_RANGES = (_multiples, _counts)
