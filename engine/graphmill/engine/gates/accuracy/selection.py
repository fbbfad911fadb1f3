"""Pick the measures that suit each output, from its name, the operator behind it and its values.

An output of uncertain meaning gets signal to noise at a regressor's limit, which is the strictest.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np
import onnx_ir as ir

from graphmill.engine.gates.accuracy.measures import (
    CONFIDENCE,
    TINY,
    Array,
    Cosine,
    Divergence,
    Equality,
    LogitCosine,
    Measure,
    NeighbourShift,
    Outputs,
    Overlap,
    RareDivergence,
    SignalToNoise,
    TopAgreement,
    View,
    WorstChannel,
    centre,
    finite,
    is_unmasked,
    log_softmax,
)
from graphmill.engine.gates.accuracy.power import (
    added_power,
    channel_axis,
    live_power,
    share_left_by_inputs,
    thinned,
)
from graphmill.engine.model.graphs import subgraphs
from graphmill.engine.model.tensors import constant
from graphmill.engine.runtime.values import Feeds


def _weight_for(limit_db: float) -> float:
    """The weight at which noise `limit_db` below the signal spends the default budget."""
    return float(0.01 * 10 ** (limit_db / 10))


_REGRESSION_WEIGHT = _weight_for(43)
_UNSEEN_CLASS_WEIGHT = _weight_for(36)
_BINARY_NOISE_WEIGHT = _weight_for(30)
_LOGIT_NOISE_WEIGHT = _weight_for(23)
_STATE_WEIGHT = _weight_for(20)
_WORST_CHANNEL_ROOM = 4.0  # 6 dB
_DIVERGENCE_WEIGHT = 2.0
_FEW_CLASSES_WEIGHT = 1.0  # they have fewer near ties, so the same divergence flips fewer answers
_LOGIT_COSINE_WEIGHT = 0.25
_NEIGHBOUR_WEIGHT = 0.4

_WIDE = 32  # channels, from which a direction means something
_MOST_PARTS = 256  # channels or classes that are judged one by one
_VOCABULARY = 1000
_WIDEST_LOGITS = 30.0  # in standard deviation
_SAME_ITEM = 1e-4  # of the usual squared distance between two embeddings
_SOFT_CONFIDENCE = 0.8
_BACKGROUND_SHARE = 0.9
_FEWEST_RARE_SAMPLES = 8
_FEWEST_OF_A_CLASS = 20
_MOST_NUMBERS = 1 << 25
_FEWEST_CALLS = 32

_EMBEDDING_NAME = re.compile("embed|hidden|pool|feature|encod|present", re.IGNORECASE)
_LOGIT_NAME = re.compile("logit|class", re.IGNORECASE)
_MOVES = {"Cast", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_LINEAR = re.compile("MatMul|Gemm")
_CONVOLVING = re.compile("Conv|Resize|Upsample")
_CLASSIFYING = re.compile("LinearClassifier|LogSoftmax")
_NORMALIZING = re.compile("Normalization|Pool|ReduceMean|^Div$")


@dataclass(frozen=True)
class Seen:
    """One output of the source, as the samples showed it."""

    name: str
    origin: str
    """The operator that computes it."""
    arrays: Sequence[Array]
    """Its values, beginning with those of the calls that got `inputs`."""
    inputs: Sequence[Feeds]

    @cached_property
    def share_left(self) -> float:
        """The share of its variance that no input gives."""
        return share_left_by_inputs(self.arrays[: len(self.inputs)], self.inputs)

    @property
    def echoes_input(self) -> bool:
        """Whether it is mostly one of the inputs, which neither logits nor embeddings are."""
        return self.share_left < 0.1

    @cached_property
    def filled(self) -> list[Array]:
        return [array for array in self.arrays if array.size]

    def table(self, view: View) -> Array:
        return thinned(self.filled, view.rows)

    def width(self, axis: int) -> int:
        """The size of an axis, or 0 if it varies."""
        sizes = {array.shape[axis] if array.ndim else 0 for array in self.filled}
        return sizes.pop() if len(sizes) == 1 else 0


def observe(model: ir.Model, name: str, calls: Sequence[Outputs], inputs: Sequence[Feeds]) -> Seen:
    """Read one output of `calls`, of which the first ones got `inputs`, as far as memory allows."""
    arrays, numbers = list[Array](), 0
    for outputs in calls:
        if numbers > _MOST_NUMBERS and len(arrays) >= _FEWEST_CALLS:
            break
        arrays.append(finite(outputs[name]))
        numbers += arrays[-1].size
    origins = (_origin(value) for value in model.graph.outputs if value.name == name)
    return Seen(name, next(origins, ""), arrays, inputs[: len(arrays)])


def select_measures(
    model: ir.Model, calls: Sequence[Outputs], inputs: Sequence[Feeds], state: Collection[str] = ()
) -> list[Measure]:
    """The measures for all outputs, given the source's `calls`, of which the first got `inputs`.

    The outputs in `state` are fed back, so the later answers show what becomes of their errors.
    A state of few numbers is taken for an answer itself, as a simulator's is.
    """
    measures: list[Measure] = []
    covered = set[str]()
    floats = {name for name, array in calls[0].items() if array.dtype.kind == "f"}
    for name in calls[0]:
        if overlap := _overlap(name, calls):
            measures.append(overlap)
            covered.update(filter(None, (name, overlap.scores, overlap.labels)))
    for name in (name for name in calls[0] if name not in covered):
        seen = observe(model, name, calls, inputs)
        if not seen.filled:
            measures.append(Equality(name, 1.0, least_error=1.0))
        elif seen.filled[0].dtype.kind != "f":
            measures.append(_equality(seen, bool(floats)))
        elif name in state and floats.difference(state) and seen.filled[0].size >= _WIDE:
            power = live_power(seen.table(View(None)))
            measures.append(SignalToNoise(name, _STATE_WEIGHT, View(None), power))
        else:
            measures += _float_measures(seen)
    return measures


def _equality(seen: Seen, has_floats: bool) -> Equality:
    """Labels alone give no sign of near misses, so agreeing on a few of them proves little."""
    _, counts = np.unique(seen.table(View(None)), return_counts=True)
    share = 1 - counts.max() / counts.sum()
    share = share if share < 1 - _BACKGROUND_SHARE else 1.0
    total = sum(array.size for array in seen.filled)
    answers = max(share * total, 1)
    least = 0.0 if has_floats else 1 - (1 - CONFIDENCE) ** (1 / answers)
    return Equality(seen.name, 1.0, answers / total, least_error=least)


def _float_measures(seen: Seen) -> list[Measure]:
    if view := _softmax_view(seen) or _binary_view(seen):
        return _logit_measures(seen, view)
    first = seen.filled[0]
    is_pooled = _NORMALIZING.search(seen.origin) and first.ndim <= 3
    is_vector = first.ndim > 1 and seen.width(-1) >= _WIDE
    is_embedding = (_EMBEDDING_NAME.search(seen.name) or is_pooled) and is_vector
    # A cache that another file reads is a projection of an input, and still no forecast of it.
    if is_embedding and (seen.name.startswith("present") or not seen.echoes_input):
        return [Cosine(seen.name, 1.0, View(), seen.table(View()).mean(0)), *_neighbours(seen)]
    view = View(channel_axis(seen.filled))
    return _noise(seen, _REGRESSION_WEIGHT, view, added_power(seen.filled, view, seen.share_left))


def _noise(seen: Seen, weight: float, view: View, power: Array) -> list[Measure]:
    measures: list[Measure] = [SignalToNoise(seen.name, weight, view, power)]
    if _WORST_CHANNEL_ROOM < len(power) <= _MOST_PARTS:  # with fewer, the mean implies it
        measures.append(WorstChannel(seen.name, weight / _WORST_CHANNEL_ROOM, view, power))
    return measures


def _neighbours(seen: Seen) -> list[Measure]:
    """A measure for vectors that may be searched: one for each item, or a text's to be pooled."""
    is_text = any("input_ids" in feeds for feeds in seen.inputs[:1])
    if seen.filled[0].ndim > (3 if is_text else 2):
        return []
    points = np.concatenate([*map(NeighbourShift.points, seen.filled)])[:_MOST_PARTS]
    distances = 2 - 2 * points @ points.T
    is_other = distances > max(_SAME_ITEM * distances.mean(), 1e-10)
    if not is_other.any():
        return []
    # The samples hold a true neighbour for only some of the items.
    nearest = np.quantile(distances.min(1, initial=4.0, where=is_other), 0.25)
    return [NeighbourShift(seen.name, _NEIGHBOUR_WEIGHT, float(nearest))]


