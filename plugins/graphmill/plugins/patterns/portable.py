"""Forms that a result keeps for the sake of the tools that come after Graphmill.

With the target `standard`, a result must be no worse an input to them than its source. Other
targets are run as they are, so there nothing is held back.
"""

import onnx_ir as ir

from graphmill.engine import Builder, Value, made_by, op_name, operand, operands, scaling

_PROJECTION = ("Transpose", "Reshape", "Add")


def is_portable(b: Builder) -> bool:
    """Whether the result is for any runtime or tool."""
    return b.target.name == "standard"


def _only_reader(b: Builder, value: Value, *ops: str) -> ir.Node | None:
    node = value.consumers()[0] if b.is_private(value) else None
    return node if node is not None and op_name(node) in ops else None


def _is_projection(b: Builder, value: Value) -> bool:
    """Whether `value` is a linear layer with a bias, split into heads and perhaps scaled."""
    value = (scaling(b, value) or (value,))[0]
    for op_type in _PROJECTION:
        if (node := made_by(value, op_type)) is None:
            return False
        value = operand(node)
    return node is not None and any(made_by(term, "MatMul") for term in operands(node))


def attention_steps(b: Builder, scores: Value) -> list[str] | None:
    """The operators from `scores` to the Softmax of a BERT-style attention; None if it is not one.

    onnxruntime's transformer optimizer finds attention by these exact steps, scale included.
    """
    product = made_by(scores, "MatMul")
    if not is_portable(b) or product is None or not _is_projection(b, operand(product)):
        return None
    steps: list[str] = []
    while len(steps) < 3 and (node := _only_reader(b, scores, "Add", "Div", "Mul", "Where")):
        steps.append(node.op_type)
        scores = node.outputs[0]
    softmax = _only_reader(b, scores, "Softmax")
    return steps if softmax and _only_reader(b, softmax.outputs[0], "MatMul") else None


def is_attention_scale(b: Builder, scaled: Value, source: Value) -> bool:
    """Whether `scaled`, a multiple of `source`, is the scale of a BERT-style attention."""
    if attention_steps(b, source) is not None:
        return True
    product = _only_reader(b, scaled, "MatMul")
    steps = attention_steps(b, product.outputs[0]) if product else None
    return bool(steps)


def is_attention_mask(b: Builder, node: ir.Node) -> bool:
    """Whether `node` is the Where that masks the scores of a BERT-style attention."""
    return op_name(node) == "Where" and attention_steps(b, operand(node, 2)) is not None


def ends_position_table(b: Builder, size: Value) -> bool:
    """Whether `size` ends a Slice of position ids, which the transformer optimizer matches."""
    return is_portable(b) and any(
        index == 2 and op_name(node) == "Slice" and b.fact(operand(node)).tensor is not None
        for node, index in size.uses()
    )
