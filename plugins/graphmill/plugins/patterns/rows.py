"""Computing only the rows that are read, such as the one token that a classifier looks at."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from graphmill.engine import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    Builder,
    Dim,
    Site,
    Unknown,
    Value,
    at_least,
    made_by,
    op,
    op_name,
    operand,
    product,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.pieces import slice_cuts
from graphmill.plugins.patterns.views import VIEWS, constant_target, reshaped

x, indices = variables("x indices")
_PRODUCTS = ("Attention", "Gemm", "MatMul")
_PLACELESS = {"kv_num_heads", "q_num_heads", "scale", "softcap", "softmax_precision"}
"""Attention's attributes that do not depend on a query's position."""

Axes = dict[int, int]
"""For each input that has the rows of a node's result, its index and the axis that holds them."""


@dataclass(frozen=True)
class _Selection:
    """Some rows of one axis."""

    take: Callable[[Value, int], Value]
    """Selects them from a value along an axis, which stays."""
    count: Dim
    is_end: bool
    """Whether it is the first or last row, which an axis that is broadcast from 1 has too."""


@dataclass(frozen=True)
class _Rows:
    """One axis of a node's result."""

    site: Site
    shape: tuple[Dim, ...]
    axis: int
    selection: _Selection

    def broadcast(self, *indices: int, from_end: int | None = None) -> Axes:
        """The axes of those inputs which do not merely repeat one row."""
        axes = {}
        for index in filter(self.site.has, indices):
            shape = self.site.shape(index)
            axis = len(shape) - (from_end or len(self.shape) - self.axis)
            if axis >= 0 and shape[axis] != 1:
                require(shape[axis] == self.shape[self.axis] or self.selection.is_end)
                axes[index] = axis
        return axes


def _elementwise(rows: _Rows) -> Axes:
    return rows.broadcast(*range(len(rows.site.facts)))


def _normalization(rows: _Rows) -> Axes:
    require(rows.axis < rows.site.axis())
    return _elementwise(rows)


def _reduction(rows: _Rows) -> Axes:
    axes = rows.site.axes()
    require(rows.site.attr("keepdims") and axes and rows.axis not in axes)
    return {0: rows.axis}


def _matmul(rows: _Rows) -> Axes:
    require(min(len(rows.site.shape(0)), len(rows.site.shape(1))) > 1)
    require(rows.axis < len(rows.shape) - 1)
    return rows.broadcast(0) if rows.axis == len(rows.shape) - 2 else rows.broadcast(0, 1)


def _gemm(rows: _Rows) -> Axes:
    require(rows.axis == 0 and not rows.site.attr("transA"))
    return rows.broadcast(0, 2)


def _attention(rows: _Rows) -> Axes:
    site = rows.site
    assert site.signature is not None
    settings = (name for name in site.node.attributes if name not in _PLACELESS)
    require(all(site.attr(name) == site.signature.defaults.get(name) for name in settings))
    require(rows.axis == len(rows.shape) - 2 and len(site.facts) <= 4)
    return {0: rows.axis} | rows.broadcast(3, from_end=2)


def _view(rows: _Rows) -> Axes:
    """The axis must come through whole, with as many elements before and after it."""

    def around(shape: tuple[Dim, ...], axis: int) -> tuple[Dim, ...]:
        return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])

    source, count = rows.site.shape(), rows.selection.count
    for axis in range(len(source)):
        if around(source, axis) == around(rows.shape, rows.axis):
            # This declines if the narrower Reshape would need a computed target.
            constant_target(_resized(source, axis, count), _resized(rows.shape, rows.axis, count))
            return {0: axis}
    raise Unknown


def _resized(shape: tuple[Dim, ...], axis: int, size: Dim) -> tuple[Dim, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]


_ROW_WISE: dict[str, Callable[[_Rows], Axes]] = {
    **dict.fromkeys(UNARY | BROADCASTING | {"Clip"}, _elementwise),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "Softmax"], _normalization),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(VIEWS, _view),
    "Attention": _attention,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Transpose": lambda rows: {0: rows.site.perm()[rows.axis]},
}
"""The operators in which a row of the result can depend on only that row of the inputs."""


