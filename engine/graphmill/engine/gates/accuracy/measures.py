"""Measures of how far one output has moved from the source's, none of which needs labels.

Each gives an error for one call. The mean error times the measure's `weight` is its loss, which the
gate holds to the budget. docs/accuracy.md gives the reasons for the weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Outputs = Mapping[str, Array]

CONFIDENCE = 0.95
TINY = 1e-30
HUGE = 1e9
"""What an infinity is read as, and a type's largest number, which masks use in its place."""
_MASKED_BELOW_TOP = 80.0
_BOX_WEIGHT = 10.0
_MOST_BOXES = 1000


@dataclass(frozen=True)
class Measure:
    output: str
    weight: float
    least_error: float = field(default=0.0, kw_only=True)
    """The error that these samples cannot rule out, because they hold too few answers."""
    name: ClassVar[str]
    unit: ClassVar[str] = ""
    is_smooth: ClassVar[bool] = True
    """Whether the error grows with the noise's power, so that the layers' errors add up."""
    has_stages: ClassVar[bool] = True
    """Whether the few calls in a late stage of a loop are enough to take the measure."""

    def error(self, expected: Outputs, actual: Outputs) -> float | Array:
        """The error on one call, which is infinite if the output's form has changed.

        An array has the errors of several parts, such as channels. The worst part counts.
        """
        old, new = expected[self.output], actual[self.output]
        if not has_same_form(old, new):
            return math.inf
        return self._error(finite(old), finite(new)) if old.size else 0.0

    def _error(self, old: Array, new: Array) -> float | Array:
        raise NotImplementedError

    def value(self, error: float) -> float:
        """A mean error in the measure's usual terms."""
        return 1 - error


def has_same_form(old: Array, new: Array) -> bool:
    """Whether two arrays have one shape, and the same infinities and NaNs."""
    if old.shape != new.shape or old.dtype.kind != "f":
        return old.shape == new.shape
    odd = ~(np.isfinite(old) & np.isfinite(new))
    return np.array_equal(old[odd], new[odd], equal_nan=True)


def finite(values: Array) -> Array:
    """Floats as finite numbers of at least single precision. Masked logits stay very low."""
    if values.dtype.kind != "f":
        return values
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    if np.abs(values).max(initial=0) < 1 / TINY:
        return values
    return np.where(np.abs(values) < 1 / TINY, values, np.where(values > 0, HUGE, -HUGE)).astype(
        values.dtype
    )


@dataclass(frozen=True)
class View:
    """Reads an output as a table, with a row for each answer and a column for each channel."""

    axis: int | None = -1
    """The axis of the channels, or None to read all numbers as one channel."""
    is_probability: bool = False
    """Whether the numbers are probabilities, which are read as logits."""
    is_binary: bool = False
    """Whether each number decides by itself between no and yes."""

    def rows(self, values: Array) -> Array:
        if self.axis is None:
            table = values.reshape(-1, 1)
        else:
            table = np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis])
        if not self.is_probability:
            return table
        logs = np.log(np.maximum(table, 1e-7))
        if self.is_binary:
            return np.asarray(logs - np.log(np.maximum(1 - table, 1e-7)))
        return np.asarray(logs - logs.mean(-1, keepdims=True))

    def answers(self, source: Array, *others: Array) -> list[Array]:
        """The rows of each array, without those in which the source repeats itself, as in padding.

        A binary decision becomes a row of two logits.
        """
        tables = [self.rows(values) for values in (source, *others)]
        if not (is_new := (tables[0][1:] != tables[0][:-1]).any(-1)).all():
            tables = [table[np.concatenate([[True], is_new])] for table in tables]
        if self.is_binary:
            return [table.reshape(-1, 1) * np.array([0, 1], table.dtype) for table in tables]
        return tables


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

    def _error(self, old: Array, new: Array) -> float | Array:
        (old, new), errors = self.view.answers(old, new), []
        for temperature in {1.0, self.temperature}:
            p, q = log_softmax(old / temperature), log_softmax(new / temperature)
            errors.append(self._average((np.exp(p) * (p - q)).sum(-1), old))
        return np.asarray(np.max(errors, axis=0).clip(0))

    def _average(self, errors: Array, logits: Array) -> Array:
        return np.asarray(errors.mean())

    def value(self, error: float) -> float:
        return error


@dataclass(frozen=True)
class RareDivergence(Divergence):
    """The divergence on the answers of rare classes, which the common ones would outweigh."""

    groups: Array
    """A column for each group of classes: 1 over the group's share in its classes' rows, else 0."""
    name = "divergence in rare classes"

    def _average(self, errors: Array, logits: Array) -> Array:
        return np.asarray(errors @ np.exp(log_softmax(logits)) @ self.groups / len(errors))


@dataclass(frozen=True)
class TopAgreement(Measure):
    """Agreement on the top answer. A change counts by how much the source preferred its own."""

    view: View
    name = "agreement"
    is_smooth = has_stages = False

    def _error(self, old: Array, new: Array) -> float:
        old, new = self.view.answers(old, new)
        chances = np.exp(log_softmax(old))
        chosen = np.take_along_axis(chances, new.argmax(-1)[:, None], -1)[:, 0]
        return float((chances.max(-1) - chosen).mean())


