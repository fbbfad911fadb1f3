"""Attention as one of onnxruntime's own operators, or with fewer copies of its operands."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Dim,
    Unknown,
    Value,
    at_least,
    made_by,
    op,
    operand,
    operands,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.forms.masks import choice, has_finite_scores
from graphmill.plugins.patterns.forms.products import INTEGER_PRODUCT, joined, linear_giving
from graphmill.plugins.patterns.forms.shared import may_fuse, shared
from graphmill.plugins.patterns.fusions.attention import (
    SPLIT_KEYS,
    SWAP_HEADS,
    read_scores,
    unscaled,
)
from graphmill.plugins.patterns.fusions.heads import unrepeated
from graphmill.plugins.patterns.views import reshaped, viewed

x, y, scores, weights, guarded = variables("x y scores weights guarded")
_SWAP_LAST = [0, 1, 3, 2]
_WEIGHTS = weights @ op.Softmax(scores, ...)
_GUARD = op.ThresholdedRelu(_WEIGHTS, alpha=0.0) | op.Where(op.IsNaN(weights), 0, _WEIGHTS)
_ATTENTION = op.Transpose(op.MatMul(_WEIGHTS | guarded @ _GUARD, y), perm=SWAP_HEADS)


def _heads_into_rows(b: Builder, x: Value, times: int) -> Value:
    """Reshape `[batch, heads * times, rows, size]` to `[batch, heads, times * rows, size]`.

    The sizes are computed, because -1 in a Reshape fails on an empty batch.
    """
    by_heads, by_rows = b.constant([1, times, 1, 1]), b.constant([1, 1, times, 1])
    key = b.shape(x), times
    return b.Reshape(x, shared(b, key, lambda: b.Div(b.Mul(b.Shape(x), by_rows), by_heads)))


@rule("heads-into-rows", op.MatMul(x, y))
def heads_into_rows(b: Builder, x: Value, y: Value) -> Value:
    """Query heads that share a key or value head become rows, so that no head is copied."""
    transpose = made_by(y, "Transpose")
    require(transpose is None or b.site(transpose).perm() == _SWAP_LAST)
    few = unrepeated(b, operand(transpose) if transpose else y, b.shape(x))
    require(b.shape(x)[1] == b.shape(y)[1])
    heads, groups = static([b.shape(x)[1], b.shape(few)[1]])
    right = b.Transpose(few, perm=_SWAP_LAST) if transpose else few
    product = b.MatMul(_heads_into_rows(b, x, heads // groups), right)
    # With the sizes of `x`, later layers keep one batch size and can share their tables.
    sizes = [*b.shape(x)[:3], b.shape(product)[3]]
    target = shared(b, b.shape(b.result), lambda: b.sizes(sizes, x, product))
    return b.Reshape(product, target, allowzero=1 if b.has("Reshape", "allowzero") else None)


@rule("transpose-in-product", op.MatMul(x, op.Transpose(y, perm=SPLIT_KEYS)), when=may_fuse)
def transpose_in_product(b: Builder, x: Value, y: Value) -> Value:
    """The keys are moved in whole rows, and their product transposes them as it reads them."""
    require(b.dtype(x) is ir.DataType.FLOAT and len(b.shape(x)) == 4)
    require(b.is_private(operand(b.node, 1)))
    return b.make("com.microsoft.FusedMatMul", x, b.Transpose(y, perm=SWAP_HEADS), transB=1)[0]


@dataclass(frozen=True)
class _Attention:
    """The operands of an attention, each `[batch, sequence, heads * size]`, and its scale."""

    q: Value
    k: Value
    v: Value
    scale: float
    masks: tuple[Value, ...]
    """What is added to the scores."""


def _before_split(b: Builder, value: Value, perm: list[int]) -> Value:
    """The `[batch, sequence, heads * size]` tensor that `value` has split and transposed."""
    if (node := made_by(value, "Transpose")) is None or b.site(node).perm() != perm:
        raise Unknown
    batch, length, heads, size = b.shape(split := operand(node))
    return reshaped(b, viewed(b, split) or split, (batch, length, heads * size))


def _read(b: Builder, weights: Value, guarded: Value | None, y: Value) -> _Attention:
    found = read_scores(b, operand(b.site(weights).node))
    (q, q_scale), (k, k_scale) = (unscaled(b, value) for value in operands(found.product))
    require(b.dtype(q) is ir.DataType.FLOAT and not found.softcap and b.site(weights).axis() == 3)
    # The masks may broadcast, but a kernel enlarges no operand.
    require(b.shape(q)[:2] == b.shape(k)[:2] == b.shape(y)[:2] and b.shape(k)[3] == b.shape(y)[2])
    require(b.shape(guarded or weights)[:-1] == b.shape(q)[:3])
    require(not (guarded or found.is_filled) or has_finite_scores(b, found))
    if guarded:  # the NaN guard can go only if no row of scores is all minus infinity
        require(len(found.biases) < 2)
        require(all(math.isfinite(sum(choice(b, mask)[1:])) for mask in found.biases))
    return _Attention(
        _before_split(b, q, SWAP_HEADS),
        _before_split(b, k, SPLIT_KEYS),
        _before_split(b, y, SWAP_HEADS),
        scale=found.scale * q_scale * k_scale,
        masks=tuple(found.biases),
    )


def _spread(b: Builder, found: _Attention, mask: Value, heads: Dim) -> Value:
    """`mask` as `[batch, heads, queries, keys]`."""
    batch, queries, _ = b.shape(found.q)
    return b.Expand(mask, b.sizes([batch, heads, queries, b.shape(found.k)[1]], found.q, found.k))


def _bias(b: Builder, found: _Attention) -> Value | None:
    """The masks in full, since onnxruntime 1.20 misreads a bias that the heads share."""
    if not found.masks:
        return None
    key = found.masks, b.shape(b.result)[:3], b.shape(found.k)[1]
    heads = b.shape(b.result)[2]
    return shared(b, key, lambda: _spread(b, found, reduce(b.Add, found.masks), heads))


def _fused(
    b: Builder, found: _Attention, operator: str, *inputs: Value | None, **settings: Any
) -> Value:
    """The result of the fused operator, split into heads again."""
    q, k, (heads, size) = found.q, found.k, static(b.shape(b.result)[2:])

    def attend() -> Value:
        name = f"com.microsoft.{operator}"
        return b.make(name, *inputs, num_heads=heads, scale=found.scale, **settings)[0]

    def zeros() -> Value:
        return b.ConstantOfShape(b.sizes([*b.shape(q)[:2], heads * size], q))

    sizes = *b.shape(q)[:2], b.shape(k)[1]
    if operator == "Attention" or all(at_least(dim, 1) for dim in sizes):
        fused = attend()
    else:  # on empty operands these kernels divide by zero, which ends the process
        is_filled = shared(
            b, ("filled", sizes), lambda: b.Cast(b.Mul(b.Size(q), b.Size(k)), to=ir.DataType.BOOL)
        )
        fused = b.If(is_filled, then_branch=b.branch(attend), else_branch=b.branch(zeros))
    return b.Reshape(fused, b.constant([0, 0, heads, size]))


def _multi_head(b: Builder, found: _Attention, weights: Value) -> Value:
    inputs = found.q, found.k, found.v, None, None, _bias(b, found)
    result = _fused(b, found, "MultiHeadAttention", *inputs)
    require(weights.producer() in b.effect({b.result: result}).dead)
    return result


@rule("lower-attention", _ATTENTION, when=may_fuse)
def lower_attention(b: Builder, weights: Value, guarded: Value | None, y: Value) -> Value | None:
    """Attention without a mask becomes MultiHeadAttention, which never stores all the scores."""
    found = _read(b, weights, guarded, y)
    return None if found.masks else _multi_head(b, found, weights)


@rule("lower-masked-attention", _ATTENTION, when=may_fuse)
def lower_masked(b: Builder, weights: Value, guarded: Value | None, y: Value) -> Value | None:
    """Attention with a mask becomes MultiHeadAttention, which takes the mask as a bias."""
    found = _read(b, weights, guarded, y)
    return _multi_head(b, found, weights) if found.masks else None


def _integer_mask(b: Builder, found: _Attention) -> tuple[Value | None, dict[str, float]]:
    """QAttention takes no bias, but a mask of 1 and 0 with the number to add where it is 0."""
    if not found.masks:
        return None, {}
    test, if_true, if_false = choice(b, found.masks[0])
    require(
        len(found.masks) == 1 and 0 in (if_true, if_false) and math.isfinite(if_true + if_false)
    )
    require(b.shape(found.masks[0])[-3:-2] in ((), (1,)))

    def make() -> Value:
        is_open = b.Cast(b.Not(test) if if_true else test, to=ir.DataType.INT32)
        return b.Squeeze(_spread(b, found, is_open, heads=1), axes=[1])

    mask = shared(b, (test, bool(if_true), b.shape(found.q)), make)
    return mask, {"mask_filter_value": if_true + if_false}


@rule("pack-attention", _ATTENTION, when=may_fuse)
def pack_attention(b: Builder, weights: Value, guarded: Value | None, y: Value) -> Value:
    """Self-attention and the three products before it become Attention, or in int8 QAttention."""
    found = _read(b, weights, guarded, y)
    layers = [linear_giving(b, value) for value in (found.q, found.k, found.v)]
    require(len({(layer.kind, layer.columns) for layer in layers}) == 1)
    (x, matrix, *rest), bias = joined(b, layers, with_bias=True)
    # The lengths are read from the input, since the three products are to go.
    source = operand(layers[0].node)
    found = replace(found, q=source, k=source)
    if layers[0].operator == "MatMul":
        result = _fused(b, found, "Attention", x, matrix, bias, None, None, _bias(b, found))
    else:
        require(layers[0].operator == INTEGER_PRODUCT and b.dtype(source) is ir.DataType.UINT8)
        (x_scale, steps, x_zero, zero, *_), (mask, fill) = rest, _integer_mask(b, found)
        inputs = x, matrix, bias, x_scale, steps, mask, x_zero, zero
        result = _fused(b, found, "QAttention", *inputs, **fill)
    replaced = {weights.producer(), *(layer.node for layer in layers)}
    require(replaced <= b.effect({b.result: result}).dead)
    return result


RULES = [heads_into_rows, transpose_in_product, lower_attention, lower_masked, pack_attention]
