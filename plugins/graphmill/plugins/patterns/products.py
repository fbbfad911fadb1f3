"""Matrix products, and the reshaping that exporters put around them."""

import numpy as np

from graphmill.engine import (
    CONSTANT,
    Builder,
    Shape,
    Value,
    at_least,
    made_by,
    op,
    operand,
    operands,
    optional_operand,
    product,
    require,
    rule,
    scaling,
    variables,
)
from graphmill.plugins.patterns.portable import is_portable
from graphmill.plugins.patterns.views import VIEWS, reshaped, viewed

x, weight, bias, flat, inner = variables("x weight bias flat inner")
MAX_HOPS = 6


@rule("unflatten-product", op(*VIEWS)(inner @ op("Gemm", "MatMul")(flat, weight, ...), ...))
def unflatten_product(b: Builder, inner: Value, flat: Value, weight: Value) -> Value | None:
    """Replace Reshape, Gemm, Reshape by a MatMul, which takes inputs of any rank."""
    site, x, shape = b.site(inner), viewed(b, flat), b.shape(b.result)
    require(b.is_private(inner) and len(b.shape(flat)) == len(b.shape(weight)) == 2)
    require(shape[-1:] == b.shape(inner)[-1:])
    require(not site.attr("transA") and {site.attr("alpha"), site.attr("beta")} <= {1, None})
    if x is None:
        return None
    x = reshaped(b, x, (*shape[:-1], b.shape(flat)[1]))
    if site.attr("transB"):
        require(b.is_private(weight))
        weight = b.computed(
            np.transpose, b.tensor(weight), shape=b.tensor(weight).shape.numpy()[::-1]
        )
    result = b.MatMul(x, weight)
    if (bias := optional_operand(site.node, 2)) is None:
        return result
    return b.Add(result, bias) if product(b.shape(bias)[:-1]) == 1 and len(shape) > 1 else None


@rule("matmul-to-gemm", op.Add(inner @ op.MatMul(x, weight @ CONSTANT), bias @ CONSTANT))
def matmul_to_gemm(b: Builder, inner: Value, x: Value, weight: Value, bias: Value) -> Value | None:
    """A product of matrices plus a bias is a Gemm."""
    require(not is_portable(b))  # onnxruntime's 4-bit quantizer takes MatMul, and not Gemm
    require(b.is_private(inner) and b.dtype(x).is_floating_point())
    require(len(b.shape(x)) == len(b.shape(weight)) == 2 and product(b.shape(bias)[:-1]) == 1)
    return b.Gemm(x, weight, bias) if b.shape(inner) == b.shape(b.result) else None


@rule("transpose-into-gemm", op.Gemm(...))
def transpose_into_gemm(b: Builder) -> Value | None:
    """Merge a Transpose of an operand into Gemm's `transA` or `transB`."""
    for index, flag in enumerate(("transA", "transB")):
        if (node := made_by(b.node.inputs[index], "Transpose")) and b.site(node).perm() == [1, 0]:
            inputs = list(b.node.inputs)
            inputs[index] = operand(node)
            return b.copy(b.node, *inputs, **{flag: int(not b.site().attr(flag))})
    return None


@rule("batched-transpose", op.Reshape(op.Transpose(flat @ op.Reshape(x, ...), perm=[0, 2, 1]), ...))
def batched_transpose(b: Builder, x: Value, flat: Value) -> Value | None:
    """Replace a swap of the last two axes that is wrapped in Reshapes by one Transpose.

    PyTorch's dynamo exporter transposes attention keys that way.
    """
    require(len(b.shape(x)) > 2)
    *front, rows, columns = b.shape(x)
    swapped = (*front, columns, rows)
    require(b.shape(flat)[1:] == (rows, columns) or b.site(flat).elements(1)[1:] == [rows, columns])
    if b.shape(b.result) != swapped:
        # A computed 0 is read as "copy": harmless on the first axis, an error past the third.
        require(b.site().elements(1) == list(swapped) and 0 not in swapped)
        require(b.site().attr("allowzero") or all(at_least(dim, 1) for dim in swapped[1:3]))
    return b.Transpose(x, perm=[*range(len(front)), len(front) + 1, len(front)])


def _regrouped(b: Builder, value: Value, lead: Shape, hops: int = MAX_HOPS) -> Value:
    """Recompute a stack of matrices with the axes `lead` in place of its one leading axis."""
    shape = b.shape(value)
    require(hops and len(shape) == 3 and shape[0] == product(lead))
    if origin := viewed(b, value):
        return reshaped(b, origin, (*lead, *shape[1:]))

    def inner(source: Value) -> Value:
        return _regrouped(b, source, lead, hops - 1)

    if found := scaling(b, value):
        inputs = operands(b.site(value).node)
        return b.copy(value, *(inner(v) if v is found[0] else v for v in inputs))
    if node := made_by(value, "MatMul", "Add"):
        return b.copy(node, *map(inner, operands(node)))
    if (node := made_by(value, "Softmax")) and b.site(node).axis() == 2:
        return b.Softmax(inner(operand(node)), axis=len(lead) + 1)
    require(made_by(value, "Transpose") and b.site(value).perm() == [0, 2, 1])
    front = len(lead)
    return b.Transpose(inner(operand(b.site(value).node)), perm=[*range(front), front + 1, front])


@rule("unflatten-batch", op.Reshape(x @ op("Add", "Div", "MatMul", "Mul")(...), ...))
def unflatten_batch(b: Builder, x: Value) -> Value | None:
    """Products over a merged `batch * heads` axis need no merging, as MatMul takes any rank."""
    shape = b.shape(b.result)
    require(len(shape) > 3 and shape[-2:] == b.shape(x)[-2:])
    result = _regrouped(b, x, shape[:-2])
    return result if b.effect({b.result: result}).nodes_saved > 0 else None


RULES = [unflatten_batch, unflatten_product, matmul_to_gemm, transpose_into_gemm, batched_transpose]
