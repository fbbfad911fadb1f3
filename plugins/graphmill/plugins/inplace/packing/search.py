"""A complete search for offsets under a fixed capacity, which learns from its dead ends.

Every buffer has a floor: the lowest offset still open to it. A step puts one of the lowest
buffers on its floor, and so lifts the floors of those that share time with it. A dead end is
explained by a *nogood*: floors that cannot all be reached at once, whatever else is placed
(0 for a buffer that plays no part). Steps that did not cause it are undone without trying
their alternatives. For the step that did, the alternative is that the buffer lies above one of
those that it lifted too far. When both fail, the two nogoods resolve into one that is kept.

A problem that is too large for this is searched in one window of time after another.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing.problem import Ints, PackingProblem

MAX_BUFFERS = 2000
"""The tables are quadratic in the number of buffers."""

_NOGOODS_KEPT = 4096
_DEAD_ENDS_PER_RESTART = 50
_DECAY = 0.98
_UNREACHABLE = 2**62
# A candidate's score is multiplied by 1 + each bonus that it earns.
_FLUSH_BONUS = 2  # an end touches the side of its valley
_LEVEL_BONUS = 5  # its top is level with that side
_REPEAT_BONUS = 1  # it lay at this offset when last placed
_BLAME_BONUS = 30  # times its share in recent dead ends
_REACH = 30
"""How many sections a window takes on each side of a buffer. It grows with each failure."""
_PATIENCE = 8


class NoFit(Exception):
    """The search has proved that the buffers do not fit."""


class _Step(NamedTuple):
    """One placement that the search has chosen, and the state before it."""

    buffer: int
    floors: Ints
    waiting: NDArray[np.bool_]
    refuted: tuple[Ints, Ints] | None = None
    """Set once the placement has failed: the rest of its nogood, and the buffers lifted too far."""


class _Nogoods:
    """The most recent nogoods. One is checked only when the floor that it watches is reached."""

    def __init__(self, buffers: int) -> None:
        self.table = np.zeros((_NOGOODS_KEPT, buffers), np.int64)
        self.watched = np.zeros(_NOGOODS_KEPT, np.int64)
        self.trigger = np.full(_NOGOODS_KEPT, _UNREACHABLE)
        self.added = 0

    def add(self, nogood: Ints) -> None:
        row = self.added % _NOGOODS_KEPT
        self.table[row], self.watched[row], self.trigger[row] = nogood, 0, 0
        self.added += 1

    def violated(self, floors: Ints, effort: Effort) -> Ints | None:
        rows = (floors[self.watched[: self.added]] >= self.trigger[: self.added]).nonzero()[0]
        if not len(rows):
            return None
        effort.spend(20 + len(rows) * len(floors) / 400)
        furthest = (self.table[rows] - floors).argmax(1)
        self.watched[rows], self.trigger[rows] = furthest, self.table[rows, furthest]
        reached = rows[floors[furthest] >= self.trigger[rows]]
        return self.table[reached[0]].copy() if len(reached) else None


def search(
    problem: PackingProblem, capacity: int, effort: Effort, seed: int, pins: Ints | None = None
) -> Ints | None:
    """Find offsets that fit `capacity`. Returns None if the effort runs out, or raises NoFit.

    `pins` holds the offsets that may not change, and -1 for the others.
    """
    if problem.per_section(problem.size).max() > capacity:
        raise NoFit
    state = _NogoodSearch(
        problem, capacity, effort, np.full(len(problem), -1) if pins is None else pins
    )
    rng = random.Random(seed)
    length, root = problem.end - problem.start, np.sqrt(problem.size)
    measures = [length * root * root, length * root, length * np.sqrt(np.sqrt(root))]
    for measure, patience in zip(itertools.cycle(measures), _luby()):
        noise = np.array([0.6 + rng.random() for _ in range(len(problem))])
        offsets = state.descend(measure * noise, patience * _DEAD_ENDS_PER_RESTART)
        if offsets is not None or not effort.remains():
            break
    return offsets


def _luby() -> Iterator[int]:
    """Yield Luby's sequence 1, 1, 2, 1, 1, 2, 4, ..., which spaces the restarts."""
    for index in itertools.count(1):
        yield from (1 << power for power in range((index & -index).bit_length()))