def _softmax_view(seen: Seen) -> View | None:
    """How to read the output, if it is the logits or the probabilities of one class in several."""
    first, axis = seen.filled[0], _class_axis(seen)
    if not first.ndim or any(array.shape[axis] < 2 for array in seen.filled):
        return None
    if all(a.min() >= 0 and np.allclose(a.sum(axis), 1, atol=1e-2) for a in seen.filled):
        return View(axis, is_probability=True)
    view = View(axis)
    if not _LOGIT_NAME.search(seen.name) and not _CLASSIFYING.search(seen.origin):
        is_linear = (_CONVOLVING if first.ndim > 3 else _LINEAR).search(seen.origin)
        is_unnamed = not _EMBEDDING_NAME.search(seen.name)
        if not (is_linear and is_unnamed and seen.width(axis) and _looks_like_classes(seen, view)):
            return None
    # Numbers whose softmax is nearly flat are scores or embeddings, whatever they are called.
    flat = 1 / first.shape[axis]
    return view if _confidence(seen, view, 1.0) >= min(flat + 0.2 * (1 - flat), 50 * flat) else None


def _class_axis(seen: Seen) -> int:
    """The last axis, but for a picture or a convolution's output that has its channels first."""
    shape = seen.filled[0].shape
    if len(shape) > 2 and "Conv" in seen.origin:
        return 1
    return 1 if len(shape) > 3 and (shape[1] <= shape[-1] or shape[-1] == shape[-2]) else -1


