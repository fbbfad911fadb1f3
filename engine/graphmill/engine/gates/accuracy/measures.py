"""Measures of how far one output has moved from the source's, none of which needs labels.

Each gives an error for one sample. The mean error times the measure's `weight` is an estimate of
the share of a task's score that is lost. docs/accuracy.md gives the reasons for the weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Outputs = Mapping[str, Array]

TINY = 1e-30
_BOX_WEIGHT = 10.0
_MOST_BOXES = 1000


@dataclass(frozen=True)
class Measure:
    output: str
    weight: float
    name: ClassVar[str]
    unit: ClassVar[str] = ""
    is_smooth: ClassVar[bool] = True
    """Whether the error grows with the noise's power, so that the layers' errors add up."""

    def error(self, expected: Outputs, actual: Outputs) -> float:
        """The error on one sample, which is infinite if the output's form has changed."""
        old, new = expected[self.output], actual[self.output]
        if old.shape != new.shape:
            return math.inf
        if old.dtype.kind == "f" and not (np.isfinite(old).all() and np.isfinite(new).all()):
            odd = ~(np.isfinite(old) & np.isfinite(new))
            if not np.array_equal(old[odd], new[odd], equal_nan=True):
                return math.inf
        return self._error(finite(old), finite(new)) if old.size else 0.0

    def _error(self, old: Array, new: Array) -> float:
        raise NotImplementedError

    def value(self, error: float) -> float:
        """A mean error in the measure's usual terms."""
        return 1 - error


def finite(values: Array) -> Array:
    """Floats as finite numbers of at least single precision. Masked logits stay very low."""
    if values.dtype.kind != "f":
        return values
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=1e4, neginf=-1e4)


@dataclass(frozen=True)
class View:
    """Reads an output as a table, with a row for each answer and a column for each channel."""

    axis: int | None = -1
    """The axis of the channels, or None to read all numbers as one channel."""
    is_probability: bool = False
    is_logit: bool = False

    def rows(self, values: Array) -> Array:
        if self.axis is None:
            table = values.reshape(-1, 1)
        else:
            table = np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis])
        if self.is_probability:
            table = np.log(np.maximum(table, 1e-7))
        # Adding the same number to all the logits of a row changes nothing.
        return table - table.mean(-1, keepdims=True) if self.is_logit else table


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    total = np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)
    return np.asarray(shifted - np.log(total))


@dataclass(frozen=True)
class Divergence(Measure):
    """The Kullback-Leibler divergence of the candidate's probabilities from the source's.

    A confident source shows a change only on the rare samples near a decision. Softening its
    probabilities by `temperature` lets every sample show it, and the worse of the two counts.
    """

    view: View
    temperature: float
    name = "divergence"

    def _error(self, old: Array, new: Array) -> float:
        old, new, errors = self.view.rows(old), self.view.rows(new), [0.0]
        for temperature in {1.0, self.temperature}:
            p, q = log_softmax(old / temperature), log_softmax(new / temperature)
            errors.append(float((np.exp(p) * (p - q)).sum(-1).mean()))
        return max(errors)

    def value(self, error: float) -> float:
        return error


@dataclass(frozen=True)
class TopAgreement(Measure):
    """Agreement on the top answer. A change counts by how much the source preferred its own."""

    view: View
    name = "agreement"
    is_smooth = False

    def _error(self, old: Array, new: Array) -> float:
        chances = np.exp(log_softmax(self.view.rows(old)))
        chosen = np.take_along_axis(chances, self.view.rows(new).argmax(-1)[:, None], -1)[:, 0]
        return float((chances.max(-1) - chosen).mean())


@dataclass(frozen=True)
class Equality(Measure):
    """Agreement of labels, indices and other outputs that are either equal or not."""

    name = "agreement"
    is_smooth = False

    def error(self, expected: Outputs, actual: Outputs) -> float:
        return min(super().error(expected, actual), 1.0)

    def _error(self, old: Array, new: Array) -> float:
        return float(np.mean(old != new))


