"""A time limit for solvers that still gives the same answer on every machine."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

_MARGIN = 3
"""How many times slower than nominal a machine can be before the clock decides the answer."""


@dataclass
class Effort:
    """A budget of work, with a deadline as a backstop.

    Solvers charge their steps in nominal microseconds, which are the same on every machine.
    """

    left_us: float
    """The work that is left."""
    deadline: float = math.inf
    """When to stop at the latest, by `time.monotonic()`."""
    _parent: Effort | None = None
    timed_out: bool = False
    """The clock stopped a solver that had work left, so the answer may not repeat."""

    @classmethod
    def within(cls, time_limit_s: float) -> Effort:
        """Make a budget with work for a third of the time limit."""
        return cls(time_limit_s * 1e6 / _MARGIN, time.monotonic() + time_limit_s)

    def share(self, fraction: float) -> Effort:
        """A part of what is left. What the part spends is charged to the whole too."""
        return Effort(self.left_us * fraction, self.deadline, self)

    def spend(self, work_us: float) -> None:
        """Charge one step's work."""
        self.left_us -= work_us
        if self._parent:
            self._parent.spend(work_us)

    def remains(self) -> bool:
        """Whether both work and time are left."""
        return self.left_us > 0 and not self.overdue()

    def overdue(self) -> bool:
        """Whether the deadline has passed."""
        if time.monotonic() >= self.deadline:
            self.timed_out = True
            if self._parent:
                self._parent.overdue()
        return self.timed_out
