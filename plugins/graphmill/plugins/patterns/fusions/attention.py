"""Softmax(Q Kᵀ · scale + mask) V as one Attention node."""

from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Dim,
    Shape,
    Unknown,
    Value,
    assuming_filled,
    at_least,
    made_by,
    op,
    operand,
    operands,
    require,
    rule,
    scalar,
    scaling,
    static,
    variables,
)
from graphmill.plugins.patterns.fusions.algebra import FUSED_TYPES

weights, v, probabilities = variables("weights v probabilities")
MAX_STEPS = 8
FIRST_OPSET = 23
SWAP_HEADS, SPLIT_KEYS = [0, 2, 1, 3], [0, 2, 3, 1]
"""The Transposes that give attention its queries or values, and its keys."""
ABSORBING = -1e30  # so large that adding any realistic score leaves it unchanged


@dataclass
class Scores:
    """The scale, cap and masks that are applied between Q Kᵀ and the Softmax."""

    product: ir.Node
    scale: float = 1.0
    softcap: float | None = None
    biases: list[Value] = field(default_factory=list)
    is_filled: bool = False
    """Whether a bias stands for a Where, which would also have hidden NaN and infinity."""


def is_requested(b: Builder) -> bool:
    """Whether the user asked for an opset with Attention, and so accepts its edge cases."""
    return (b.settings.opset or 0) >= FIRST_OPSET


def same_batch(q: Shape, *batches: Dim) -> bool:
    """Whether these are the batch size of the queries, which Attention refuses if empty."""
    filled = assuming_filled(q)
    return all(filled(batch) == filled(q[0]) for batch in batches)


def same_length(b: Builder, q: Shape, first: Dim, second: Dim) -> bool:
    """Whether two lengths of keys that broadcast together may be taken for equal.

    If each is the queries' length plus that of a cache, they differ only when one query meets one
    empty and one filled cache. A request for faster attention gives that up.
    """
    caches = [length - q[-2] for length in (first, second)]
    are_cached = all(not isinstance(cache, int) and at_least(cache, 0) for cache in caches)
    return first == second or (are_cached and (is_requested(b) or b.target.name != "standard"))


def _uncast(value: Value) -> Value:
    """Look through a Cast between floats, which half-precision models put around a Softmax."""
    node = made_by(value, "Cast")
    is_float = node and node.attributes.get_int("to") in FUSED_TYPES
    return operand(node) if node and is_float else value


def read_scores(b: Builder, value: Value, steps: int = MAX_STEPS) -> Scores:
    require(steps and b.is_private(value))
    if node := made_by(value, "MatMul"):
        return Scores(node)
    if scaled := scaling(b, value):
        inner, factor = scaled
        require(factor > 0)
        if tanh := made_by(inner, "Tanh"):  # cap * tanh(scores / cap)
            found = read_scores(b, operand(tanh), steps - 1)
            require(not found.biases and not found.softcap and b.is_private(inner))
            return Scores(found.product, found.scale * factor, softcap=factor)
        found = read_scores(b, inner, steps - 1)
        require(not found.biases and not found.softcap)
        return Scores(found.product, found.scale * factor)
    if node := made_by(value, "Where"):
        test, *options = operands(node)
        fills = [scalar(b, option) for option in options]
        require(fills.count(None) == 1 and min(f for f in fills if f is not None) <= ABSORBING)
        found = read_scores(b, options[fills.index(None)], steps - 1)
        dtype = b.dtype(value)
        # The fill replaces the earlier biases too: otherwise masked positions would differ.
        kept = reduce(b.Add, found.biases) if found.biases else b.constant(0, dtype)
        chosen = (kept if fill is None else b.constant(fill, dtype) for fill in fills)
        found.biases, found.is_filled = [b.Where(test, *chosen)], True
        return found
    if node := made_by(value, "Add"):
        left, right = operands(node)
        try:
            found, bias = read_scores(b, left, steps - 1), right
        except Unknown:
            found, bias = read_scores(b, right, steps - 1), left
        found.biases.append(bias)
        return found
    raise Unknown


def unscaled(b: Builder, value: Value) -> tuple[Value, float]:
    found = scaling(b, value)
    return found if found and found[1] > 0 else (value, 1.0)


