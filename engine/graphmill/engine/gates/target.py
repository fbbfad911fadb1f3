"""The target gate: a candidate must run wherever its source was served."""

from pathlib import Path
from typing import Any

import numpy as np

from graphmill.engine.gates.trial import Trial
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.target import BUILT_IN_TARGETS
from graphmill.engine.runtime.values import Feeds, runner

_TOLERANCE = 1e-3  # of an output's largest value
_MOST_ERROR_GROWTH = 4


def judge_target(trial: Trial) -> Judgement:
    """Refuse operators that the target lacks, and an exact result that it computes wrongly."""
    if trial._unsupported:
        return Judgement(passed=False, reason="; ".join(trial._unsupported[:3]))
    # Verification has covered onnxruntime, and the accuracy gate runs in the target.
    is_lossy = trial.phase == "lossy" or trial.has_lossy_parent
    if trial.target.name in BUILT_IN_TARGETS or is_lossy or not trial.settings.verify.enabled:
        return Judgement(passed=True)
    return _judge_in_other_runtime(trial)


def _judge_in_other_runtime(trial: Trial) -> Judgement:
    """The candidate may differ from the reference about as much as its source does there."""
    target, calls = trial.target, [load.feeds for load in trial.samples.workloads]
    if not calls:
        return Judgement(passed=False, reason=f"no inputs were found to run it in {target.name}")
    expected = [*map(runner(target.open(trial.source, "optimized")), calls)]

    def errors(model: Path) -> dict[str, float]:
        return _errors([*map(target.load(model), calls)], expected)

    try:
        found = errors(trial.candidate)
    except MemoryError:
        raise
    except Exception as error:  # runtimes' errors share no narrower base
        return Judgement(passed=False, reason=f"{target.name} fails: {runtime_message(error)}")
    if max(found.values()) > _TOLERANCE:
        usual = errors(trial.source)
        for name, off in found.items():
            if off > _TOLERANCE + _MOST_ERROR_GROWTH * usual[name] or off == np.inf:
                reason = f"in {target.name}, output {name!r} is off by {off:.2g} of its range"
                return Judgement(passed=False, reason=reason)
    return Judgement(passed=True)


def _errors(answers: list[Feeds], expected: list[Feeds]) -> dict[str, float]:
    pairs = list(zip(answers, expected, strict=True))
    return {name: max(_error(got[name], want[name]) for got, want in pairs) for name in expected[0]}


def _error(got: Any, want: Any) -> float:
    """The largest difference, as a share of the largest expected value."""
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or want.dtype.kind in "OUS":
        return 0.0 if np.array_equal(got, want) else np.inf
    got, want = got.astype(float), want.astype(float)
    is_finite = np.isfinite(want)
    gap = np.nan_to_num(abs(got[is_finite] - want[is_finite]), nan=np.inf, posinf=np.inf)
    return float(gap.max(initial=0) / (abs(want[is_finite]).max(initial=0) or 1))
