"""The built-in metrics, which score an output against labels.

A sample is first reduced to a tally, so that a metric is cheap to take again for many resamplings.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill.engine.gates.accuracy.measures import TINY, Array, View, log_softmax

_MOST_EXACT_SCORES = 4096


class Tally(NamedTuple):
    """Pairs of an answer and its label, and how often each occurs."""

    answers: Array
    labels: Array
    counts: Array


@dataclass(frozen=True)
class Scorer:
    title: str
    tally: Callable[[Array, Array, View | None], Tally]
    """Takes an output, its labels, and how to read it as logits unless it is the answer itself."""
    score: Callable[[Tally], float]
    """Takes a tally in descending order of its answers."""
    guess: Callable[[Array], float]
    """The score on these labels of a model that knows nothing."""
    best: float = 1.0
    is_error: bool = False
    """Whether less is better. Such a metric changes smoothly, where the others count flips."""
    counts_background: bool = False


def as_classes(values: Array) -> Array:
    """Class numbers in a row. Names of classes become numbers above 1."""
    if values.dtype.kind in "OUS":
        return np.array([zlib.crc32(str(name).encode()) + 2 for name in values.astype(str).flat])
    return np.rint(values).astype(np.int64).ravel()


def _logits(output: Array, view: View) -> Array:
    rows = view.rows(output)
    return rows.reshape(-1, 1) * np.array([0, 1], rows.dtype) if view.is_binary else rows


def _count(answers: Array, labels: Array) -> Tally:
    """A negative label, such as -100, marks a position that is not scored."""
    pairs, counts = np.unique((answers + 1j * labels)[labels >= 0], return_counts=True)
    return Tally(pairs.real, pairs.imag, counts)


def _decisions(output: Array, labels: Array, view: View | None) -> Tally:
    answers = _logits(output, view).argmax(-1) if view else as_classes(output)
    return _count(answers, as_classes(labels))


def _ranking(output: Array, labels: Array, view: View | None) -> Tally:
    """Each score, and whether it is that of a positive. Several classes are pooled."""
    scores, classes = output.ravel(), as_classes(labels)
    if view and not view.is_binary:
        logs = log_softmax(view.rows(output))[classes >= 0]
        classes = classes[classes >= 0]
        if logs.shape[1] == 2:
            scores = logs[:, 1] - logs[:, 0]
        else:
            scores, classes = logs.ravel(), np.equal.outer(classes, range(logs.shape[1])).ravel()
    elif view and view.is_probability:
        scores = view.rows(output).ravel()
    if len(scores) > _MOST_EXACT_SCORES:  # three digits keep the tally of a picture small
        mantissas, exponents = np.frexp(scores)
        scores = np.ldexp(np.rint(mantissas * 1024) / 1024, exponents)
    return _count(scores.astype(np.float64), np.minimum(classes, 1))


def _mean_of(errors: Array) -> Tally:
    return Tally(
        np.array([errors.mean() if errors.size else 0]), np.zeros(1), np.array([errors.size])
    )


def _squared_errors(output: Array, labels: Array, _: View | None) -> Tally:
    errors = output.ravel().astype(np.float64) - labels.ravel()
    return _mean_of(np.square(errors[np.isfinite(labels.ravel())]))


def _surprises(output: Array, labels: Array, view: View | None) -> Tally:
    assert view
    (scored,) = np.nonzero((classes := as_classes(labels)) >= 0)
    return _mean_of(-log_softmax(_logits(output, view))[scored, classes[scored]])


def _mean(values: Array, tally: Tally) -> float:
    return float(values @ tally.counts / max(tally.counts.sum(), 1))


def _f1(tally: Tally, skips_first: bool = False) -> float:
    """The mean over the classes that are labelled. Of 0 and 1, only 1 counts."""
    classes, places = np.unique([tally.answers, tally.labels], return_inverse=True)
    answered, labelled = (np.bincount(p, tally.counts, len(classes)) for p in places.reshape(2, -1))
    is_hit = tally.answers == tally.labels
    hits = np.bincount(places.reshape(2, -1)[0], tally.counts * is_hit, len(classes))
    is_scored = (labelled > 0) & (classes > (0 if skips_first or tally.labels.max() <= 1 else -1))
    scores = 2 * hits[is_scored] / (answered + labelled)[is_scored]
    return float(scores.mean()) if len(scores) else 0.0


def _average_precision(tally: Tally) -> float:
    ends = np.append(np.diff(tally.answers) != 0, True)  # equal scores count together
    found, flagged = (np.cumsum(n)[ends] for n in (tally.counts * tally.labels, tally.counts))
    return float(np.diff(found, prepend=0) @ (found / (flagged + TINY)) / max(found[-1], 1))


def _shares(labels: Array) -> Array:
    classes = as_classes(labels)
    counts = np.unique(classes[classes >= 0], return_counts=True)[1]
    return np.asarray(counts / counts.sum()) if len(counts) else np.ones(1)


def _prevalence(labels: Array) -> float:
    return float(np.mean(shares[1:])) if len(shares := _shares(labels)) > 1 else 1.0


SCORERS = {
    "accuracy": Scorer(
        "accuracy",
        _decisions,
        lambda tally: _mean(tally.answers == tally.labels, tally),
        lambda labels: float(_shares(labels).max()),
        counts_background=True,
    ),
    "f1": Scorer("F1", _decisions, _f1, _prevalence),
    "dice": Scorer("Dice", _decisions, lambda tally: _f1(tally, skips_first=True), _prevalence),
    "average-precision": Scorer("average precision", _ranking, _average_precision, _prevalence),
    "rmse": Scorer(
        "RMSE",
        _squared_errors,
        lambda tally: math.sqrt(_mean(tally.answers, tally)),
        lambda labels: float(np.nanstd(labels)),
        best=0.0,
        is_error=True,
    ),
    "perplexity": Scorer(
        "perplexity",
        _surprises,
        lambda tally: math.exp(min(_mean(tally.answers, tally), 700)),
        lambda labels: float(labels.max() + 1),
        is_error=True,
    ),
}
