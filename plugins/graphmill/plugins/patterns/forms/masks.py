"""Attention's masks, made once for all layers or not at all."""

from collections.abc import Callable

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Replacement,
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
    scaling,
    variables,
)
from graphmill.plugins.patterns.forms.products import INTEGER_PRODUCT
from graphmill.plugins.patterns.forms.shared import shared, shared_values
from graphmill.plugins.patterns.fusions.attention import ABSORBING, Scores, read_scores, unscaled
from graphmill.plugins.patterns.views import VIEWS

x, y, test, scores, mask, masked = variables("x y test scores mask masked")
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


@rule("add-masks-once", op.Add(x @ op.Add(scores, y), mask))
def add_masks_once(b: Builder, x: Value, scores: Value, y: Value, mask: Value) -> Value:
    """A position bias and a mask that every layer adds to its scores are summed only once."""
    require(
        b.dtype(x) is ir.DataType.FLOAT and b.is_private(x) and not read_scores(b, scores).biases
    )
    # A smaller fill would round a row's scores differently, and a row may be hidden entirely.
    scaled = scaling(b, mask)
    fills = [scaled[1]] if scaled else choice(b, mask)[1:]
    require(all(fill == 0 or fill <= ABSORBING for fill in fills))
    key = "sum", y, mask
    require(key in shared_values(b) or min(len(y.uses()), len(mask.uses())) > 1)
    return b.Add(scores, shared(b, key, lambda: b.Add(y, mask)))


@rule("drop-open-mask", op.Softmax(op.Add(scores, mask), ...))
def drop_open_mask(b: Builder, scores: Value, mask: Value) -> Value:
    """A mask that hides nothing at any size is not added."""
    test, if_true, if_false = choice(b, mask)
    require((if_true if b.fill(test) else if_false) == 0 and b.shape(scores) == b.shape(b.result))
    return b.copy(b.node, scores)


def _guard(b: Builder) -> ir.Node | None:
    """The node that turns the root's NaN into zeros, if nothing else reads the root."""
    node = b.result.consumers()[0] if b.is_private(b.result) else None
    is_guard = node and op_name(node) == "ThresholdedRelu" and b.is_ahead(node)
    return node if node and is_guard and node.attributes.get_float("alpha") == 0 else None


def _masked_if_any(
    b: Builder, scores: Value, masked: Value, hidden: Callable[[], Value]
) -> Replacement:
    """The Softmax of `masked`, or of `scores` in a run where `hidden` is all zeros."""
    masking = b.site(masked).node
    found = read_scores(b, scores)
    require(b.is_private(masked) and b.shape(scores) == b.shape(b.result))
    mask = next(value for value in operands(masking) if value is not scores)
    require(b.fact(mask).tensor is None)
    key = mask, masking.op_type, masking.inputs.index(scores)
    hides = shared(b, key, lambda: b.Cast(b.ReduceL1(hidden(), keepdims=0), to=ir.DataType.BOOL))
    # Finite scores without a mask give no NaN, so a guard against that is left out with the mask.
    guard = _guard(b) if not found.biases and has_finite_scores(b, found) else None

    def with_mask() -> Value:
        weights = b.copy(b.node, b.copy(masking, *masking.inputs))
        return b.copy(guard, weights) if guard else weights

    without = b.branch(lambda: b.copy(b.node, scores))
    chosen = b.If(hides, then_branch=b.branch(with_mask), else_branch=without)
    return {guard.outputs[0] if guard else b.result: chosen}


@rule("mask-only-padding", op.Softmax(masked @ op.Add(scores, mask), ...))
def add_only_if_padded(b: Builder, masked: Value, scores: Value, mask: Value) -> Replacement:
    """An If leaves a mask out of the runs in which it hides nothing, as for a single text."""
    require(b.dtype(mask) is ir.DataType.FLOAT)
    return _masked_if_any(b, scores, masked, lambda: mask)


@rule("mask-only-padding", op.Softmax(masked @ op.Where(test, x, y), ...))
def fill_only_if_padded(b: Builder, masked: Value, test: Value, x: Value, y: Value) -> Replacement:
    scores = y if scalar(b, x) else x
    return _masked_if_any(
        b,
        scores,
        masked,
        lambda: b.Cast(test if scores is y else b.Not(test), to=ir.DataType.FLOAT),
    )


RULES = [mask_by_addition, add_masks_once, drop_open_mask, add_only_if_padded, fill_only_if_padded]
