"""Arithmetic with ones and zeros, each identity at the `--math` level at which it holds."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    ONES,
    ZEROS,
    Builder,
    Unknown,
    Value,
    op,
    optional_operand,
    rule,
    static,
    variables,
)
from graphmill.plugins.fold.signs import zero_sign_is_free

x, c, left, right = variables("x c left right")
MAX_STORED_ELEMENTS = 256
_NEGATABLE = {ir.DataType.INT8, ir.DataType.INT32, ir.DataType.INT64}


def is_float(b: Builder) -> bool:
    return b.dtype(b.result).is_floating_point()


def stretched(b: Builder, x: Value, c: Value) -> Value:
    """`x` in the shape that it has when broadcast against `c`."""
    shape = b.fact(x).shape
    if b.fact(c).shape == () or (shape is not None and shape == b.fact(b.result).shape):
        return x
    return b.Expand(x, b.Shape(c))


def filled(b: Builder, number: Any, *sources: Value) -> Value:
    """The root's output with `number` everywhere; dynamic sizes are read from `sources`."""
    shape, dtype = b.shape(b.result), b.dtype(b.result)
    if (
        all(isinstance(dim, int) for dim in shape)
        and math.prod(static(shape)) <= MAX_STORED_ELEMENTS
    ):
        return b.constant(np.full(static(shape), number), dtype)
    return b.Expand(b.constant(number, dtype), b.sizes(shape, *sources))


def absorbed(b: Builder, x: Value, c: Value) -> Value:
    """`c` in the shape of the result, for an operation whose result does not depend on `x`."""
    shape = b.fact(b.result).shape
    if shape is not None and shape != b.fact(c).shape and all(isinstance(d, int) for d in shape):
        return filled(b, b.fill(c))
    return stretched(b, c, x)


def sign_is_right(b: Builder, zero: Value, exact_if_negative: bool) -> bool:
    """Whether dropping this zero is safe. Only x + -0, x - 0 and -0 - x keep a zero's sign."""
    if not is_float(b) or np.signbit(float(b.fill(zero))) == exact_if_negative:
        return True
    return b.allows("finite") or zero_sign_is_free(b, b.result)


def zero_absorbs(b: Builder) -> bool:
    """Whether 0 * x may be taken for 0. For floats it may not, since 0 * infinity is NaN."""
    return not is_float(b) or b.allows("finite")


@rule("zero-minus", op.Sub(c @ ZEROS, x))
def zero_minus(b: Builder, c: Value, x: Value) -> Value | None:
    """0 - x is Neg(x). For floats it needs `--math finite` if the sign of a zero can matter."""
    negatable = is_float(b) or b.dtype(x) in _NEGATABLE
    return stretched(b, b.Neg(x), c) if negatable and sign_is_right(b, c, True) else None


@rule("one-over", op.Div(c @ ONES, x), when=is_float)
def one_over(b: Builder, c: Value, x: Value) -> Value:
    """1 / x is Reciprocal(x), for floats."""
    return stretched(b, b.Reciprocal(x), c)


def _is_all(b: Builder, value: Value | None, zero_point: Value | None = None) -> bool:
    try:
        return value is not None and bool(
            b.fill(value) == (b.fill(zero_point) if zero_point else 0)
        )
    except Unknown:
        return False


@rule("matmul-zero", op("MatMul", "MatMulInteger", "Gemm")(left, right, ...), when=zero_absorbs)
def matmul_zero(b: Builder, left: Value, right: Value) -> Value | None:
    """MatMul, Gemm or MatMulInteger by zeros is zero, or the bias. Floats need `--math finite`."""
    is_gemm = b.node.op_type == "Gemm"
    points = (None, None) if is_gemm else (optional_operand(b.node, 2), optional_operand(b.node, 3))
    if not (_is_all(b, left, points[0]) or _is_all(b, right, points[1])):
        return None
    if not is_gemm or (bias := optional_operand(b.node, 2)) is None:
        return filled(b, 0, left, right)
    if (beta := b.site().attr("beta")) != 1:
        if not is_float(b):
            return None
        bias = b.Mul(bias, b.constant(beta, b.dtype(bias)))
    return b.Expand(bias, b.sizes(b.shape(b.result), left, right))


@rule("quantized-matmul-zero", op.QLinearMatMul(...))
def quantized_matmul_zero(b: Builder) -> Value | None:
    """QLinearMatMul by an operand that equals its zero point gives the output's zero point."""
    left, left_scale, left_point, right, right_scale, right_point, scale, point = b.node.inputs
    assert left and right and point
    if not (_is_all(b, left, left_point) or _is_all(b, right, right_point)):
        return None
    scales = [b.array(value) for value in (left_scale, right_scale, scale) if value]
    if not all(np.isfinite(values).all() and values.all() for values in scales):
        return None
    return filled(b, b.fill(point), left, right)


RULES = [
    rule(
        "mul-one",
        op("Mul", "And")(x, c @ ONES),
        to=stretched,
        summary="x * 1 and x AND true are x.",
    ),
    rule("div-one", op.Div(x, c @ ONES), to=stretched, summary="x / 1 is x."),
    rule(
        "or-false",
        op("Or", "Xor")(x, c @ ZEROS),
        to=stretched,
        summary="x OR false and x XOR false are x.",
    ),
    rule(
        "add-zero",
        op.Add(x, c @ ZEROS),
        to=stretched,
        when=lambda b, c: sign_is_right(b, c, True),
        summary="x + 0 is x. Floats need `--math finite` if the sign of a zero can matter.",
    ),
    rule(
        "sub-zero",
        op.Sub(x, c @ ZEROS),
        to=stretched,
        when=lambda b, c: sign_is_right(b, c, False),
        summary="x - 0 is x. Floats need `--math finite` if the sign of a zero can matter.",
    ),
    rule("or-true", op.Or(x, c @ ONES), to=absorbed, summary="x OR true is true."),
    rule(
        "mul-zero",
        op("Mul", "And")(x, c @ ZEROS),
        to=absorbed,
        when=zero_absorbs,
        summary="x * 0 is 0, and x AND false is false. Floats need `--math finite`.",
    ),
    rule(
        "zero-over",
        op.Div(c @ ZEROS, x),
        to=absorbed,
        math="aggressive",
        summary="0 / x is 0, for integers too.",
    ),
    rule("pow-one", op.Pow(x, c @ ONES), to=stretched, summary="x to the power of 1 is x."),
    rule(
        "double-negation",
        op.Neg(op.Neg(x)) | op.Not(op.Not(x)),
        to=x,
        summary="Neg(Neg(x)) and Not(Not(x)) are x.",
    ),
    zero_minus,
    one_over,
    matmul_zero,
    quantized_matmul_zero,
]
