"""Find the layers that can be quantized, and say why others cannot."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphmill.engine import BROADCASTING, UNARY, Array, constant, op_name, subgraphs, walk
from graphmill.plugins.quantize.conv import Conv
from graphmill.plugins.quantize.dense import Dense, Product
from graphmill.plugins.quantize.layers import (
    MICROSOFT,
    Layer,
    Occurrence,
    only_reader,
    weight_tensor,
)
from graphmill.plugins.quantize.stored import StoredWeights
from graphmill.plugins.quantize.table import Table

FEWEST_WEIGHTS = 2048
"""Smaller tensors stay, but a convolution of any size may have to join its int8 neighbours."""
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_WEIGHT_INPUTS = {
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2)),
    **dict.fromkeys(["MatMul", "Gemm", "Einsum", f"{MICROSOFT}.FusedMatMul"], (0, 1)),
    **dict.fromkeys(["Conv", "ConvTranspose", "DeformConv", f"{MICROSOFT}.Attention"], (1,)),
}
_MOST_STEPS_BACK = 100
_KEEPS_RANK = {*UNARY, *BROADCASTING, "Cast", "MatMul", "ai.onnx.ml.Scaler"}


class _Unsuited(Exception):
    """Says why a node with weights stays as it is."""


@dataclass
class Found:
    layers: list[Layer] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why each other node with weights stays as it is, by its name."""


def find_layers(model: ir.Model, left: Mapping[int, str] | None = None) -> Found:
    """The layers in graph order. The same model always gives the same list.

    `left` says why some nodes must stay. It knows them by their place in `walk`, as copies do.
    """
    found, by_key = Found(), dict[Hashable, Layer]()
    reasons = {node: (left or {}).get(place) for place, node in enumerate(walk(model.graph))}
    for graph, is_in_loop in _graphs(model.graph, False):
        singles = []
        for node in graph:
            try:
                if (layer := _layer(node, is_in_loop)) is None:
                    continue
                if reason := reasons[node]:
                    raise _Unsuited(reason)
                singles.append(layer)
            except _Unsuited as why:
                found.passed_over[layer_name(node)] = str(why)
        for layer in _join_products(singles):
            # The branches of a merged decoder use the same weights, which are stored once.
            if (first := by_key.setdefault(_key(layer), layer)) is not layer:
                first.sites += layer.sites
    found.layers = list(by_key.values())
    _tie_tables(found.layers)
    return found


def _graphs(graph: ir.Graph, is_in_loop: bool) -> Iterator[tuple[ir.Graph, bool]]:
    yield graph, is_in_loop
    for node in graph:
        for inner in subgraphs(node):
            yield from _graphs(inner, is_in_loop or op_name(node) != "If")


def layer_name(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type


def _layer(node: ir.Node, is_in_loop: bool) -> Layer | None:
    """Calibration cannot look into a loop, so there only the weights can change."""
    calibrated = {} if is_in_loop else {"MatMul": _dense, "Gemm": _dense, "Conv": _conv}
    kind = {"Gather": _table, **calibrated}.get(op_name(node))
    return (kind(node) if kind else None) or _stored(node)


def _stored(node: ir.Node) -> StoredWeights | None:
    weights = {
        place: found[0]
        for place in _WEIGHT_INPUTS.get(op_name(node), ())
        if place < len(node.inputs)
        and (found := _weight(node.inputs[place], may_transpose=False))
        and weight_tensor(found[0]).size >= FEWEST_WEIGHTS
    }
    if not (values := list(weights.values())):
        return None
    site = Occurrence([node], [value for value in node.outputs if value.name])
    dtype = weight_tensor(values[0]).dtype
    return StoredWeights(layer_name(node), values, dtype, node, list(weights), sites=[site])


def _weight(value: ir.Value | None, may_transpose: bool) -> tuple[ir.Value, bool] | None:
    """The constant behind `value`, and whether a Transpose stands in between."""
    is_transposed, node = False, value.producer() if value else None
    if node and may_transpose and op_name(node) == "Transpose":
        is_transposed = list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]
        value = node.inputs[0] if is_transposed else value
    if value is None:
        return None
    if (node := value.producer()) and node.op_type == "DequantizeLinear":
        if constant(node.inputs[0]) is not None:
            raise _Unsuited("it is quantized already")
    elif value.is_initializer() and value.is_graph_input():
        raise _Unsuited("callers can override its weights; see --freeze-weights")
    if (tensor := constant(value)) is None or not tensor.dtype.is_floating_point():
        return None
    if tensor.dtype not in _FLOATS:
        raise _Unsuited(f"its weights are {tensor.dtype.name.lower()}")
    return value, is_transposed


def _matrix(value: ir.Value | None) -> tuple[ir.Value, bool] | None:
    if not (weight := _weight(value, may_transpose=True)):
        return None
    tensor = weight_tensor(weight[0])
    if len(tensor.shape) != 2 or tensor.size < FEWEST_WEIGHTS:
        return None
    return weight


def _vector(value: ir.Value | None, length: int, most_axes: int) -> Array | None:
    """The constant as one number for each output channel, if that is what it is."""
    tensor = constant(value)
    if tensor is None or len(shape := tensor.shape.numpy()) > most_axes:
        return None
    if tensor.size != 1 and (tensor.size != length or shape[-1] != length):
        return None
    return np.broadcast_to(tensor.numpy().astype(np.float32).ravel(), length)