def _plan(
    b: Builder, x: Value, axis: int, selection: _Selection
) -> dict[ir.Node, tuple[int, Axes]]:
    """List the nodes that can compute only the selected rows, readers first, with their axes."""
    plan: dict[ir.Node, tuple[int, Axes]] = {}
    asked, pending = defaultdict(list, {x: [axis]}), [x]
    while pending:
        node, axes = made_by(value := pending.pop(), *_ROW_WISE), asked[value]
        if node is None or node in plan or node.graph is not b.node.graph:
            continue
        with suppress(Unknown):
            require(axes == axes[:1] * len(value.uses()) and not value.is_graph_output())
            require(len(node.outputs) == 1)
            # onnxruntime would no longer see a quantized product, and would round otherwise.
            require(not any(made_by(read, "DequantizeLinear") for read in node.inputs))
            rows = _Rows(b.site(node), b.shape(value), axes[0], selection)
            require(inputs := _ROW_WISE[op_name(node)](rows))
            plan[node] = axes[0], inputs
            for index, inner in inputs.items():
                asked[operand(node, index)].append(inner)
                pending.append(operand(node, index))
    return plan


def _narrowed(b: Builder, x: Value, axis: int, selection: _Selection) -> Value:
    """The selected rows of `x`, computed without the others. Declines unless a product shrinks."""
    size = b.shape(x)[axis]
    require(size != 1 and (at_least(1, selection.count) or at_least(size, 2 * selection.count)))
    plan = _plan(b, x, axis, selection)
    require(any(node.op_type in _PRODUCTS for node in plan))
    made: dict[Value, Value] = {}
    take = cache(selection.take)
    for node, (axis, axes) in reversed(plan.items()):
        inputs, old = list(node.inputs), node.outputs[0]
        for index, inner in axes.items():
            read = operand(node, index)
            inputs[index] = first = made.get(read) or take(read, inner)
        if node.op_type in VIEWS:
            shape = _resized(b.shape(old), axis, b.shape(first)[inner])
            made[old] = reshaped(b, first, shape)
        else:
            twin = b.site(made.setdefault(old, b.copy(node, *inputs))).node
            twin.name, twin.doc_string = node.name, node.doc_string
            twin.metadata_props.update(node.metadata_props)
    return made[x]


@rule("select-rows-early", op.Gather(x, indices, ...))
def gather_early(b: Builder, x: Value, indices: Value) -> Value:
    """Move a Gather or Slice up through row-wise operators, so unread rows are not computed."""
    axis, is_scalar = b.site().axis(), b.shape(indices) == ()
    require(made_by(x, *_ROW_WISE) and len(b.shape(indices)) < 2)
    known = b.fact(indices).elements
    listed = cache(lambda: b.Unsqueeze(indices, axes=[0]) if is_scalar else indices)
    selection = _Selection(
        lambda value, axis: b.Gather(value, listed(), axis=axis),
        count=product(b.shape(indices)),
        is_end=known in ((0,), (-1,)),
    )
    rows = _narrowed(b, x, axis, selection)
    return b.Squeeze(rows, axes=[axis]) if is_scalar else rows


@rule("select-rows-early", op.Slice(x, ...))
def slice_early(b: Builder, x: Value) -> Value:
    require(made_by(x, *_ROW_WISE) and len(cuts := slice_cuts(b, b.result)) == 1)
    ((axis, (_, count, _)),) = cuts.items()
    start, end, step = static(b.site().slices()[axis])

    def take(value: Value, axis: int) -> Value:
        steps = None if step == 1 else [step]
        return b.Slice(value, starts=[start], ends=[end], axes=[axis], steps=steps)

    return _narrowed(b, x, axis, _Selection(take, count, is_end=(start, end, step) == (0, 1, 1)))


RULES = [gather_early, slice_early]
