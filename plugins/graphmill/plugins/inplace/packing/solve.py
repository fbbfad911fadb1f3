"""Pack buffers greedily, then improve by search and by CP-SAT while a gap remains."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing import search
from graphmill.plugins.inplace.packing.greedy import first_fit, greedy_rounds
from graphmill.plugins.inplace.packing.problem import Buffer, Ints, PackingProblem
from graphmill.plugins.inplace.packing.search import lower_by_windows

_ROUNDS_BEFORE_SEARCH = 6
_BISECTIONS = 8
_MAX_CPSAT_BUFFERS = 500

_US_PER_DETERMINISTIC_SECOND = 1e7
"""This is large because CP-SAT undercounts its work on no-overlap constraints."""


@dataclass(frozen=True)
class Packing:
    """A valid placement. No placement is smaller than `lower_bound_bytes`."""

    offsets: list[int]
    arena_bytes: int
    lower_bound_bytes: int


def pack(
    buffers: Sequence[Buffer], effort: Effort, capacity_bytes: int | None = None, seed: int = 0
) -> Packing:
    """Place `buffers` in the smallest arena found, or the first within `capacity_bytes`."""
    problem = PackingProblem.of(buffers)
    offsets = np.zeros(len(buffers), np.int64)
    if not len(problem):
        return Packing(offsets.tolist(), 0, 0)
    unit = problem.unit_bytes
    packer = _Packer(
        problem, None if capacity_bytes is None else capacity_bytes // unit, effort, seed
    )
    packer.run()
    offsets[problem.source] = packer.best * unit
    return Packing(offsets.tolist(), packer.height * unit, packer.bound * unit)


class _Packer:
    """Holds the best placement and the best lower bound, and runs the solvers that improve them."""

    def __init__(
        self, problem: PackingProblem, capacity: int | None, effort: Effort, seed: int
    ) -> None:
        self.problem, self.capacity, self.effort, self.seed = problem, capacity, effort, seed
        self.bound = int(problem.per_section(problem.size).max())
        self.greedy = greedy_rounds(problem, self.goal, effort)
        self.best = next(self.greedy)

    @property
    def goal(self) -> int:
        return max(self.bound, self.capacity or 0)

    @property
    def height(self) -> int:
        return self.problem.height(self.best)

    def run(self) -> None:
        if self._open():
            self._offer(first_fit(self.problem, self.effort.share(0.2)))
        self._greedy(range(_ROUNDS_BEFORE_SEARCH))
        if len(self.problem) > search.MAX_BUFFERS:
            if self._open():
                effort = self.effort.share(0.8)
                self._offer(lower_by_windows(self.problem, self.best, self.goal, effort, self.seed))
            self._greedy(itertools.count())
        elif self.capacity is not None:
            self._search(self.capacity, 0.9)
        else:
            self._bisect()
        if self._open() and len(self.problem) <= _MAX_CPSAT_BUFFERS:
            self.best, self.bound = solve_with_cpsat(
                self.problem, self.best, self.bound, self.effort
            )

    def _offer(self, offsets: Ints | None) -> None:
        if offsets is not None:
            self.best = min(self.best, offsets, key=self.problem.height)

    def _greedy(self, rounds: Iterable[int]) -> None:
        for _ in itertools.takewhile(lambda _: self._open(), rounds):
            self._offer(next(self.greedy))

    def _open(self) -> bool:
        hopeless = self.capacity is not None and self.bound > self.capacity
        return self.height > self.goal and not hopeless and self.effort.remains()

    def _bisect(self) -> None:
        """Try the lower bound, which usually fits, and then bisect up to the best height."""
        missed = self.bound
        self._search(missed, 0.35)
        for _ in range(_BISECTIONS):
            target = (missed + self.height) // 2
            if target > missed and not self._search(target, 0.25):
                missed = target

    def _search(self, target: int, share: float) -> bool:
        if not self._open():
            return False
        try:
            found = search.search(self.problem, target, self.effort.share(share), self.seed)
        except search.NoFit:
            self.bound = max(self.bound, target + 1)
            return False
        self._offer(found)
        return found is not None


def solve_with_cpsat(
    problem: PackingProblem, offsets: Ints, bound: int, effort: Effort
) -> tuple[Ints, int]:
    """Minimize the height from `offsets` down to `bound`. Returns offsets and a proved bound.

    offset[b] = alignment[b] * slot[b];  offset[b] + size[b] <= height;
    the rectangles [start[b], end[b]) x [offset[b], offset[b] + size[b]) are disjoint.
    """
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    ceiling = problem.height(offsets)
    height = model.new_int_var(bound, ceiling, "height")
    model.add_hint(height, ceiling)
    slots, times, places = [], [], []
    columns = [problem.start, problem.end, problem.size, problem.alignment, offsets]
    for start, end, size, alignment, offset in np.stack(columns, 1).tolist():
        slot = model.new_int_var(0, (ceiling - size) // alignment, "")
        model.add_hint(slot, offset // alignment)
        model.add(slot * alignment + size <= height)
        slots.append(slot)
        times.append(model.new_fixed_size_interval_var(start, end - start, ""))
        places.append(model.new_fixed_size_interval_var(slot * alignment, size, ""))
    model.add_no_overlap_2d(times, places)
    model.minimize(height)

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_deterministic_time = effort.left_us / _US_PER_DETERMINISTIC_SECOND
    solver.parameters.max_time_in_seconds = max(effort.deadline - time.monotonic(), 0)
    status = solver.solve(model)
    effort.spend(solver.deterministic_time * _US_PER_DETERMINISTIC_SECOND)
    effort.overdue()
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return offsets, bound
    offsets = np.array([solver.value(slot) for slot in slots]) * problem.alignment
    return offsets, max(bound, solver.response_proto.inner_objective_lower_bound)
