"""Attention's masks, made once for all layers or not at all."""

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Unknown,
    Value,
    made_by,
    op,
    op_name,
    operand,
    operands,
    require,
    rule,
    scalar,
    variables,
)
from graphmill.plugins.patterns.forms.products import INTEGER_PRODUCT
from graphmill.plugins.patterns.forms.shared import shared
from graphmill.plugins.patterns.fusions.attention import ABSORBING, Scores, read_scores, unscaled
from graphmill.plugins.patterns.views import VIEWS

x, y, test, scores, mask = variables("x y test scores mask")
_REARRANGING = (*VIEWS, "Split", "Transpose")


def choice(b: Builder, mask: Value) -> tuple[Value, float, float]:
    """The test of a mask that is a Where between two numbers, and those numbers."""
    if node := made_by(mask, "Where"):
        if_true, if_false = (scalar(b, operand(node, index)) for index in (1, 2))
        if if_true is not None and if_false is not None:
            return operand(node), if_true, if_false
    raise Unknown


def _is_bounded(b: Builder, value: Value) -> bool:
    """Whether `value` comes from a product of integers with constant scales."""
    while (node := unscaled(b, value)[0].producer()) and op_name(node) in _REARRANGING:
        value = operand(node)
    if node is None or op_name(node) != INTEGER_PRODUCT:
        return False
    return all(b.fact(setting).tensor for setting in node.inputs[1:] if setting)


def has_finite_scores(b: Builder, found: Scores) -> bool:
    """Whether the product of the queries and keys holds neither NaN nor infinity."""
    return b.allows("finite") or all(_is_bounded(b, value) for value in operands(found.product))


@rule("mask-by-addition", op.Where(test, x, y))
def mask_by_addition(b: Builder, test: Value, x: Value, y: Value) -> Value:
    """A mask that is filled into the scores becomes one that is made once and added."""
    fill, scores = (x, y) if scalar(b, x) else (y, x)
    require(b.dtype(fill) is ir.DataType.FLOAT and (scalar(b, fill) or 0) <= ABSORBING)
    found = read_scores(b, scores)
    require(not found.biases and has_finite_scores(b, found))
    options = [fill if value is fill else b.constant(0, b.dtype(fill)) for value in (x, y)]
    key = test, fill is x, scalar(b, fill), b.shape(fill)
    return b.Add(scores, shared(b, key, lambda: b.Where(test, *options)))


@rule("drop-open-mask", op.Softmax(op.Add(scores, mask), ...))
def drop_open_mask(b: Builder, scores: Value, mask: Value) -> Value:
    """A mask that hides nothing at any size is not added."""
    test, if_true, if_false = choice(b, mask)
    require((if_true if b.fill(test) else if_false) == 0 and b.shape(scores) == b.shape(b.result))
    return b.copy(b.node, scores)


RULES = [mask_by_addition, drop_open_mask]
