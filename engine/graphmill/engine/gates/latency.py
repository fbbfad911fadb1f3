"""The gates that hold a candidate to its goal: less CPU time, or fewer bytes at no more time."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import load_model, source_files
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.timing import Speedup, speedup
from graphmill.engine.runtime.values import Run

_BUDGET_S = 2.0
_SECOND_BUDGET_S = 8.0
_WIDEST_CLEAR_BOUND = 1.16
"""A bound that includes 1, and whose ends are further apart than this, says too little."""
_LEAST_LOWERING_GAIN = 1.01
_MOST_GROWTH = 1.01  # of a candidate that is only there to be faster


def judge_latency(trial: Trial) -> Judgement:
    """Accept a candidate that is measurably faster than its baseline and than the source.

    For the goal `size`, a smaller candidate need only be no slower than the source.
    """
    if not (inputs := {load.name: load.feeds for load in trial.samples.workloads}):
        return Judgement(passed=False, reason="no inputs were found to time the model on")
    run = trial.target.load(trial.candidate, "serving")
    must_gain = trial.settings.goal != "size" or trial.phase == "lower"
    rival = trial.baseline if must_gain else trial.source
    speedups = _compare(trial, rival, run, inputs)
    passed, finding = _weigh(speedups, must_gain)
    evidence = {
        **trial.target.machine(),
        "threads": trial.target.threads,
        "inputs": "real" if trial.samples.has_real_workloads else "generated",
        "over_baseline": _as_json(speedups),
    }
    if rival != trial.source:
        if not passed and not _is_likely_better(trial, speedups):
            reason = f"{finding} than the candidate before it: {_describe(speedups)}"
            return Judgement(passed=False, reason=reason, evidence=evidence)
        speedups = _compare(trial, trial.source, run, inputs)
        passed, finding = _weigh(speedups, trial.settings.goal != "size")
    return Judgement(
        passed=passed,
        reason=f"{finding}: {_describe(speedups)} the source's speed, "
        f"on {evidence['cpu']} with {' '.join(trial.target.runtime())}",
        evidence=evidence | {"over_source": _as_json(speedups)},
    )


def _weigh(speedups: Mapping[str, Speedup], must_gain: bool) -> tuple[bool, str]:
    """Whether these timings pass, and the finding in words."""
    if any(speedup.is_slower for speedup in speedups.values()):
        return False, "slower"
    if any(speedup.is_faster for speedup in speedups.values()):
        return True, "faster"
    return not must_gain, "not measurably faster" if must_gain else "not slower"


def _is_likely_better(trial: Trial, speedups: Mapping[str, Speedup]) -> bool:
    """Lowering costs no accuracy, so the best estimate may choose between it and its parent.

    The last workload is the one that counts most: for a decoder, a new token.
    """
    *_, main = speedups.values()
    is_slower = any(speedup.is_slower for speedup in speedups.values())
    return trial.phase == "lower" and main.ratio >= _LEAST_LOWERING_GAIN and not is_slower


def judge_size(trial: Trial) -> Judgement:
    """Accept a candidate that is smaller than what would be published without it."""
    source, baseline, size = map(_size_bytes, (trial.source, trial.baseline, trial.candidate))
    passed = size <= baseline * _MOST_GROWTH if trial.phase == "lower" else size < baseline
    return Judgement(
        passed=passed,
        reason=f"{'' if passed else 'no smaller: '}{size / source:.3f} of the source's bytes",
        evidence={"source_bytes": source, "baseline_bytes": baseline, "bytes": size},
    )


def _compare(trial: Trial, rival: Path, run: Run, inputs: Mapping[str, Any]) -> dict[str, Speedup]:
    run_rival = trial.target.load(rival, "serving")

    def compare(feeds: Any) -> Speedup:
        """On a busy machine the first try may say too little, and a longer one replaces it."""
        actions = partial(run_rival, feeds), partial(run, feeds)
        for budget_s in (_BUDGET_S, _SECOND_BUDGET_S):
            found = speedup(*trial.target.time_rounds(actions, budget_s=budget_s))
            if found.is_faster or found.is_slower or found.high <= _WIDEST_CLEAR_BOUND * found.low:
                break
        return found

    return {name: compare(feeds) for name, feeds in inputs.items()}


def _describe(speedups: Mapping[str, Speedup]) -> str:
    uses = {"sample": "", "prompt": " for a prompt", "token": " for a new token"}
    return " and ".join(
        f"{speedup}{uses.get(name, f' for a {name}')}" for name, speedup in speedups.items()
    )


def _as_json(speedups: Mapping[str, Speedup]) -> dict[str, Any]:
    return {name: asdict(speedup) for name, speedup in speedups.items()}


def _size_bytes(path: Path) -> int:
    return sum(file.size for file in source_files(load_model(path)))
