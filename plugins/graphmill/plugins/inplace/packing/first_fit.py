"""First-fit decreasing. It is optimal for equal sizes, where the skyline heuristic leaves holes."""

import numpy as np

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing.problem import Ints, PackingProblem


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
