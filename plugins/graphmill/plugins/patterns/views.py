"""Reshape, Squeeze, Unsqueeze and Flatten: one tensor in another shape."""

from collections.abc import Sequence

from graphmill.engine import (
    REDUCTIONS,
    RESHAPES,
    Builder,
    Dim,
    Shape,
    Unknown,
    Value,
    at_least,
    made_by,
    op,
    operand,
    require,
    rule,
    variables,
)
from graphmill.plugins.patterns.portable import is_portable

x, target, reduced = variables("x target reduced")
VIEWS = sorted(RESHAPES)


def viewed(b: Builder, value: Value) -> Value | None:
    """The tensor that `value` only reshapes. A Transpose that moves axes of size 1 does no more."""
    if node := made_by(value, *VIEWS):
        return operand(node)
    if (node := made_by(value, "Transpose")) and (shape := b.fact(operand(node)).shape):
        moved = [axis for axis in b.site(node).perm() if shape[axis] != 1]
        return operand(node) if moved == sorted(moved) else None
    return None


def _inserted_ones(short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """The axes at which inserting 1s turns `short` into `long`; None if that cannot."""
    axes, rest = [], list(short)
    for axis, dim in enumerate(long):
        if rest and rest[0] == dim:
            del rest[0]
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes


def constant_target(source: Shape | None, shape: Shape, free_axis: int | None = None) -> list[int]:
    """`shape` as numbers, with 0 to copy a size and -1 for the rest.

    -1 fails when the other sizes hold a 0, so beside dynamic sizes it may stand only at
    `free_axis`, where the model had it already.
    """
    entries = [
        dim
        if isinstance(dim, int) and dim
        else 0
        if source and source[axis : axis + 1] == (dim,)
        else -1
        for axis, dim in enumerate(shape)
    ]
    if -1 in entries:
        others = [dim for dim, entry in zip(shape, entries, strict=True) if entry != -1]
        require(len(others) == len(shape) - 1)
        require(entries.index(-1) == free_axis or all(at_least(dim, 1) for dim in others))
    return entries


def reshaped(b: Builder, x: Value, shape: Shape, free_axis: int | None = None) -> Value:
    """`x` in `shape`, by at most one node with constant settings."""
    source = b.fact(x).shape
    if source == shape:
        return x
    axes = None if source is None else _inserted_ones(source, shape)
    if axes and (len(axes) == 1 or not is_portable(b)):  # OpenCV 4 takes only one axis
        return b.Unsqueeze(x, axes=axes)
    if source is not None and (axes := _inserted_ones(shape, source)):
        return b.Squeeze(x, axes=axes)
    return b.Reshape(x, b.constant(constant_target(source, shape, free_axis)))


def _free_axis(b: Builder) -> int | None:
    site = b.site()
    if b.node.op_type != "Reshape" or site.attr("allowzero"):
        return None
    elements = site.fact(1).elements or ()
    return elements.index(-1) if -1 in elements else None


@rule("same-shape", op(*VIEWS, "Expand", "Tile")(x, ...))
def same_shape(b: Builder, x: Value) -> Value | None:
    """Remove a Reshape, Squeeze, Unsqueeze, Flatten, Expand or Tile that changes nothing."""
    return x if b.shape(x) == b.shape(b.result) else None


@rule("merge-views", op(*VIEWS, "Transpose")(x, ...))
def merge_views(b: Builder, x: Value) -> Value | None:
    """Merge two reshaping nodes into one, or remove both if they cancel.

    A Transpose that moves only axes of size 1 counts as such a node.
    """
    if (origin := viewed(b, x)) is None or viewed(b, b.result) is None:
        return None
    # The transformer optimizer knows an attention mask by its two Unsqueezes.
    is_mask = origin.is_graph_input() and made_by(x, "Unsqueeze") and made_by(b.result, "Unsqueeze")
    require(not (is_mask and is_portable(b)))
    try:
        return reshaped(b, origin, b.shape(b.result), _free_axis(b))
    except Unknown:
        require(b.node.op_type == "Reshape")
    # The target shape can stay, unless a 0 in it copies a size from the tensor in between.
    target = operand(b.node, 1)
    merged = b.copy(b.node, origin, target)
    if b.site().attr("allowzero") or all(e == -1 or at_least(e, 1) for e in b.elements(target)):
        return merged
    return merged if b.shape(merged) == b.shape(b.result) else None


@rule("reduce-and-reshape", op(*VIEWS)(reduced @ op(*sorted(REDUCTIONS))(x, ...), ...))
def reduce_and_reshape(b: Builder, reduced: Value) -> Value | None:
    """Replace a reshaping after a reduction by the reduction's `keepdims`."""
    node, keeps = b.site(reduced).node, b.site(reduced).attr("keepdims")
    other = b.copy(node, *node.inputs, keepdims=int(not keeps))
    return other if b.is_private(reduced) and b.shape(other) == b.shape(b.result) else None


@rule("constant-reshape", op.Reshape(x, target, ...))
def constant_reshape(b: Builder, x: Value, target: Value) -> Value | None:
    """Replace a computed target shape by a constant that uses 0 and -1."""
    if b.fact(target).tensor is not None:
        return None
    entries = constant_target(b.fact(x).shape, b.shape(b.result), _free_axis(b))
    return b.Reshape(x, b.constant(entries))


@rule("constant-expand", op.Expand(x, target))
def constant_expand(b: Builder, x: Value, target: Value) -> Value | None:
    """In an Expand's target, 1 stands for a size that the input has already."""
    if b.fact(target).tensor is not None:
        return None
    shape = b.shape(b.result)
    source = (1,) * (len(shape) - len(b.shape(x))) + b.shape(x)
    entries = [1 if dim == had else dim for dim, had in zip(shape, source, strict=True)]
    return b.Expand(x, b.sizes(entries))


RULES = [same_shape, merge_views, reduce_and_reshape, constant_reshape, constant_expand]
