"""Judge a lossy candidate against the source, on samples that took no part in making it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from graphmill.engine.gates.accuracy.answers import CONFIDENCE, Answers, Finding, as_arrays
from graphmill.engine.gates.accuracy.measures import TINY, Outputs
from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import load_model
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.values import Run
from graphmill.engine.samples.rehearsal import Samples

_BUDGET_S = 60.0
_RESAMPLES = 200
_MOST_FINDINGS = 20

Score = Callable[[Sequence[Outputs], Sequence[Mapping[str, Any]]], float]
"""Takes a model's outputs on some samples, and those samples' arrays with their labels."""


def judge_accuracy(trial: Trial) -> Judgement:
    """Accept a candidate that loses no more than `max_loss` by any measure of any output."""
    return _judge(trial, lambda answers, _, run, budget: answers.compare(run, budget))


def labelled_gate(score: Score) -> Callable[[Trial], Judgement]:
    """Make a gate that holds a labelled metric, of which more is better, to `max_loss`."""

    def compare(answers: Answers, samples: Samples, run: Run, budget: float) -> list[Finding]:
        indices = range(len(answers))
        labelled = [samples.arrays(index) for index in indices]
        before = [answers.outputs(index) for index in indices]
        after = [as_arrays(run(samples[index])) for index in indices]

        def share_kept(drawn: Iterable[int]) -> float:
            rows = [(labelled[index], before[index], after[index]) for index in drawn]
            arrays, old_outputs, new_outputs = zip(*rows, strict=True)
            old, new = float(score(old_outputs, arrays)), float(score(new_outputs, arrays))
            share = 1 + (new - old) / (abs(old) or TINY)
            return share if math.isfinite(share) else 0.0

        # A metric need not be a mean over samples, so the allowance comes from resampling them.
        draws = np.random.default_rng(0).integers(0, len(answers), (_RESAMPLES, len(answers)))
        shares, value = [share_kept(draw) for draw in draws], share_kept(indices)
        bound = min(float(np.quantile(shares, 1 - CONFIDENCE, method="lower")), value)
        name, limit = f"share of {score.__name__} kept", 1 - budget
        return [Finding("", name, "", value, bound, limit, max(1 - bound, 0.0))]

    def gate(trial: Trial) -> Judgement:
        return _judge(trial, compare)

    gate.__doc__ = score.__doc__
    return gate


def _judge(
    trial: Trial, compare: Callable[[Answers, Samples, Run, float], list[Finding]]
) -> Judgement:
    model, budget = load_model(trial.exact), trial.settings.max_loss
    dataset = trial.samples
    if dataset.shortage:
        return Judgement(passed=False, reason=dataset.shortage)
    if "accuracy" not in trial.memo:
        run = trial.target.load(trial.source)
        trial.memo["accuracy"] = Answers(model, run, dataset.held_out, _BUDGET_S)
        del run  # so that one model at a time is in memory
    answers = trial.memo["accuracy"]
    run = trial.target.load(trial.candidate)
    findings = compare(answers, dataset.held_out, run, budget)
    worst = findings[0]
    passed = worst.loss <= budget
    return Judgement(
        passed=passed,
        reason=f"{worst} on {len(answers)} held-out samples: "
        f"{'within' if passed else 'over'} the budget of {100 * budget:g}%",
        evidence={
            "loss": min(worst.loss, 1.0),
            "budget": budget,
            "samples": len(answers),
            "confidence": CONFIDENCE,
            "measures": [_as_json(finding) for finding in findings[:_MOST_FINDINGS]],
        },
    )


def _as_json(finding: Finding) -> dict[str, Any]:
    """JSON has no infinity."""
    fields = asdict(finding).items()
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields}
