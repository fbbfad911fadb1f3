"""A product with constant weights as a 1x1 convolution.

onnxruntime's convolution reads its weights in one pass, which makes it faster on a few rows.
"""

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Replacement,
    Value,
    at_least,
    made_by,
    op,
    operand,
    optional_operand,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.forms.products import linear
from graphmill.plugins.patterns.forms.shared import rows_restored, shared

x, weight = variables("x weight")
_FEWEST_WEIGHTS = 1 << 14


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
    """The shape of a picture with a pixel for each row of `x`, or of no picture without rows."""
    if all(at_least(dim, 1) for dim in b.shape(x)):
        return b.constant([1, 1, -1, width])
    rows = b.ReduceProd(b.sizes(b.shape(x)[:-1], x))
    return b.Concat(b.constant([-1, 1]), b.Max(rows, b.constant([1])), b.constant([width]), axis=0)


def _convolved(b: Builder, x: Value, kernel: Value, bias: Value | None) -> Value:
    require(b.dtype(x) is ir.DataType.FLOAT and len(b.shape(x)) > 1)
    [width] = static(b.shape(x)[-1:])
    pixels = b.Reshape(x, shared(b, ("picture", b.shape(x)), lambda: _picture(b, x, width)))
    channels = b.Conv(b.Transpose(pixels, perm=[0, 3, 1, 2]), kernel, bias)
    return rows_restored(b, b.Transpose(channels, perm=[0, 2, 3, 1]), x)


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
