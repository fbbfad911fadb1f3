"""Forms that invite or avoid onnxruntime's fused kernels for normalizations, GELU and biases."""

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    CONSTANT,
    Builder,
    Replacement,
    Value,
    op,
    op_name,
    optional_operand,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.forms.shared import may_fuse, rows_restored
from graphmill.plugins.patterns.fusions.activations import fused_gelu
from graphmill.plugins.patterns.fusions.norms import read_spread

x, y, total, gain, spread, weight, bias = variables("x y total gain spread weight bias")
_FLOAT = ir.DataType.FLOAT
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_MOMENTS = ("ReduceMean", "Pow")  # the first nodes of a normalization that is written out


@rule("sum-before-normalization", op.Add(x, y))
def sum_before_normalization(b: Builder, x: Value, y: Value) -> Value:
    """A residual Add becomes a Sum, which onnxruntime does not fuse with the normalization."""
    readers = {op_name(node) for node, index in b.result.uses() if index == 0}
    require(readers.intersection(_NORMALIZATIONS + _MOMENTS))
    require(b.opset >= 8)  # Sum did not broadcast before
    return b.Sum(x, y)


@rule("sum-before-gelu", op.Add(x, bias @ CONSTANT))
def sum_before_gelu(b: Builder, x: Value, bias: Value) -> Value:
    """A bias is added by a Sum, which onnxruntime does not fuse with the GELU after it."""
    readers = b.result.consumers()
    later = [after for node in readers for after in node.outputs[0].consumers()]
    require({"Gelu", "Erf"} & {node.op_type for node in (*readers, *later)})
    require(b.opset >= 8 and len(b.shape(bias)) == 1)
    return b.Sum(x, bias)


@rule(
    "lower-skip-normalization",
    op.LayerNormalization(total @ op.Add(x, y), gain, ...),
    when=may_fuse,
)
def lower_skip_normalization(
    b: Builder, total: Value, x: Value, y: Value, gain: Value
) -> Replacement:
    """A residual Add and its LayerNormalization become SkipLayerNormalization."""
    shape, offset = b.shape(x), optional_operand(b.node, 2)
    require(b.dtype(x) is _FLOAT and len(shape) == 3 and b.shape(y) == shape)
    require(b.site().axis() == 2 and len(b.node.outputs) == 1)
    require(b.shape(gain) == b.shape(offset or gain) == shape[2:])
    is_private = b.is_private(total)
    outputs = b.make(
        "com.microsoft.SkipLayerNormalization",
        *(x, y, gain, offset),
        outputs=1 if is_private else 4,
        epsilon=b.site().attr("epsilon"),
    )
    return outputs[0] if is_private else {b.result: outputs[0], total: outputs[3]}


def _by_channel(b: Builder, value: Value, op_type: str) -> Value | None:
    """The result of `op_type` on `value` and a constant, if nothing else reads `value`."""
    node = value.consumers()[0] if b.is_private(value) else None
    has_constant = node and any(v and b.fact(v).tensor is not None for v in node.inputs)
    return node.outputs[0] if node and has_constant and op_name(node) == op_type else None


@rule("complete-normalization", op.Div(x, op.Sqrt(spread)), when=may_fuse)
def complete_normalization(b: Builder, x: Value, spread: Value) -> Replacement:
    """A written-out normalization gets the gain and offset without which it is not fused."""
    _, is_centered, axes, _ = read_spread(b, spread)
    require(b.dtype(x) is _FLOAT and axes == [len(b.shape(x)) - 1])
    channels, scaled = static(b.shape(b.result)[-1:]), _by_channel(b, b.result, "Mul")
    require(not scaled or (is_centered and not _by_channel(b, scaled, "Add")))
    new = b.copy(b.node, *b.node.inputs)
    if scaled:
        new = b.Mul(*(new if v is b.result else v for v in b.site(scaled).node.inputs))
    else:
        new = b.Mul(new, b.constant(np.ones(channels), _FLOAT))
    if is_centered:
        new = b.Add(new, b.constant(np.zeros(channels), _FLOAT))
    return {scaled or b.result: new}


@rule("lower-gelu", op("Mul", "Div")(...), when=may_fuse)
def lower_gelu(b: Builder) -> Value | None:
    """A written-out GELU becomes onnxruntime's Gelu, or FastGelu for the tanh form."""
    require(b.dtype(b.result) is _FLOAT)
    names = {True: "com.microsoft.Gelu", False: "com.microsoft.FastGelu"}
    return fused_gelu(b, lambda x, is_exact: b.make(names[is_exact], x)[0])


@rule("bias-into-product", op.Add(y @ op.MatMul(x, weight @ CONSTANT), bias @ CONSTANT))
def bias_into_product(b: Builder, x: Value, y: Value, weight: Value, bias: Value) -> Value:
    """A MatMul and its bias become a Gemm over all rows, so that no later kernel takes the bias."""
    shape = b.shape(y)
    require(b.dtype(x) is _FLOAT and b.is_private(y) and len(shape) > len(b.shape(weight)) == 2)
    require(b.shape(bias) == shape[-1:])
    return rows_restored(b, b.Gemm(b.Flatten(x, axis=len(shape) - 1), weight, bias), x)


RULES = [
    sum_before_normalization,
    sum_before_gelu,
    lower_skip_normalization,
    complete_normalization,
    lower_gelu,
    bias_into_product,
]
