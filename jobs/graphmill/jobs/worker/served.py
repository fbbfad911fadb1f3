"""What a new build must know of the result that is served: whether it holds, and what it saves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from graphmill.engine.result import Result
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.history import OwnedFiles, Version
from graphmill.jobs.state.queue import Alarms

_DEARER = 1.25
"""A lossy result that costs this many times what the one before did has lost its saving."""


class Recheck(NamedTuple):
    """What came of judging a served result on the samples as they are now."""

    passed: bool | None
    """None if it could not be judged."""
    reason: str = ""
    has_samples: bool = True
    """Whether there are enough samples for a lossy phase."""
    rejected: int = 0


@dataclass
class ServedResult:
    """A result in the output that was made from the source as it is, and for the same settings."""

    task: Task
    version: Version
    result: Result
    alarms: Alarms
    """Those of the last commit."""
    judge: Callable[[], Recheck]
    recheck: Recheck | None = None

    @property
    def is_suspect(self) -> bool:
        """Whether release 0.2 made it with a lossy pass. Its gate passed some broken models."""
        return is_lossy(self.result) and not self.version.settings

    @property
    def has_failed(self) -> bool:
        return self.recheck is not None and self.recheck.passed is False

    def rechecked(self) -> Recheck:
        self.recheck = self.recheck or self.judge()
        return self.recheck

    def needs_no_build(self) -> bool:
        """Whether only the samples have changed, and a build on them would gain nothing."""
        result = self.result
        if self.task.force or self.version.recipe != self.task.recipe.digest:
            return False
        if is_lossy(result):
            return self.rechecked().passed is not False
        if not self.task.recipe.terms.verify.enabled and not self.task.recipe.is_lossy:
            return True
        if (result.verification == "unverified" and result.coverage is not None) or result.left_out:
            return False  # the new samples may reach what could not be verified
        may_gain = result.needs_samples or self.alarms.lost_saving
        return self.rechecked().passed is not False and not (
            may_gain and self.rechecked().has_samples
        )

    def is_better_than(self, new: Result) -> bool:
        """Whether it should stay, because the new result is dearer and this one still holds."""
        if not lost_saving(self.result, new):
            return False
        passed = self.rechecked().passed
        return bool(passed) or (passed is None and not self.is_suspect)


def is_lossy(result: Result) -> bool:
    return result.verification == "approximate"


def lost_saving(old: Result, new: Result) -> str | None:
    """Say how a new result saves much less of its source's cost than the old one did."""
    if old.published != "source" and new.is_passed_through:
        return f"it was optimized, and is now its source: {new.verification_reason}"
    if not is_lossy(old):
        return None
    if not is_lossy(new):
        refusals = [judgement.reason for judgement in new.gates if not judgement.passed]
        why = new.needs_samples or (refusals or ["no lossy pass changed it"])[-1]
        return f"it had a lossy result, and now has none: {why}"
    before, after = (result.cost and result.cost.timing for result in (old, new))
    if new.goal == "latency" and before and after:
        is_slower = before.speedup_low > _DEARER * after.speedup_high
        figures = f"{after.speedup:.2f} times its source's, and was {before.speedup:.2f}"
        return f"its speed is {figures}" if is_slower else None
    was, share = ((r.bytes_after or 0) / (r.bytes_before or 1) for r in (old, new))
    is_larger = share > _DEARER * was > 0
    return f"it has {share:.0%} of its source's bytes, and had {was:.0%}" if is_larger else None


def lost_size(holdings: OwnedFiles) -> str | None:
    """Say so if a result has replaced a much smaller file of which the state knew nothing."""
    current, earlier = holdings.current, holdings.history[:1]
    if not (current and earlier and earlier[0].kind == "adopted"):
        return None
    was, size = (sum(f.size_bytes for f in v.files.values()) for v in (earlier[0], current))
    return (
        f"it has replaced a file of {was / size:.0%} of its size" if size > _DEARER * was else None
    )
