"""Slice, Split, Concat and Pad: taking tensors apart and putting them together."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Dim,
    Replacement,
    Unknown,
    Value,
    made_by,
    op,
    operand,
    operands,
    require,
    rule,
    slice_range,
    static,
    variables,
)
from graphmill.plugins.patterns.views import reshaped

x, inner, pads, indices = variables("x inner pads indices")


@dataclass(frozen=True)
class Piece:
    """`whole[start:stop]` along one axis."""

    whole: Value
    axis: int
    start: Dim
    stop: Dim


def piece(b: Builder, value: Value) -> Piece | None:
    """What part of another tensor `value` is, by Slice or by Split."""
    node = value.producer()
    if node is None or not made_by(node.outputs[0], "Slice", "Split"):
        return None
    try:
        site, whole = b.site(node), operand(node)
        if node.op_type == "Split":
            axis = site.axis()
            cuts_of: dict[ir.Node, list[Dim]] = b.memo.setdefault("split-offsets", {})
            if node not in cuts_of:
                cuts_of[node] = [0, *accumulate(b.shape(out)[axis] for out in node.outputs)]
            start = cuts_of[node][value.index() or 0]
            return Piece(whole, axis, start, start + b.shape(value)[axis])
        if cuts := slice_cuts(b, value):
            (axis, (start, count, step)), *more = cuts.items()
            return Piece(whole, axis, start, start + count) if step == 1 and not more else None
    except Unknown:
        pass
    return None


def slice_cuts(b: Builder, sliced: Value) -> dict[int, tuple[Dim, Dim, int]]:
    """The first index, count and step on each axis that a Slice does not take whole."""
    site = b.site(sliced)
    cuts = {
        axis: (*slice_range(site.shape()[axis], start, end, step), step)
        for axis, (start, end, step) in site.slices().items()
    }
    sizes = site.shape()
    return {
        a: cut
        for a, cut in cuts.items()
        if cut != (0, sizes[a], 1) and (cut[1], sizes[a]) != (1, 1)
    }


def _slice(b: Builder, x: Value, ranges: dict[int, tuple[Dim, Dim, int]]) -> Value:
    starts, ends, steps = (static(column) for column in zip(*ranges.values(), strict=True))
    is_plain = set(steps) == {1}
    return b.Slice(
        x, starts=starts, ends=ends, axes=list(ranges), steps=None if is_plain else steps
    )


@rule("merge-slices", op.Slice(inner @ op.Slice(x, ...), ...))
def merge_slices(b: Builder, x: Value, inner: Value) -> Value | None:
    """Merge two Slices. On the same axis, this needs the sizes to be known."""
    ranges = b.site(inner).slices()
    for axis, written in b.site().slices().items():
        if axis in ranges:
            first, count = slice_range(b.shape(x)[axis], *ranges[axis])
            skipped, taken = slice_range(count, *written)
            step = ranges[axis][2] * written[2]
            require(ranges[axis][2] > 0 and 0 < step < 2**31)
            start = first + skipped * ranges[axis][2]
            written = (start, start + taken * step, step)
        ranges[axis] = written
    return _slice(b, x, ranges) if ranges and b.is_private(inner) else None


def _tiling(b: Builder, x: Value, axis: int) -> dict[Value, int]:
    """The unvisited Slices that together cover this axis of `x`, with their sizes, if any do."""
    starts = {}
    for node in x.consumers():
        part = piece(b, node.outputs[0]) if node.op_type == "Slice" and b.is_ahead(node) else None
        if part and (part.whole, part.axis) == (x, axis):
            starts[part.start] = node.outputs[0], part.stop
    tiles: dict[Value, int] = {}
    start = 0
    while start != b.shape(x)[axis]:
        value, stop = starts.get(start, (x, start))
        if not isinstance(stop, int) or stop <= start:
            return {}
        tiles[value], start = stop - start, stop
    return tiles


@rule("slices-to-split", op.Slice(x, ...))
def slices_to_split(b: Builder, x: Value) -> Replacement:
    """Sibling Slices that tile an axis are one Split."""
    if (mine := piece(b, b.result)) is None:
        return None
    tilings: dict[tuple[Value, int], dict[Value, int]] = b.memo.setdefault("slices-to-split", {})
    if (x, mine.axis) not in tilings:  # once for each tensor, however many Slices it has
        tilings[x, mine.axis] = _tiling(b, x, mine.axis)
    if b.result not in tilings[x, mine.axis]:
        return None
    tiles, tilings[x, mine.axis] = tilings[x, mine.axis], {}
    require(len(tiles) > 1)
    outputs = b.make("Split", x, outputs=len(tiles), axis=mine.axis, split=list(tiles.values()))
    return dict(zip(tiles, outputs, strict=True))


def _spans(b: Builder, joined: Value) -> dict[Piece | None, int]:
    """The part of a Concat's output that each input fills, with that input's index."""
    site = b.site(joined)
    if any(fact is None or fact.shape is None for fact in site.facts):
        return {}
    axis = site.axis()
    starts: list[Dim] = [0, *accumulate(site.shape(i)[axis] for i in range(len(site.facts)))]
    return {Piece(joined, axis, *span): index for index, span in enumerate(pairwise(starts))}


@rule("piece-of-concat", op("Slice", "Split")(inner @ op.Concat(...), ...))
def piece_of_concat(b: Builder, inner: Value) -> Replacement:
    """Replace a Slice or Split that cuts a Concat at its seams by the Concat's inputs."""
    known: dict[Value, dict[Piece | None, int]] = b.memo.setdefault("piece-of-concat", {})
    if inner not in known:  # once for each Concat, however many Slices read it
        known[inner] = _spans(b, inner)
    concat = inner.producer()
    indices = [known[inner].get(piece(b, out)) for out in b.node.outputs]
    found = [None if concat is None or i is None else operand(concat, i) for i in indices]
    pairs = zip(found, b.node.outputs, strict=True)
    return [new if new and b.shape(new) == b.shape(old) else None for new, old in pairs]


