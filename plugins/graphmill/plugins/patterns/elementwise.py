"""Chains of casts, broadcasts and elementwise operators."""

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    BROADCASTING,
    CONSTANT,
    ONES,
    ZEROS,
    Builder,
    Value,
    broadcast_shapes,
    made_by,
    op,
    operand,
    operands,
    optional_operand,
    require,
    rule,
    variables,
)
from graphmill.plugins.patterns.portable import is_attention_mask

x, y, inner, first, second, test = variables("x y inner first second test")
_T = ir.DataType
_NUMBERS = {_T.BOOL, _T.FLOAT16, _T.FLOAT, _T.DOUBLE} | {
    t for t in _T if t.is_integer() and t.bitwidth >= 8
}
_IDEMPOTENT = ("Abs", "Ceil", "Floor", "Relu", "Round", "Sign")


def _holds(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if narrow is _T.BFLOAT16:
        return wide in (_T.FLOAT, _T.DOUBLE)
    if not {wide, narrow} <= _NUMBERS or (narrow.is_integer() and narrow.bitwidth >= wide.bitwidth):
        return False
    return np.can_cast(narrow.numpy(), wide.numpy())


@rule("merge-casts", op.Cast(inner @ op.Cast(x, ...), ...))
def merge_casts(b: Builder, x: Value, inner: Value) -> Value | None:
    """Remove a lossless Cast that is followed by another Cast."""
    source, middle, final = b.dtype(x), b.dtype(inner), b.dtype(b.result)
    require(_holds(middle, source))
    if final is source:
        return x
    # Out of range, an integer wraps around, but a float's result depends on the processor.
    alike = source.is_floating_point() == middle.is_floating_point() or source is _T.BOOL
    return (
        b.Cast(x, to=final.value)
        if final in _NUMBERS and (alike or _holds(final, source))
        else None
    )


def _unstretched(b: Builder, value: Value) -> Value | None:
    """A smaller tensor that `value` is a broadcast of."""
    if node := made_by(value, "Expand"):
        return operand(node)
    return b.constant(b.fill(value), b.dtype(value)) if made_by(value, "ConstantOfShape") else None


@rule("implicit-broadcast", op(*sorted(BROADCASTING - {"PRelu"}))(...))
def implicit_broadcast(b: Builder) -> Value | None:
    """Remove an operand's Expand if broadcasting against the others gives the same shape."""
    inputs = operands(b.node)
    require(b.opset >= 8)  # Sum, Max, Min and Mean did not broadcast before opset 8
    require(not is_attention_mask(b, b.node))
    for index, value in enumerate(inputs):
        if (small := _unstretched(b, value)) is not None:
            fewer = [*inputs[:index], small, *inputs[index + 1 :]]
            if broadcast_shapes(*map(b.shape, fewer)) == b.shape(b.result):
                return b.copy(b.node, *fewer)
    return None


@rule("merge-expands", op.Expand(op.Expand(x, first), second))
def merge_expands(b: Builder, x: Value, first: Value, second: Value) -> Value | None:
    """Merge two Expands into one."""
    if b.shape(direct := b.Expand(x, second)) == b.shape(b.result):
        return direct
    return b.Expand(x, b.sizes(broadcast_shapes(b.elements(first), b.elements(second))))


def _clip_bounds(b: Builder, value: Value) -> tuple[float, float]:
    site = b.site(value)
    if site.node.op_type == "Relu":
        return 0, np.inf
    if b.opset < 11:
        return site.attr("min"), site.attr("max")
    low, high = (optional_operand(site.node, index) for index in (1, 2))
    return b.array(low).item() if low else -np.inf, b.array(high).item() if high else np.inf


@rule("merge-clips", op("Clip", "Relu")(inner @ op("Clip", "Relu")(x, ...), ...))
def merge_clips(b: Builder, x: Value, inner: Value) -> Value | None:
    """Merge two Clips or Relus into one Clip."""
    (low, high), (floor, ceiling) = _clip_bounds(b, inner), _clip_bounds(b, b.result)
    require(low <= high and floor <= ceiling and b.is_private(inner))
    ends = [min(max(end, floor), ceiling) for end in (low, high)]
    require(all(np.isfinite(ends)))  # without a bound, Clip turns infinity into the largest number
    if b.opset >= 11:
        return b.Clip(x, *(b.constant(end, b.dtype(x)) for end in ends))
    return b.Clip(x, min=float(ends[0]), max=float(ends[1]))


def _chosen(b: Builder, x: Value) -> Value | None:
    return x if b.shape(x) == b.shape(b.result) else None


@rule(
    "regroup-constants",
    op("Add", "Mul")(inner @ op("Add", "Mul")(x, first @ CONSTANT), second @ CONSTANT),
)
def regroup_constants(
    b: Builder, inner: Value, x: Value, first: Value, second: Value
) -> Value | None:
    """(x + a) + b is x + (a + b), and likewise for products. Floats need `--math finite`."""
    name, is_float = b.node.op_type, b.dtype(x).is_floating_point()
    require(made_by(inner, name) and b.is_private(inner) and (b.allows("finite") or not is_float))
    require(1 in (b.tensor(first).size, b.tensor(second).size) or b.shape(first) == b.shape(second))
    with np.errstate(all="ignore"):
        both = (np.add if name == "Add" else np.multiply)(b.array(first), b.array(second))
        underflows = name == "Mul" and (both == 0).any()
    require(not is_float or (np.isfinite(both).all() and not underflows))
    return b.copy(b.node, x, b.constant(both, b.dtype(x)))


RULES = [
    rule(
        "same-type",
        op.Cast(x, ...),
        to=x,
        when=lambda b, x: b.dtype(x) == b.dtype(b.result),
        summary="Remove a Cast to the same type.",
    ),
    merge_casts,
    implicit_broadcast,
    merge_expands,
    rule(
        "idempotent",
        op(*_IDEMPOTENT)(x @ op(*_IDEMPOTENT)(y)),
        to=x,
        when=lambda b, x: made_by(x, b.node.op_type),
        summary="Remove a repeated Abs, Relu, Sign or rounding.",
    ),
    merge_clips,
    rule(
        "known-where",
        op.Where(ONES, x, y) | op.Where(ZEROS, y, x) | op.Where(test, x, x),
        to=_chosen,
        summary="Replace a Where whose choice is known.",
    ),
    rule(
        "negated-where",
        op.Where(inner @ op.Not(test), x, y),
        to=lambda b, test, x, y: b.Where(test, y, x),
        when=lambda b, inner: b.is_private(inner),
        summary="Swap a Where's branches to drop a Not.",
    ),
    # The root of a float is far from 0 and from infinity, so its reciprocal cannot overflow.
    rule(
        "divide-by-root",
        op.Mul(x, inner @ op.Reciprocal(y @ op.Sqrt(first))),
        to=lambda b, x, y: b.Div(x, y),
        when=lambda b, inner: b.is_private(inner),
        summary="x * (1 / sqrt(y)) is a division.",
    ),
    regroup_constants,
]
