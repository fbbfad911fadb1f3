"""Comparing a served result with new samples and with a new build, to decide which one stays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from graphmill.engine.gates.latency import is_loss_needless
from graphmill.engine.result import Cause, Result
from graphmill.jobs.mirror.ownership import ForeignFiles
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.history import Version
from graphmill.jobs.state.queue import Alarms, Queue, Record
from graphmill.jobs.stores import open_output
from graphmill.jobs.worker.isolation import AttemptFailed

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
        return self.result.is_lossy and not self.version.settings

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
        if result.is_lossy:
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

    def require_samples(self) -> None:
        """Fail, which leaves a suspect result in place, if too few samples can judge it."""
        recheck = self.recheck
        if self.is_suspect and recheck and recheck.passed is None and not recheck.has_samples:
            raise AttemptFailed(
                Cause.UNVERIFIED,
                "its lossy result from release 0.2 must be judged again, or be replaced by an "
                f"exact one with --force: {recheck.reason}",
            )


def _lacks_lossy_saving(result: Result) -> bool:
    return not (result.is_lossy or is_loss_needless(result.gates))


def lost_saving(old: Result, new: Result) -> str | None:
    """Say how a new result saves much less of its source's cost than the old one did."""
    if old.published != "source" and new.is_passed_through:
        return f"it was optimized, and is now its source: {new.verification_reason}"
    if not old.is_lossy:
        return None
    if _lacks_lossy_saving(new):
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


def alarms_of(task: Task, result: Result, record: Record, served: ServedResult | None) -> Alarms:
    """Compare a result that is to go out with the one that servers have used until now."""
    drift = served.rechecked().reason if served and served.has_failed else None
    if not task.recipe.is_lossy and not result.is_passed_through:  # the user has asked for this
        return Alarms(drift=drift)
    if not record.holdings.current and task.predecessor:
        record = Queue(task.state).get(task.predecessor)
    old = record.holdings.current and record.holdings.current.result
    lost = lost_saving(old, result) if old else None
    if not lost and record.commit and task.recipe.is_lossy and _lacks_lossy_saving(result):
        lost = record.commit.alarms.lost_saving
    return Alarms(drift=drift, lost_saving=lost)


def refuse_unrecorded_loss(task: Task, result: Result, paths: Mapping[str, Path]) -> None:
    """Raise ForeignFiles if an exact result would replace much smaller files that have no record.

    After the state was lost, only its size shows that the output holds a quantized model.
    """
    if not task.recipe.is_lossy or result.is_lossy:
        return
    output, graph = open_output(task.output), task.origin.target
    served = {name: entry for name in paths if (entry := output.stat(name))}
    served_bytes = sum(entry.size_bytes for entry in served.values())
    new_bytes = sum(path.stat().st_size for path in paths.values())
    if graph in served and new_bytes > _DEARER * served_bytes > 0:
        raise ForeignFiles(
            {graph: served[graph].stamp},
            f"{output.locate(graph)} has no record, and {served_bytes / new_bytes:.0%} of "
            f"the new result's bytes: {result.needs_samples or 'no lossy pass was accepted'}; "
            "--adopt replaces it",
        )
