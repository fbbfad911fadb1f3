"""Sequences whose items are known become plain tensors."""

from graphmill.engine import (
    Builder,
    Replacement,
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

x, items = variables("x items")
MAX_ITEMS = 1024


def _known_items(b: Builder, sequence: Value) -> list[Value]:
    """The items of a sequence that is built up item by item."""
    insertions = []
    while node := made_by(sequence, "SequenceInsert"):
        insertions.append(node)
        require(len(insertions) <= MAX_ITEMS)
        sequence = operand(node)
    require(made_by(sequence, "SequenceConstruct", "SequenceEmpty"))
    found = operands(b.site(sequence).node)
    for node in reversed(insertions):
        at = optional_operand(node, 2)
        (position,) = static(b.elements(at)) if at else [len(found)]
        require(abs(position) <= len(found))
        found.insert(position, operand(node, 1))
    return found


def _item(b: Builder, found: list[Value], position: Value) -> Value:
    (index,) = static(b.elements(position))
    require(-len(found) <= index < len(found))
    return found[index]


@rule("sequence-item", op.SequenceAt(items, x))
def sequence_item(b: Builder, items: Value, x: Value) -> Value:
    """An item at a known place."""
    return _item(b, _known_items(b, items), x)


@rule("sequence-length", op.SequenceLength(items))
def sequence_length(b: Builder, items: Value) -> Value:
    """The length of a known sequence."""
    return b.constant(len(_known_items(b, items)))


@rule("sequence-to-concat", op.ConcatFromSequence(items, ...))
def sequence_to_concat(b: Builder, items: Value) -> Value | None:
    """Joining a known sequence is a Concat."""
    found, axis = _known_items(b, items), b.site().attr("axis")
    require(found)
    if b.site().attr("new_axis"):
        found = [b.Unsqueeze(value, axes=[axis]) for value in found]
    joined = b.Concat(*found, axis=axis)
    return joined if b.effect({b.result: joined}).nodes_saved >= 0 else None


@rule("sequence-to-split", op.SplitToSequence(x, ...))
def sequence_to_split(b: Builder, x: Value) -> Replacement:
    """A SplitToSequence whose items are all taken by number is a Split."""
    site, readers = b.site(), b.result.consumers()
    axis, split = site.axis(), optional_operand(b.node, 1)
    require(all(made_by(node.outputs[0], "SequenceAt") and b.is_ahead(node) for node in readers))
    require(not b.result.is_graph_output())
    require(split is None or site.attr("keepdims"))  # onnxruntime and the standard disagree there
    if split and b.shape(split) != ():
        sizes = static(b.elements(split))
    else:
        length, each = static([b.shape(x)[axis], b.elements(split)[0] if split else 1])
        require(each > 0 and 0 < length <= each * MAX_ITEMS)
        sizes = [min(each, length - start) for start in range(0, length, each)]
    require(sizes)
    if not site.attr("keepdims"):
        parts = [b.Gather(x, b.constant(index), axis=axis) for index in range(len(sizes))]
    else:
        parts = list(b.make("Split", x, outputs=len(sizes), axis=axis, split=sizes))
    return {node.outputs[0]: _item(b, parts, operand(node, 1)) for node in readers}


RULES = [sequence_item, sequence_length, sequence_to_concat, sequence_to_split]
