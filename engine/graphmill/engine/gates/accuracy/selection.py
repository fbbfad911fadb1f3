"""Pick the measures that suit each output, from its name, the operator behind it and its values.

An output of uncertain meaning gets signal to noise, which is the strictest.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphmill.engine.gates.accuracy.measures import (
    TINY,
    Array,
    Cosine,
    Divergence,
    Equality,
    Measure,
    Outputs,
    Overlap,
    SignalToNoise,
    TopAgreement,
    View,
    finite,
    log_softmax,
)
from graphmill.engine.model.constants import constant
from graphmill.engine.model.graphs import subgraphs

_DIVERGENCE_WEIGHT = 2.0
_FEW_CLASSES_WEIGHT = 1.0  # they have fewer near ties, so the same divergence flips fewer answers
_NOISE_WEIGHT = 10.0
_LOGIT_NOISE_WEIGHT = 2.0
_LOGIT_COSINE_WEIGHT = 0.25
_WIDE = 32  # channels, from which a direction means something
_SOFT_CONFIDENCE = 0.8
_MOST_NUMBERS = 1 << 22

_EMBEDDING_NAME = re.compile("embed|hidden|pool|feature|encod|present", re.IGNORECASE)
_MOVES = {"Cast", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_LINEAR = re.compile("MatMul|Gemm|LinearClassifier|LogSoftmax")
_NORMALIZING = re.compile("Normalization|Pool|ReduceMean|^Div$")


def select_measures(
    model: ir.Model, samples: Sequence[Outputs], ignored: Collection[str] = ()
) -> list[Measure]:
    """The measures for all outputs but those `ignored`, given the source's outputs on samples."""
    measures: list[Measure] = []
    origins = {value.name: _origin(value) for value in model.graph.outputs}
    covered = set(ignored)
    for name in samples[0]:
        if overlap := _overlap(name, samples):
            measures.append(overlap)
            covered.update(filter(None, (name, overlap.scores, overlap.labels)))
    for name in (name for name in samples[0] if name not in covered):
        arrays = [finite(outputs[name]) for outputs in samples]
        measures += _measures(name, origins.get(name, ""), [a for a in arrays if a.size] or arrays)
    return measures


def _measures(name: str, origin: str, arrays: Sequence[Array]) -> list[Measure]:
    if arrays[0].dtype.kind != "f":
        return [Equality(name, 1.0)]
    if not arrays[0].size:
        return [SignalToNoise(name, _NOISE_WEIGHT, View(None), np.array(TINY))]
    if view := _logits_view(name, origin, arrays):
        return _logit_measures(name, view, arrays)
    widths = {array.shape[-1] if array.ndim > 1 else 0 for array in arrays}
    is_embedding = _EMBEDDING_NAME.search(name) or (
        _NORMALIZING.search(origin) and arrays[0].ndim <= 3
    )
    if is_embedding and len(widths) == 1 and min(widths) >= _WIDE:
        return [Cosine(name, 1.0, View(), _table(View(), arrays).mean(0))]
    return [_signal_to_noise(name, _NOISE_WEIGHT, View(_channel_axis(arrays)), arrays)]


def _logits_view(name: str, origin: str, arrays: Sequence[Array]) -> View | None:
    """How to read the output as logits, if it is logits or probabilities."""
    first = arrays[0]
    axis = 1 if first.ndim > 3 else -1
    if not first.ndim or any(array.shape[axis] < 2 for array in arrays):
        return None
    if all(a.min() >= 0 and np.allclose(a.sum(axis), 1, atol=1e-2) for a in arrays):
        return View(axis, is_probability=True, is_logit=True)
    view = View(axis, is_logit=True)
    is_linear = _LINEAR.search(origin) and not _EMBEDDING_NAME.search(name)
    if "logit" not in name.lower() and not is_linear:
        return None
    # Numbers whose softmax is nearly flat are scores or embeddings, whatever they are called.
    flat = 1 / first.shape[axis]
    is_peaked = _confidence(view, arrays, 1.0) >= min(flat + 0.2 * (1 - flat), 50 * flat)
    return view if is_peaked else None


def _logit_measures(name: str, view: View, arrays: Sequence[Array]) -> list[Measure]:
    temperature = 1.0
    while temperature < 100 and _confidence(view, arrays, temperature) > _SOFT_CONFIDENCE:
        temperature *= 1.2
    is_few = arrays[0].ndim < 3 and arrays[0].shape[-1] < _WIDE
    weight = _FEW_CLASSES_WEIGHT if is_few else _DIVERGENCE_WEIGHT
    measures = [Divergence(name, weight, view, temperature), TopAgreement(name, 1.0, view)]
    # The numbers themselves are held too, in case they are not read through a softmax.
    widths = {view.rows(array).shape[-1] for array in arrays}
    if len(widths) > 1:
        return measures
    if min(widths) >= _WIDE:
        return [*measures, Cosine(name, _LOGIT_COSINE_WEIGHT, view, _table(view, arrays).mean(0))]
    plain = replace(view, is_logit=view.is_probability)
    return [*measures, _signal_to_noise(name, _LOGIT_NOISE_WEIGHT, plain, arrays)]


def _signal_to_noise(name: str, weight: float, view: View, arrays: Sequence[Array]) -> Measure:
    table = _table(view, arrays)
    variance = table.var(0)
    # A channel that hardly varied in these samples is held to a typical one.
    floor = np.median(variance) or variance.mean() or np.square(table).mean()
    return SignalToNoise(name, weight, view, np.maximum(variance, max(floor, TINY)))


def _channel_axis(arrays: Sequence[Array]) -> int | None:
    """The shorter of the second and the last axis, among those whose size never changes."""
    first = arrays[0]
    axes = [1, -1] if first.ndim > 1 else []
    fixed = [axis for axis in axes if all(a.shape[axis] == first.shape[axis] for a in arrays)]
    return min(fixed, key=lambda axis: first.shape[axis], default=None)


def _some_rows(view: View, arrays: Sequence[Array]) -> Iterable[Array]:
    for array in arrays:
        yield view.rows(array)[:: array.size * len(arrays) // _MOST_NUMBERS + 1]


def _table(view: View, arrays: Sequence[Array]) -> Array:
    return np.concatenate(list(_some_rows(view, arrays)), dtype=np.float64)


def _confidence(view: View, arrays: Sequence[Array], temperature: float) -> float:
    """The mean probability of the top answer."""
    tops = [log_softmax(rows / temperature).max(-1) for rows in _some_rows(view, arrays)]
    return float(np.exp(np.concatenate(tops)).mean())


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
    return Overlap(name, 1.0, is_centred, companion("f", 0), companion("iu", 0), companion("f", 1))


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
