"""Choose the nodes that compute in float16.

Layers with weights do. Other operators follow their inputs: they stay in float as soon as one input
is computed in float. So masks, positions and sizes, which no layer produces, are never rounded.
"""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine import REDUCTIONS, Shapes, is_pure, op_name, subgraphs

_HALF = np.finfo(np.float16)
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
    return bool(peak == 0 or _HALF.smallest_normal <= peak <= _HALF.max)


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
