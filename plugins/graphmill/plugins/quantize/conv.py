"""Convolutions with constant weights."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from graphmill.engine import Array, op_name
from graphmill.plugins.quantize import rounding
from graphmill.plugins.quantize.layers import (
    FIRST_INT8_OPSET,
    STATIC,
    Allowed,
    Emitter,
    Form,
    Layer,
    Occurrence,
    Operands,
    Tensors,
    common_count,
    only_reader,
    weight_tensor,
)
from graphmill.plugins.quantize.rounding import SAFE_LIMIT
from graphmill.plugins.quantize.statistics import Statistics

_LARGEST_BATCH_TO_TIME = 4
_MOST_BIAS_STEPS = 2**28  # the bias is an int32, to which the products are added


@dataclass(eq=False)
class Conv(Layer):
    """A Conv, with any Relu or Clip from zero after it, which a uint8 output applies for free."""

    bias: Array
    attributes: dict[str, Any]
    ceiling: float | None
    """Where the activation clips from above: infinity for Relu, and None if there is none."""

    channel_axis = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(weight_tensor(self.weights[0]).shape.numpy())

    @property
    def groups(self) -> int:
        return int(self.attributes.get("group", 1))

    def forms(self, allowed: Allowed) -> list[Form]:
        has_int8 = allowed.opset >= FIRST_INT8_OPSET
        return [STATIC] * has_int8 + self.stored_forms() * allowed.for_size

    def size_bytes(self, form: Form) -> int:
        return math.prod(self.shape) * form.bits // 8 + 4 * self.shape[0]

    def observed(self, site: Occurrence) -> list[ir.Value]:
        return [site.input, *filter(None, [_residual(site.outputs[0])]), site.outputs[0]]

    def observe(self, seen: Statistics, arrays: Sequence[Array]) -> None:
        x, *residual, y = arrays
        if residual:  # the Relu turns a negative sum into 0, so the range need not reach lower
            y = np.maximum(y, min(-residual[0].max(), 0))
        seen.inputs.add(x, 1, seen.sample)
        seen.outputs.add(y, 1, seen.sample)
        if not seen.rows_wanted:
            return
        # A row is what the kernel covers at one position.
        kernel = self.shape[2:]
        dilations = self.attributes.get("dilations", [1] * len(kernel))
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        pads = self.attributes.get("pads", [0] * len(kernel))
        margins = [max(p, s - n) for p, s, n in zip(pads, spans, x.shape[2:], strict=False)]
        x = np.pad(x, [(0, 0), (0, 0), *((margin, margin) for margin in margins)])
        windows = np.moveaxis(sliding_window_view(x, spans, range(2, x.ndim)), 1, x.ndim - 1)  # type: ignore[call-overload]
        grid = windows.shape[: x.ndim - 1]
        width = x.shape[1] * math.prod(kernel)
        picked = windows[np.unravel_index(seen.pick(math.prod(grid), width), grid)]
        picked = picked[(..., *(slice(None, None, step) for step in dilations))]
        seen.add_rows(picked.reshape(len(picked), -1))

    def signature(self) -> Hashable:
        return self.shape, repr(self.attributes), self.ceiling

    def shape_to_time(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return common_count(shape[0], _LARGEST_BATCH_TO_TIME), *shape[1:]

    def emit_overhead(self, out: Emitter, x: ir.Value) -> ir.Value:
        """onnxruntime's int8 convolutions take their channels last."""
        quantized = out.op("QuantizeLinear", x, out.constant(np.float32(0.1), "scale"))
        return out.op("Transpose", quantized, perm=[0, *range(2, len(self.shape)), 1])

    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        matrix = weight_tensor(self.weights[0]).numpy().reshape(self.shape[0], -1).T
        rows, arrays = seen.typical_rows(), {}
        mean = rows.mean(0)
        limit = SAFE_LIMIT if form == STATIC else rounding.largest_integer(form.bits)
        steps = rounding.block_steps(matrix, len(matrix), limit)
        if form == STATIC:
            arrays["scale"], arrays["zero"] = map(np.asarray, seen.inputs.uint8())
            outputs = seen.outputs.uint8(self.ceiling or math.inf)
            arrays["out_scale"], arrays["out_zero"] = map(np.asarray, outputs)
            least = np.abs(self.bias) / (arrays["scale"] * _MOST_BIAS_STEPS)
            steps = np.maximum(steps, least).astype(np.float32)
        is_careful = self.groups == 1 and form.bits == 8 and not is_rough
        feedback = rounding.error_feedback(rows - mean) if is_careful else []
        integers = rounding.round_weights(matrix, steps, len(matrix), limit, feedback)
        # The bias corrects the rounding error of the mean input.
        errors = (matrix - integers * steps).T.reshape(self.groups, -1, len(matrix))
        correction = np.einsum("goi,gi->go", errors, mean.reshape(self.groups, -1))
        step_shape = [-1] if form == STATIC else [-1] + [1] * (len(self.shape) - 1)
        return arrays | {
            "weights": integers.T.reshape(self.shape),
            "steps": steps.reshape(step_shape),
            "bias": (self.bias + correction.ravel()).astype(np.float32),
        }

    def emit(self, out: Emitter, xs: Operands, form: Form, tensors: Tensors) -> list[ir.Value]:
        x = xs[0]
        assert x
        if form.kernel == "stored":
            weights = out.expanded(tensors["weights"], tensors["steps"])
            bias = out.constant(tensors["bias"], "bias")
            return [self._activate(out, out.op("Conv", x, weights, bias, **self.attributes))]
        if x not in out.quantized:
            x_range = [out.constant(tensors[role].numpy(), role) for role in ("scale", "zero")]
            out.quantized[x] = out.op("QuantizeLinear", x, *x_range), x_range[0], x_range[1]
        steps = tensors["steps"].numpy()
        w = [out.constant(tensors[role], role) for role in ("weights", "steps")]
        w.append(out.constant(np.zeros(len(steps), np.int8), "zeros"))
        if out.wants_pairs:
            # Its readers quantize the output: OpenVINO got a MaxPool between two pairs wrong.
            x = out.op("DequantizeLinear", *out.quantized[x])
            floats = (
                x,
                out.op("DequantizeLinear", *w, axis=0),
                out.constant(tensors["bias"], "bias"),
            )
            return [self._activate(out, out.op("Conv", *floats, **self.attributes))]
        bias_steps = steps.astype(np.float64) * weight_tensor(out.quantized[x][1]).numpy()
        whole_bias = np.clip(np.rint(tensors["bias"].numpy() / bias_steps), -(2**30), 2**30)
        bias = out.constant(whole_bias.astype(np.int32), "bias")
        scale, zero = (out.constant(tensors[r].numpy(), r) for r in ("out_scale", "out_zero"))
        operands = *out.quantized[x], *w, scale, zero, bias
        quantized = out.op("QLinearConv", *operands, **self.attributes)
        y = out.op("DequantizeLinear", quantized, scale, zero)
        out.quantized[y] = quantized, scale, zero
        return [y]

    def _activate(self, out: Emitter, y: ir.Value) -> ir.Value:
        if self.ceiling is None:
            return y
        if self.ceiling == math.inf:
            return out.op("Relu", y)
        if out.opset < 11:
            return out.op("Clip", y, min=0.0, max=self.ceiling)
        return out.op("Clip", y, *(out.constant(np.float32(v), "limit") for v in (0, self.ceiling)))


def _residual(y: ir.Value) -> ir.Value | None:
    """The `r` of `Relu(y + r)`, if `y` is used for nothing else."""
    add = only_reader(y)
    relu = only_reader(add.outputs[0]) if add and op_name(add) == "Add" else None
    return add.inputs[add.inputs[0] is y] if add and relu and op_name(relu) == "Relu" else None
