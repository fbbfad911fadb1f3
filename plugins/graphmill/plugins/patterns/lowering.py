"""The `lower` pass: forms of attention that onnxruntime runs faster, with the same answers."""

from collections.abc import Callable, Hashable
from functools import partial

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Unknown,
    Value,
    made_by,
    op,
    operand,
    operands,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.fusions.attention import read_scores, unscaled
from graphmill.plugins.patterns.fusions.heads import unrepeated
from graphmill.plugins.patterns.fusions.rotary import DOUBLED, HALVES, angle_table, halved
from graphmill.plugins.patterns.views import reshaped, viewed

x, y, scores, weights = variables("x y scores weights")
_SWAP_HEADS = [0, 2, 1, 3]
_SWAP_LAST = [0, 1, 3, 2]


def _shared(b: Builder, key: Hashable, make: Callable[[], Value]) -> Value:
    """A value that every layer needs, made only for the first."""
    made: dict[Hashable, Value] = b.memo.setdefault("lower", {})
    if key not in made or not b.is_available(made[key]):
        made[key] = make()
    return made[key]


def _heads_into_rows(b: Builder, x: Value, times: int) -> Value:
    """Reshape `[batch, heads * times, rows, size]` to `[batch, heads, times * rows, size]`.

    The sizes are computed, because -1 in a Reshape fails on an empty batch.
    """
    by_heads, by_rows = b.constant([1, times, 1, 1]), b.constant([1, 1, times, 1])
    key = b.shape(x), times
    return b.Reshape(x, _shared(b, key, lambda: b.Div(b.Mul(b.Shape(x), by_rows), by_heads)))


@rule("heads-into-rows", op.MatMul(x, y))
def heads_into_rows(b: Builder, x: Value, y: Value) -> Value:
    """Query heads that share a key or value head become rows, so that no head is copied."""
    transpose = made_by(y, "Transpose")
    require(transpose is None or b.site(transpose).perm() == _SWAP_LAST)
    shared = unrepeated(b, operand(transpose) if transpose else y, b.shape(x))
    require(b.shape(x)[1] == b.shape(y)[1])
    heads, groups = static([b.shape(x)[1], b.shape(shared)[1]])
    right = b.Transpose(shared, perm=_SWAP_LAST) if transpose else shared
    product = b.MatMul(_heads_into_rows(b, x, heads // groups), right)
    # With the sizes of `x`, later layers keep one batch size and can share their tables.
    sizes = [*b.shape(x)[:3], b.shape(product)[3]]
    target = _shared(b, b.shape(b.result), lambda: b.sizes(sizes, x, product))
    return b.Reshape(product, target, allowzero=1 if b.has("Reshape", "allowzero") else None)


def _may_fuse(b: Builder) -> bool:
    return b.target.allows("com.microsoft")


def _positions(b: Builder, x: Value) -> Value:
    """onnxruntime looks angles up by position, so each token is given a row of its own."""
    zero, one = b.constant(0), b.constant(1)
    batch, length = (b.Gather(b.Shape(x), b.constant(axis)) for axis in (0, 2))
    starts = b.Unsqueeze(b.Mul(b.Range(zero, batch, one), length), axes=[1])
    return b.Add(starts, b.Range(zero, length, one))


def _rows(b: Builder, x: Value, angles: Value, is_doubled: bool) -> Value:
    """A row for each token, then one sequence's worth more, which an empty batch must have too."""
    rows = b.Flatten(angle_table(b, x, angles, is_doubled), axis=2)
    return b.Concat(rows, b.ConstantOfShape(b.sizes([b.shape(x)[2], b.shape(rows)[1]], x)), axis=0)


def _rotated(b: Builder, x: Value, cos: Value, sin: Value, is_doubled: bool) -> Value:
    require(b.shape(x) == b.shape(b.result) and b.dtype(x) is ir.DataType.FLOAT)
    batch, _, length, size = b.shape(x)
    positions = _shared(b, (batch, length), partial(_positions, b, x))
    tables = [
        _shared(b, (angles, batch, length, size), partial(_rows, b, x, angles, is_doubled))
        for angles in (cos, sin)
    ]
    return b.make("com.microsoft.RotaryEmbedding", x, positions, *tables)[0]


@rule("lower-rotary", DOUBLED, when=_may_fuse)
def lower_rotary(b: Builder, x: Value, low: Value, high: Value, cos: Value, sin: Value) -> Value:
    """A rotary embedding becomes onnxruntime's RotaryEmbedding."""
    require(halved(b, low, high) is x)
    return _rotated(b, x, cos, sin, is_doubled=True)


@rule("lower-rotary", HALVES, when=_may_fuse)
def lower_rotary_halves(b: Builder, low: Value, high: Value, cos: Value, sin: Value) -> Value:
    return _rotated(b, halved(b, low, high), cos, sin, is_doubled=False)


def _before_split(b: Builder, value: Value, perm: list[int]) -> Value:
    """The `[batch, sequence, heads * size]` tensor that `value` has split and transposed."""
    if (node := made_by(value, "Transpose")) is None or b.site(node).perm() != perm:
        raise Unknown
    batch, length, heads, size = b.shape(split := operand(node))
    return reshaped(b, viewed(b, split) or split, (batch, length, heads * size))


@rule(
    "lower-attention",
    op.Transpose(op.MatMul(weights @ op.Softmax(scores, ...), y), perm=_SWAP_HEADS),
    when=_may_fuse,
)
def lower_attention(b: Builder, weights: Value, scores: Value, y: Value) -> Value:
    """Attention without a mask becomes MultiHeadAttention, which never stores all the scores."""
    found = read_scores(b, scores)
    require(not found.biases and not found.softcap and b.site(weights).axis() == 3)
    (q, q_scale), (k, k_scale) = (unscaled(b, value) for value in operands(found.product))
    require(b.dtype(q) is ir.DataType.FLOAT and b.is_private(weights, operand(b.node)))
    require(b.shape(q)[:2] == b.shape(k)[:2] == b.shape(y)[:2])
    heads, size = static([b.shape(y)[1], b.shape(y)[3]])
    (fused,) = b.make(
        "com.microsoft.MultiHeadAttention",
        _before_split(b, q, _SWAP_HEADS),
        _before_split(b, k, [0, 2, 3, 1]),
        _before_split(b, y, _SWAP_HEADS),
        num_heads=heads,
        scale=found.scale * q_scale * k_scale,
    )
    return b.Reshape(fused, b.constant([0, 0, heads, size]))


RULES = [heads_into_rows, lower_rotary, lower_rotary_halves, lower_attention]
