"""Reading arithmetic as products and polynomials, so that grouping does not matter."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    Array,
    Builder,
    Unknown,
    Value,
    made_by,
    operand,
    operands,
    require,
    scalar,
)

MAX_DEPTH = 6
FUSED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The types for which runtimes have the fused kernels."""


@dataclass
class Monomial:
    """`coefficient` times each factor to its power."""

    coefficient: float = 1.0
    factors: list[tuple[Value, float]] = field(default_factory=list)

    def take(self, value: Value, power: float = 1) -> None:
        """Remove a factor that must be there."""
        require((value, power) in self.factors)
        self.factors.remove((value, power))

    def times(self, b: Builder, fused: Value) -> Value:
        """`fused` times the factors that are left, which must save nodes and keep the shape."""
        for value, power in self.factors:
            require(abs(power) == 1)
            fused = b.Mul(fused, value) if power == 1 else b.Div(fused, value)
        if self.coefficient != 1:
            fused = b.Mul(fused, b.constant(self.coefficient, b.dtype(fused)))
        require(b.fact(fused).shape == b.fact(b.result).shape)
        require(b.effect({b.result: fused}).nodes_saved > 0)
        return fused


def number(b: Builder, value: Value) -> float | None:
    """A constant of one element, unless it could raise the rank of the root's result."""
    found = scalar(b, value)
    is_plain = found is not None and (b.shape(value) == () or b.fact(b.result).shape is not None)
    return found if is_plain else None


def exponent(b: Builder, node: ir.Node) -> float | None:
    tensor = b.fact(operand(node, 1)).tensor
    if tensor is None or tensor.size != 1:
        return None
    return (
        float(tensor.numpy().item())
        if len(tensor.shape) <= len(b.fact(operand(node)).shape or ())
        else None
    )


def as_product(b: Builder, root: Value) -> Monomial:
    """Takes apart products, quotients and roots, as far as nothing else reads the parts."""
    product = Monomial()

    def visit(value: Value, power: float, depth: int) -> None:
        node = made_by(value, "Mul", "Div", "Reciprocal", "Sqrt", "Pow")
        if (constant := number(b, value)) and abs(power) == 1:
            product.coefficient *= constant**power
        elif node is None or not depth or not (value is root or b.is_private(value)):
            product.factors.append((value, power))
        elif node.op_type in ("Mul", "Div") and abs(power) == 1:
            visit(operand(node), power, depth - 1)
            visit(operand(node, 1), power if node.op_type == "Mul" else -power, depth - 1)
        elif abs(power) == 1 and abs(raised := _power_of(b, node)) in (0.5, 1):
            visit(operand(node), power * raised, depth - 1)
        else:
            product.factors.append((value, power))

    visit(root, 1, MAX_DEPTH)
    return product


def _power_of(b: Builder, node: ir.Node) -> float:
    if node.op_type == "Pow":
        return exponent(b, node) or 0
    return {"Reciprocal": -1, "Sqrt": 0.5}.get(node.op_type, 0)


def polynomial(b: Builder, value: Value, x: Value, depth: int = MAX_DEPTH) -> Array:
    """The coefficients of `value` as a polynomial in `x`, lowest first."""
    if value is x:
        return np.array([0.0, 1.0])
    if (constant := number(b, value)) is not None:
        return np.array([constant])
    node = made_by(value, "Add", "Sub", "Mul", "Div", "Pow")
    if node is None or not depth:
        raise Unknown
    left = polynomial(b, operand(node), x, depth - 1)
    if node.op_type == "Pow":
        require((power := exponent(b, node)) in (2, 3) and len(left) <= 4)
        return np.convolve(np.convolve(left, left), left if power == 3 else [1.0])
    right = polynomial(b, operand(node, 1), x, depth - 1)
    if node.op_type == "Mul":
        return np.convolve(left, right)
    if node.op_type == "Div":
        require(len(right) == 1 and right[0])
        return np.asarray(left / right[0])
    total = np.zeros(max(len(left), len(right)))
    total[: len(left)] += left
    total[: len(right)] += right if node.op_type == "Add" else -right
    return total


def core(b: Builder, value: Value, *ops: str) -> Value:
    """The output of one of `ops`, of which `value` is a multiple plus a constant."""
    for _ in range(MAX_DEPTH):
        if made_by(value, *ops):
            return value
        node = made_by(value, "Add", "Sub", "Mul", "Div")
        varying = [v for v in operands(node) if number(b, v) is None] if node else []
        require(len(varying) == 1)
        value = varying[0]
    raise Unknown


def is_close(b: Builder, found: Array | float, wanted: list[float] | float) -> bool:
    """Whether the numbers agree to five digits, or to three if the root is float16."""
    tolerance = 2e-3 if b.dtype(b.result) is ir.DataType.FLOAT16 else 2e-5
    return np.shape(found) == np.shape(wanted) and bool(np.allclose(found, wanted, tolerance, 0))
