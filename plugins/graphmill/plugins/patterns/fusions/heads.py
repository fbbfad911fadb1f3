"""Merging into an Attention node the repeating of heads, the cache, and the split into heads."""

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Replacement,
    Shape,
    Unknown,
    Value,
    made_by,
    op,
    operand,
    operands,
    optional_operand,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.fusions.attention import SWAP_HEADS, same_batch, same_length
from graphmill.plugins.patterns.views import reshaped, viewed

q, k, v, heads = variables("q k v heads")
_PLACELESS = ("scale", "softcap", "softmax_precision")


def unrepeated(b: Builder, value: Value, q: Shape) -> Value:
    """Return the tensor whose heads `value` repeats, as in grouped-query attention."""
    node = made_by(viewed(b, value), "Expand", "Tile")
    if node is None or not len(b.shape(value)) == len(q) == 4:
        raise Unknown
    batch, _, length, size = b.shape(value)
    few, many = b.shape(operand(node)), b.shape(node.outputs[0])
    require(len(few) == len(many) == 5 and few[1:3] == (many[1], 1) and min(static(many[1:3])) > 0)
    require(same_batch(q, batch, few[0], many[0]) and few[4] == many[4] == size)
    require(many[3] == length and same_length(b, q, few[3], length))
    shape, inner = (*few[:2], *few[3:]), viewed(b, operand(node))
    return inner if inner and b.fact(inner).shape == shape else reshaped(b, operand(node), shape)


@rule("group-heads", op.Attention(q, k, v, ...))
def group_heads(b: Builder, q: Value, k: Value, v: Value) -> Value | None:
    """Remove the repeating of key and value heads, which Attention does itself."""
    require(len(b.node.inputs) <= 4 and len(b.node.outputs) == 1)
    k, v = unrepeated(b, k, b.shape(q)), unrepeated(b, v, b.shape(q))
    return (
        b.copy(b.node, q, k, v, optional_operand(b.node, 3))
        if b.shape(k)[1] == b.shape(v)[1]
        else None
    )


def _fitted(b: Builder, past: Value, new: Value) -> Value:
    """The cache with the batch and heads of `new`. Concat lets an empty one differ in those."""
    batch, heads, _, size = b.shape(new)
    if (*b.shape(past)[:2], b.shape(past)[3]) == (batch, heads, size):
        return past
    return b.Reshape(past, b.sizes([batch, heads, -1, size], new))


@rule("attention-cache", op.Attention(q, k @ op.Concat(...), v @ op.Concat(...), ...))
def attention_cache(b: Builder, q: Value, k: Value, v: Value) -> Replacement:
    """Replace the Concats that extend the cache by Attention's past and present operands."""
    require(len(b.node.inputs) <= 4 and len(b.node.outputs) == 1 and k is not v)
    # A past shifts the positions, which would move a causal mask or a window.
    site = b.site()
    assert site.signature is not None
    defaults = site.signature.defaults
    require(
        all(
            name in _PLACELESS or site.attr(name) == defaults.get(name)
            for name in b.node.attributes
        )
    )
    joins = [b.site(value) for value in (k, v)]
    require(all(len(j.facts) == 2 and len(j.shape()) == 4 and j.axis() == 2 for j in joins))
    (past_k, new_k), (past_v, new_v) = (operands(join.node) for join in joins)
    require(len(b.shape(q)) == 4 and b.shape(new_k)[2] == b.shape(new_v)[2] == b.shape(q)[2])
    pasts = _fitted(b, past_k, new_k), _fitted(b, past_v, new_v)
    inputs = (q, new_k, new_v, optional_operand(b.node, 3), *pasts)
    outputs = b.make("Attention", *inputs, outputs=3, **b.node.attributes)
    return dict(zip((b.result, k, v), outputs, strict=True))


def _heads_joined(b: Builder, value: Value) -> Value:
    """The `[batch, sequence, heads * size]` tensor that `value` has split into heads."""
    require(len(b.shape(value)) == 4)
    batch, count, length, size = b.shape(value)
    if (node := made_by(value, "RotaryEmbedding")) and b.is_private(value):
        inner = _heads_joined(b, operand(node))
        return b.copy(node, inner, *node.inputs[1:], num_heads=static([count])[0])
    if (node := made_by(value, "Transpose")) and b.site(node).perm() == SWAP_HEADS:
        value = operand(node)
    else:
        require(1 in (count, length))  # then the heads need no moving
    return reshaped(b, viewed(b, value) or value, (batch, length, count * size))


@rule(
    "join-heads",
    op.Reshape(op.Transpose(heads @ op.Attention(q, k, v, ...), perm=SWAP_HEADS), ...)
    | op.Reshape(heads @ op.Attention(q, k, v, ...), ...),
)
def join_heads(b: Builder, heads: Value, q: Value, k: Value, v: Value) -> Replacement:
    """Remove the Reshapes and Transposes around Attention, by giving it 3-D inputs."""
    node: ir.Node = b.site(heads).node
    require(len(b.shape(heads)) == 4 and len(node.outputs) <= 3)
    require(b.node.inputs[0] is not heads or 1 in b.shape(heads)[1:3])
    joined = [_heads_joined(b, value) for value in (q, k, v)]
    counts = static([b.shape(q)[1], b.shape(k)[1]])
    first = b.copy(node, *joined, *node.inputs[3:], q_num_heads=counts[0], kv_num_heads=counts[1])
    replaced = dict(zip(node.outputs[1:], b.site(first).node.outputs[1:], strict=True))
    replaced[b.result] = reshaped(b, first, b.shape(b.result))
    effect = b.effect(replaced)
    return replaced if node in effect.dead and effect.nodes_saved > 0 else None


RULES = [group_heads, attention_cache, join_heads]