def _looks_like_classes(seen: Seen, view: View) -> bool:
    """Tell a classifier's last layer from a regressor's, where the name does not.

    Training through a softmax leaves the sum of a row nearly constant, or makes one entry stand
    out by more than the largest of as many normal numbers would. Classes have no order, so unlike
    the steps of a forecast, neighbouring entries are not alike.
    """
    table = seen.table(view)
    width, varying = table.shape[1], centre(table - table.mean(0), np.ones(table.shape, bool))
    is_smooth = np.diff(varying).var() < 0.8 * varying.var()
    if is_smooth or varying.std() > _WIDEST_LOGITS or seen.echoes_input:
        return False
    if width >= _VOCABULARY and seen.filled[0].ndim == 3:
        return True
    commonest = np.bincount(table.argmax(1)).max() / len(table)
    if width * table.mean(1).var() < 0.3 * table.var(0).mean():
        return bool(commonest < 1 or width == 2)
    lead = np.median((table.max(1) - table.mean(1)) / (table.std(1) + TINY))
    by_chance = NormalDist().inv_cdf((width - 0.375) / (width + 0.25))  # Blom's approximation
    return bool(width > 4 and lead > 1.25 * by_chance and commonest < 0.5)


def _binary_view(seen: Seen) -> View | None:
    """How to read the output, if each of its numbers is the logit or the probability of a yes."""
    if _LOGIT_NAME.search(seen.name) and seen.origin != "Sigmoid":
        return View(channel_axis(seen.filled), is_binary=True)
    # A sigmoid also bounds pictures and coordinates, but those are seldom near its ends.
    if seen.origin != "Sigmoid" or seen.echoes_input:
        return None
    values = seen.table(View(None))
    if values.min() < 0 or values.max() > 1 or np.median(np.abs(values - 0.5)) < 0.4:
        return None
    return View(channel_axis(seen.filled), is_probability=True, is_binary=True)


def _logit_measures(seen: Seen, view: View) -> list[Measure]:
    name, temperature = seen.name, 1.0
    while temperature < 100 and _confidence(seen, view, temperature) > _SOFT_CONFIDENCE:
        temperature *= 1.2
    width = 2 if view.is_binary or view.axis is None else seen.width(view.axis)
    is_few = view.is_binary or (seen.filled[0].ndim < 3 and seen.filled[0].shape[-1] < _WIDE)
    weight = _FEW_CLASSES_WEIGHT if is_few else _DIVERGENCE_WEIGHT
    measures = [Divergence(name, weight, view, temperature), TopAgreement(name, 1.0, view)]
    if not width:
        return measures
    # The numbers themselves are held too, in case they are not read through a softmax.
    table, is_unseen = seen.table(view), False
    if width <= _MOST_PARTS:
        totals = class_totals(seen.filled, view)
        measures += rare_divergence(name, _FEW_CLASSES_WEIGHT, view, temperature, totals)
        is_unseen = _shows_one_class(seen, view, totals)
    if width >= _WIDE and not is_unseen:
        is_live = is_unmasked(table)
        mean = centre(table, is_live).sum(0) / np.maximum(is_live.sum(0), 1)
        return [*measures, LogitCosine(name, _LOGIT_COSINE_WEIGHT, view, mean)]
    weight = _BINARY_NOISE_WEIGHT if view.is_binary else _LOGIT_NOISE_WEIGHT
    if is_unseen:  # among many answers for each sample, the rare ones are further from the others
        weight = _UNSEEN_CLASS_WEIGHT if seen.filled[0].ndim < 3 else _REGRESSION_WEIGHT
    is_score = view.is_binary and not view.is_probability  # as a ranker's or a regressor's may be
    power = added_power(seen.filled, view, seen.share_left) if is_score else live_power(table)
    return [*measures, *_noise(seen, weight, view, power)]


