"""Layers that have no integer kernel here, such as LSTM, GRU and ConvTranspose."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, op_name
from graphmill.plugins.quantize.layers import (
    Allowed,
    Emitter,
    Form,
    Layer,
    Operands,
    Tensors,
    weight_tensor,
)
from graphmill.plugins.quantize.rounding import TINY, largest_integer
from graphmill.plugins.quantize.statistics import Statistics

_FEWEST_WEIGHTS_PER_STEP = 32


@dataclass(eq=False)
class StoredWeights(Layer):
    """A node whose weights are integers in the file, and floats again once it is loaded."""

    node: ir.Node
    places: list[int]
    """Which of the node's inputs the weights are."""

    def forms(self, allowed: Allowed) -> list[Form]:
        return self.stored_forms() * allowed.for_size

    def size_bytes(self, form: Form) -> int:
        return sum(weight_tensor(value).size for value in self.weights) * form.bits // 8

    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        limit, arrays = largest_integer(form.bits), {}
        for place, value in zip(self.places, self.weights, strict=True):
            weights = weight_tensor(value).numpy().astype(np.float32)
            steps = arrays[f"steps{place}"] = np.maximum(_channel_peaks(weights) / limit, TINY)
            arrays[f"weights{place}"] = np.rint(weights / steps).astype(np.min_scalar_type(-limit))
        return arrays

    def emit(self, out: Emitter, xs: Operands, form: Form, tensors: Tensors) -> list[ir.Value]:
        operands = list(xs)
        for place in self.places:
            floats = out.expanded(tensors[f"weights{place}"], tensors[f"steps{place}"])
            operands[place] = out.cast(floats, ir.DataType.FLOAT, self.dtype)
        old = self.node.outputs
        node = out.node(op_name(self.node), len(old), *operands, **self.node.attributes)
        return [new for new, value in zip(node.outputs, old, strict=True) if value.name]


def _channel_peaks(weights: Array) -> Array:
    """The largest weight of each channel, by the choice of axes that gives the finest steps."""
    axes = range(weights.ndim)
    along_one = [(axis,) for axis in axes]
    across_one = [tuple(other for other in axes if other != axis) for axis in axes]
    candidates = (
        np.abs(weights).max(reduced, keepdims=True)
        for reduced in dict.fromkeys([*along_one, *across_one, tuple(axes)])
        if math.prod(weights.shape[axis] for axis in reduced) >= _FEWEST_WEIGHTS_PER_STEP
    )
    return np.asarray(min(candidates, key=lambda peaks: float(np.square(peaks).mean())))
