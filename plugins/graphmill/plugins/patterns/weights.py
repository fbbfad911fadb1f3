"""Scales, shifts, normalizations and padding, folded into the layer beside them."""

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    CONSTANT,
    Array,
    Builder,
    Ints,
    Unknown,
    Value,
    at_least,
    made_by,
    op,
    operand,
    operands,
    optional_operand,
    require,
    rule,
    scaling,
    variables,
)
from graphmill.plugins.patterns.layers import (
    LAYERS,
    Affine,
    keeps_steps,
    layer,
    scaled_weight,
    with_affine,
)
from graphmill.plugins.patterns.portable import attention_steps, is_attention_scale, is_portable
from graphmill.plugins.patterns.steps import is_round, reaches_step
from graphmill.plugins.patterns.views import VIEWS

x, c, gate, padded, pads, left, right = variables("x c gate padded pads left right")
MAX_HOPS = 8
_MIN_SCALE = 2.0**-7  # a factor between this and 1 can move through a product even in float16
_LAYER = x @ op(*LAYERS)(...)


def _per_channel(b: Builder, found: Affine, x: Value, c: Value) -> Array:
    """The constant `c`, which must vary along the channel axis at most and not enlarge `x`."""
    shape = b.shape(c)
    rank = 2 if made_by(x, "Gemm") else len(b.fact(x).shape or [0] * -found.axis)
    wide = {axis - len(shape): dim for axis, dim in enumerate(shape) if dim != 1}
    require(len(shape) <= rank and wide in ({}, {found.axis: found.channels}))
    return b.array(c).astype(np.float64).ravel()


@rule("fold-scale", op.Mul(_LAYER, c @ CONSTANT) | op.Div(_LAYER, c @ CONSTANT))
def fold_scale(b: Builder, x: Value, c: Value) -> Value:
    """Fold a factor for each channel into a layer, a normalization or an embedding table."""
    found = layer(b, x)
    factor = _per_channel(b, found, x, c)
    require(np.isfinite(factor).all() and factor.all())
    return with_affine(b, found, factor if b.node.op_type == "Mul" else 1 / factor, 0.0)


@rule("fold-bias", op.Add(_LAYER, c @ CONSTANT) | op.Sub(_LAYER, c @ CONSTANT))
def fold_bias(b: Builder, x: Value, c: Value) -> Value:
    """Fold a shift for each channel into the bias of a layer or a normalization."""
    found = layer(b, x)
    shift = _per_channel(b, found, x, c)
    require(found.takes_bias and shift.any())
    if found.bias and not b.allows("finite"):
        # A shift that is lost beside the bias may be an epsilon that matters once they cancel.
        old, eps = np.abs(b.array(found.bias).ravel()), np.finfo(b.dtype(c).numpy()).eps
        require((np.abs(shift) >= old * eps**0.5).any())
        require(((np.abs(shift) >= old * eps * 8) | (shift == 0)).all())
    return with_affine(b, found, 1.0, shift if b.node.op_type == "Add" else -shift)


@rule("fold-batch-norm", op.BatchNormalization(_LAYER, ...))
def fold_batch_norm(b: Builder, x: Value) -> Value:
    """Fold BatchNormalization into the Conv, ConvTranspose, Gemm or MatMul before it."""
    site, found = b.site(), layer(b, x)
    require(len(b.node.outputs) == 1 and not site.attr("training_mode"))
    require(made_by(x, "Conv", "ConvTranspose", "Gemm") or found.axis == 1 - len(b.shape(x)))
    require(all(site.shape(index) == (found.channels,) for index in range(1, 5)))
    gain, bias, mean, variance = (site.array(index).astype(np.float64) for index in range(1, 5))
    require((variance + site.attr("epsilon") > 0).all())
    scale = gain / np.sqrt(variance + site.attr("epsilon"))
    if made_by(x, "MatMul"):
        shift = b.constant(bias - mean * scale, b.dtype(x))
        return b.Add(with_affine(b, found, scale, 0.0), shift)
    return with_affine(b, found, scale, bias - mean * scale)


def _absorbing(b: Builder, value: Value, factor: float, hops: int = MAX_HOPS) -> Value:
    """`value * factor`, with the factor in the weights of a layer that only `value` depends on."""
    require(hops and b.is_private(value))
    if node := made_by(value, *VIEWS, "Transpose"):
        return b.copy(node, _absorbing(b, operand(node), factor, hops - 1), *node.inputs[1:])
    node = made_by(value, "MatMul")
    if node is None or b.fact(operand(node, 1)).tensor is not None:
        return with_affine(b, layer(b, value), factor, 0.0)
    require(_MIN_SCALE <= abs(factor) <= 1)
    left, right = operands(node)
    try:
        return b.MatMul(_absorbing(b, left, factor, hops - 1), right)
    except Unknown:
        return b.MatMul(left, _absorbing(b, right, factor, hops - 1))


