"""A product with constant weights as a 1x1 convolution.

onnxruntime's convolution reads its weights in one pass, which makes it faster on a few rows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphmill.engine import (
    UNARY,
    Builder,
    Replacement,
    Unknown,
    Value,
    made_by,
    op,
    operand,
    operands,
    optional_operand,
    product,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.forms.products import linear
from graphmill.plugins.patterns.forms.shared import rows_restored, shared

x, weight = variables("x weight")
_FEWEST_WEIGHTS = 1 << 14
_ELEMENTWISE = (*UNARY, "Add", "Sum", "Sub", "Mul", "Div", "Pow")
_MOST_STEPS = 10
_MOST_PIXELS, _FEWEST_PIXELS = 320, 128


def _kernel(b: Builder, weight: Value, is_transposed: bool) -> Value:
    """`weight` as `[outputs, inputs, 1, 1]`. A shared one is left to the runtime to fold."""
    if (node := made_by(weight, "Transpose")) and b.site(node).perm() == [1, 0]:
        weight, is_transposed = operand(node), not is_transposed
    tensor, order = b.tensor(weight), [0, 1] if is_transposed else [1, 0]
    require(tensor.size >= _FEWEST_WEIGHTS)
    if not b.is_private(weight):
        return b.Unsqueeze(weight if is_transposed else b.Transpose(weight), axes=[2, 3])
    shape = [*(static(b.shape(weight))[axis] for axis in order), 1, 1]
    return b.computed(lambda w: w.transpose(order).reshape(shape), tensor, shape=shape)


def _picture(b: Builder, x: Value, width: int) -> Value:
    """The shape of pictures with a pixel for each row of `x`.

    The kernel passes over a picture many times, so one that outgrows the CPU's cache is slow. The
    size is the largest in a range that divides the number of rows, or else that number.
    """
    if isinstance(count := product(b.shape(x)[:-1]), int) and count:
        fitting = (n for n in range(_MOST_PIXELS, _FEWEST_PIXELS - 1, -1) if count % n == 0)
        return b.constant([-1, 1, next(fitting, count), width])
    rows = b.Max(b.ReduceProd(b.sizes(b.shape(x)[:-1], x)), b.constant([1]))
    sizes = b.Range(*map(b.constant, (_MOST_PIXELS, _FEWEST_PIXELS - 1, -1)))
    options = b.Concat(sizes, rows, axis=0)
    pixels = b.Gather(options, b.ArgMin(b.Cast(b.Mod(rows, options), to=ir.DataType.FLOAT)))
    return b.Concat(b.constant([-1, 1]), pixels, b.constant([width]), axis=0)


class _Pictured(NamedTuple):
    """A value in the layout of a convolution."""

    picture: Value
    rows: Value
    """A value with the same rows, from which their sizes can be read."""


def _activated(b: Builder, x: Value, convolved: Mapping[Value, _Pictured]) -> _Pictured:
    """`x` as a picture. Declines unless it is a private activation of earlier convolutions.

    Changing the layout of a wide hidden layer, there and back, would cost what the form gains.
    """
    moved: dict[Value, Value] = {}

    def move(value: Value, steps: int) -> Value:
        if b.fact(value).tensor is not None and b.shape(value) in ((), (1,)):
            return value
        require(steps and b.shape(value) == b.shape(x) and value.graph is b.node.graph)
        if value in convolved:
            moved[value] = convolved[value].picture
        elif value not in moved:
            require(made_by(value, *_ELEMENTWISE))
            node = b.site(value).node
            moved[value] = b.copy(node, *(move(v, steps - 1) for v in operands(node)))
        return moved[value]

    picture = move(x, _MOST_STEPS)
    inside = {b.node, *(value.producer() for value in moved)}
    require(all(inside.issuperset(v.consumers()) and not v.is_graph_output() for v in moved))
    return _Pictured(picture, next(convolved[v].rows for v in moved if v in convolved))


def _convolved(b: Builder, x: Value, kernel: Value, bias: Value | None) -> Value:
    require(b.dtype(x) is ir.DataType.FLOAT and len(b.shape(x)) > 1)
    convolved: dict[Value, _Pictured] = b.memo.setdefault("product-by-convolution", {})
    try:
        picture, rows = _activated(b, x, convolved)
    except Unknown:
        [width] = static(b.shape(x)[-1:])
        pixels = b.Reshape(x, shared(b, ("picture", b.shape(x)), lambda: _picture(b, x, width)))
        picture, rows = b.Transpose(pixels, perm=[0, 3, 1, 2]), x
    channels = b.Conv(picture, kernel, bias)
    result = rows_restored(b, b.Transpose(channels, perm=[0, 2, 3, 1]), rows)
    convolved[result] = _Pictured(channels, rows)
    return result


@rule("product-by-convolution", op.MatMul(x, weight))
def matmul_by_convolution(b: Builder, x: Value, weight: Value) -> Replacement:
    """A float product with constant weights becomes a 1x1 Conv, which is fast on few rows."""
    require(len(b.shape(weight)) == 2)
    kernel = _kernel(b, weight, is_transposed=False)
    layer = linear(b, b.node) if b.fact(weight).tensor else None
    bias = b.constant(layer.bias) if layer and layer.bias else None
    return {layer.result if layer else b.result: _convolved(b, x, kernel, bias)}


@rule("product-by-convolution", op.Gemm(x, weight, ...))
def gemm_by_convolution(b: Builder, x: Value, weight: Value) -> Value:
    site, bias = b.site(), optional_operand(b.node, 2)
    require(not site.attr("transA") and site.attr("alpha") == site.attr("beta") == 1)
    require(bias is None or b.shape(bias) == b.shape(b.result)[1:])
    return _convolved(b, x, _kernel(b, weight, bool(site.attr("transB"))), bias)


RULES = [matmul_by_convolution, gemm_by_convolution]
