"""RotaryEmbedding."""

import numpy as np

from graphmill.engine import (
    UNARY,
    Builder,
    Pattern,
    Unknown,
    Value,
    made_by,
    op,
    operand,
    require,
    rule,
    scaling,
    static,
    variables,
)
from graphmill.plugins.patterns.fusions.algebra import FUSED_TYPES
from graphmill.plugins.patterns.pieces import Piece, piece
from graphmill.plugins.patterns.views import reshaped, viewed

x, low, high, cos, sin = variables("x low high cos sin")
MAX_HOPS = 12


def _joined(first: Pattern, second: Pattern) -> Pattern:
    return op.Concat(first, second, axis=3) | op.Concat(first, second, axis=-1)


DOUBLED = op.Add(op.Mul(x, cos), op.Mul(_joined(op.Neg(high), low), sin))
HALVES = _joined(
    op.Sub(op.Mul(low, cos), op.Mul(high, sin)), op.Add(op.Mul(high, cos), op.Mul(low, sin))
)


def halved(b: Builder, low: Value, high: Value) -> Value:
    """The `[batch, heads, sequence, size]` tensor whose last axis these are the halves of."""
    first, second = piece(b, low), piece(b, high)
    if first is None:
        raise Unknown
    whole = first.whole
    require(len(b.shape(whole)) == 4 and b.dtype(whole) in FUSED_TYPES)
    (size,) = static(b.shape(whole)[3:])
    require(size % 2 == 0 and size and first == Piece(whole, 3, 0, size // 2))
    require(second == Piece(whole, 3, size // 2, size))
    return whole


def _repeats_itself(b: Builder, value: Value) -> bool:
    """Whether the two halves of the last axis are proved equal."""
    for _ in range(MAX_HOPS):
        shape = b.shape(value)
        if b.fact(value).tensor is not None:
            first, second = np.split(b.array(value), 2, axis=-1)
            return np.array_equal(first, second)
        if node := made_by(value, "Concat"):
            on_last = b.site(node).axis() == len(shape) - 1
            return on_last and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        if node := made_by(value, "Gather"):
            require(b.site(node).axis() < len(b.shape(operand(node))) - 1)
        elif node := made_by(value, "Slice"):
            require(len(shape) - 1 not in b.site(node).slices())
        elif found := scaling(b, value):
            value = found[0]
            continue
        else:
            require(viewed(b, value) or made_by(value, *UNARY, "Expand"))
        value = operand(b.site(value).node)
        require(b.shape(value)[-1:] == shape[-1:])
    return False


def angle_table(b: Builder, x: Value, value: Value, is_doubled: bool) -> Value:
    """Cosines or sines as `[batch, sequence, size / 2]`, which onnxruntime will not broadcast."""
    batch, _, length, size = b.shape(x)
    half = static([size])[0] // 2
    shape = (1,) * (4 - len(b.shape(value))) + b.shape(value)
    require(len(shape) == 4 and shape[1] == 1 and shape[3] == (size if is_doubled else half))
    require(not is_doubled or _repeats_itself(b, value))
    table = reshaped(b, value, (shape[0], shape[2], shape[3]))
    if is_doubled:
        table = b.Slice(table, starts=[0], ends=[half], axes=[2])
    return b.Expand(table, b.sizes([batch, length, 1], x))


def _rotated(b: Builder, x: Value, cos: Value, sin: Value, is_doubled: bool) -> Value:
    require(b.shape(x) == b.shape(b.result))
    return b.RotaryEmbedding(x, *(angle_table(b, x, value, is_doubled) for value in (cos, sin)))


@rule("fuse-rotary", DOUBLED, when=lambda b: b.has("RotaryEmbedding"))
def fuse_rotary(b: Builder, x: Value, low: Value, high: Value, cos: Value, sin: Value) -> Value:
    """Fuse `x*cos + (-high, low)*sin` into RotaryEmbedding (from opset 23).

    The tables must hold each angle twice. Interleaved pairs are not fused.
    """
    require(halved(b, low, high) is x)
    return _rotated(b, x, cos, sin, is_doubled=True)


@rule("fuse-rotary-halves", HALVES, when=lambda b: b.has("RotaryEmbedding"))
def fuse_rotary_halves(b: Builder, low: Value, high: Value, cos: Value, sin: Value) -> Value:
    """Fuse `(low*cos - high*sin, high*cos + low*sin)` into RotaryEmbedding (from opset 23)."""
    return _rotated(b, halved(b, low, high), cos, sin, is_doubled=False)


RULES = [fuse_rotary, fuse_rotary_halves]