@dataclass(frozen=True)
class Equality(Measure):
    """Agreement of labels, indices and other outputs that are either equal or not."""

    share: float = 1.0
    """The share of the answers that are not background. Changes are counted against these."""
    name = "agreement"
    is_smooth = False

    def error(self, expected: Outputs, actual: Outputs) -> float:
        error = float(super().error(expected, actual))
        return error if math.isfinite(error) else 1.0

    def _error(self, old: Array, new: Array) -> float:
        return float(np.mean(old != new)) / self.share


def unit_rows(rows: Array) -> Array:
    return np.asarray(rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + TINY))


@dataclass(frozen=True)
class Cosine(Measure):
    """The cosine between vectors, less the source's mean, which would flatter every pair."""

    view: View
    mean: Array
    name = "cosine"

    def _error(self, old: Array, new: Array) -> float:
        a, b = map(unit_rows, self._centred(*self.view.answers(old, new)))
        return float(np.square(a - b).sum(-1).mean() / 2)

    def _centred(self, old: Array, new: Array) -> list[Array]:
        return [rows.astype(np.float64) - self.mean for rows in (old, new)]


@dataclass(frozen=True)
class LogitCosine(Cosine):
    """The cosine between logits, leaving out those that are masked."""

    def _centred(self, old: Array, new: Array) -> list[Array]:
        is_live = is_unmasked(old) & (old != new)  # a mask's filler stays as it is
        return [centre(rows - self.mean, is_live) for rows in (old, new)]


def is_unmasked(logits: Array) -> Array:
    return np.asarray(logits > logits.max(-1, keepdims=True) - _MASKED_BELOW_TOP)


def centre(table: Array, is_live: Array, axis: int = -1) -> Array:
    """The live entries less their mean along `axis`, and 0 for the others."""
    table = np.where(is_live, table, 0.0)
    counts = np.maximum(is_live.sum(axis, keepdims=True), 1)
    return np.asarray((table - table.sum(axis, keepdims=True) / counts) * is_live)


@dataclass(frozen=True)
class NeighbourShift(Measure):
    """How far embeddings move, as a share of the distance between neighbours.

    Where items form tight clusters, a cosine near 1 still reorders the items within a cluster.
    """

    squared_distance: float
    name = "shift among neighbours"

    @staticmethod
    def points(values: Array) -> Array:
        """Unit vectors. A sequence is pooled into its mean, as it is for a search."""
        if values.ndim > 2:
            values = np.array([View().answers(item)[0].mean(0) for item in values])
        return unit_rows(np.atleast_2d(values).astype(np.float64))

    def _error(self, old: Array, new: Array) -> float:
        shifts = np.square(self.points(new) - self.points(old)).sum(-1)
        return float(shifts.mean() / self.squared_distance)

    def value(self, error: float) -> float:
        return math.sqrt(error)


@dataclass(frozen=True)
class SignalToNoise(Measure):
    """The power of the change in each channel, against that of the channel's signal."""

    view: View
    power: Array
    name = "signal to noise"
    unit = " dB"

    def _error(self, old: Array, new: Array) -> float | Array:
        return float(self._by_channel(old, new).mean())

    def _by_channel(self, old: Array, new: Array) -> Array:
        noise = np.square(self.view.rows(new).astype(np.float64) - self.view.rows(old)).mean(0)
        # An axis may vary in a sample that had no part in choosing the measure.
        return np.asarray((noise if len(noise) == len(self.power) else noise.mean()) / self.power)

    def value(self, error: float) -> float:
        return -10 * math.log10(min(max(error, TINY), 1 / TINY))


@dataclass(frozen=True)
class WorstChannel(SignalToNoise):
    name = "signal to noise in the worst channel"

    def _error(self, old: Array, new: Array) -> Array:
        return self._by_channel(old, new)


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
    usual_weight: float = 1.0
    """The mean of `confidence_in`, so that samples without a box do not dilute a loss."""
    name = "overlap"

    def error(self, expected: Outputs, actual: Outputs) -> float:
        lost = 0.0
        for old, new in zip(self._images(expected), self._images(actual), strict=True):
            for (boxes, scores, labels), other in ((old, new), (new, old)):
                costs = np.square(1 - _intersection_over_union(boxes, other[0]))
                costs += np.square(scores[:, None] - other[1]) + (labels[:, None] != other[2])
                weights = np.square(scores)  # many doubtful boxes must not outweigh a sure one
                lost += weights @ np.minimum(_BOX_WEIGHT * costs.min(1, initial=1.0), 1)
        return lost / (2 * self.usual_weight) if math.isfinite(lost) else math.inf

    def confidence_in(self, outputs: Outputs) -> float:
        """The weights of one call's boxes, summed."""
        return float(sum(np.square(scores).sum() for _, scores, _ in self._images(outputs)))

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
