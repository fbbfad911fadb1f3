"""Convert chosen nodes to float16, with a Cast wherever a reader needs the other type."""

from collections.abc import Mapping
from itertools import count

import numpy as np
import onnx_ir as ir

from graphmill.engine import Shapes, op_name, subgraphs, walk

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_READ_ANY_TYPE = ("Cast", "Shape", "Size")
_SMALL_BYTES = 1024
"""A constant up to this size is worth neither a Cast nor the rounding of its float readers."""

_Uses = list[tuple[ir.Node, int]]


def convert(
    model: ir.Model, shapes: Shapes, chosen: Mapping[ir.Node, list[int]], weights_only: bool = False
) -> int:
    """Convert the `chosen` inputs of these nodes, or only their weights. Counts the values."""
    inputs = dict.fromkeys(v for node, at in chosen.items() for i in at if (v := node.inputs[i]))
    weights = {v: tensor for v in inputs if (tensor := shapes.fact(v).tensor) is not None}
    if weights_only:
        chosen, inputs = {}, {}
        weights = {v: tensor for v, tensor in weights.items() if tensor.nbytes > _SMALL_BYTES}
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
    def __init__(self, model: ir.Model, chosen: Mapping[ir.Node, list[int]]) -> None:
        self._chosen = chosen
        nodes = list(walk(model.graph))
        graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
        self._names = {value.name for node in nodes for value in node.outputs}
        self._names |= {v.name for g in graphs for v in (*g.inputs, *g.initializers.values())}

    def cast_for_half_readers(self, value: ir.Value) -> None:
        half_readers, _ = self._readers(value)
        _redirect(half_readers, self._cast(value, _HALF))

    def convert_weight(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """Store a float16 copy. Float readers keep a small original, and cast a large copy back."""
        graph, shape = value.graph, ir.Shape(tensor.shape.numpy())
        assert graph is not None
        rounded = ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float16)), _HALF, shape)
        half = ir.Value(name=self._name(value, _HALF), const_value=rounded)
        graph.register_initializer(half)
        half_readers, float_readers = self._readers(value)
        _redirect(half_readers, half)
        if float_readers and tensor.nbytes > _SMALL_BYTES:
            _redirect(float_readers, self._cast(half, _FLOAT))
        if value.uses() or value.is_graph_output():
            return
        if node := value.producer():
            graph.remove(node)
        else:
            del graph.initializers[value.name or ""]

    def convert_result(self, value: ir.Value) -> None:
        """Give a converted node's output its new type, and its float readers a Cast."""
        value.type = ir.TensorType(_HALF)
        readers = [use for use in self._readers(value)[1] if op_name(use[0]) not in _READ_ANY_TYPE]
        if not (readers or value.is_graph_output()):
            return
        restored = self._cast(value, _FLOAT)
        _redirect(readers, restored)
        if value.is_graph_output() and (graph := value.graph) is not None:
            restored.name, value.name = value.name, self._name(value, _HALF)
            restored.shape, restored.doc_string = value.shape, value.doc_string
            restored.metadata_props.update(value.metadata_props)
            graph.outputs[:] = [restored if output is value else output for output in graph.outputs]

    def _readers(self, value: ir.Value) -> tuple[_Uses, _Uses]:
        """The uses that need float16, and the others."""
        half: _Uses = []
        other: _Uses = []
        for node, at in value.uses():
            (half if at in self._chosen.get(node, ()) else other).append((node, at))
        return half, other

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        graph, node = value.graph, ir.node("Cast", [value], {"to": to.value})
        assert graph is not None
        (result,) = node.outputs
        result.name, result.type = self._name(value, to), ir.TensorType(to)
        if producer := value.producer():
            graph.insert_after(producer, node)
        else:
            graph.insert_before(graph[0], node)
        return result

    def _name(self, value: ir.Value, dtype: ir.DataType) -> str:
        stem = f"{value.name}_{dtype.name.lower()}"
        options = (f"{stem}_{number}" if number else stem for number in count())
        name = next(option for option in options if option not in self._names)
        self._names.add(name)
        return name


def _redirect(uses: _Uses, value: ir.Value) -> None:
    for node, at in uses:
        node.replace_input_with(at, value)
