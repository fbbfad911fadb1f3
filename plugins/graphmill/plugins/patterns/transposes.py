"""Transposes: merged, and sunk through operators that work in any layout until they cancel."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    Builder,
    Ints,
    Unknown,
    Value,
    made_by,
    op,
    op_name,
    operand,
    operands,
    product,
    require,
    rule,
    static,
    variables,
)

x, inner, outer = variables("x inner outer")
_ANY_LAYOUT = UNARY | BROADCASTING | REDUCTIONS | {"Clip", "Concat", "Pad", "Slice", "Split"}


@rule("merge-transposes", op.Transpose(op.Transpose(x, perm=inner), perm=outer))
def merge_transposes(b: Builder, x: Value, inner: Ints, outer: Ints) -> Value:
    """Merge two Transposes into one, or remove both if they cancel."""
    require(len(inner) == len(outer))
    perm = [inner[axis] for axis in outer]
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)


def _inverse(perm: Ints) -> Ints:
    return [perm.index(axis) for axis in range(len(perm))]


def _laid_out(node: ir.Node) -> list[Value]:
    """The inputs that have the layout of the output; the others are settings."""
    return operands(node) if node.op_type in BROADCASTING | {"Concat"} else [operand(node)]


def _perm_of(b: Builder, value: Value) -> Ints | None:
    return b.site(value).perm() if made_by(value, "Transpose") else None


def _has_no_layout(b: Builder, value: Value) -> bool:
    fact = b.fact(value)
    return fact.tensor is not None or (fact.shape is not None and set(fact.shape) <= {1})


def _settings(b: Builder, node: ir.Node, perm: Ints) -> dict[str, object]:
    """The attributes and inputs that `node` needs to run before the Transpose, not after it."""
    site, rank = b.site(node), len(perm)
    require(op_name(node) in _ANY_LAYOUT and made_by(node.outputs[0], node.op_type))
    require(all(b.fact(value).dtype is not ir.DataType.STRING for value in _laid_out(node)))
    require(all(len(b.shape(v)) == rank or _has_no_layout(b, v) for v in _laid_out(node)))
    require(all(len(b.shape(value)) <= rank for value in _laid_out(node)))
    if node.op_type in ("Concat", "Split"):
        return {"axis": perm[site.axis()]}
    if node.op_type == "Slice":
        require(not site.has(1) or site.fact(1).dtype is ir.DataType.INT64)
        return {"axes": [perm[axis] for axis in site.slices()]}
    if node.op_type == "Pad":
        pads = site.ints("pads") or []
        require(len(pads) == 2 * rank and site.axes() is None)
        return {"pads": [pads[end + axis] for end in (0, rank) for axis in _inverse(perm)]}
    if node.op_type in REDUCTIONS:
        axes = site.axes() or []
        require(axes and axes != [rank - 1])  # over the last axis, runtimes fuse normalizations
        return {"axes": sorted(perm[axis] for axis in axes)}
    require(node.op_type != "PRelu" or not _has_no_layout(b, operand(node)))
    return {}


def _output_perm(b: Builder, node: ir.Node, perm: Ints) -> Ints:
    """The Transpose that is left after `node`, which may drop axes."""
    if node.op_type not in REDUCTIONS or b.site(node).attr("keepdims"):
        return perm
    kept = [source for axis, source in enumerate(perm) if axis not in (b.site(node).axes() or ())]
    return [sorted(kept).index(source) for source in kept]


def _can_join(b: Builder, node: ir.Node | None, perm: Ints) -> bool:
    # Each input of a wide Concat asks this again, so a refusal is cached.
    refused: set[tuple[object, ...]] = b.memo.setdefault("sink-transpose-refused", set())
    if node is None or not b.is_ahead(node) or (node, *perm) in refused:
        return False
    try:
        _settings(b, node, perm)
    except Unknown:
        refused.add((node, *perm))
        return False
    return True


def _region(b: Builder, perm: Ints, judged: Container[ir.Node]) -> dict[ir.Node, None]:
    """The root, and the nodes connected to it that can change layout with it."""
    region, pending, seen = {b.node: None}, [b.node], set[Value]()
    while pending:
        node = pending.pop()
        values = [*_laid_out(node), *(node.outputs if _output_perm(b, node, perm) == perm else ())]
        for value in values:
            if value in seen or _has_no_layout(b, value):
                continue
            seen.add(value)
            for near in (value.producer(), *value.consumers()):
                if near and near not in region and near not in judged and _can_join(b, near, perm):
                    region[near] = None
                    pending.append(near)
    return region


def _transposes_saved(b: Builder, region: dict[ir.Node, None], perm: Ints) -> int:
    """How many fewer Transposes there are with the whole region in the other layout."""
    saved = 0
    for value in {value for node in region for value in _laid_out(node)}:
        if value.producer() in region or _has_no_layout(b, value):
            continue
        if _perm_of(b, value) != perm:
            saved -= 1
        elif region.keys() >= set(value.consumers()) and not value.is_graph_output():
            saved += 1
    for node in region:
        after = _output_perm(b, node, perm)
        for value in node.outputs if after != sorted(after) else ():
            outside = [reader for reader in value.consumers() if reader not in region]
            perms = [_perm_of(b, reader.outputs[0]) for reader in outside]
            saved += perms.count(_inverse(after)) - (None in perms or value.is_graph_output())
    return saved


def _before_transpose(b: Builder, value: Value, perm: Ints) -> Value:
    """Return the value that gives `value` when it is transposed by `perm`."""
    if _perm_of(b, value) == perm:
        return operand(b.site(value).node)
    if not _has_no_layout(b, value):
        return b.Transpose(value, perm=_inverse(perm))
    shape = [1] * (len(perm) - len(b.shape(value))) + static(b.shape(value))
    if product(shape) == 1:
        return value
    moved = [shape[axis] for axis in _inverse(perm)]
    return b.computed(
        lambda array: np.transpose(array.reshape(shape), _inverse(perm)),
        b.tensor(value),
        shape=moved,
    )


@rule("sink-transpose", op(*sorted(_ANY_LAYOUT))(...))
def sink_transpose(b: Builder) -> list[Value] | None:
    """Move Transposes past a connected group of operators, if that leaves fewer of them.

    They pass elementwise operators, Concat, Split, Slice, Pad and reductions. tf2onnx puts such
    Transposes around every Conv.
    """
    node = b.node
    verdicts: dict[ir.Node, Ints | None] = b.memo.setdefault("sink-transpose", {})
    if node not in verdicts:
        perm = next(filter(None, (_perm_of(b, value) for value in _laid_out(node))), None)
        if perm is None or not _can_join(b, node, perm):
            return None
        region = _region(b, perm, verdicts)
        verdicts.update(
            dict.fromkeys(region, perm if _transposes_saved(b, region, perm) > 0 else None)
        )
    if (perm := verdicts[node]) is None:
        return None
    moved = [_before_transpose(b, value, perm) for value in _laid_out(node)]
    first = b.copy(node, *moved, *node.inputs[len(moved) :], **_settings(b, node, perm))
    copy, after = b.site(first).node, _output_perm(b, node, perm)
    verdicts[copy] = None
    return [out if after == sorted(after) else b.Transpose(out, perm=after) for out in copy.outputs]


RULES = [
    rule(
        "identity-transpose",
        op.Transpose(x, perm=inner),
        to=x,
        when=lambda b, inner: inner == sorted(inner),
        summary="Remove a Transpose that moves nothing.",
    ),
    merge_transposes,
    sink_transpose,
]
