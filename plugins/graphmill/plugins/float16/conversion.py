"""Convert chosen nodes to float16, with a Cast wherever a reader needs the other type."""

import numpy as np
import onnx_ir as ir

from graphmill.engine import GraphEditor, Shapes, op_name
from graphmill.plugins.float16.choice import SMALL_BYTES, Chosen

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_READ_ANY_TYPE = ("Cast", "Shape", "Size")

_Uses = list[tuple[ir.Node, int]]


def convert(model: ir.Model, shapes: Shapes, chosen: Chosen, weights_only: bool = False) -> int:
    """Convert the `chosen` inputs of these nodes, or only their weights. Counts the values."""
    inputs = dict.fromkeys(v for node, at in chosen.items() for i in at if (v := node.inputs[i]))
    weights = {v: tensor for v in inputs if (tensor := shapes.fact(v).tensor) is not None}
    if weights_only:
        chosen, inputs = {}, {}
        weights = {v: tensor for v, tensor in weights.items() if tensor.nbytes > SMALL_BYTES}
    results = [v for node in chosen for v in node.outputs if v.name and shapes.dtype(v) is _FLOAT]
    converter = _Converter(model, chosen)
    for value in inputs:
        if value not in weights and value.producer() not in chosen:
            converter.cast_for_half_readers(value)
    for value, tensor in weights.items():
        converter.convert_weight(value, tensor)
    for value in results:
        converter.convert_result(value)
    return len(weights) + len(results)


class _Converter:
    def __init__(self, model: ir.Model, chosen: Chosen) -> None:
        self._out, self._chosen = GraphEditor(model, "float16"), chosen

    def cast_for_half_readers(self, value: ir.Value) -> None:
        half_readers, _ = self._readers(value)
        _redirect(half_readers, self._cast(value, _HALF))

    def convert_weight(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """Store a float16 copy. Float readers keep a small original, and cast a large copy back."""
        shape = ir.Shape(tensor.shape.numpy())
        rounded = ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float16)), _HALF, shape)
        half = self._out.constant(rounded, str(value.name))
        half_readers, float_readers = self._readers(value)
        _redirect(half_readers, half)
        if float_readers and tensor.nbytes > SMALL_BYTES:
            restored = self._out.op("Cast", half, to=_FLOAT.value)
            self._out.insert_after(value)
            _redirect(float_readers, restored)
        self._out.remove_unread([value])

    def convert_result(self, value: ir.Value) -> None:
        """Give a converted node's output its new type. Float readers get a Cast under its name."""
        value.type = ir.TensorType(_HALF)
        readers = [
            (node, at)
            for node, at in self._readers(value)[1]
            if op_name(node) not in _READ_ANY_TYPE or node.graph is not value.graph
        ]
        if not (readers or value.is_graph_output()):
            return
        restored = self._cast(value, _FLOAT)
        _redirect(readers, restored)
        restored.name, value.name = value.name, restored.name
        restored.shape, restored.doc_string = value.shape, value.doc_string
        restored.metadata_props.update(value.metadata_props)
        if value.is_graph_output() and (graph := value.graph) is not None:
            graph.outputs[:] = [restored if output is value else output for output in graph.outputs]

    def _readers(self, value: ir.Value) -> tuple[_Uses, _Uses]:
        """The uses that need float16, and the others."""
        half: _Uses = []
        other: _Uses = []
        for node, at in value.uses():
            (half if at in self._chosen.get(node, ()) else other).append((node, at))
        return half, other

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        result = self._out.op("Cast", value, to=to.value)
        result.type = ir.TensorType(to)
        self._out.insert_after(value)
        return result


def _redirect(uses: _Uses, value: ir.Value) -> None:
    for node, at in uses:
        node.replace_input_with(at, value)