@rule("concat-of-pieces", op.Concat(...))
def concat_of_pieces(b: Builder) -> Value | None:
    """Joining all the pieces of a tensor in order gives the tensor."""
    axis, whole = b.site().axis(), None
    stop: Dim = 0
    for value in operands(b.node):
        part = piece(b, value)
        if part is None or (part.whole, part.axis, part.start) != (whole or part.whole, axis, stop):
            return None
        whole, stop = part.whole, part.stop
    return whole if whole and stop == b.shape(whole)[axis] else None


def _joins_alike(b: Builder, node: ir.Node | None) -> bool:
    """Whether `node` is a Concat on the root's axis."""
    if node is None or not made_by(node.outputs[0], "Concat"):
        return False
    axes = [concat.attributes.get_int("axis", 1) for concat in (node, b.node)]
    rank = len(b.fact(b.result).shape or ())
    return bool(axes[0] == axes[1] or (rank and (axes[0] - axes[1]) % rank == 0))


@rule("merge-concats", op.Concat(...))
def merge_concats(b: Builder) -> Value | None:
    """Flatten nested Concats on one axis, and drop their empty inputs."""
    inputs = operands(b.node)
    if len(inputs) == 1:
        return inputs[0]
    if b.is_private(b.result) and _joins_alike(b, b.result.consumers()[0]):
        return None  # the outermost takes the whole tree at once
    site = b.site()
    merged, pending, dropped = [], inputs[::-1], False
    while pending:
        value = pending.pop()
        shape = b.fact(value).shape
        if b.is_private(value) and _joins_alike(b, value.producer()):
            pending += operands(b.site(value).node)[::-1]
        elif shape is None or shape[site.axis(rank=len(shape))] != 0:
            merged.append(value)
        else:
            dropped = dropped or len(shape) > 1
            # onnxruntime takes a fixed size of an empty input for the result's, though it is not.
            sizes = zip(shape, b.shape(b.result) if len(shape) > 1 else (), strict=False)
            require(all(isinstance(to, int) for own, to in sizes if isinstance(own, int) and own))
    require(merged and merged != inputs)
    joined = b.copy(b.node, *merged)
    # Where all inputs are empty, the first decides the other axes even if the rest disagree.
    return joined if not dropped or b.shape(joined) == b.shape(b.result) else None


@rule("gather-all", op.Gather(x, indices, ...))
def gather_all(b: Builder, x: Value, indices: Value) -> Value | None:
    """Gathering every index in order only reshapes."""
    (size,) = static([b.shape(x)[b.site().axis()]])
    require(size == b.tensor(indices).size and b.array(indices).ravel().tolist() == [*range(size)])
    return reshaped(b, x, b.shape(b.result))


RULES = [
    rule(
        "whole-slice",
        op.Slice(x, ...),
        to=x,
        when=lambda b: not slice_cuts(b, b.result),
        summary="Remove a Slice that takes everything.",
    ),
    rule(
        "whole-split",
        op.Split(x, ...),
        to=x,
        when=lambda b: len(b.node.outputs) == 1,
        summary="Remove a Split into one piece.",
    ),
    rule(
        "empty-pad",
        op.Pad(x, ..., pads=pads),
        to=x,
        when=lambda b, pads: pads and not any(pads),
        summary="Remove a Pad that adds nothing.",
    ),
    piece_of_concat,
    merge_slices,
    slices_to_split,
    concat_of_pieces,
    merge_concats,
    gather_all,
]
