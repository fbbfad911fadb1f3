"""Greedy placement, quick enough for any number of buffers: first fit, and a skyline heuristic."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing.problem import Ints, PackingProblem

_LONGEST_SCAN = 8192
"""The most candidates compared for one place. It keeps a round linear when buffers overlap."""


def first_fit(problem: PackingProblem, effort: Effort) -> Ints | None:
    """Put each buffer, largest first, in the lowest gap that fits it.

    Returns None if the effort runs out, since the cost grows with the pairs that are live together.
    """
    offsets = np.zeros(len(problem), np.int64)
    tops, placed_end = offsets.copy(), offsets.copy()
    first = np.searchsorted(np.maximum.accumulate(problem.end), problem.start, "right")
    last = np.searchsorted(problem.start, problem.end)
    rows = np.stack([first, last, problem.start, problem.end, problem.size, problem.alignment], 1)
    for buffer in np.argsort(-problem.size, kind="stable").tolist():
        low, high, start, end, size, alignment = rows[buffer].tolist()
        met = (placed_end[low:high] > start).nonzero()[0] + low
        effort.spend(25 + (high - low) / 1000 + len(met) / 30)
        if not effort.remains():
            return None
        # With both ends sorted apart, a gap is wherever the k-th top is below the next bottom.
        bottoms, floors = np.sort(offsets[met]), np.concatenate([[0], np.sort(tops[met])])
        floors += -floors % alignment
        offset = floors[np.append(floors[:-1] + size <= bottoms, True).argmax()]
        offsets[buffer], tops[buffer], placed_end[buffer] = offset, offset + size, end
    return offsets


def greedy_rounds(problem: PackingProblem, target: int, effort: Effort) -> Iterator[Ints]:
    """Yield greedy placements without end.

    Each gives priority to the buffers in the sections where the one before it exceeded `target`.
    """
    load = problem.per_section(problem.size)
    weight = np.square(np.square(load / load.max())) + 1e-3
    # Roots, unlike powers, round alike on every processor.
    bulk = np.sqrt(np.sqrt(np.sqrt(problem.size)))
    while True:
        before = np.concatenate([[0], weight.cumsum()])
        offsets = _place(problem, (before[problem.end] - before[problem.start]) * bulk, effort)
        yield offsets
        too_high = (offsets + problem.size > target).astype(np.int64)
        weight[problem.per_section(too_high) > 0] *= 1.5
        weight /= weight.max()


class _Skyline:
    """The top edge of the placed buffers, as runs of sections of equal height."""

    def __init__(self, sections: int) -> None:
        self.by_start: dict[int, tuple[int, int, int]] = {}
        self.by_end: dict[int, tuple[int, int, int]] = {}
        self.heap: list[tuple[int, int, int]] = []
        self.add(0, 0, sections)

    def add(self, height: int, start: int, end: int) -> None:
        if start == end:
            return
        if (left := self.by_end.get(start)) and left[0] == height:
            start = self._remove(left)[1]
        if (right := self.by_start.get(end)) and right[0] == height:
            end = self._remove(right)[2]
        self.by_start[start] = self.by_end[end] = stretch = (height, start, end)
        heapq.heappush(self.heap, stretch)

    def pop_lowest(self) -> tuple[int, int, int]:
        while True:
            stretch = heapq.heappop(self.heap)
            if self.by_start.get(stretch[1]) is stretch:
                return self._remove(stretch)

    def give_up(self, start: int, end: int) -> None:
        """Raise a stretch in which no buffer fits to the height of its lower neighbour."""
        neighbours = (self.by_end.get(start), self.by_start.get(end))
        self.add(min(stretch[0] for stretch in neighbours if stretch), start, end)

    def _remove(self, stretch: tuple[int, int, int]) -> tuple[int, int, int]:
        del self.by_start[stretch[1]], self.by_end[stretch[2]]
        return stretch


def _place(problem: PackingProblem, priority: NDArray[np.float64], effort: Effort) -> Ints:
    """Fill the lowest stretch with the buffer of highest priority that fits it, and repeat."""
    sections = problem.sections
    skyline = _Skyline(sections)
    offsets = np.zeros(len(problem), np.int64)
    rows = np.stack([problem.start, problem.end, problem.size, problem.alignment], 1).tolist()
    waiting, ends, left = np.arange(len(problem)), problem.end.copy(), len(problem)
    first = np.searchsorted(problem.start, np.arange(sections + 1))
    while left:
        if 2 * left < len(waiting):  # drop the placed, so that scans stay short
            keep = ends <= sections
            waiting, ends, priority = waiting[keep], ends[keep], priority[keep]
            first = np.searchsorted(problem.start[waiting], np.arange(sections + 1))
        height, start, end = skyline.pop_lowest()
        low, high = int(first[start]), int(first[end])
        best = -1
        while best < 0 and low < high:
            stop = min(high, low + _LONGEST_SCAN)
            scores = np.where(ends[low:stop] <= end, priority[low:stop], -1.0)
            effort.spend(14 + (stop - low) / 500)
            if scores[found := int(scores.argmax())] >= 0:
                best = low + found
            low = stop
        if best < 0:
            skyline.give_up(start, end)
            continue
        lower, upper, size, alignment = rows[waiting[best]]
        offsets[waiting[best]] = offset = height + -height % alignment
        ends[best] = sections + 1
        left -= 1
        skyline.add(height, start, lower)
        skyline.add(height, upper, end)
        skyline.add(offset + size, lower, upper)
    return offsets
