"""Helpers for rules that read the graph beyond their pattern."""

import onnx_ir as ir

from graphmill.engine.model.graphs import op_name
from graphmill.engine.rewrite.builder import Builder, Value
from graphmill.engine.shapes.site import Unknown


def made_by(value: Value | None, *ops: str) -> ir.Node | None:
    """The node that gives `value` as its first output, if it is one of these operators."""
    node = value and value.producer()
    if value and node and not value.index() and op_name(node) in ops:
        return None if any(attr.is_ref() for attr in node.attributes.data.values()) else node
    return None


def operand(node: ir.Node, index: int = 0) -> Value:
    """One input of a node. The rule declines if it is missing."""
    if (value := optional_operand(node, index)) is None:
        raise Unknown
    return value


def optional_operand(node: ir.Node, index: int) -> Value | None:
    """One input of a node, or None if it is missing."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[Value]:
    """All the inputs of a node. The rule declines if one is missing."""
    return [operand(node, index) for index in range(len(node.inputs))]


def scalar(b: Builder, value: Value) -> float | None:
    """The number in a floating-point constant of one element. Mind that its rank can broadcast."""
    tensor = b.fact(value).tensor
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(tensor.numpy().item())


def scaling(b: Builder, value: Value) -> tuple[Value, float] | None:
    """`x` and `k`, where `value` is `x` multiplied or divided by a number, in the shape of `x`."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    for side in (0, 1) if node.op_type == "Mul" else (0,):
        x, by = operand(node, side), operand(node, 1 - side)
        if (number := scalar(b, by)) and len(b.shape(by)) <= len(b.fact(x).shape or ()):
            return x, number if node.op_type == "Mul" else 1 / number
    return None


def require(condition: object) -> None:
    """Decline unless `condition` holds."""
    if not condition:
        raise Unknown
