"""LayerNormalization, InstanceNormalization and RMSNormalization.

They are fused with a scale of ones; `fold-scale` and `fold-bias` then take in what follows.
"""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    BROADCASTING,
    UNARY,
    Builder,
    Unknown,
    Value,
    at_least,
    made_by,
    op,
    operand,
    operands,
    product,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.fusions.algebra import FUSED_TYPES, as_product, exponent, number

x, gain, offset, mean = variables("x gain offset mean")
MAX_SCALE_ELEMENTS = 1 << 16
MAX_HOPS = 6


def _mean_of(b: Builder, value: Value) -> tuple[Value, list[int]]:
    """The tensor that `value` is the mean of, and the axes, which are kept."""
    node = made_by(value, "ReduceMean", "GlobalAveragePool")
    if node is None:
        raise Unknown
    site = b.site(node)
    if node.op_type == "GlobalAveragePool":
        return operand(node), list(range(2, len(site.shape())))
    require(site.attr("keepdims"))
    return operand(node), sorted(site.axes() or ())


def _root_of(b: Builder, square: Value) -> Value:
    if (node := made_by(square, "Pow")) and exponent(b, node) == 2:
        return operand(node)
    if (node := made_by(square, "Mul")) and node.inputs[0] is node.inputs[1]:
        return operand(node)
    raise Unknown


def _uncentered(b: Builder, value: Value, axes: list[int]) -> Value | None:
    """`x`, where `value` is `x` less its mean over `axes`."""
    with suppress(Unknown):
        if (node := made_by(value, "Sub")) and _mean_of(b, operand(node, 1)) == (
            operand(node),
            axes,
        ):
            return operand(node)
    return None


def read_spread(b: Builder, value: Value) -> tuple[Value, bool, list[int], float]:
    """Reads `variance + epsilon`: the tensor, whether it is centered first, the axes, epsilon."""
    node = made_by(value, "Add")
    if node is None:
        raise Unknown
    moment, small = sorted(operands(node), key=lambda term: number(b, term) is not None)
    epsilon = number(b, small)
    if epsilon is None or epsilon < 0:
        raise Unknown
    if difference := made_by(moment, "Sub"):  # the mean square less the square of the mean
        square, axes = _mean_of(b, operand(difference))
        x = _root_of(b, square)
        require(_mean_of(b, _root_of(b, operand(difference, 1))) == (x, axes))
        return x, True, axes, epsilon
    square, axes = _mean_of(b, moment)
    x = _root_of(b, square)
    raw = _uncentered(b, x, axes)
    return raw or x, raw is not None, axes, epsilon


def _is_convolved(b: Builder, x: Value, hops: int = MAX_HOPS) -> bool:
    """Whether `x` has the spatial sizes of a convolution's output, which are never 0."""
    if made_by(x, "Conv", "ConvTranspose"):
        return True
    node = made_by(x, *UNARY, *BROADCASTING, "Concat") if hops else None
    inputs = operands(node)[:2] if node else []
    alike = (value for value in inputs if (b.fact(value).shape or ())[2:] == b.shape(x)[2:])
    return any(_is_convolved(b, value, hops - 1) for value in alike)


def _normalized(b: Builder, x: Value, centered: bool, axes: list[int], epsilon: float) -> Value:
    shape, dtype = b.shape(x), b.dtype(x)
    require(axes and axes == list(range(axes[0], len(shape))) and dtype in FUSED_TYPES)
    kind, trailing = "LayerNormalization" if centered else "RMSNormalization", shape[axes[0] :]
    size = product(trailing)
    if b.has(kind) and isinstance(size, int) and 0 < size <= MAX_SCALE_ELEMENTS:
        ones = b.constant(np.ones(static(trailing)), dtype)
        return b.make(kind, x, ones, axis=-len(axes), epsilon=epsilon)[0]
    # With a known last size this is a LayerNormalization to runtimes, which they fuse themselves.
    require(centered and axes[0] == 2 and dtype is ir.DataType.FLOAT)
    require(len(axes) > 1 or not isinstance(size, int))
    require(at_least(size, 1) or _is_convolved(b, x))  # onnxruntime's kernel crashes on no elements
    channels = static(shape[1:2])
    require(0 < channels[0] <= MAX_SCALE_ELEMENTS)
    scale, bias = (b.constant(np.full(channels, fill), dtype) for fill in (1, 0))
    return b.InstanceNormalization(x, scale, bias, epsilon=epsilon)


@rule("fuse-normalization", op("Mul", "Div")(...))
def fuse_normalization(b: Builder) -> Value | None:
    """Fuse LayerNormalization (from opset 17), RMSNormalization (23) or InstanceNormalization.

    The variance may come from the centered input or from the mean square, and its root from Sqrt,
    Pow or Reciprocal.
    """
    terms = as_product(b, b.result)
    for value, power in terms.factors:
        if power == -0.5:
            x, centered, axes, epsilon = read_spread(b, value)
            terms.take(value, power)
            tops = [
                v for v, _ in terms.factors if (_uncentered(b, v, axes) if centered else v) is x
            ]
            require(tops)
            terms.take(tops[0])
            return terms.times(b, _normalized(b, x, centered, axes, epsilon))
    return None


@rule("fuse-distributed-normalization", op.Add(op.Mul(x, gain), op.Sub(offset, op.Mul(mean, gain))))
def fuse_distributed_normalization(
    b: Builder, x: Value, gain: Value, offset: Value, mean: Value
) -> Value | None:
    """Fuse a normalization in TensorFlow's form `x*g + (b - mean*g)`, with g = scale /
    deviation."""
    terms = as_product(b, gain)
    for value, power in terms.factors:
        if power == -0.5:
            source, centered, axes, epsilon = read_spread(b, value)
            require(source is x and centered and _mean_of(b, mean) == (x, axes))
            terms.take(value, power)
            return b.Add(terms.times(b, _normalized(b, x, True, axes, epsilon)), offset)
    return None


RULES = [fuse_normalization, fuse_distributed_normalization]
