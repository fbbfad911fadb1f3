"""Layers with constant weights, which can take a scale and a shift for each output channel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    Array,
    Builder,
    Value,
    made_by,
    operand,
    operands,
    optional_operand,
    product,
    require,
    static,
)
from graphmill.plugins.patterns.steps import has_round_channel, is_round, reaches_step

MAX_COPIED_BYTES = 4096
"""A shared weight must be copied before it is changed. Larger ones are left as they are."""
_MEASURING_NORMS = ("InstanceNormalization", "LayerNormalization", "RMSNormalization")
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class Affine:
    """An output that is linear in `weight`, plus `bias` along its axis `axis` from the end."""

    weight: Value
    bias: Value | None
    axis: int
    channels: int
    spread: Callable[[Array], Array]
    """Shapes one factor for each channel so that it multiplies the weight."""
    build: Callable[[Value, Value | None], Value]
    takes_bias: bool = True
    may_be_exact: bool = True
    """False for the normalizations that divide by a computed root, which always rounds."""


def _along(axis: int, rank: int) -> Callable[[Array], Array]:
    return lambda scale: scale.reshape([-1 if i == axis else 1 for i in range(rank)])


def _conv(b: Builder, node: ir.Node) -> Affine:
    shape = static(b.shape(operand(node, 1)))
    channels, spread = shape[0], _along(0, len(shape))
    if node.op_type == "ConvTranspose":  # its weight is [inputs, outputs of one group, ...]
        groups = b.site(node).attr("group")
        channels = shape[1] * groups

        def spread(scale: Array, /) -> Array:
            rows = np.repeat(scale.reshape(groups, -1), shape[0] // groups, axis=0)
            return rows.reshape(shape[:2] + [1] * (len(shape) - 2))

    return _plain(b, node, 1 - len(shape), channels, spread)


def _plain(
    b: Builder, node: ir.Node, axis: int, channels: int, spread: Callable[[Array], Array]
) -> Affine:
    """For operators whose inputs begin with the data, the weight and the bias."""

    def build(weight: Value, bias: Value | None) -> Value:
        return b.copy(node, node.inputs[0], weight, bias, *node.inputs[3:])

    takes_bias = node.op_type not in ("MatMul", "RMSNormalization")
    may_be_exact = node.op_type not in _MEASURING_NORMS
    weight, bias = operand(node, 1), optional_operand(node, 2)
    return Affine(weight, bias, axis, channels, spread, build, takes_bias, may_be_exact)


def _product(b: Builder, node: ir.Node) -> Affine:
    site, shape = b.site(node), static(b.shape(operand(node, 1)))
    require(len(shape) == 2 and site.attr("beta") in (1, None))
    axis = 0 if site.attr("transB") else 1
    return _plain(b, node, -1, shape[axis], _along(axis, 2))


def _channel_norm(b: Builder, node: ir.Node) -> Affine:
    require(not b.site(node).attr("training_mode") and b.site(node).attr("spatial") != 0)
    (channels,) = static([product(b.shape(operand(node, 1)))])
    return _plain(b, node, 1 - len(b.shape(operand(node))), channels, lambda scale: scale)


def _last_axis_norm(b: Builder, node: ir.Node) -> Affine:
    shape = static(b.shape(operand(node, 1)))
    require(len(shape) == 1 and b.shape(operand(node))[-1] == shape[0])
    return _plain(b, node, -1, shape[0], lambda scale: scale)


def _embedding(b: Builder, node: ir.Node) -> Affine:
    table = operand(node)
    require(len(b.shape(table)) == 2 and b.site(node).axis() == 0)
    channels = static(b.shape(table))[1]
    return Affine(
        table, None, -1, channels, _along(1, 2), lambda w, _: b.copy(node, w, node.inputs[1]), False
    )


def _biased_product(b: Builder, node: ir.Node) -> Affine:
    """Describe a MatMul followed by an Add of a constant as one layer."""
    total, bias = sorted(operands(node), key=lambda value: b.fact(value).tensor is not None)
    require(made_by(total, "MatMul") and b.shape(total) == b.shape(node.outputs[0]))
    inner = layer(b, total)

    def build(weight: Value, new_bias: Value | None) -> Value:
        result = total if weight is inner.weight else inner.build(weight, None)
        return b.Add(result, new_bias)

    return Affine(inner.weight, bias, -1, inner.channels, inner.spread, build)


_KINDS = {
    "Add": _biased_product,
    "BatchNormalization": _channel_norm,
    "Conv": _conv,
    "ConvTranspose": _conv,
    "Gather": _embedding,
    "Gemm": _product,
    "InstanceNormalization": _channel_norm,
    "LayerNormalization": _last_axis_norm,
    "MatMul": _product,
    "RMSNormalization": _last_axis_norm,
}
LAYERS = tuple(_KINDS)


def layer(b: Builder, value: Value) -> Affine:
    """Describe the layer that produces `value`. Declines if `value` has other readers."""
    node = made_by(value, *LAYERS)
    require(node and len(node.outputs) == 1 and b.is_private(value) and b.dtype(value) in _FLOATS)
    assert node is not None
    found = _KINDS[node.op_type](b, node)
    require(b.tensor(found.weight).size and b.dtype(found.weight) == b.dtype(value))
    require(found.bias is None or b.tensor(found.bias).size in (1, found.channels))
    require(found.bias is None or product(b.shape(found.bias)[:-1]) == 1)
    return found


def keeps_steps(b: Builder, weight: Value, factor: Array, *shifts: Array) -> bool:
    """Whether folding these into `weight` cannot change the result of a later Floor or the like."""
    is_power_of_two = np.abs(np.frexp(factor)[0]) == 0.5
    if (is_round(factor) | is_power_of_two).all() and all(is_round(s).all() for s in shifts):
        return True
    if not reaches_step(b, b.result):
        return True
    array = b.array(weight)
    if factor.size > 1:
        return not has_round_channel(array, _shared_axes(array, factor))
    every = range(array.ndim)  # one factor does not tell which axis has the channels
    return not any(has_round_channel(array, tuple(a for a in every if a != c)) for c in every[:2])


def _shared_axes(weights: Array, factor: Array) -> tuple[int, ...]:
    return tuple(a for a in range(weights.ndim) if not factor.ndim or factor.shape[a] == 1)


def scaled_weight(b: Builder, weight: Value, factor: Array) -> Value:
    """`weight * factor`. Declines if that overflows, or comes near to underflowing."""
    tensor = b.tensor(weight)
    require(b.is_private(weight) or tensor.nbytes <= MAX_COPIED_BYTES)
    dtype = tensor.dtype.numpy()
    array, limits = tensor.numpy(), np.finfo(dtype)
    shared = _shared_axes(array, factor)
    ends = (np.abs(end(shared, keepdims=True), dtype=float) for end in (array.max, array.min))
    before = np.maximum(*ends)  # the largest weight of each channel
    after, tiny = before * np.abs(factor), float(limits.tiny)
    require(after.max() < float(limits.max) and after.max() >= min(before.max(), tiny**0.5))
    require(((after >= 16 * tiny) | (after >= before / 16) | (factor == 0)).all())
    precise = np.promote_types(dtype, np.float32)
    require(np.abs(factor).max() < np.finfo(precise).max)
    return b.computed(lambda array: array * factor.astype(precise), tensor)


def with_affine(b: Builder, found: Affine, scale: Array | float, shift: Array | float) -> Value:
    """The layer's output times `scale` plus `shift`, each one number or one for each channel."""
    scale, shift = (np.broadcast_to(np.float64(v), found.channels) for v in (scale, shift))
    weight, dtype = found.weight, b.dtype(found.weight)
    require(not found.may_be_exact or keeps_steps(b, weight, found.spread(scale), shift))
    if (scale != 1).any():
        weight = scaled_weight(b, weight, found.spread(scale))
    if found.bias is None and not shift.any():
        return found.build(weight, None)
    require(found.takes_bias)
    bias = shift + (b.array(found.bias).ravel() * scale if found.bias else 0)
    require(np.abs(bias).max() < np.finfo(dtype.numpy()).max)
    return found.build(weight, b.constant(bias, dtype))