def class_totals(arrays: Sequence[Array], view: View) -> Array:
    """How many of the answers each class has."""
    tables = (view.answers(array)[0] for array in arrays)
    return np.asarray(sum(np.bincount(t.argmax(1), minlength=t.shape[1]) for t in tables))


def rare_divergence(
    name: str, weight: float, view: View, temperature: float, totals: Array
) -> list[Measure]:
    """A measure for the rare classes together, and for each of which there are enough answers."""
    is_rare = totals < totals.sum() / (4 * len(totals))
    if totals.max() > _BACKGROUND_SHARE * totals.sum():
        is_rare = totals < totals.max()
    if not totals[is_rare].any():
        return []
    alone = np.eye(len(totals))[is_rare & (totals >= _FEWEST_OF_A_CLASS)]
    groups = np.vstack([is_rare, alone]).T
    groups *= totals.sum() / (totals @ groups)
    return [RareDivergence(name, weight, view, temperature, groups)]


def _shows_one_class(seen: Seen, view: View, totals: Array) -> bool:
    """Whether nearly all answers are of one class, and few samples have a clear case of another."""
    if totals.max() <= _BACKGROUND_SHARE * totals.sum():
        return False
    chances = (log_softmax(view.answers(array)[0])[:, totals.argmax()] for array in seen.filled)
    clear = sum(own.min() < math.log(1 - CONFIDENCE) for own in chances)
    return bool(clear < min(_FEWEST_RARE_SAMPLES, len(seen.filled) / 10))


def _confidence(seen: Seen, view: View, temperature: float) -> float:
    """The mean probability of the top answer."""
    share = math.ceil(sum(array.size for array in seen.filled) / (1 << 21))
    rows = (view.answers(array)[0][::share] for array in seen.filled[:_FEWEST_CALLS])
    return float(
        np.exp(np.concatenate([log_softmax(r / temperature).max(-1) for r in rows])).mean()
    )


def _overlap(name: str, samples: Sequence[Outputs]) -> Overlap | None:
    first = samples[0][name]
    if "box" not in name.lower() or first.ndim < 2 or first.shape[-1] != 4:
        return None

    def companion(kinds: str, extra_axes: int) -> str | None:
        """Another output with one entry, or one vector, for each box."""
        for other, array in samples[0].items():
            is_alike = array.dtype.kind in kinds and array.ndim == first.ndim - 1 + extra_axes
            shapes = ((s[other].shape[: first.ndim - 1], s[name].shape[:-1]) for s in samples)
            if other != name and is_alike and all(a == b for a, b in shapes):
                return other
        return None

    boxes = np.concatenate([outputs[name].reshape(-1, 4) for outputs in samples])
    is_centred = bool(len(boxes) and (boxes[:, 2:] < boxes[:, :2]).any(-1).mean() > 0.01)
    found = Overlap(name, 1.0, is_centred, companion("f", 0), companion("iu", 0), companion("f", 1))
    weight = sum(map(found.confidence_in, samples))
    # Samples in which nothing is detected say nothing about detections.
    return replace(found, usual_weight=max(weight, 1) / len(samples), least_error=float(weight < 1))


def _origin(value: ir.Value) -> str:
    """The operator that computes an output, seen through reshaping, a bias and a scale."""
    while (node := value.producer()) is not None:
        varying = [v for v in node.inputs if v is not None and constant(v) is None]
        if node.op_type == "If":
            value = subgraphs(node)[0].outputs[value.index() or 0]
        elif varying and (
            node.op_type in _MOVES or (node.op_type in ("Add", "Mul") and len(varying) == 1)
        ):
            value = varying[0]
        else:
            return node.op_type
    return ""
