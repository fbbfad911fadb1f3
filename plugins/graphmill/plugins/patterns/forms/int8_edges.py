"""Forms for the float nodes that stand between int8 convolutions.

onnxruntime keeps the channels last for int8 convolutions, and in blocks for float ones.
"""

import onnx_ir as ir

from graphmill.engine import (
    CONSTANT,
    Builder,
    Value,
    made_by,
    op,
    op_name,
    optional_operand,
    require,
    rule,
    static,
    variables,
)

x, weight = variables("x weight")
_ACTIVATIONS = ("Relu", "Clip")
_END = 2**31 - 1


@rule("pool-before-rounding", op.MaxPool(x, ...))
def pool_before_rounding(b: Builder, x: Value) -> Value:
    """A float MaxPool gets a one-input Sum, so that onnxruntime does not quantize before it."""
    require({op_name(node) for node in b.result.consumers()} == {"QuantizeLinear"})
    require(len(b.node.outputs) == 1 and not made_by(x, "DequantizeLinear"))
    return b.Sum(b.copy(b.node, x))


def _readers(value: Value) -> set[str]:
    """The operators that read `value`, or an activation of it."""
    return {
        name
        for node in value.consumers()
        for name in (
            _readers(node.outputs[0]) if op_name(node) in _ACTIVATIONS else [op_name(node)]
        )
    }


def _stands_alone(b: Builder, x: Value) -> bool:
    """Whether the root shares its input `x` with int8 nodes, and feeds no float convolution."""
    is_shared = made_by(x, "DequantizeLinear") or "QuantizeLinear" in _readers(x)
    return bool(is_shared) and "Conv" not in _readers(b.result)


@rule("convolution-by-product", op.Conv(x, weight @ CONSTANT, ...))
def convolution_by_product(b: Builder, x: Value, weight: Value) -> Value:
    """A float 1x1 Conv among int8 ones becomes a MatMul, so that the channels can stay last."""
    site, (outputs, inputs, *kernel) = b.site(), static(b.shape(weight))
    require(kernel == [1, 1] and site.attr("group") == 1 and not any(site.attr("pads") or ()))
    require(site.attr("auto_pad") in ("NOTSET", "VALID"))
    require(b.dtype(x) is ir.DataType.FLOAT and b.is_private(weight) and _stands_alone(b, x))
    pixels = b.Transpose(x, perm=[0, 2, 3, 1])
    if (strides := list(site.attr("strides") or [1, 1])) != [1, 1]:
        pixels = b.Slice(pixels, *map(b.constant, ([0, 0], [_END, _END], [1, 2], strides)))
    shape = [inputs, outputs]
    y = b.MatMul(pixels, b.computed(lambda w: w[:, :, 0, 0].T, b.tensor(weight), shape=shape))
    bias = optional_operand(b.node, 2)
    return b.Transpose(b.Add(y, bias) if bias else y, perm=[0, 3, 1, 2])


RULES = [pool_before_rounding, convolution_by_product]
