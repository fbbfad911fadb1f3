"""One product for several that read the same input, such as attention's query, key and value."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Replacement,
    Unknown,
    Value,
    made_by,
    op,
    op_name,
    operand,
    operands,
    optional_operand,
    product,
    require,
    rule,
    static,
    variables,
)

[x] = variables("x")
INTEGER_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_BLOCK_PRODUCT = "com.microsoft.MatMulNBits"


@dataclass(frozen=True)
class _Layout:
    """Where an operator has its inputs."""

    columns: dict[int, int]
    """The inputs with an entry for each column of the result, and on which axis."""
    bias: int | None = None
    """The last input, unless the bias is an Add of its own."""


_LAYOUTS = {
    "MatMul": _Layout({1: 1}),
    INTEGER_PRODUCT: _Layout({1: 1, 3: 0}, bias=6),
    _BLOCK_PRODUCT: _Layout({1: 0, 2: 0}, bias=5),
}
PRODUCTS = tuple(_LAYOUTS)


@dataclass(frozen=True)
class Linear:
    """A product with constant weights, and its bias."""

    node: ir.Node
    result: Value
    columns: int
    bias: ir.TensorProtocol | None
    kind: Hashable
    """Equal for products that differ only in their columns."""

    @property
    def operator(self) -> str:
        return op_name(self.node)


def linear(b: Builder, node: ir.Node) -> Linear:
    """Read one of `PRODUCTS`. Declines unless its weights are constant."""
    layout, result = _LAYOUTS[op_name(node)], node.outputs[0]
    require(len(b.shape(operand(node))) > 1 and b.dtype(result).is_floating_point())
    require(op_name(node) == _BLOCK_PRODUCT or len(b.shape(operand(node, 1))) == 2)
    columns = static(b.shape(operand(node, 1)))[layout.columns[1]]
    kind: list[Hashable] = [op_name(node), operand(node)]
    kind += sorted((name, attr.value) for name, attr in node.attributes.items() if name != "N")
    for index in range(1, layout.bias or 2):
        if (value := optional_operand(node, index)) is None:
            kind.append(None)
        elif (axis := layout.columns.get(index)) is not None:
            sizes = list(b.tensor(value).shape.numpy())
            require(axis < len(sizes) and columns and sizes[axis] % columns == 0)
            sizes[axis] //= columns
            kind.append((b.dtype(value), *sizes))
        else:  # a scale or a zero point, which must be one number for all the columns
            require(product(b.shape(value)) == 1)
            kind.append(value if b.fact(value).tensor is None else b.array(value).item())
    bias = optional_operand(node, layout.bias) if layout.bias else None
    if not layout.bias and b.is_private(result) and op_name(add := result.consumers()[0]) == "Add":
        other = operand(add, int(add.inputs[0] is result))
        if add.graph is node.graph and b.fact(other).tensor and b.shape(other) == (columns,):
            result, bias = add.outputs[0], other
    require(bias is None or b.shape(bias) == (columns,))
    return Linear(node, result, columns, b.tensor(bias) if bias else None, tuple(kind))


def linear_giving(b: Builder, value: Value) -> Linear:
    """The product whose result, with any bias, is `value`."""
    for term in operands(add) if (add := made_by(value, "Add")) else [value]:
        if (node := made_by(term, *PRODUCTS)) and (layer := linear(b, node)).result is value:
            return layer
    raise Unknown


def _side_by_side(b: Builder, tensors: Sequence[ir.TensorProtocol], axis: int) -> Value:
    shape = list(tensors[0].shape.numpy())
    shape[axis] = sum(tensor.shape.numpy()[axis] for tensor in tensors)
    return b.computed(lambda *arrays: np.concatenate(arrays, axis), *tensors, shape=shape)


def joined(
    b: Builder, layers: Sequence[Linear], with_bias: bool
) -> tuple[list[Value | None], Value | None]:
    """The inputs of one product with the columns of all `layers`, and its bias."""
    first, layout = layers[0], _LAYOUTS[layers[0].operator]
    inputs = [optional_operand(first.node, index) for index in range(layout.bias or 2)]
    for index, axis in layout.columns.items():
        tensors = [b.tensor(operand(layer.node, index)) for layer in layers]
        inputs[index] = _side_by_side(b, tensors, axis)
    dtype = b.dtype(first.result).numpy()
    biases = [layer.bias or ir.Tensor(np.zeros(layer.columns, dtype)) for layer in layers]
    return inputs, _side_by_side(b, biases, 0) if with_bias else None


@rule("join-products", op(*PRODUCTS)(...))
def join_products(b: Builder) -> Replacement:
    """Products of one input become one product and a Split."""
    layers = [first := linear(b, b.node)]
    for node in operand(b.node).consumers():
        if node is not b.node and op_name(node) == first.operator and b.is_ahead(node):
            with suppress(Unknown):
                layers += [other] if (other := linear(b, node)).kind == first.kind else []
    require(len(layers) > 1)
    inputs, bias = joined(b, layers, with_bias=any(layer.bias for layer in layers))
    sizes = [layer.columns for layer in layers]
    if first.operator == "MatMul":
        whole = b.Add(b.MatMul(*inputs), bias) if bias else b.MatMul(*inputs)
    else:
        whole = b.copy(b.node, *inputs, bias, N=sum(sizes) if "N" in b.node.attributes else None)
    parts = b.make("Split", whole, outputs=len(sizes), axis=len(b.shape(whole)) - 1, split=sizes)
    return {layer.result: part for layer, part in zip(layers, parts, strict=True)}


def _next_step(b: Builder, part: Value) -> tuple[ir.Node, int]:
    """The only node that reads `part`, and the place of its other operand."""
    require(b.is_private(part) and b.is_ahead(node := part.consumers()[0]))
    require(op_name(node) in ("Add", "Mul", "MatMul"))
    return node, int(node.inputs[0] is part)


@rule("split-last", op.Split(x, ...))
def split_last(b: Builder, x: Value) -> Replacement:
    """What is done alike to all parts of a joined product is done before the Split."""
    parts = b.node.outputs
    require(len(parts) > 1 and b.site().axis() == len(b.shape(x)) - 1 > 0)
    nodes, places = zip(*(_next_step(b, part) for part in parts), strict=True)
    require(len({*map(op_name, nodes)}) == len({*places}) == 1)
    others = [operand(node, places[0]) for node in nodes]
    sizes = [static(b.shape(part)[-1:])[0] for part in parts]
    if op_name(nodes[0]) != "MatMul" and [*map(b.shape, others)] == [(size,) for size in sizes]:
        other = _side_by_side(b, [*map(b.tensor, others)], 0)
    else:  # one operand for all, which must treat the columns alike
        other, is_product = others[0], op_name(nodes[0]) == "MatMul"
        require(len({*others}) == 1 and b.is_available(other))
        require(places[0] == 0 if is_product else b.shape(other)[-1:] in ((), (1,)))
    whole = b.copy(nodes[0], *((x, other) if places[0] else (other, x)))
    new = b.make("Split", whole, outputs=len(sizes), axis=len(b.shape(whole)) - 1, split=sizes)
    return {node.outputs[0]: part for node, part in zip(nodes, new, strict=True)}


RULES = [join_products, split_last]