@dataclass(frozen=True)
class Cosine(Measure):
    """The cosine between vectors, less the source's mean, which would flatter every pair."""

    view: View
    mean: Array
    name = "cosine"

    def _error(self, old: Array, new: Array) -> float:
        a, b = (self.view.rows(values).astype(np.float64) - self.mean for values in (old, new))
        a, b = (v / (np.linalg.norm(v, axis=-1, keepdims=True) + TINY) for v in (a, b))
        return float(np.square(a - b).sum(-1).mean() / 2)


@dataclass(frozen=True)
class SignalToNoise(Measure):
    """The power of the change in each channel, against how much the source varies there."""

    view: View
    variance: Array
    name = "signal to noise"
    unit = " dB"

    def _error(self, old: Array, new: Array) -> float:
        change = self.view.rows(new).astype(np.float64) - self.view.rows(old)
        return float((np.square(change).mean(0) / self.variance).mean())

    def value(self, error: float) -> float:
        return -10 * math.log10(min(max(error, TINY), 1 / TINY))


@dataclass(frozen=True)
class Overlap(Measure):
    """Intersection over union of each box with its best match, weighted by its confidence.

    Boxes may come in any order and number. A match must have the same label and a similar score.
    """

    is_centred: bool
    """Whether a box is a centre and a size, not two corners."""
    scores: str | None = None
    labels: str | None = None
    logits: str | None = None
    name = "overlap"

    def error(self, expected: Outputs, actual: Outputs) -> float:
        lost = total = 0.0
        for old, new in zip(self._images(expected), self._images(actual), strict=True):
            for (boxes, scores, labels), other in ((old, new), (new, old)):
                costs = np.square(1 - _intersection_over_union(boxes, other[0]))
                costs += np.square(scores[:, None] - other[1]) + (labels[:, None] != other[2])
                weights = np.square(scores)  # many doubtful boxes must not outweigh a sure one
                lost += weights @ np.minimum(_BOX_WEIGHT * costs.min(1, initial=1.0), 1)
                total += weights.sum()
        return lost / max(total, 1.0) if math.isfinite(lost) else math.inf

    def value(self, error: float) -> float:
        return 1 - math.sqrt(min(error / _BOX_WEIGHT, 1))

    def _images(self, outputs: Outputs) -> list[tuple[Array, Array, Array]]:
        """For each image, the corners, scores and labels of its most confident boxes."""
        boxes = outputs[self.output].astype(np.float64)
        shape = (math.prod(boxes.shape[:-2]), boxes.shape[-2])
        if self.is_centred:
            centre, size = boxes[..., :2], boxes[..., 2:]
            boxes = np.concatenate([centre - size / 2, centre + size / 2], -1)
        scores, labels = np.ones(shape), np.zeros(shape)
        if self.scores:
            scores = np.abs(outputs[self.scores].reshape(shape))
        elif self.logits:
            scores = _confidence(finite(outputs[self.logits])).reshape(shape)
        if self.labels:
            labels = outputs[self.labels].reshape(shape)
        images = zip(boxes.reshape(*shape, 4), scores, labels, strict=True)
        best = np.argsort(-scores, kind="stable")[:, :_MOST_BOXES]
        return [(b[i], s[i], c[i]) for (b, s, c), i in zip(images, best, strict=True)]


def _confidence(logits: Array) -> Array:
    """The chance of the likeliest class, other than a first or last one that wins most boxes."""
    winners, last = logits.argmax(-1), logits.shape[-1] - 1
    for background in (last, 0) if last else ():
        if np.mean(winners == background) > 0.5:
            return np.asarray(np.delete(np.exp(log_softmax(logits)), background, -1).max(-1))
    return np.asarray((1 + np.tanh(logits.max(-1) / 2)) / 2)


def _intersection_over_union(first: Array, second: Array) -> Array:
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    return np.where((a == b).all(-1), 1.0, shared / np.maximum(union, TINY))
