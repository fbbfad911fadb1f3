"""The nodes that multiply by quantized weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array
from graphmill.plugins.quantize.layers import MICROSOFT, Emitter, Form, Tensors
from graphmill.plugins.quantize.rounding import TINY


def pack_blocks(integers: Array, form: Form) -> Array:
    """MatMulNBits' layout: `[outputs, blocks, bytes]`, unsigned, with the low half byte first."""
    padded = np.pad(integers.T, ((0, 0), (0, -len(integers) % form.block)))
    unsigned = padded.view(np.uint8) + np.uint8(2 ** (form.bits - 1))
    blocks = unsigned.reshape(len(padded), -1, form.block)
    return np.asarray(blocks if form.bits == 8 else blocks[..., ::2] | blocks[..., 1::2] << 4)


@dataclass(frozen=True)
class Quantized:
    values: ir.Value
    scale: ir.Value
    zero: ir.Value
    row_peaks: ir.Value | None = None


def quantize_input(out: Emitter, x: ir.Value, form: Form, tensors: Tensors) -> Quantized:
    if form.kernel == "batch":
        return Quantized(*out.node("DynamicQuantizeLinear", 3, x).outputs)
    peaks = None
    if form.kernel == "rows":
        sizes = out.op("Abs", x)
        if out.opset >= 18:
            peaks = out.op("ReduceMax", sizes, out.constant(np.array([-1], np.int64), "axes"))
        else:
            peaks = out.op("ReduceMax", sizes, axes=[-1])
        peaks = out.op("Add", peaks, out.constant(np.float32(TINY), "tiny"))
        x = out.op("Div", x, peaks)
        scale, zero = (
            out.constant(np.float32(1 / 127), "scale"),
            out.constant(np.uint8(128), "zero"),
        )
    else:
        scale, zero = out.constant(tensors["scale"], "scale"), out.constant(tensors["zero"], "zero")
    return Quantized(out.op("QuantizeLinear", x, scale, zero), scale, zero, peaks)


def integer_product(
    out: Emitter,
    x: Quantized,
    weights: ir.TensorProtocol,
    steps: ir.TensorProtocol,
    bias: ir.Value | None,
) -> ir.Value:
    w, w_steps = out.constant(weights, "weights"), out.constant(steps, "steps")
    if out.may_fuse:
        operands = (x.values, w, x.scale, w_steps, x.zero)
        if not x.row_peaks:
            return out.op(f"{MICROSOFT}.MatMulIntegerToFloat", *operands, None, bias)
        y = out.op(f"{MICROSOFT}.MatMulIntegerToFloat", *operands)
    else:
        sums = out.op(
            "Cast", out.op("MatMulInteger", x.values, w, x.zero), to=int(ir.DataType.FLOAT)
        )
        y = out.op("Mul", sums, out.op("Mul", x.scale, w_steps))
    return biased(out, out.op("Mul", y, x.row_peaks) if x.row_peaks else y, bias)


def biased(out: Emitter, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return out.op("Add", y, bias) if bias else y


def block_product(
    out: Emitter,
    x: ir.Value,
    form: Form,
    width: int,
    weights: ir.TensorProtocol,
    steps: ir.TensorProtocol,
    bias: ir.Value | None,
) -> ir.Value:
    w, w_steps = out.constant(weights, "weights"), out.constant(steps, "steps")
    sizes = {"K": width, "N": weights.shape[0], "bits": form.bits, "block_size": form.block}
    # Level 4 rounds the input to int8 too, block by block. Without it the kernel is very slow.
    operator = f"{MICROSOFT}.MatMulNBits"
    return out.op(operator, x, w, w_steps, None, None, bias, accuracy_level=4, **sizes)