def _dense(node: ir.Node) -> Dense | None:
    if not (weight := _matrix(node.inputs[1])):
        return None
    attributes, tensor = node.attributes, weight_tensor(weight[0])
    is_transposed = weight[1] != bool(attributes.get_int("transB", 0))
    columns = tensor.shape.numpy()[0 if is_transposed else 1]
    nodes, bias = [node], None
    if attributes.get_int("transA", 0):
        return None
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        if (bias := _vector(node.inputs[2], columns, 2)) is None:
            return None
        bias = bias * attributes.get_float("beta", 1.0)
    elif (add := only_reader(node.outputs[0])) and op_name(add) == "Add":
        other = add.inputs[add.inputs[0] is node.outputs[0]]
        # A bias of higher rank than the product would change the sum's shape.
        if (bias := _vector(other, columns, max(_least_rank(node.inputs[0]), 1))) is not None:
            nodes.append(add)
    product = Product(tensor, is_transposed, attributes.get_float("alpha", 1.0), bias)
    site = Occurrence(nodes, [nodes[-1].outputs[0]])
    return Dense(layer_name(node), [weight[0]], tensor.dtype, [product], sites=[site])


def _least_rank(value: ir.Value | None) -> int:
    """A lower bound on a value's rank: what it declares, or what the operators before it keep."""
    for _ in range(_MOST_STEPS_BACK):
        if value is None:
            break
        if value.shape is not None:
            return len(value.shape)
        if (node := value.producer()) is None or op_name(node) not in _KEEPS_RANK:
            return 2 if node and op_name(node) in ("Flatten", "Gemm") else 0
        is_matrix = op_name(node) != "MatMul" or _matrix(node.inputs[1])
        value = node.inputs[0] if is_matrix else None
    return 0


def _conv(node: ir.Node) -> Conv | None:
    if not (weight := _weight(node.inputs[1], may_transpose=False)):
        return None
    tensor = weight_tensor(weight[0])
    if tensor.dtype is not ir.DataType.FLOAT:
        return None
    channels = tensor.shape.numpy()[0]
    bias: Array | None = np.zeros(channels, np.float32)
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        bias = _vector(node.inputs[2], channels, 1)
    if bias is None:
        return None
    reader = only_reader(node.outputs[0])
    ceiling = _ceiling(reader) if reader else None
    nodes = [node, reader] if reader and ceiling else [node]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    site = Occurrence(nodes, [nodes[-1].outputs[0]])
    return Conv(
        layer_name(node), [weight[0]], tensor.dtype, bias, attributes, ceiling, sites=[site]
    )


def _ceiling(node: ir.Node) -> float | None:
    """The upper limit of an activation that clips at zero from below."""
    if op_name(node) == "Relu":
        return math.inf
    if op_name(node) != "Clip":
        return None
    limits: list[float | None] = [
        node.attributes.get_float("min"),
        node.attributes.get_float("max"),
    ]
    if len(node.inputs) == 3:
        tensors = map(constant, node.inputs[1:])
        limits = [None if tensor is None else float(tensor.numpy().item()) for tensor in tensors]
    return limits[1] if limits[0] == 0 and limits[1] and limits[1] > 0 else None


def _table(node: ir.Node) -> Table | None:
    if node.attributes.get_int("axis", 0) not in (0, -2) or not (weight := _matrix(node.inputs[0])):
        return None
    site = Occurrence([node], [node.outputs[0]])
    return Table(
        layer_name(node), [weight[0]], weight_tensor(weight[0]).dtype, weight[1], sites=[site]
    )


def _join_products(layers: Sequence[Layer]) -> list[Layer]:
    """Make one layer of the products that read the same input."""
    joined: dict[object, Layer] = {}
    for layer in layers:
        site = layer.sites[0]
        first = joined.setdefault(site.input if isinstance(layer, Dense) else layer, layer)
        if first is not layer and isinstance(first, Dense) and isinstance(layer, Dense):
            first.weights += layer.weights
            first.products += layer.products
            first.sites[0].nodes += site.nodes
            first.sites[0].outputs += site.outputs
    return list(joined.values())


def _tie_tables(layers: Sequence[Layer]) -> None:
    heads = {
        (layer.weights[0], not layer.products[0].is_transposed): index
        for index, layer in enumerate(layers)
        if isinstance(layer, Dense) and [product.factor for product in layer.products] == [1]
    }
    for table in (layer for layer in layers if isinstance(layer, Table)):
        table.head = heads.get((table.weights[0], table.is_transposed))


def _key(layer: Layer) -> Hashable:
    """Equal for layers that compute the same function."""
    if isinstance(layer, Dense):
        biases = (None if p.bias is None else p.bias.tobytes() for p in layer.products)
        return *layer.weights, *((p.is_transposed, p.factor) for p in layer.products), *biases
    if isinstance(layer, Table):
        return *layer.weights, layer.is_transposed
    if isinstance(layer, StoredWeights):
        node, used = layer.node, [bool(value.name) for value in layer.node.outputs]
        return *layer.weights, *layer.places, op_name(node), repr(dict(node.attributes)), *used
    assert isinstance(layer, Conv)
    return *layer.weights, layer.signature(), layer.bias.tobytes()
