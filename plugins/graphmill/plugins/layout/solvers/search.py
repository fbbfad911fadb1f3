"""Running CP-SAT within an allowance of work."""

import math
import time
from dataclasses import dataclass, field

from ortools.sat.python import cp_model

# One unit of CP-SAT's deterministic time took about this long on the models tried.
SECONDS_PER_WORK = 2.5


@dataclass
class Effort:
    """What is left for solving. Work runs out alike on every machine; the clock is a backstop."""

    work: float
    deadline: float = field(default=math.inf)

    @classmethod
    def within(cls, seconds: float) -> "Effort":
        """Work that takes about a third of `seconds` on an idle machine."""
        return cls(seconds / 3 / SECONDS_PER_WORK, time.monotonic() + seconds)

    def part(self, share: float) -> "Effort":
        """Set aside a share of what is left."""
        work, now = self.work * share, time.monotonic()
        self.work -= work
        return Effort(work, now + (self.deadline - now) * share)

    @property
    def spent(self) -> bool:
        return self.work <= 0 or time.monotonic() >= self.deadline


@dataclass(frozen=True)
class Search:
    solver: cp_model.CpSolver
    found: bool
    proved: bool
    """The solution is optimal or, if none was found, there is none."""


def search(model: cp_model.CpModel, effort: Effort, share: float = 1.0) -> Search:
    """Solve on one thread, which keeps the result the same whatever the machine."""
    solver = cp_model.CpSolver()
    settings = solver.parameters
    settings.num_workers = 1
    settings.catch_sigint_signal = False
    settings.max_deterministic_time = max(effort.work * share, 0.0)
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
    effort.work -= solver.deterministic_time
    found = status in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    return Search(solver, found, status in (cp_model.OPTIMAL, cp_model.INFEASIBLE))
