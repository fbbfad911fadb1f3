"""Choose the nodes that compute in float16, and convert them.

A Cast is added wherever a reader needs the other type.
"""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine import REDUCTIONS, GraphEditor, Shapes, is_pure, op_name, subgraphs

_HALF_LIMITS = np.finfo(np.float16)
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_LAYERS = _PRODUCTS | {"Gather", "Transpose"}
_SENSITIVE = (REDUCTIONS - {"ReduceMax", "ReduceMin"}) | {
    # These sum many terms, or have results of a far wider range than their inputs.
    *("Attention", "BatchNormalization", "CumSum", "DFT", "Det", "Exp", "GroupNormalization"),
    *("InstanceNormalization", "LRN", "LayerNormalization", "Log", "LogSoftmax", "LpNormalization"),
    *("MeanVarianceNormalization", "Pow", "RMSNormalization", "Reciprocal", "STFT", "Softmax"),
    *("Softplus", "Sqrt"),
    # These read coordinates or angles, or jump at a threshold.
    *("Ceil", "Cos", "Floor", "GridSample", "Mod", "Range", "RoiAlign", "Round", "Sin", "TopK"),
}


Chosen = dict[ir.Node, list[int]]
"""The nodes to convert, in order, each with the positions of its inputs that become float16."""
SMALL_BYTES = 1024
"""A constant up to this size is worth neither a Cast nor the rounding of its float readers."""
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_READ_ANY_TYPE = ("Cast", "Shape", "Size")

_Uses = list[tuple[ir.Node, int]]


def choose_nodes(
    model: ir.Model, shapes: Shapes, kept: Collection[ir.Node], unreached: Collection[ir.Node]
) -> Chosen:
    """Leave out the `kept` nodes, and those that are `unreached` or share a weight with one."""
    chosen: Chosen = {}
    opset = model.opset_imports.get("", 0)
    untried = {
        value
        for node in unreached
        for value in node.inputs
        if value and (tensor := shapes.fact(value).tensor) is not None
        if tensor.nbytes > SMALL_BYTES
    }

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            if op_name(node) in ("If", "Loop", "Scan"):
                for inner in subgraphs(node):
                    visit(inner)
            elif node in kept or node in unreached or node.op_type in _SENSITIVE:
                continue
            elif positions := _convertible_inputs(node, shapes, opset):
                inputs = [value for at in positions if (value := node.inputs[at])]
                if untried.isdisjoint(inputs) and _should_convert(node, inputs, shapes, chosen):
                    chosen[node] = positions

    visit(model.graph)
    return chosen


def _should_convert(
    node: ir.Node, inputs: list[ir.Value], shapes: Shapes, chosen: Collection[ir.Node]
) -> bool:
    constants = [tensor for value in inputs if (tensor := shapes.fact(value).tensor) is not None]
    is_half = [value.producer() in chosen for value in inputs if shapes.fact(value).tensor is None]
    has_weight = node.op_type in _LAYERS and any(map(_is_weight, constants))
    follows = any(is_half) if node.op_type in _PRODUCTS else any(is_half) and all(is_half)
    return (has_weight or follows) and all(map(_fits_float16, constants))


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    """A vector is not: it may hold the frequencies that positions are multiplied by."""
    return sum(size > 1 for size in tensor.shape.numpy()) > 1


def _fits_float16(tensor: ir.TensorProtocol) -> bool:
    """Whether the largest number neither overflows nor, like an epsilon, loses its digits."""
    array = tensor.numpy()
    peak = max(array.max(initial=0), -array.min(initial=0))
    return bool(peak == 0 or _HALF_LIMITS.smallest_normal <= peak <= _HALF_LIMITS.max)


def _convertible_inputs(node: ir.Node, shapes: Shapes, opset: int) -> list[int]:
    """The inputs that decide the type of the node's float outputs, if that can be float16."""
    if (
        node.domain
        or subgraphs(node)
        or not is_pure(node)
        or not onnx.defs.has(node.op_type, opset)
    ):
        return []
    schema = onnx.defs.get_schema(node.op_type, opset)
    if any(value and value.name and shapes.dtype(value) is None for value in node.outputs):
        return []
    outputs = [
        schema.outputs[min(at, len(schema.outputs) - 1)]
        for at, value in enumerate(node.outputs)
        if shapes.dtype(value) is ir.DataType.FLOAT
    ]
    wanted = {formal.type_str for formal in outputs}
    if len(wanted) != 1 or "tensor(float16)" not in outputs[0].types:
        return []
    return [
        at
        for at, value in enumerate(node.inputs)
        if value and schema.inputs[min(at, len(schema.inputs) - 1)].type_str in wanted
    ]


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
