"""The nodes that multiply by quantized weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array
from graphmill.plugins.quantize.layers import MICROSOFT, Emitter, Form, Tensors
from graphmill.plugins.quantize.rounding import TINY

_PART_LIMIT = 63
SPLIT_LIMIT = _PART_LIMIT * 2 * _PART_LIMIT
"""The largest integer of an input in two parts of seven bits."""


@dataclass(frozen=True)
class Weights:
    """The constants of one of a layer's products."""

    integers: ir.TensorProtocol
    steps: ir.TensorProtocol
    bias: ir.Value | None
    peaks: tuple[ir.Value, ...]
    """If each column's largest weight is kept apart, their rows and their values."""

    @classmethod
    def of(cls, out: Emitter, tensors: Tensors, index: int) -> "Weights":
        def constant(role: str) -> ir.Value | None:
            tensor = tensors.get(f"{role}{index}")
            return None if tensor is None else out.constant(tensor, role)

        peaks = tuple(filter(None, map(constant, ("places", "peaks"))))
        return cls(tensors[f"weights{index}"], tensors[f"steps{index}"], constant("bias"), peaks)

    def operands(self, out: Emitter) -> tuple[ir.Value, ir.Value]:
        return out.constant(self.integers, "weights"), out.constant(self.steps, "steps")


def arrange(integers: Array, steps: Array, form: Form) -> tuple[Array, Array]:
    """`[inputs, outputs]` weights and their `[blocks, outputs]` steps, as the kernel takes them."""
    if form.kernel == "blocks":  # [outputs, blocks, bytes], with the low half byte first
        padded = np.pad(integers.T, ((0, 0), (0, -len(integers) % form.block)))
        blocks = _unsigned(padded, form).reshape(len(padded), -1, form.block)
        return blocks if form.bits == 8 else blocks[..., ::2] | blocks[..., 1::2] << 4, steps.T
    if form.block:
        return integers.reshape(len(steps), form.block, -1), steps[:, None]
    return _unsigned(integers, form) if form.is_unsigned else integers, steps[0]


def _unsigned(integers: Array, form: Form) -> Array:
    return np.asarray(integers.view(np.uint8) + np.uint8(2 ** (form.bits - 1)))


def multiplier(
    out: Emitter, x: ir.Value, form: Form, tensors: Tensors, width: int
) -> Callable[[Weights], ir.Value]:
    """Prepare `x` once for all the products that read it."""
    if form.kernel == "blocks":
        return partial(_block_product, out, x, form, width)
    if form.kernel == "stored":
        return partial(_stored_product, out, x, width)
    if form.kernel == "batch":
        quantized = _Quantized(*out.node("DynamicQuantizeLinear", 3, x).outputs)
    elif form.kernel in ("rows", "split"):
        quantized = _scaled_by_row(out, x, form, tensors, width)
    else:
        scale, zero = out.constant(tensors["scale"], "scale"), out.constant(tensors["zero"], "zero")
        quantized = _Quantized(out.op("QuantizeLinear", x, scale, zero), scale, zero)
    if form.kernel == "pairs":
        return partial(_product_of_pairs, out, quantized)
    return partial(_integer_product, out, quantized, form)


@dataclass(frozen=True)
class _Quantized:
    values: ir.Value
    scale: ir.Value
    zero: ir.Value
    row_peaks: ir.Value | None = None


def _scaled_by_row(
    out: Emitter, x: ir.Value, form: Form, tensors: Tensors, width: int
) -> _Quantized:
    sizes = out.op("Abs", x)
    if form.outliers:
        counted = np.isin(np.arange(width), tensors["outliers"].numpy(), invert=True)
        sizes = out.op("Mul", sizes, out.constant(counted.astype(np.float32), "counted"))
    peaks = out.along_axis("ReduceMax", sizes, -1, input_since=18)
    peaks = out.op("Add", peaks, out.constant(np.float32(TINY), "tiny"))
    x, limit = out.op("Div", x, peaks), 127 if form.kernel == "rows" else _PART_LIMIT
    scale = out.constant(np.float32(1 / limit), "scale")
    zero = out.constant(np.uint8(limit + 1), "zero")
    if form.kernel == "rows":
        return _Quantized(out.op("QuantizeLinear", x, scale, zero), scale, zero, peaks)
    # Each row's rounding error becomes a second row, so that the weights are read only once.
    x = out.along_axis("Unsqueeze", x, -2, input_since=13)
    high = out.op("QuantizeLinear", x, scale, zero)
    rest = out.op("Sub", x, out.op("DequantizeLinear", high, scale, zero))
    low = out.op("QuantizeLinear", rest, out.constant(np.float32(1 / SPLIT_LIMIT), "scale"), zero)
    return _Quantized(out.op("Concat", high, low, axis=-2), scale, zero, peaks)


def _integer_product(out: Emitter, x: _Quantized, form: Form, weights: Weights) -> ir.Value:
    (w, w_steps), bias = weights.operands(out), weights.bias
    zeros = [x.zero, out.constant(np.uint8(128), "zero") if form.is_unsigned else None]
    if out.may_fuse:
        operator, operands = f"{MICROSOFT}.MatMulIntegerToFloat", (x.values, w, x.scale, w_steps)
        if not x.row_peaks:
            return out.op(operator, *operands, *zeros, bias)
        y = out.op(operator, *operands, *zeros)
    else:
        sums = out.op("MatMulInteger", x.values, w, *filter(None, zeros))
        floats = out.op("Cast", sums, to=int(ir.DataType.FLOAT))
        y = out.op("Mul", floats, out.op("Mul", x.scale, w_steps))
    if form.kernel == "split":
        shares = np.array([1, _PART_LIMIT / SPLIT_LIMIT], np.float32)
        y = out.op("MatMul", out.constant(shares, "shares"), y)
    return _biased(out, out.op("Mul", y, x.row_peaks) if x.row_peaks else y, bias)


def _product_of_pairs(out: Emitter, x: _Quantized, weights: Weights) -> ir.Value:
    """A float MatMul of dequantized values, which is all that some runtimes compute in int8."""
    zeros = out.constant(np.zeros(weights.steps.size, np.int8), "zeros")
    floats = out.op("DequantizeLinear", x.values, x.scale, x.zero)
    matrix = out.op("DequantizeLinear", *weights.operands(out), zeros, axis=1)
    return _biased(out, out.op("MatMul", floats, matrix), weights.bias)


def _stored_product(out: Emitter, x: ir.Value, width: int, weights: Weights) -> ir.Value:
    matrix = out.expanded(weights.integers, weights.steps)
    if len(weights.integers.shape) > 2:
        matrix = out.op("Reshape", matrix, out.constant(np.array([width, -1], np.int64), "shape"))
    if weights.peaks:
        matrix = out.op("ScatterElements", matrix, *weights.peaks)
    return _biased(out, out.op("MatMul", x, matrix), weights.bias)


def _block_product(out: Emitter, x: ir.Value, form: Form, width: int, weights: Weights) -> ir.Value:
    columns, operands = (
        weights.integers.shape[0],
        (*weights.operands(out), None, None, weights.bias),
    )
    sizes = {"K": width, "N": columns, "bits": form.bits, "block_size": form.block}
    # Level 4 rounds the input to int8 too, block by block. Without it the kernel is very slow.
    return out.op(f"{MICROSOFT}.MatMulNBits", x, *operands, accuracy_level=4, **sizes)


def _biased(out: Emitter, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return out.op("Add", y, bias) if bias else y
