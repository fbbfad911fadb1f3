"""The gates that hold a candidate to its goal: less CPU time, or fewer bytes at no more time."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import load_model, source_files
from graphmill.engine.passes.remembered import Remembered, architecture_key
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import SESSION_NOISE, Speedup, mixed, speedup
from graphmill.engine.samples.workloads import Workload

MIX = "mix"
"""Stands beside the workloads' names for an average call of the whole traffic."""
BUDGET_S = 1.5
"""CPU time for a typical workload, unless the fewest rounds take longer. Others get half."""
_LONGER_TRY = 4
_WIDEST_CLEAR_BOUND = 1.16
"""A bound that includes 1, and whose ends are further apart than this, says too little."""
_WIDEST_SHORT_BOUND = 1.35  # of a short try, since the report quotes it
_LEAST_FREE_GAIN = 1.03
"""Lowering costs no accuracy, so the best estimate decides, over its parent and over the source.

The pass measures gains that are too small to show between two sessions, so here it must not lose.
"""
_MOST_GROWTH = 1.01  # of a candidate that is only there to be faster


def judge_latency(trial: Trial) -> Judgement:
    """Accept a candidate that serves the traffic faster than its baseline and than the source.

    No workload may be slower than in the source, however rare it is. For the goal `size`, a smaller
    candidate need not be faster.
    """
    target, loads = trial.target, trial.samples.workloads
    if not loads:
        return Judgement(passed=False, reason="no inputs were found to time the model on")
    for_size = trial.settings.goal == "size"
    evidence: dict[str, Any] = {
        **target.machine(),
        "threads": target.threads,
        "inputs": "real" if trial.samples.has_real_workloads else "generated",
    }
    is_free = trial.phase == "lower" and not trial.has_lossy_parent
    has_to_improve = trial.phase == "lower" or not for_size
    if has_to_improve and trial.baseline != trial.source:
        if reason := _loss_to_baseline(trial, evidence):
            return Judgement(passed=False, reason=reason, evidence=evidence)
        has_to_improve = is_free or not for_size
    found = time_traffic(target, trial.source, trial.candidate, loads)
    evidence["over_source"], mix = _as_json(found), found[MIX]
    evidence.setdefault("over_baseline", evidence["over_source"])
    slower = [load.name for load in loads if found[load.name].is_slower]
    has_improved = mix.is_faster or (is_free and mix.ratio >= _LEAST_FREE_GAIN)
    passed = not slower and (has_improved or not has_to_improve)
    finding = "not slower" if passed and not mix.is_faster else _finding(mix)
    if slower and not mix.is_slower:
        finding = f"slower for a {slower[0]}"
    return Judgement(
        passed=passed,
        reason=f"{finding}: {mix} the source's speed{_by_workload(found)}, "
        f"on {evidence['cpu']} with {' '.join(target.runtime())}",
        evidence=evidence,
    )


def _loss_to_baseline(trial: Trial, evidence: dict[str, Any]) -> str:
    """Why the candidate is no better than its baseline, or nothing. It adds to `evidence`.

    A win holds for later models of the architecture. Each is still timed against its own source.
    """
    loads = [load for load in trial.samples.workloads if load.weight]
    pair = (load_model(path) for path in (trial.baseline, trial.candidate))
    key = trial.phase, [architecture_key(model, loads) for model in pair]
    remembered = Remembered(dict[str, Speedup], trial.target, key)
    earlier = remembered.recall()
    found = earlier or time_traffic(trial.target, trial.baseline, trial.candidate, loads)
    evidence |= {"over_baseline": _as_json(found), "is_over_baseline_remembered": bool(earlier)}
    mix = found[MIX]
    if not (_is_even(mix) if trial.phase == "lower" else mix.is_faster):
        return f"{_finding(mix)} than the candidate before it: {mix}{_by_workload(found)}"
    if not earlier:
        remembered.keep(found)
    return ""


def gain_of_lossy(judgements: Sequence[Judgement]) -> float:
    """How many times faster than its baseline the last lossy candidate was."""
    timed = [each for each in judgements if (each.gate, each.phase) == ("latency", "lossy")]
    return float(timed[-1].evidence["over_baseline"][MIX]["ratio"])


