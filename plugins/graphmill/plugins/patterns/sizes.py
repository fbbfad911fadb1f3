"""Rebuilding shape arithmetic in fewer nodes, from the sizes that it is proved to give."""

from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import onnx_ir as ir

from graphmill.engine import Builder, Dim, Unknown, Value, op, rule, static, variables
from graphmill.plugins.patterns.portable import ends_position_table

(x,) = variables("x")


@dataclass
class _Sources:
    """For each dynamic size, the values visited so far that hold it."""

    lists: dict[tuple[Dim, ...], Value] = field(default_factory=dict)
    scalars: dict[Dim, Value] = field(default_factory=dict)
    within: dict[Dim, Value] = field(default_factory=dict)
    """The first list that holds the size."""

    def note(self, b: Builder, value: Value, sizes: tuple[Dim, ...]) -> None:
        def keep(table: dict, key: object) -> None:  # type: ignore[type-arg]
            if key not in table or not b.is_available(table[key]):
                table[key] = value

        if b.shape(value) == ():
            keep(self.scalars, sizes[0])
        elif len(b.shape(value)) == 1:
            keep(self.lists, sizes)
            for size in sizes:
                keep(self.within, size)


def _at_hand(b: Builder, value: Value | None) -> Value:
    if value is None or not b.is_available(value):
        raise Unknown
    return value


def _picked(b: Builder, known: _Sources, sizes: list[Dim], shape: list[int]) -> Value:
    """Gather the sizes with one node, from a list that holds them all."""
    dynamic = next(size for size in sizes if not isinstance(size, int))
    source = _at_hand(b, known.within.get(dynamic))
    have = b.elements(source)
    if not set(sizes) <= set(have):
        raise Unknown
    return b.Gather(source, b.constant(np.reshape([have.index(size) for size in sizes], shape)))


def _single(b: Builder, known: _Sources, size: Dim) -> Value:
    if (found := known.lists.get((size,))) and b.is_available(found):
        return found
    try:
        return _picked(b, known, [size], [1])
    except Unknown:
        return b.Unsqueeze(_at_hand(b, known.scalars.get(size)), axes=[0])


def _rebuilt(b: Builder, known: _Sources, sizes: list[Dim], shape: list[int]) -> Value:
    try:
        return _picked(b, known, sizes, shape)
    except Unknown:
        if len(shape) != 1:
            raise
    parts: list[Value] = []
    for is_static, group in groupby(sizes, lambda size: isinstance(size, int)):
        run = list(group)
        parts += [b.constant(run)] if is_static else [_single(b, known, size) for size in run]
    return b.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


@rule("rebuild-sizes", op()(...))
def rebuild_sizes(b: Builder) -> Value | None:
    """Rebuild a list of sizes from earlier values that hold them, if that takes fewer nodes."""
    fact = b.fact(b.result)
    sizes = fact.elements
    if not sizes or fact.dtype is not ir.DataType.INT64 or all(isinstance(s, int) for s in sizes):
        return None
    known: _Sources = b.memo.setdefault("rebuild-sizes", _Sources())
    try:
        new = _rebuilt(b, known, list(sizes), static(b.shape(b.result)))
        if b.effect({b.result: new}).nodes_saved > 0 and not ends_position_table(b, b.result):
            return new
    except Unknown:
        pass
    known.note(b, b.result, sizes)
    return None


@rule("first-input-size", op.Shape(x, ...))
def first_input_size(b: Builder, x: Value) -> Value | None:
    """A size that several inputs share is read from the first, so later tools see one size."""
    if b.in_function or x.graph is None or not x.is_graph_input() or len(b.elements(b.result)) != 1:
        return None
    places: dict[ir.Graph, dict[Dim, tuple[Value, int]]] = b.memo.setdefault("first-input-size", {})
    if x.graph not in places:
        shapes = {value: b.fact(value).shape or () for value in reversed(x.graph.inputs)}
        places[x.graph] = {dim: (v, axis) for v in shapes for axis, dim in enumerate(shapes[v])}
    first, axis = places[x.graph].get(b.elements(b.result)[0], (x, 0))
    return None if first is x else b.Shape(first, start=axis, end=axis + 1)


RULES = [first_input_size, rebuild_sizes]
