"""Apply the search to one window of time after another, where the whole problem is too large."""

import random
from dataclasses import replace

import numpy as np

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing import search
from graphmill.plugins.inplace.packing.problem import Ints, PackingProblem

_REACH = 30
"""How many sections a window takes on each side of a buffer. It grows with each failure."""
_PATIENCE = 8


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
    if len(rows) > search.MAX_BUFFERS:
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
        found = search.search(part, target, effort, seed, np.where(free, -1, offsets[rows]))
    except search.NoFit:
        return False
    if found is not None:
        offsets[rows] = found
    return found is not None