class _NogoodSearch:
    def __init__(self, problem: PackingProblem, capacity: int, effort: Effort, pins: Ints) -> None:
        self.capacity, self.effort = capacity, effort
        self.start, self.end = problem.start, problem.end
        self.size, self.alignment = problem.size, problem.alignment
        self.sections = np.arange(problem.sections)
        self.covers = (self.start[:, None] <= self.sections) & (self.sections < self.end[:, None])
        self.load = self.covers * self.size[:, None]
        effort.spend(self.load.size / 200)
        self.nogoods = _Nogoods(len(problem))
        self.lowest = np.maximum(pins, 0)
        self.highest = np.where(pins < 0, capacity - self.size, pins)
        self.dead_ends = 0
        self.section_blame = problem.per_section(self.size) / capacity * 1e-3
        self.buffer_blame = np.zeros(len(problem))
        self.last_offset = np.full(len(problem), -1)

    def descend(self, priority: NDArray[np.float64], dead_ends: int) -> Ints | None:
        """Search from an empty arena until it is packed, or the limit on dead ends is reached."""
        floors, waiting = self.lowest, np.ones(len(self.size), bool)
        steps: list[_Step] = []
        lifted = floors[:0]
        stop = self.dead_ends + dead_ends
        while self.dead_ends < stop and self.effort.remains():
            self.effort.spend(110 + len(floors) / 15)
            nogood = self.nogoods.violated(floors, self.effort)
            if nogood is None and len(lifted):
                nogood = self._overflow(floors, waiting, lifted)
            if nogood is None and len(unpinned := lifted[floors[lifted] > self.highest[lifted]]):
                nogood = np.zeros_like(floors)
                nogood[unpinned[0]] = self.highest[unpinned[0]] + 1
            if nogood is not None:
                buffer, floors, waiting, lowest = self._back_up(steps, nogood)
                lifted = np.array([buffer])
            elif waiting.any():
                buffer = self._choose(floors, waiting, priority)
                steps.append(_Step(buffer, floors, waiting))
                self.last_offset[buffer] = floors[buffer]
                lowest = floors[buffer] + self.size[buffer]
                waiting = waiting.copy()
                waiting[buffer] = False
                beside = (self.start < self.end[buffer]) & (self.start[buffer] < self.end)
                lifted = (beside & waiting & (floors < lowest)).nonzero()[0]
            else:
                return floors
            floors = floors.copy()
            floors[lifted] = lowest + -lowest % self.alignment[lifted]
        return None

    def _overflow(self, floors: Ints, waiting: NDArray[np.bool_], lifted: Ints) -> Ints | None:
        """Find a nogood if some section cannot hold its buffers.

        In each section and for each f: f + the sizes of the buffers with floor >= f <= capacity.
        """
        start, end = self.start[lifted[0]], self.end[lifted].max()
        rows = (waiting & (self.start < end) & (start < self.end)).nonzero()[0]
        rows = rows[np.argsort(-floors[rows], kind="stable")]
        tops = self.load[rows, start:end].cumsum(0)
        tops += floors[rows, None]
        self.effort.spend(tops.size / 120)
        row, column = divmod(int(tops.argmax()), int(end - start))
        if tops[row, column] <= self.capacity:
            return None
        culprits = rows[: row + 1][self.covers[rows[: row + 1], start + column]]
        self.dead_ends += 1
        self.section_blame *= _DECAY
        self.section_blame[start + column] += 1
        self.buffer_blame *= _DECAY
        self.buffer_blame[culprits] += 1 - _DECAY
        nogood = np.zeros_like(floors)
        nogood[culprits] = self.capacity + 1 - self.size[culprits].sum()
        return nogood

    def _back_up(
        self, steps: list[_Step], nogood: Ints
    ) -> tuple[int, Ints, NDArray[np.bool_], int]:
        """Backjump to the latest step that caused `nogood` and still has an alternative.

        Returns the state before that step, and the buffer's new floor.
        """
        while steps:
            buffer, floors, waiting, refuted = steps.pop()
            self.effort.spend(3)
            caused = (nogood > floors).nonzero()[0]
            if not len(caused):
                continue
            # Any lift beyond the aligned offset below a floor is rounded up to that floor.
            asked = nogood[caused]
            needed = int((asked - (asked - 1) % self.alignment[caused]).max())
            nogood[caused] = 0
            if refuted is None:
                nogood[buffer] = max(nogood[buffer], needed - self.size[buffer])
                steps.append(_Step(buffer, floors, waiting, (nogood, caused)))
                return buffer, floors, waiting, (floors[caused] + self.size[caused]).min()
            remainder, below = refuted
            nogood[below] = np.maximum(nogood[below], needed - self.size[below])
            nogood = np.maximum(nogood, remainder)
            self.nogoods.add(nogood)
        raise NoFit

    def _choose(
        self, floors: Ints, waiting: NDArray[np.bool_], priority: NDArray[np.float64]
    ) -> int:
        """Pick one of the lowest buffers to place next, in the subproblem that has failed most."""
        rows = waiting.nonzero()[0]
        starts, reach = self.start[rows], np.maximum.accumulate(self.end[rows])
        edges = np.concatenate([[0], (starts[1:] >= reach[:-1]).nonzero()[0] + 1, [len(rows)]])
        if len(edges) > 2:
            spans = np.stack([starts[edges[:-1]], reach[edges[1:] - 1]], 1).ravel()
            part = np.maximum.reduceat(np.append(self.section_blame, 0), spans)[::2].argmax()
            rows = rows[edges[part] : edges[part + 1]]
        heights = floors[rows]
        level = heights.min()
        choices = rows[heights == level]
        if len(choices) == 1:
            return int(choices[0])
        score = priority[choices] * (1 + _BLAME_BONUS * self.buffer_blame[choices])
        score *= 1 + _REPEAT_BONUS * (self.last_offset[choices] == level)
        sides = np.concatenate([self.start[choices] - 1, self.end[choices]])[:, None]
        present = (self.start[rows] <= sides) & (sides < self.end[rows])
        self.effort.spend(60 + present.size / 150)
        walls = np.where(present, heights, _UNREACHABLE).min(1).reshape(2, -1)
        flush, even = walls > level, walls == level + self.size[choices]
        score *= ((1 + _FLUSH_BONUS * flush) * (1 + _LEVEL_BONUS * even)).prod(0)
        return int(choices[score.argmax()])