def refuse_unless_faster_than_exact(trial: Trial, exact: Path) -> Judgement | None:
    """Refuse a lossy candidate after all, unless it is measurably faster than the model `exact`."""
    loads = [load for load in trial.samples.workloads if load.weight]
    found = time_traffic(trial.target, exact, trial.candidate, loads)
    if (mix := found[MIX]).is_faster:
        return None
    return Judgement(
        gate="latency",
        phase="lossy",
        passed=False,
        reason=f"{_finding(mix)} than a result without loss: {mix}{_by_workload(found)}",
        evidence={"over_exact": _as_json(found)},
    )


def is_loss_needless(judgements: Sequence[Judgement]) -> bool:
    """Whether a lossy candidate was dropped only because an exact one is as fast."""
    return any("over_exact" in each.evidence for each in judgements)


def time_traffic(
    target: Target, rival: Path, model: Path, loads: Sequence[Workload]
) -> dict[str, Speedup]:
    """How much faster `model` is than `rival` on each workload, by name, and on their `MIX`.

    One session can be 10% slower than the next. So a loss is timed again in new sessions, and
    stands unless two more tries are both without it.
    """
    time = partial(_time_new_sessions, target, rival, model)
    found = time(loads)
    second = time([load for load in loads if not _is_even(found[load.name])])
    third = time([load for load in loads if load.name in second and _is_even(second[load.name])])
    for name, last in third.items():
        found[name] = sorted([found[name], second[name], last], key=attrgetter("ratio"))[1]
    return {MIX: mixed([(found[load.name], load.weight) for load in loads]), **found}


def _is_even(found: Speedup) -> bool:
    """Whether the best estimate shows no loss beyond what two sessions of one model differ by."""
    return found.ratio >= 1 / (1 + SESSION_NOISE)


def _time_new_sessions(
    target: Target, rival: Path, model: Path, loads: Sequence[Workload]
) -> dict[str, Speedup]:
    if not loads:
        return {}
    run, run_rival = (target.load(path, "serving") for path in (model, rival))

    def compare(load: Workload) -> Speedup:
        """A short try can only show a clear gain. A longer one replaces one that is blurred."""
        actions = partial(run_rival, load.feeds), partial(run, load.feeds)
        usual_s = BUDGET_S if load.size == "typical" else BUDGET_S / 2
        for budget_s in (usual_s / _LONGER_TRY, usual_s, usual_s * _LONGER_TRY):
            found = speedup(*target.time_rounds(actions, budget_s=budget_s))
            is_narrow = found.high <= _WIDEST_CLEAR_BOUND * found.low
            if not load.weight and found.ratio >= 1:  # it only must not be slower
                break
            if budget_s < usual_s:
                if found.is_faster and found.high <= _WIDEST_SHORT_BOUND * found.low:
                    break
            elif found.is_faster or found.is_slower or is_narrow:
                break
        return found

    return {load.name: compare(load) for load in loads}


def _finding(found: Speedup) -> str:
    return "faster" if found.is_faster else "slower" if found.is_slower else "not measurably faster"


def _by_workload(found: Mapping[str, Speedup]) -> str:
    parts = [f"{one.ratio:.2f}x for a {name}" for name, one in found.items() if name != MIX]
    return f", with {', '.join(parts)}" if len(parts) > 1 else ""


def _as_json(found: Mapping[str, Speedup]) -> dict[str, Any]:
    return {name: asdict(one) for name, one in found.items()}


def judge_size(trial: Trial) -> Judgement:
    """Accept a candidate that is smaller than what would be published without it."""
    source, baseline, size = map(_size_bytes, (trial.source, trial.baseline, trial.candidate))
    passed = size <= baseline * _MOST_GROWTH if trial.phase == "lower" else size < baseline
    return Judgement(
        passed=passed,
        reason=f"{'' if passed else 'no smaller: '}{size / source:.3f} of the source's bytes",
        evidence={"source_bytes": source, "baseline_bytes": baseline, "bytes": size},
    )


def _size_bytes(path: Path) -> int:
    return sum(file.size for file in source_files(load_model(path)))
