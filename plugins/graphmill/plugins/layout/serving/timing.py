"""Timing a sharded model beside the unsharded one. Ranks work at once, so this is wall time."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from graphmill.engine import Array, ModelError, Target
from graphmill.plugins.layout.manifest import Manifest
from graphmill.plugins.layout.serving.model import ShardedModel

_REPEATS = 15


@dataclass(frozen=True)
class PlanTiming:
    plan: Manifest
    threads: int
    is_at_planned_sizes: bool
    ranks_s: float
    sessions_s: Mapping[int, float]
    """The unsharded model's time, by the threads of its session."""

    def __str__(self) -> str:
        ranks = f"{_counted(self.plan.grid.size, 'rank')} of {_counted(self.threads, 'thread')}"
        lines = [f"{ranks:<26}{self.ranks_s * 1e3:9.2f} ms  {self._prediction()}"]
        for threads, time_s in self.sessions_s.items():
            session = f"one session of {_counted(threads, 'thread')}"
            ratio = f"the ranks run {time_s / self.ranks_s:.2f} times as fast"
            lines.append(f"{session:<26}{time_s * 1e3:9.2f} ms  {ratio}")
        if not self.sessions_s:
            lines.append("the unsharded model was not timed: it is not beside the folder")
        return "\n".join(lines)

    def _prediction(self) -> str:
        if (predicted_s := self.plan.predicted_s) is None:
            return "the plan has no prediction"
        sizes = ", ".join(f"{name}={size}" for name, size in self.plan.dims.items())
        error = f"{predicted_s / self.ranks_s - 1:+.0%}"
        remark = error if self.is_at_planned_sizes else f"for other sizes: {sizes}"
        return f"predicted {predicted_s * 1e3:.2f} ms ({remark})"


def time_plan(
    model: ShardedModel, folder: Path, feeds: Mapping[str, Array], threads: int
) -> PlanTiming:
    """Time the ranks, one session with a rank's threads, and one with those of all ranks."""
    plan, whole = Manifest.read(folder), folder.resolve().with_suffix(".onnx")
    counts = sorted({threads, threads * plan.grid.size}) if whole.is_file() else []
    try:
        sessions = [Target(threads=count).open(whole, "serving") for count in counts]
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ModelError(f"{whole} does not load: {' '.join(str(error).split())}") from None
    actions = [partial(model.run, feeds), *(partial(s.run, None, feeds) for s in sessions)]
    ranks_s, *sessions_s = wall_times_s(actions, _REPEATS)
    as_planned = plan.scatter(feeds)[0].items() <= plan.dims.items()
    return PlanTiming(
        plan, threads, as_planned, ranks_s, dict(zip(counts, sessions_s, strict=True))
    )


def wall_times_s(actions: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """The median wall time of each action. They take turns, after a first turn to warm up."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats + 1):
        for own, action in zip(times, actions, strict=True):
            start = time.perf_counter()
            action()
            own.append(time.perf_counter() - start)
    return [median(own[1:]) for own in times]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
