"""Embedding tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array
from graphmill.plugins.quantize import rounding
from graphmill.plugins.quantize.layers import (
    SHARED,
    Allowed,
    Emitter,
    Form,
    Layer,
    Operands,
    Tensors,
    weight_tensor,
)
from graphmill.plugins.quantize.statistics import Statistics


@dataclass(eq=False)
class Table(Layer):
    """A Gather of rows. Each is stored as integers with a step, and expanded when looked up."""

    is_transposed: bool
    head: int | None = None
    """The index of a layer that multiplies by this table, and whose tensors it can share."""

    @property
    def shape(self) -> Sequence[int]:
        return weight_tensor(self.weights[0]).shape.numpy()[:: -1 if self.is_transposed else 1]

    def forms(self, allowed: Allowed) -> list[Form]:
        return self.stored_forms() + [SHARED] * (self.head is not None and allowed.opset >= 11)

    def size_bytes(self, form: Form) -> int:
        return 0 if form == SHARED else self.shape[0] * (self.shape[1] * form.bits // 8 + 4)

    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        stored = weight_tensor(self.weights[0]).numpy()
        columns = stored if self.is_transposed else stored.T
        limit = rounding.largest_integer(form.bits)
        steps = rounding.block_steps(columns, len(columns), limit)
        integers = rounding.round_weights(columns, steps, len(columns), limit)
        return {"weights": np.ascontiguousarray(integers.T), "steps": steps.T}

    def emit(self, out: Emitter, xs: Operands, form: Form, tensors: Tensors) -> list[ir.Value]:
        x = xs[1]
        assert x
        if form == SHARED:
            return [out.cast(self._look_up_in_head(out, x, tensors), ir.DataType.FLOAT, self.dtype)]
        rows = out.op("Gather", out.constant(tensors["weights"], "weights"), x)
        steps = out.op("Gather", out.constant(tensors["steps"], "steps"), x)
        floats = out.op("Mul", out.op("Cast", rows, to=int(ir.DataType.FLOAT)), steps)
        return [out.cast(floats, ir.DataType.FLOAT, self.dtype)]

    def _look_up_in_head(self, out: Emitter, x: ir.Value, tensors: Tensors) -> ir.Value:
        """Undo what `Dense.encode` did. Runtimes rearrange the constants as they load them."""

        def reshaped(role: str) -> ir.Value:
            shape = out.constant(np.array([self.shape[0], -1], np.int64), "shape")
            return out.op("Reshape", out.constant(tensors[role], role), shape)

        weights, steps = tensors["weights0"], out.op("Gather", reshaped("steps0"), x)
        is_blocked = len(weights.shape) == 3
        table = (
            reshaped("weights0") if is_blocked else out.op("Transpose", out.constant(weights, "w"))
        )
        rows = out.op("Cast", out.op("Gather", table, x), to=int(ir.DataType.FLOAT))
        if is_blocked:
            channels, block = np.arange(self.shape[1], dtype=np.int64), weights.shape.numpy()[2]
            if len(channels) % block:
                rows = out.op("Gather", rows, out.constant(channels, "channels"), axis=-1)
            steps = out.op("Gather", steps, out.constant(channels // block, "blocks"), axis=-1)
        if weights.dtype is ir.DataType.UINT8:
            rows = out.op("Sub", rows, out.constant(np.float32(128), "zero"))
        rows = out.op("Mul", rows, steps)
        if "outliers" in tensors:  # those channels are in float, and zero among the integers
            outliers, order = tensors["outliers"].numpy(), np.arange(self.shape[1], dtype=np.int64)
            order[outliers] = self.shape[1] + np.arange(len(outliers))
            floats = out.op("Transpose", out.constant(tensors["floats0"], "floats"))
            rows = out.op("Concat", rows, out.op("Gather", floats, x), axis=-1)
            rows = out.op("Gather", rows, out.constant(order, "order"), axis=-1)
        if "rotation" in tensors:
            rows = out.rotated(rows, tensors["rotation"])
        if "factors" in tensors:
            rows = out.op("Mul", rows, out.constant(tensors["factors"], "factors"))
        return rows
