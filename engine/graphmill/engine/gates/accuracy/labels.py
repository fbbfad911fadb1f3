"""Judge one output by a metric and the samples' labels, in place of the estimated limits."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.gates.accuracy.findings import Finding
from graphmill.engine.gates.accuracy.measures import (
    CONFIDENCE,
    TINY,
    Array,
    Divergence,
    Measure,
    Outputs,
    SignalToNoise,
    View,
    finite,
    has_same_form,
)
from graphmill.engine.gates.accuracy.metrics import SCORERS, Tally, as_classes
from graphmill.engine.gates.accuracy.power import thinned
from graphmill.engine.gates.accuracy.selection import class_totals, rare_divergence
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.samples.rehearsal import Samples
from graphmill.engine.settings import Metric

RESAMPLES = 200
_FEWEST_SAMPLES = 12
_LEAST_SKILL = 0.1  # of the way from a guess to a perfect score
_DECISION_WEIGHT = 0.4  # the share of the decisions that a unit of divergence costs


class LabelledOutput:
    """An output with its labels and the source's score.

    `growth` is how many times as many samples the gate has, if these are only there to steer.
    """

    def __init__(
        self,
        metric: Metric,
        outputs: Sequence[Outputs],
        samples: Samples,
        measures: Sequence[Measure],
        max_loss: float,
        growth: float = 1.0,
    ) -> None:
        self._metric, self._scorer, self._max_loss = metric, SCORERS[metric.name], max_loss
        self._samples = samples
        labelled = [i for i in range(len(outputs)) if self._raw_labels(i) is not None]
        if not labelled:
            others = ", ".join(samples.requests[0].load()[1]) or "only inputs"
            raise ConfigError(
                f"metric {metric.name}: no sample has an array called {metric.label or 'label'!r} "
                f"(they hold {others}); save the labels beside the inputs, or give label=NAME"
            )
        self.output = self._choose_output(outputs[labelled[0]], labelled[0])
        arrays = {index: finite(outputs[index][self.output]) for index in labelled}
        own = [measure for measure in measures if measure.output == self.output]
        self._softmax = next((m for m in own if isinstance(m, Divergence)), None)
        self._view = self._choose_view([*arrays.values()], labelled[0])
        self._before = {i: self._tally(i, array) for i, array in arrays.items()}
        self._score = self._scorer.score(_merge([*self._before.values()])[0])
        labels = [self._labels(index, array) for index, array in arrays.items()]
        counts = self._count_answers(labels)
        self._answers = growth * sum(counts)
        self.shortage = self._shortage(growth * np.count_nonzero(counts), labels)
        """Why the labels cannot replace the estimated limits."""
        self.proxies = [] if self.shortage else self._proxies([*arrays.values()])
        """Smooth measures whose loss is the metric's expected loss."""

    def has_proxy(self, measure: Measure) -> bool:
        return any(measure is proxy for proxy in self.proxies)

    def tally(self, index: int, expected: Outputs, actual: Outputs) -> Tally | None:
        """Another model's tally on a sample, unless it has no label or the output is malformed."""
        old, new = expected[self.output], actual[self.output]
        is_scored = index in self._before and has_same_form(old, new)
        return self._tally(index, finite(new)) if is_scored else None

    def judge(self, tallies: Mapping[int, Tally | None]) -> tuple[Finding, bool]:
        """The finding on another model's tallies, and whether it is clear enough to decide.

        A metric need not be a mean over samples, so its bound comes from resampling them.
        """
        after = [tally for index in self._before if (tally := tallies[index])]
        loss = bound = math.inf
        if len(after) == len(self._before):
            merged, count = (_merge([*self._before.values()]), _merge(after)), len(after)
            draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES)
            loss, *losses = (self._loss(merged, times) for times in (np.ones(count), *draws))
            bound = max(loss, float(np.quantile(losses, CONFIDENCE, method="higher")), self._unseen)
        sign = 1 if self._scorer.is_error else -1
        values = (self._score * (1 + sign * share) for share in (loss, bound, self._max_loss))
        value, at_worst, limit = values
        finding = Finding(
            self.output, self._scorer.title, "", value, at_worst, limit, bound, self._score
        )
        return finding, bound <= self._max_loss or loss > self._max_loss

    def steering_loss(self, expected: float, unlabelled: float) -> float:
        """The loss by the easier of the two ways through the gate: labels, or estimated limits.

        A mean loss m on n answers is measured to within about sqrt(2 m / n), and the gate's bound
        must have room for that.
        """
        spread = NormalDist().inv_cdf(CONFIDENCE) * math.sqrt(2 / self._answers)
        provable = ((math.sqrt(spread**2 + 4 * self._max_loss) - spread) / 2) ** 2
        return min(expected * self._max_loss / provable, max(expected, unlabelled))

    @property
    def _unseen(self) -> float:
        """The share of answers that may flip though none of these did: the rule of three."""
        return 0.0 if self._scorer.is_error else -math.log(1 - CONFIDENCE) / max(self._answers, 1)

    def _loss(self, merged: Sequence[tuple[Tally, Array]], times: Array) -> float:
        """The share of the score that is lost if each sample counts so many `times`."""
        old, new = (
            self._scorer.score(tally._replace(counts=tally.counts * times[owners]))
            for tally, owners in merged
        )
        return (new - old if self._scorer.is_error else old - new) / (old or TINY)

    def _raw_labels(self, index: int) -> Array | None:
        feeds, others = self._samples.requests[index].load()
        if self._metric.label:
            return {**others, **feeds}.get(self._metric.label)
        names = [name for name in others if not name.startswith("graphmill.")]
        names = [name for name in names if name in ("label", "labels") or len(names) == 1]
        if names:
            return np.asarray(others[names[0]])
        return feeds.get("input_ids") if self._metric.name == "perplexity" else None

    def _labels(self, index: int, output: Array) -> Array:
        """One label for each answer."""
        labels, view = self._raw_labels(index), self._view
        assert labels is not None
        if not self._fits(output, labels, view):
            raise ConfigError(
                f"metric {self._metric.name}: the labels in "
                f"{self._samples.requests[index].path.name}, {labels.dtype}{list(labels.shape)}, "
                f"do not fit the output {self.output!r}, {output.dtype}{list(output.shape)}"
            )
        if view and not view.is_binary and labels.size == output.size:  # one-hot
            return np.asarray(View(view.axis).rows(labels.reshape(output.shape)).argmax(-1))
        if self._metric.name == "perplexity" and _is_an_input(labels, self._samples[index]):
            # The label of a position is then the token that follows it.
            return np.concatenate([labels[..., 1:], np.full_like(labels[..., :1], -1)], -1)
        return labels

    def _tally(self, index: int, output: Array) -> Tally:
        return self._scorer.tally(output, self._labels(index, output), self._view)

    def _fits(self, output: Array, labels: Array, view: View | None) -> bool:
        if (labels.dtype.kind in "OUS") != (output.dtype.kind in "OUS"):
            return False
        if self._metric.name != "rmse" and labels.dtype.kind == "f" and (labels % 1 != 0).any():
            return False
        if not view or view.is_binary:
            is_alike = labels.squeeze().shape == output.squeeze().shape
            is_ranked = self._metric.name == "average-precision"
            return is_alike and (not view or is_ranked or labels.max(initial=0) <= 1)
        assert view.axis is not None
        rest = np.take(output, 0, view.axis).squeeze().shape
        is_alike = labels.squeeze().shape in (rest, output.squeeze().shape)
        return is_alike and labels.max(initial=0) < output.shape[view.axis]

    def _choose_output(self, outputs: Outputs, index: int) -> str:
        """The one that is named, or else the first whose size suits the labels."""
        if (name := self._metric.output) and name not in outputs:
            raise ConfigError(
                f"metric {self._metric.name}: {unknown_name('output', name, outputs)}"
            )
        size = np.asarray(self._raw_labels(index)).size
        widths = {n: () if self._metric.name == "rmse" else v.shape[1:] for n, v in outputs.items()}
        fitting = (n for n, v in outputs.items() if v.size / max(size, 1) in (1, *widths[n]))
        return name or next(fitting, next(iter(outputs)))

    def _choose_view(self, arrays: Sequence[Array], index: int) -> View | None:
        """How to read the output as logits, unless its numbers are the answers themselves."""
        first, labels = arrays[0], self._raw_labels(index)
        assert labels is not None
        if self._metric.name == "perplexity" and first.dtype.kind != "f":
            raise ConfigError(f"metric perplexity: the output {self.output!r} holds no logits")
        if self._metric.name == "rmse" or first.dtype.kind != "f":
            return None
        is_probability = all(a.min(initial=0) >= 0 and a.max(initial=0) <= 1 for a in arrays)
        if labels.size != first.size:
            axes = [1, -1] if first.ndim > 3 else [-1, 1] if first.ndim > 1 else [-1]
            views = [View(axis, is_probability) for axis in axes]
            return next((view for view in views if self._fits(first, labels, view)), views[0])
        if self._softmax and not self._softmax.view.is_binary and self._is_one_hot(arrays):
            return self._softmax.view
        return View(None, is_probability, is_binary=True)

    def _is_one_hot(self, arrays: Sequence[Array]) -> bool:
        assert self._softmax
        found = (self._raw_labels(index) for index in range(len(arrays)))
        view = View(self._softmax.view.axis if arrays[0].ndim > 3 else -1)
        return all((view.rows(labels).sum(-1) == 1).all() for labels in found if labels is not None)

    def _count_answers(self, labels: Sequence[Array]) -> list[int]:
        """For each sample, how many of its labels bear on the score."""
        if self._scorer.is_error or self._scorer.counts_background:
            return [int(tally.counts.sum()) for tally in self._before.values()]
        return [int(np.count_nonzero(as_classes(own) > 0)) for own in labels]

    def _shortage(self, samples: float, labels: Sequence[Array]) -> str | None:
        scorer = self._scorer
        subject = f"the {scorer.title} of {self.output!r} was not judged"
        needed = 1 if scorer.is_error else math.ceil(-math.log(1 - CONFIDENCE) / self._max_loss)
        if samples < _FEWEST_SAMPLES or self._answers < needed:
            kind = "labels" if scorer.is_error or scorer.counts_background else "positive labels"
            return (
                f"{subject}: that takes {max(needed, _FEWEST_SAMPLES)} {kind} in at least "
                f"{_FEWEST_SAMPLES} samples, and the gate has {self._answers:.0f} in {samples:.0f}"
            )
        # With wrong labels the source scores like a guess, and so would a broken candidate.
        guess = scorer.guess(thinned([own for own in labels if own.size], View(None).rows))
        if guess == scorer.best or (self._score - guess) / (scorer.best - guess) < _LEAST_SKILL:
            return (
                f"{subject}: the source's own, {self._score:.4g}, is hardly better than a guess's "
                f"{guess:.4g}; check the labels"
            )
        return None

    def _proxies(self, arrays: Sequence[Array]) -> list[Measure]:
        name, view = self.output, self._view
        if self._metric.name == "rmse":  # noise adds its power to the squared error
            return [SignalToNoise(name, 0.5, View(None), np.array([max(self._score**2, TINY)]))]
        if view is None:
            return []
        if self._metric.name == "perplexity":
            return [Divergence(name, 1.0, view, 1.0)]
        if view.is_binary and not (self._softmax or view.is_probability):
            return []  # scores on an unknown scale
        temperature = self._softmax.temperature if self._softmax else 1.0
        weight = _DECISION_WEIGHT / self._score
        proxies: list[Measure] = [Divergence(name, weight, view, temperature)]
        if not self._scorer.counts_background:
            proxies += rare_divergence(name, weight, view, temperature, class_totals(arrays, view))
        return proxies


def _is_an_input(labels: Array, feeds: Feeds) -> bool:
    alike = (value for value in feeds.values() if np.shape(value) == labels.shape)
    return labels.ndim > 0 and any(((value == labels) | (labels < 0)).all() for value in alike)


def _merge(tallies: Sequence[Tally]) -> tuple[Tally, Array]:
    """One tally in descending order of its answers, and for each entry the sample that it is of."""
    whole = [np.concatenate(column) for column in zip(*tallies, strict=True)]
    owners = np.repeat(np.arange(len(tallies)), [len(tally.counts) for tally in tallies])
    order = np.argsort(-whole[0], kind="stable")
    return Tally(*(column[order] for column in whole)), owners[order]
