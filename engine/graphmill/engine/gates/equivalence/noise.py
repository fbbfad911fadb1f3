"""Measuring how far the source's own values move under errors the size of rounding."""

from typing import Any

import numpy as np

from graphmill.engine.runtime.tolerance import Tolerance
from graphmill.engine.runtime.values import is_float


def perturb(value: Any, rng: np.random.Generator) -> Any:
    """Return `value` with each float off by up to a quarter of its type's tolerance.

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
        return np.where(np.isinf(perturbed) | (exact == np.rint(exact)), value, perturbed)
