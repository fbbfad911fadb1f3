"""What both integer programs use: running CP-SAT, and finding where memory can peak."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ortools.sat.python import cp_model

from graphmill.engine import Effort

US_PER_DETERMINISTIC_SECOND = 2.5e6
"""How long one unit of CP-SAT's deterministic time took on the models tried."""


@dataclass(frozen=True)
class SolverOutcome:
    solver: cp_model.CpSolver
    found: bool
    proved: bool
    """The solution is optimal or, if none was found, there is none."""


def search(model: cp_model.CpModel, effort: Effort) -> SolverOutcome:
    """Solve on one thread, which keeps the result the same whatever the machine."""
    solver = cp_model.CpSolver()
    settings = solver.parameters
    settings.num_workers = 1
    settings.catch_sigint_signal = False
    settings.max_deterministic_time = max(effort.left_us, 0.0) / US_PER_DETERMINISTIC_SECOND
    settings.max_time_in_seconds = max(effort.deadline - time.monotonic(), 0.0)
    # The linear relaxations are nearly integral, so everything goes into solving them.
    settings.linearization_level = 2
    settings.search_branching = cp_model.LP_SEARCH
    settings.add_lp_constraints_lazily = False
    settings.root_lp_iterations = 200_000
    settings.cp_model_probing_level = 0
    settings.symmetry_level = 0
    settings.max_presolve_iterations = 1
    status = solver.solve(model)
    if status == cp_model.MODEL_INVALID:
        raise ValueError(f"the solver refused the problem: {model.validate()}")
    effort.spend(solver.deterministic_time * US_PER_DETERMINISTIC_SECOND)
    effort.overdue()
    found = status in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    return SolverOutcome(solver, found, status in (cp_model.OPTIMAL, cp_model.INFEASIBLE))


def busy_moments(spans: Sequence[tuple[int, int]]) -> list[int]:
    """The moments at which memory can peak, given half-open lifetimes.

    Those are the starts that are directly followed by an end.
    """
    events = {event for a, b in spans if a < b for event in ((a, "start"), (b, "end"))}
    pairs = pairwise(sorted(events))  # at one moment, ends come first
    return [moment for (moment, kind), (_, later) in pairs if (kind, later) == ("start", "end")]
