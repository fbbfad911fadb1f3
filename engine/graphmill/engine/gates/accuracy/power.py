"""How much of an output is signal: the power against which a change in it counts as noise.

The variance would flatter a candidate wherever most of it is no answer: a mask's filler, a pattern
that every sample shares, or a level that the caller has passed in.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphmill.engine.gates.accuracy.measures import HUGE, TINY, Array, View, centre, finite
from graphmill.engine.runtime.values import Feeds

_MOST_NUMBERS = 1 << 22
_FILLER_BELOW = -9000.0
_FEWEST_VALUES = 8
# What a model adds, and the contrast within an answer, are seldom as accurate as the whole.
_ROOM_FOR_ADDED = 4.0
_ROOM_FOR_CONTRAST = 20.0
_ROOM_FOR_OUTLIERS = 100.0
_LEAST_SHARE = 1e-4
_MOST_SAMPLES, _MOST_ROWS = 64, 256
_MOST_INPUTS, _MOST_OUTPUTS = 1 << 15, 1 << 6  # elements of one row that are correlated
_CHANCE = 0.01


def thinned(arrays: Sequence[Array], rows_of: Callable[[Array], Array]) -> Array:
    """Some rows of each array, as one table of bounded size."""
    step = sum(array.size for array in arrays) // _MOST_NUMBERS + 1
    rows = [rows_of(array)[::step] for array in arrays]
    return np.concatenate(rows, dtype=np.float64 if rows[0].dtype.kind == "f" else None)


def live_power(table: Array) -> Array:
    """The variance of each column's real entries, times their share of the column.

    Masks and padding are left out: a value that fills 1% of a column, and huge ones.
    """
    ordered = np.sort(table, axis=0)
    run = max(len(table) // 100, 2)
    is_repeated = np.zeros(table.shape, bool)
    is_repeated[run:] = ordered[run:] == ordered[:-run]
    for shift in (1 << power for power in range(run.bit_length())):  # back to the run's start
        is_repeated[:-shift] |= is_repeated[shift:] & (ordered[:-shift] == ordered[shift:])
    is_near = (ordered > _FILLER_BELOW) & (ordered < HUGE)
    is_live = np.ones(table.shape, bool)
    for choice in (is_near, is_near & ~is_repeated):
        is_live = np.where(choice.sum(0) >= _FEWEST_VALUES, choice, is_live)
    power = np.square(centre(ordered, is_live, axis=0)).mean(0)
    # A channel that never varied in these samples is held to the weakest of those that did.
    varies = ordered[0] != ordered[-1]
    weakest = power[varies].min() if varies.any() else np.square(table).mean()
    return np.asarray(np.maximum(np.where(varies, power, weakest), TINY))


def added_power(arrays: Sequence[Array], view: View, share_left: float) -> Array:
    """For each channel, the least of several estimates of the power that the answer has."""
    table = thinned(arrays, view.rows)
    whole, mean = live_power(table), table.mean(0)
    estimates = [_ROOM_FOR_ADDED * share_left * table.var(0)]
    if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].ndim > 1:
        pattern = sum(a.mean(0, dtype=np.float64) for a in arrays) / len(arrays)
        around = thinned(arrays, lambda array: view.rows(array - pattern))
        estimates.append(_ROOM_FOR_ADDED * around.var(0))
    if table.shape[1] > 1:  # a level that the channels share, as the values of actions do
        contrast = table - mean - (table - mean).mean(1, keepdims=True)
        estimates.append(_ROOM_FOR_CONTRAST * contrast.var(0))
    if len(table) >= 4 * len(arrays):  # a level for each sample, as a forecast of many steps has
        contrast = thinned(arrays, lambda array: (rows := view.rows(array)) - rows.mean(0))
        estimates.append(_ROOM_FOR_CONTRAST * contrast.var(0))
    middle = np.median(table, axis=0)  # a few huge samples must not hide the usual ones
    usual = np.median([np.square(view.rows(a) - middle).mean(0) for a in arrays], axis=0)
    estimates.append(np.where(usual > 0, _ROOM_FOR_OUTLIERS * usual, whole))
    least = np.where(np.ptp(table, axis=0) > 0, np.min(estimates, axis=0), whole)
    return np.asarray(np.clip(least, _LEAST_SHARE * whole, whole))


def channel_axis(arrays: Sequence[Array]) -> int | None:
    """The axis of a fixed size along which the scales differ most, or else the shortest one."""
    first = arrays[0]
    if any(array.ndim != first.ndim for array in arrays):
        return None
    fixed = [
        axis
        for axis in range(first.ndim)
        if first.shape[axis] > 1 and all(a.shape[axis] == first.shape[axis] for a in arrays)
    ]

    def strictness(axis: int | None) -> float:
        variances = thinned(arrays, View(axis).rows).var(0)
        return float(np.mean(1 / variances[variances > 0])) if variances.any() else 0.0

    if not fixed:
        return None
    usual = min((axis for axis in fixed if axis), key=first.shape.__getitem__, default=None)
    strictest = max(fixed, key=strictness)
    return strictest if strictness(strictest) > 2 * strictness(usual) else usual


def share_left_by_inputs(arrays: Sequence[Array], inputs: Sequence[Feeds]) -> float:
    """The share of an output's variance that is left once the inputs have given what they can.

    Each of some elements of the output is regressed on the input element that suits it best. That
    finds a forecaster's last value and an autoencoder's input, whatever their layouts are.
    """
    arrays, shares = arrays[:_MOST_SAMPLES], [1.0]
    for name, value in inputs[0].items() if len(arrays) >= _FEWEST_VALUES else ():
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.size:
            for is_end in (False, True):
                given = (inputs[index].get(name, value) for index in range(len(arrays)))
                shares.append(_share_left(arrays, [*given], is_end))
    return min(shares)


def _share_left(outputs: Sequence[Array], inputs: Sequence[Array], is_end: bool) -> float:
    pairs = [(y, x) for y, x in zip(outputs, inputs, strict=True) if y.size and x.size]
    if len(pairs) < _FEWEST_VALUES or len({(y.ndim, x.ndim) for y, x in pairs}) > 1:
        return 1.0
    if not all(y.ndim and x.ndim and len(y) == len(x) for y, x in pairs):  # no batch axis
        pairs = [(y[None], x[None]) for y, x in pairs]
    y = _corners([y for y, _ in pairs], _MOST_OUTPUTS, is_end)
    x = _corners([x for _, x in pairs], _MOST_INPUTS, is_end)
    if not y.size or not x.size:
        return 1.0
    best = x[:, np.abs(y.T @ x).argmax(1)]
    left = 1 - np.square((y * best).sum(0))
    # Among many inputs one correlates by chance, or shares an outlier with the output.
    halves = [np.sign(table - np.median(table, axis=0)) for table in (y, best)]
    is_general = np.abs((halves[0] * halves[1]).mean(0)) > 0.4
    by_chance = (x.shape[1] / _CHANCE) ** (-2 / (len(y) - 2))
    left = np.where(is_general & (left < by_chance), left, 1.0)
    return float(np.quantile(left, 0.1, method="lower").clip(0))


def _corners(arrays: Sequence[Array], most: int, is_end: bool) -> Array:
    """The same corner of each row of each array, as centred unit columns, but for constant ones."""
    sizes = np.min([array.shape[1:] for array in arrays], axis=0).astype(int)
    while math.prod(sizes) > most:
        sizes[sizes.argmax()] = (sizes.max() + 1) // 2
    corner = [slice(-size, None) if is_end else slice(size) for size in sizes]
    rows = [array[: _MOST_ROWS // len(arrays), *corner] for array in arrays]
    table = np.concatenate([finite(r).reshape(len(r), -1) for r in rows], dtype=np.float64)
    table = table[:, np.ptp(table, axis=0) > 0]
    table -= table.mean(0)
    return np.asarray(table / np.linalg.norm(table, axis=0))
