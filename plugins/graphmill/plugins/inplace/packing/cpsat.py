"""Use CP-SAT to improve the placement of a small problem, or to prove it optimal."""

import time

import numpy as np

from graphmill.engine import Effort
from graphmill.plugins.inplace.packing.problem import Ints, PackingProblem

MAX_BUFFERS = 500

_US_PER_DETERMINISTIC_SECOND = 1e7
"""This is large because CP-SAT undercounts its work on no-overlap constraints."""


def improve(problem: PackingProblem, offsets: Ints, bound: int, effort: Effort) -> tuple[Ints, int]:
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
