"""Judge a lossy candidate against the source, on samples that took no part in making it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.engine.gates.accuracy.answers import AccuracyFindings, Answers, as_arrays
from graphmill.engine.gates.accuracy.findings import Finding
from graphmill.engine.gates.accuracy.labels import RESAMPLES
from graphmill.engine.gates.accuracy.measures import CONFIDENCE, TINY, Outputs
from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import load_model
from graphmill.engine.model.noise import with_fixed_noise
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.values import Run

EVIDENCE_VERSION = 2
"""The evidence of 0.2.0's gate has no version."""
BUDGET_S = 60.0
_MOST_FINDINGS = 20

Score = Callable[[Sequence[Outputs], Sequence[Mapping[str, Any]]], float]
"""Takes a model's outputs on some samples, and those samples' arrays with their labels."""


def judge_accuracy(trial: Trial) -> Judgement:
    """Accept a candidate that is within `max_loss` by every measure of every output."""
    return _judge(trial, lambda answers, run: answers.examine(run, trial.settings.max_loss))


def labelled_gate(score: Score) -> Callable[[Trial], Judgement]:
    """Make a gate that holds a labelled metric, of which more is better, to `max_loss`."""

    def gate(trial: Trial) -> Judgement:
        return _judge(trial, lambda answers, run: _compare_by(score, trial, answers, run))

    gate.__doc__ = score.__doc__
    return gate


def _compare_by(score: Score, trial: Trial, answers: Answers, run: Run) -> AccuracyFindings:
    indices, samples = range(len(answers)), trial.samples.held_out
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
    draws = np.random.default_rng(0).integers(0, len(answers), (RESAMPLES, len(answers)))
    shares, value = [share_kept(draw) for draw in draws], share_kept(indices)
    bound = min(float(np.quantile(shares, 1 - CONFIDENCE, method="lower")), value)
    name, limit = f"share of {score.__name__} kept", 1 - trial.settings.max_loss
    return AccuracyFindings(
        [Finding("", name, "", value, bound, limit, max(1 - bound, 0.0))], [], []
    )


def _judge(trial: Trial, compare: Callable[[Answers, Run], AccuracyFindings]) -> Judgement:
    def load(model: Path) -> Run:
        return trial.target.load(with_fixed_noise(model))

    if shortage := trial.samples.shortage:
        return Judgement(passed=False, reason=shortage)
    if "accuracy" not in trial.memo:  # the source is closed again before the candidate is opened
        trial.memo["accuracy"] = Answers(
            load_model(trial.exact),
            load(trial.source),
            trial.samples.held_out,
            BUDGET_S,
            trial.settings,
        )
    answers = trial.memo["accuracy"]
    return judgement_of(
        compare(answers, load(trial.candidate)), len(answers), trial.settings.max_loss
    )


def judgement_of(found: AccuracyFindings, samples: int, budget: float) -> Judgement:
    worst, tokens = found.findings[0], found.same_tokens
    passed = worst.loss <= budget
    labelled = next((f for f in found.findings if f.source_value is not None), None)
    agreement = sum(tokens) / len(tokens) if tokens else None
    parts = [
        f"{worst} on {samples} samples: {'within' if passed else 'over'} "
        f"the budget of {100 * budget:g}%",
        str(labelled) if labelled and labelled is not worst else None,
        f"the next token is the same {sum(tokens)} times in {len(tokens)}" if tokens else None,
        *found.notes,
    ]
    return Judgement(
        passed=passed,
        reason="; ".join(filter(None, parts)),
        evidence={
            "version": EVIDENCE_VERSION,
            "loss": min(worst.loss, 1.0),
            "budget": budget,
            "samples": samples,
            "confidence": CONFIDENCE,
            "metric": labelled and labelled.measure,
            "score_lost": labelled and min(labelled.loss, 1.0),
            "next_token_agreement": agreement,
            "notes": found.notes,
            "measures": [_as_json(finding) for finding in found.findings[:_MOST_FINDINGS]],
        },
    )


def _as_json(finding: Finding) -> dict[str, Any]:
    """JSON has no infinity."""
    fields = asdict(finding).items()
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields}