def lower_by_windows(
    problem: PackingProblem, offsets: Ints, target: int, effort: Effort, seed: int
) -> Ints:
    """Repack around each buffer that lies above `target`, for as long as that works."""
    offsets, rng, failures = offsets.copy(), random.Random(seed), 0
    # The bytes that are held across the start of each section. Windows end where they are few.
    crossing = np.append(replace(problem, start=problem.start + 1).per_section(problem.size), 0)
    while failures < _PATIENCE and effort.remains():
        too_high = (offsets + problem.size > target).nonzero()[0]
        if not len(too_high):
            break
        start, end = problem.start[too_high[0]], problem.end[too_high[0]]
        before, after = (rng.randint(1, _REACH) * (1 + failures) for _ in range(2))
        earliest, latest = max(start - 2 * before, 0), min(end + 2 * after, problem.sections)
        start = earliest + crossing[earliest : max(start - before, 0) + 1].argmin()
        end = latest - crossing[min(end + after, latest) : latest + 1][::-1].argmin()
        repacked = _repack(
            problem, offsets, (int(start), int(end)), target, effort.share(0.1), seed
        )
        failures = 0 if repacked else failures + 1
    return offsets


def _repack(
    problem: PackingProblem,
    offsets: Ints,
    window: tuple[int, int],
    target: int,
    effort: Effort,
    seed: int,
) -> bool:
    """Move the buffers that live only inside `window`, around those that reach out of it."""
    start, end = window
    inside = (start <= problem.start) & (problem.end <= end)
    in_the_way = (problem.start < end) & (start < problem.end) & (offsets < target)
    rows = (inside | in_the_way).nonzero()[0]
    effort.spend(500 + len(problem) / 100)
    if len(rows) > MAX_BUFFERS:
        return False
    free, size = inside[rows], problem.size[rows]
    part = PackingProblem(
        rows,
        np.maximum(problem.start[rows], start) - start,
        np.minimum(problem.end[rows], end) - start,
        np.where(free, size, np.minimum(size, target - offsets[rows])),
        problem.alignment[rows],
        problem.unit_bytes,
    )
    try:
        found = search(part, target, effort, seed, np.where(free, -1, offsets[rows]))
    except NoFit:
        return False
    if found is not None:
        offsets[rows] = found
    return found is not None