@rule("fold-distant-scale", op("Mul", "Div")(...))
def fold_distant_scale(b: Builder) -> Value | None:
    """Move a scalar factor back through reshapes, transposes and products into weights."""
    found = scaling(b, b.result)
    if found is None or is_attention_scale(b, b.result, found[0]):
        return None
    return _absorbing(b, *found)


@rule("gather-scales", op.MatMul(left, right @ op("Mul", "Div")(...)))
def gather_scales(b: Builder, left: Value, right: Value) -> Value | None:
    """Merge the scale of a MatMul's second operand into the first's scale or weights."""
    if (found := scaling(b, right)) is None or not b.is_private(left, right):
        return None
    plain, factor = found
    require(_MIN_SCALE <= abs(factor) <= 1)
    is_attention = bool(attention_steps(b, b.result))
    if (other := scaling(b, left)) is None:
        return None if is_attention else b.MatMul(_absorbing(b, left, factor), plain)
    require(abs(other[1]) <= 1 and abs(other[1] * factor) >= _MIN_SCALE)
    require(b.dtype(left).bitwidth > 16)  # the joint factor would be rounded coarsely
    require(is_round(np.array([other[1], factor])).all() or not reaches_step(b, b.result))
    both = b.constant(other[1] * factor, b.dtype(left))
    if is_attention and b.dtype(left) is ir.DataType.FLOAT:
        return b.Mul(b.MatMul(other[0], plain), both)  # as the transformer optimizer expects
    return b.MatMul(b.Mul(other[0], both), plain)


@rule("fold-input-scale", op("Conv", "ConvTranspose", "Gemm", "MatMul")(x, c @ CONSTANT, ...))
def fold_input_scale(b: Builder, x: Value, c: Value) -> Value | None:
    """One factor on a layer's input goes into its weights."""
    found = scaling(b, x)
    # After another product the factor is likely part of an activation that runtimes fuse.
    if found is None or not b.is_private(x) or made_by(found[0], "Mul"):
        return None
    require(b.dtype(c) in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and b.tensor(c).size)
    require(keeps_steps(b, c, np.array(found[1])))
    weight = scaled_weight(b, c, np.array(found[1]))
    return b.copy(b.node, found[0], weight, *b.node.inputs[2:])


@rule("fold-gated-residual", op.Add(left, right @ op.Mul(left, gate @ op.HardSigmoid(_LAYER, ...))))
def fold_gated_residual(b: Builder, x: Value, gate: Value, left: Value, right: Value) -> Value:
    """Turn `x + x * HardSigmoid(layer)` into `x * Clip(layer, 1, 2)`.

    That is a squeeze-and-excitation block with a shortcut. The slope and offset go into the layer.
    """
    site = b.site(gate)
    require(b.opset >= 11 and b.is_private(gate, right) and b.dtype(x) is ir.DataType.FLOAT)
    require(site.attr("alpha") and not reaches_step(b, b.result))
    line = with_affine(b, layer(b, x), site.attr("alpha"), site.attr("beta") + 1)
    return b.Mul(left, b.Clip(line, *(b.constant(end, b.dtype(x)) for end in (1, 2))))


@rule("zero-bias", op("Conv", "ConvTranspose")(x, c, 0, ...))
def zero_bias(b: Builder, x: Value, c: Value) -> Value:
    """A convolution needs no bias of zeros."""
    return b.copy(b.node, x, c)


@rule(
    "fold-pad", op("Conv", "AveragePool")(padded @ op.Pad(x, ..., pads=pads, mode="constant"), ...)
)
def fold_pad(b: Builder, x: Value, padded: Value, pads: Ints) -> Value:
    """Merge a Pad of zeros on the spatial axes into the `pads` of a Conv or AveragePool."""
    site, pad, rank = b.site(), b.site(padded), len(pads) // 2
    fill = optional_operand(pad.node, 2)
    require(not pad.attr("value") and (fill is None or b.fill(fill) == 0) and not pad.has(3))
    require(min(pads, default=-1) >= 0 and not any(pads[:2] + pads[rank : rank + 2]))
    require(site.attr("auto_pad") in ("NOTSET", "VALID"))
    own = (site.attr("auto_pad") == "NOTSET" and site.attr("pads")) or [0] * 2 * (rank - 2)
    total = [a + more for a, more in zip(own, pads[2:rank] + pads[rank + 2 :], strict=True)]
    counted = {}
    if b.node.op_type == "AveragePool":
        require(not is_portable(b))  # OpenCV 4 ignores count_include_pad
        require((site.attr("count_include_pad") or not any(own)) and not site.attr("ceil_mode"))
        require(all(p < k for p, k in zip(total, site.attr("kernel_shape") * 2, strict=True)))
        require(all(at_least(dim, 1) for dim in b.shape(x)[2:]))  # pools refuse an empty image
        counted = {"count_include_pad": 1}
    return b.copy(b.node, x, *b.node.inputs[1:], pads=total, auto_pad=None, **counted)


RULES = [
    fold_scale,
    fold_bias,
    fold_batch_norm,
    fold_distant_scale,
    gather_scales,
    fold_input_scale,
    fold_gated_residual,
    zero_bias,
    fold_pad,
]
