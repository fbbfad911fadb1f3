"""The gain and offset that end a normalization, which can smooth and centre a layer's input."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, constant, op_name
from graphmill.plugins.quantize.layers import Emitter

_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class Gain:
    """A normalization or a Mul, with a constant factor for each channel, and perhaps an offset."""

    node: ir.Node
    data: ir.Value | None
    factors: Array
    offsets: Array | None

    @property
    def shifts_for_free(self) -> bool:
        return self.offsets is not None or self.node.op_type == "LayerNormalization"

    def emit(self, out: Emitter, centre: Array | None, factors: Array | float) -> ir.Value:
        """A copy that gives `(result - centre) * factors`."""
        inputs, offsets = [self.data, out.constant(self.factors * factors, "gain")], self.offsets
        if centre is not None:
            offsets = -centre if offsets is None else offsets - centre
        shifts = [] if offsets is None else [out.constant(offsets * factors, "offset")]
        if self.node.op_type == "LayerNormalization":
            inputs, shifts = inputs + shifts, []
        copy = out.node(self.node.op_type, 1, *inputs, **self.node.attributes)
        copy.name, copy.doc_string = self.node.name, self.node.doc_string
        copy.metadata_props.update(self.node.metadata_props)
        return out.op("Add", copy.outputs[0], *shifts) if shifts else copy.outputs[0]


def gain_before(x: ir.Value, width: int, readers: int) -> Gain | None:
    """The gain that makes `x`, unless `x` has more than the given number of readers."""
    node = x.producer()
    if node is None or len(node.outputs) > 1 or x.is_graph_output() or len(x.uses()) != readers:
        return None
    vectors = [_vector(value, width) for value in node.inputs]
    if op_name(node) in _NORMALIZATIONS:
        offsets = vectors[2] if vectors[2:] else None
        if vectors[1] is None or (offsets is None and any(node.inputs[2:])):
            return None
        return Gain(node, node.inputs[0], vectors[1], offsets)
    if op_name(node) not in ("Add", "Mul"):
        return None
    place = int(vectors[1] is not None)
    if (vector := vectors[place]) is None or (data := node.inputs[1 - place]) is None:
        return None
    if op_name(node) == "Mul":
        return Gain(node, data, vector, None)
    inner = gain_before(data, width, readers=1)
    if inner is None or inner.offsets is not None:
        return None
    return Gain(inner.node, inner.data, inner.factors, vector)


def _vector(value: ir.Value | None, width: int) -> Array | None:
    tensor = constant(value)
    if tensor is None or tensor.dtype is not ir.DataType.FLOAT or tensor.shape != [width]:
        return None
    return np.asarray(tensor.numpy())
