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
    deadline: float = math.inf
    _parent: Effort | None = None
    timed_out: bool = False
    """The clock stopped a solver that had work left, so the answer may not repeat."""

    @classmethod
    def within(cls, time_limit_s: float) -> Effort:
        return cls(time_limit_s * 1e6 / _MARGIN, time.monotonic() + time_limit_s)

    def share(self, fraction: float) -> Effort:
        """A part of what is left. What it does not spend stays here."""
        return Effort(self.left_us * fraction, self.deadline, self)

    def spend(self, work_us: float) -> None:
        self.left_us -= work_us
        if self._parent:
            self._parent.spend(work_us)

    def remains(self) -> bool:
        return self.left_us > 0 and not self.overdue()

    def overdue(self) -> bool:
        if time.monotonic() >= self.deadline:
            self.timed_out = True
            if self._parent:
                self._parent.overdue()
        return self.timed_out