def _lifted(b: Builder, mask: Value) -> Value:
    """The mask with its type's lowest number raised by one step.

    Added to the scores, that number makes a row that is all masked attend evenly. onnxruntime's
    Attention takes it for minus infinity instead, and gives zeros.
    """
    dtype = b.dtype(mask)
    lowest = np.finfo(dtype.numpy()).min
    above = b.constant(np.nextafter(lowest, 0, dtype=dtype.numpy()), dtype)
    if (node := made_by(mask, "Where")) and all(
        scalar(b, v) is not None for v in operands(node)[1:]
    ):
        test, *fills = operands(node)
        keeps_rank = all(len(b.shape(fill)) <= len(b.shape(test)) for fill in fills)
        if keeps_rank:
            return b.Where(test, *(above if scalar(b, fill) == lowest else fill for fill in fills))
    return b.Where(b.Equal(mask, b.constant(lowest, dtype)), above, mask)


def _mask(b: Builder, biases: list[Value], q: Value, v: Value) -> Value | None:
    """The sum of the biases, with its last two axes written out, as onnxruntime needs."""
    if not biases:
        return None
    mask = reduce(b.Add, biases)
    require(b.dtype(mask) == b.dtype(q))
    mask = _lifted(b, mask)
    queries, keys, found = b.shape(q)[-2], b.shape(v)[-2], b.shape(mask)[-2:]
    if len(found) < 2 or found[0] != queries or not same_length(b, b.shape(q), found[1], keys):
        mask = b.Expand(mask, b.sizes([queries, keys], q, v))
    return b.Unsqueeze(mask, axes=[1]) if len(b.shape(q)) == len(b.shape(mask)) == 3 else mask


def _check_shapes(b: Builder, q: Shape, keys: Shape, v: Shape, weights: Shape) -> None:
    """The products and masks may broadcast, but Attention does not enlarge any operand."""
    require(len(q) == len(keys) == len(v) == len(weights))
    require(same_batch(q, keys[0], v[0], weights[0]))
    require(q[1:-2] == keys[1:-2] == v[1:-2] and weights[1:-1] == q[1:-1])
    require(same_length(b, q, keys[-1], v[-2]))
    require(0 not in (*q, *static(q[-1:]), *v))


def _edge_cases_are_accepted(b: Builder, q: Value, v: Value) -> bool:
    """The kernel refuses empty operands, spreads NaN past masks and rounds float16 coarsely."""
    is_filled = all(at_least(dim, 1) for dim in (*b.shape(q), *b.shape(v)))
    return is_requested(b) or (is_filled and b.allows("finite") and b.dtype(q) is ir.DataType.FLOAT)


_GUARDED = op.Where(op.IsNaN(probabilities), 0, probabilities)


@rule(
    "fuse-attention",
    op.MatMul(weights @ (_GUARDED | probabilities @ op("Softmax", "Cast")(...)), v),
    when=lambda b: b.has("Attention"),
)
def fuse_attention(b: Builder, weights: Value, probabilities: Value, v: Value) -> Value | None:
    """Fuse Attention (from opset 23), with or without an axis for the heads.

    It takes scales anywhere, added and filled masks, a soft cap and a NaN guard.
    """
    softmax = made_by(_uncast(probabilities), "Softmax")
    if softmax is None:
        return None
    found = read_scores(b, _uncast(operand(softmax)))
    (q, q_scale), (keys, k_scale) = (unscaled(b, value) for value in operands(found.product))
    rank = len(b.shape(q))
    require(rank in (3, 4) and b.site(softmax).axis() == rank - 1 and b.is_private(weights))
    require(b.dtype(q) == b.dtype(v) in FUSED_TYPES)
    require(_edge_cases_are_accepted(b, q, v))
    _check_shapes(b, *map(b.shape, (q, keys, v, weights)))
    k = b.Transpose(keys, perm=[*range(rank - 2), rank - 1, rank - 2])
    heads = 1 if rank == 3 else None
    fused = b.Attention(
        *(q, k, v, _mask(b, found.biases, q, v)),
        scale=found.scale * q_scale * k_scale,
        softcap=found.softcap,
        q_num_heads=heads,
        kv_num_heads=heads,
    )
    return fused if softmax in b.effect({b.result: fused}).dead else None


@rule("guard-by-threshold", op.Where(op.IsNaN(weights), 0, weights @ op.Softmax(...)))
def guard_by_threshold(b: Builder, weights: Value) -> Value:
    """Replace the IsNaN and Where that guard a Softmax by a faster ThresholdedRelu.

    A probability that is not above zero is zero or NaN. It needs opset 10 and the target
    `onnxruntime`.
    """
    require(b.target.allows("com.microsoft") and not b.has("Attention"))
    require(b.dtype(weights) is ir.DataType.FLOAT and b.shape(weights) == b.shape(b.result))
    return b.ThresholdedRelu(weights, alpha=0.0)


RULES = [fuse_attention, guard_by_threshold]
