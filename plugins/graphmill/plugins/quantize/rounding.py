"""Round weights and activations to integers."""

import math
from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from graphmill.engine import Array

SAFE_LIMIT = 64
"""The largest int8 weight that may meet a uint8 input.

Without VNNI, x86 adds two such products in 16 bits, and 2 * 255 * 64 is the most that fits.
"""
TINY = 1e-20
ROTATED_GROUP = 32
"""Inputs that are mixed by a rotation (as in QuaRot, Ashkboos et al., 2024)."""
_FEEDBACK_SPAN = 1152  # inputs whose errors may offset each other; the cost grows with its square
_BATCH = 64
_COLUMNS_AT_ONCE = 4096


def uint8_range(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """The scale and zero point that cover a range, and hold zero exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max((high - low) / 255, TINY)
    return np.float32(scale), np.uint8(round(-low / scale))


def through_uint8(values: Array, scale: np.float32, zero: np.uint8) -> Array:
    """What is left of `values` after QuantizeLinear and DequantizeLinear."""
    return np.asarray(np.clip(np.rint(values / scale), -int(zero), 255 - int(zero)) * scale)


@cache
def hadamard() -> Array:
    """A symmetric rotation, and so its own inverse, that spreads each input evenly over all."""
    signs = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * int(math.log2(ROTATED_GROUP)))
    return np.asarray(signs / math.sqrt(ROTATED_GROUP), np.float32)


def rotated(rows: Array) -> Array:
    return np.asarray(rows.reshape(-1, ROTATED_GROUP) @ hadamard()).reshape(rows.shape)


def largest_integer(bits: int) -> int:
    return (1 << bits - 1) - 1


def block_steps(matrix: Array, block: int, limit: int) -> Array:
    """The step for each column of each block of rows, at which its largest weight is `limit`.

    With a limit of 7 that weight becomes -8, so that all sixteen values of four bits are used.
    """
    blocks = [matrix[start : start + block] for start in range(0, len(matrix), block)]
    highs, lows = (np.array([extreme(b, 0) for b in blocks], "f") for extreme in (np.max, np.min))
    steps = np.maximum(np.maximum(highs, -lows) / -_lowest(limit), TINY)
    return np.asarray(np.where((highs > -lows) & (_lowest(limit) < -limit), -steps, steps))


def _lowest(limit: int) -> int:
    return -8 if limit == 7 else -limit


def expand(integers: Array, steps: Array, block: int) -> Array:
    by_row = steps if len(steps) == 1 else np.repeat(steps, block, axis=0)[: len(integers)]
    return np.asarray(integers * by_row)


def error_feedback(rows: Array) -> list[Array]:
    """For each span of inputs, how much of each weight's rounding error the later ones take up.

    Inputs that move together let one weight make up for another (GPTQ, Frantar et al., 2022).
    With few `rows` their correlations are unreliable, so they are damped more.
    """
    spans = math.ceil(rows.shape[1] / _FEEDBACK_SPAN)
    factors = []
    for part in np.array_split(rows, spans, axis=1):
        moments = (part.T @ part).astype(np.float64)
        powers = np.diag(moments)
        damping = max(0.1, 0.5 * part.shape[1] / len(part))
        moments += np.diag(damping * (powers + 0.1 * np.median(powers)) + TINY)
        upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
        factors.append(np.ascontiguousarray((upper / np.diag(upper)).T, np.float32))
    return factors


def round_weights(
    matrix: Array, steps: Array, block: int, limit: int, feedback: Sequence[Array] = ()
) -> Array:
    """The `[inputs, outputs]` matrix in whole `steps`, as integers within `limit`."""
    integers = np.empty(matrix.shape, np.min_scalar_type(-limit))
    for start in range(0, matrix.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        weights = np.array(matrix[:, columns], np.float32, order="C")
        by_row = np.repeat(steps[:, columns], min(block, len(matrix)), axis=0)[: len(matrix)]
        first = 0
        for factor in feedback:
            span = slice(first, first := first + len(factor))
            _compensate(weights[span], by_row[span], limit, factor)
        integers[:, columns] = np.clip(np.rint(weights / by_row), _lowest(limit), limit)
    return integers


def _compensate(weights: Array, steps: Array, limit: int, factor: Array) -> None:
    """Round the rows in place and in turn, each after taking up the errors of those before."""
    errors, lowest = weights.copy(), _lowest(limit)
    for start in range(0, len(weights), _BATCH):
        batch = slice(start, start + _BATCH)
        weights[batch] += factor[batch, :start] @ errors[:start]
        for row in range(start, min(start + _BATCH, len(weights))):
            wanted = weights[row] + factor[row, start:row] @ errors[start:row]
            whole = np.minimum(np.maximum(np.rint(wanted / steps[row]), lowest), limit)
            np.multiply(whole, steps[row], out=weights[row])
            errors[row] -= weights[row]
