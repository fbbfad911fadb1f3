"""Count and index the elements that two tiles share, even if their tensors' shapes differ."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import lcm, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphmill.plugins.reshard.layouts import Layout, LayoutError

MAX_RUNS = 2**26
"""The limit over all devices. Only shapes with almost no common factors come near it."""


class Window(NamedTuple):
    """The flat positions p with start <= p // stride % size < stop."""

    stride: int
    size: int
    start: int
    stop: int

    @property
    def period(self) -> int:
        return self.stride * self.size


def tile_elements(layout: Layout, device: int) -> int:
    return prod(layout.tile_shape(device)) if device in layout.mesh.coordinates else 0


def shared_elements(own: Layout, device: int, other: Layout, peer: int) -> int:
    """How many elements of `device`'s tile in `own` are in `peer`'s tile in `other`."""
    if device not in own.mesh.coordinates or not own.elements:
        return 0
    if own.shape == other.shape:
        return prod(bound.stop - bound.start for bound in _shared_box(own, device, other, peer))
    shared = own.elements
    limit = MAX_RUNS // own.mesh.size
    for period, first, second in _independent(_windows(own, device), _windows(other, peer)):
        shared = shared * _count_shared(period, first, second, limit) // period
    return shared


def shared_index(own: Layout, device: int, other: Layout, peer: int) -> Any:
    """Index the shared elements in `device`'s tile. Sender and receiver get the same order."""
    if own.shape == other.shape:
        return (*_shared_box(own, device, other, peer), ...)
    positions = np.zeros((), np.int64)
    for size, bound in zip(own.shape, own.tile(device), strict=True):
        positions = positions[..., None] * size + np.arange(bound.start, bound.stop)
    inside = np.ones(positions.shape, bool)
    for window in _windows(other, peer):
        place = positions // window.stride % window.size
        inside &= (window.start <= place) & (place < window.stop)
    return inside


def missing_elements(source: Layout, target: Layout, device: int) -> int:
    """How many elements the device needs and does not hold."""
    wanted = tile_elements(target, device)
    return wanted and wanted - shared_elements(source, device, target, device)


def _shared_box(own: Layout, device: int, other: Layout, peer: int) -> Iterator[slice]:
    for mine, theirs in zip(own.tile(device), other.tile(peer), strict=True):
        start = max(mine.start, theirs.start)
        stop = max(start, min(mine.stop, theirs.stop))
        yield slice(start - mine.start, stop - mine.start)


def _windows(layout: Layout, device: int) -> list[Window]:
    windows, stride = [], layout.elements
    for size, count, bound in zip(layout.shape, layout.counts, layout.tile(device), strict=True):
        stride //= size
        unit = 1 if size % count else size // count
        if count > 1:
            windows.append(
                Window(stride * unit, size // unit, bound.start // unit, bound.stop // unit)
            )
    return windows


def _independent(
    first: Sequence[Window], second: Sequence[Window]
) -> Iterator[tuple[int, tuple[Window, ...], tuple[Window, ...]]]:
    """Group the windows that depend on the same digits of a position, each with its period."""
    ordered = sorted({*first, *second})
    group, period = set(), 1
    for index, window in enumerate(ordered):
        group.add(window)
        period = lcm(period, window.period)
        if all(later.stride % period == 0 for later in ordered[index + 1 :]):
            mine, theirs = (tuple(w for w in side if w in group) for side in (first, second))
            yield period, mine, theirs
            group = set()


@lru_cache(maxsize=4096)
def _count_shared(
    period: int, first: tuple[Window, ...], second: tuple[Window, ...], limit: int
) -> int:
    """Count the positions in both sets of windows, going through the contiguous runs of one."""
    if any(window.start == window.stop for window in first + second):
        return 0
    if _run_count(period, second) < _run_count(period, first):
        first, second = second, first
    if _run_count(period, first) > limit:
        raise LayoutError(
            "the two shapes interleave too finely: their tiles have more than the limit of 2^26 "
            "contiguous runs; split an outer dimension on one side"
        )
    starts, length = np.zeros(1, np.int64), period
    for window in first:
        offsets = np.arange(length // window.period) * window.period + window.start * window.stride
        starts = np.add.outer(starts, offsets).ravel()
        length = (window.stop - window.start) * window.stride
    return int((_count_below(starts + length, second) - _count_below(starts, second)).sum())


def _run_count(period: int, windows: Sequence[Window]) -> int:
    if not windows:
        return 1
    return _count_in(period, windows[:-1]) // windows[-1].period


def _count_in(length: int, windows: Sequence[Window]) -> int:
    """Count the positions inside all windows, in a length of whole periods."""
    return length * prod(w.stop - w.start for w in windows) // prod(w.size for w in windows)


def _count_below(ends: NDArray[np.int64], windows: Sequence[Window]) -> NDArray[np.int64]:
    if not windows:
        return ends
    (stride, size, start, stop), *inner = windows
    strides, rest = np.divmod(ends, stride)
    periods, place = np.divmod(strides, size)
    whole = periods * (stop - start) + np.clip(place, start, stop) - start
    begun = np.where((start <= place) & (place < stop), _count_below(rest, inner), 0)
    return np.asarray(whole * _count_in(stride, inner) + begun)
