"""MatMul and Gemm with constant weights."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array
from graphmill.plugins.quantize import dense_kernels, rounding
from graphmill.plugins.quantize.layers import (
    FIRST_INT8_OPSET,
    STATIC,
    STORED,
    Allowed,
    Emitter,
    Form,
    Layer,
    Occurrence,
    Tensors,
)
from graphmill.plugins.quantize.rounding import HEADROOM, SAFE_LIMIT, TINY
from graphmill.plugins.quantize.statistics import Statistics

_F32 = ir.DataType.FLOAT
_OUTLIERS = 16
_COLUMNS_TO_TEST, _COLUMNS_FOR_PEAKS = 96, 1024
_WEIGHTS_TO_TIME = 6 << 20


@dataclass(frozen=True)
class Product:
    """`x @ matrix + bias`."""

    tensor: ir.TensorProtocol
    is_transposed: bool
    factor: float
    bias: Array | None
    stride: int = 1
    """Only one column in this many is used."""

    @property
    def shape(self) -> tuple[int, int]:
        inputs, outputs = self.tensor.shape.numpy()[:: -1 if self.is_transposed else 1]
        return inputs, math.ceil(outputs / self.stride)

    def matrix(self) -> Array:
        stored = self.tensor.numpy()
        used = (stored.T if self.is_transposed else stored)[:, :: self.stride]
        return np.asarray(np.multiply(used, self.factor, dtype=np.float32))


class _Inputs:
    """What the forms do to a layer's input before they multiply it."""

    def __init__(self, seen: Statistics, weight_peaks: Array) -> None:
        self.rows, self._range = seen.typical_rows(), seen.inputs
        self.mean: Array = self.rows.mean(0)
        self._weight_peaks = weight_peaks
        self._variance = self.rows.var(0)
        self._divisors: dict[tuple[str | None, bool], Array] = {}

    def outliers(self, form: Form) -> Array:
        """The channels that the form multiplies in float."""
        low, high = self.prepare(self._range.low, form), self.prepare(self._range.high, form)
        return np.sort(np.argsort(-np.maximum(high, -low), kind="stable")[: form.outliers])

    def divisor(self, form: Form) -> Array:
        if (key := (form.smoothing, form.is_centred)) not in self._divisors:
            self._divisors[key] = self._smooth(form) if form.smoothing else np.ones_like(self.mean)
        return self._divisors[key]

    def _smooth(self, form: Form) -> Array:
        """Share the size of each outlier channel between the input and the weights."""
        centre = self.mean * form.is_centred
        if form.smoothing == "peak":
            sizes = np.maximum(self._range.high - centre, centre - self._range.low)
        else:
            sizes = np.sqrt(self._variance + np.square(self.mean - centre))
        # A channel that was quiet in the samples may not stay so.
        sizes, peaks = (
            np.maximum(v, np.mean(v) * 1e-3 + TINY) for v in (sizes, self._weight_peaks)
        )
        sizes, peaks = (
            np.maximum(sizes, np.median(sizes) / 2),
            np.maximum(peaks, np.median(peaks) / 4),
        )
        return np.asarray(np.sqrt(sizes / peaks), np.float32)

    def prepare(self, values: Array, form: Form) -> Array:
        return np.asarray((values - self.mean * form.is_centred) / self.divisor(form), np.float32)

    def uint8_range(self, form: Form) -> tuple[np.float32, np.uint8]:
        outliers = self.outliers(form)
        low, high = self.prepare(self._range.low, form), self.prepare(self._range.high, form)
        low[outliers], high[outliers] = 0, 0
        return rounding.uint8_range(HEADROOM * float(low.min()), HEADROOM * float(high.max()))

    def rounded(self, rows: Array, form: Form) -> Array:
        """The rows as the form's kernel sees them."""
        rows = self.prepare(rows, form)
        if form.kernel == "static":
            return rounding.through_uint8(rows, *self.uint8_range(form))
        if form.kernel == "batch":
            return rounding.through_uint8(rows, *rounding.uint8_range(rows.min(), rows.max()))
        if form.kernel == "stored":
            return rows
        block = form.block or rows.shape[1]
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)
        steps = np.abs(padded).max(-1, keepdims=True) / 127 + np.float32(TINY)
        rounded = (np.rint(padded / steps) * steps).reshape(len(rows), -1)
        return np.asarray(rounded[:, : rows.shape[1]])


@dataclass(eq=False)
class Dense(Layer):
    """Products with one input, such as attention's query, key and value, which quantize it once."""

    products: list[Product]

    @property
    def width(self) -> int:
        return self.products[0].shape[0]

    @property
    def columns(self) -> int:
        return sum(product.shape[1] for product in self.products)

    def forms(self, allowed: Allowed) -> list[Form]:
        kernels = []
        if allowed.opset >= FIRST_INT8_OPSET:
            kernels.append(STATIC)
        if allowed.opset > FIRST_INT8_OPSET:  # which has no negative axes
            kernels.append(Form("rows"))
        if allowed.opset > FIRST_INT8_OPSET and self.width >= 16 * _OUTLIERS:
            kernels.append(Form("static", outliers=_OUTLIERS))
        if allowed.opset > FIRST_INT8_OPSET and not allowed.batch_independent:
            kernels.append(Form("batch"))
        if allowed.may_fuse:
            # Larger blocks are faster, unless much of the last one is padding.
            large = [size for size in (64, 128, 256) if -self.width % size <= self.width / 8]
            kernels += [Form("blocks", 8, size) for size in (32, *large[-2:])]
            kernels.append(Form("blocks", 4, 32))
        prepared = [
            replace(kernel, smoothing=smoothing, is_centred=is_centred)
            for kernel in kernels
            for smoothing in (None, "peak", "spread")
            for is_centred in (False, True)
        ]
        return [*prepared, STORED]

    def size_bytes(self, form: Form) -> int:
        blocks = math.ceil(self.width / self._block(form))
        return self.columns * (
            blocks * (self._block(form) * form.bits // 8 + 4) + 4 + 4 * form.outliers
        )

    def observed(self, site: Occurrence) -> list[ir.Value]:
        return [site.input]

    def observe(self, seen: Statistics, arrays: Sequence[Array]) -> None:
        rows = arrays[0].reshape(-1, self.width)
        seen.add_rows(rows[seen.pick(*rows.shape)])
        if not seen.is_testing:
            seen.inputs.add(rows, -1)

    def signature(self) -> Hashable:
        return self.dtype, *((product.shape, product.bias is None) for product in self.products)

    def for_timing(self) -> tuple[Self, float]:
        narrow = self._narrowed(_WEIGHTS_TO_TIME // self.width + 1)
        return narrow, self.columns / narrow.columns

    def emit_overhead(self, out: Emitter, x: ir.Value) -> ir.Value:
        factors = np.full(self.width, 0.5, self.dtype.numpy())
        return out.op("Mul", x, out.constant(factors, "factors"))

    def local_errors(self, forms: Sequence[Form], seen: Statistics) -> dict[Form, float]:
        """Rows larger than the median count by their relative error, so that few cannot rule."""
        matrix = np.hstack([p.matrix() for p in self._narrowed(_COLUMNS_TO_TEST).products])
        inputs, rows = self._inputs(seen), seen.test_rows()
        expected = rows @ matrix
        powers = np.square(expected).sum(1)
        powers = np.maximum(powers, max(np.median(powers), TINY))

        def rounded_weights(form: Form) -> Array:
            scaled, block = matrix * inputs.divisor(form)[:, None], self._block(form)
            scaled[inputs.outliers(form)] = 0
            steps = rounding.block_steps(scaled, block, _limit(form))
            integers = rounding.round_weights(scaled, steps, block, _limit(form))
            return rounding.expand(integers, steps, block)

        errors = {}
        for form in forms:
            weights, outliers = rounded_weights(form), inputs.outliers(form)
            correction = inputs.mean @ matrix - inputs.prepare(inputs.mean, form) @ weights
            actual = inputs.rounded(rows, form) @ weights + correction
            actual += (rows - inputs.mean)[:, outliers] @ matrix[outliers]
            errors[form] = float((np.square(actual - expected).sum(1) / powers).mean())
        return errors

    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        inputs, block, limit = self._inputs(seen), self._block(form), _limit(form)
        divisor, arrays = inputs.divisor(form), {}
        if form.is_centred:
            arrays["centre"] = inputs.mean
        if form.smoothing:
            arrays["factors"] = 1 / divisor
        if form.kernel == "static":
            arrays["scale"], arrays["zero"] = map(np.asarray, inputs.uint8_range(form))
        mean, outliers = inputs.prepare(inputs.mean, form), inputs.outliers(form)
        # A bias is free in some kernels. In the others it is not worth a node for that alone.
        is_biased = form.is_centred or form.kernel not in ("stored", "rows")
        is_biased |= any(product.bias is not None for product in self.products)
        deviations = (inputs.rows - inputs.mean * is_biased) / divisor
        deviations[:, outliers] = 0
        feedback = [] if is_rough else rounding.error_feedback(deviations)
        for index, product in enumerate(self.products):
            matrix = product.matrix()
            bias = inputs.mean @ matrix
            if product.bias is not None:
                bias += product.bias[:: product.stride]
            matrix *= divisor[:, None]
            if form.outliers:
                arrays["outliers"], arrays[f"floats{index}"] = outliers, matrix[outliers]
                bias -= mean[outliers] @ matrix[outliers]
                matrix[outliers] = 0  # so it does no harm that their inputs overflow uint8
            steps = rounding.block_steps(matrix, block, limit)
            integers = rounding.round_weights(matrix, steps, block, limit, feedback)
            del matrix
            # The bias takes up what rounding does to the mean input.
            for start, step in zip(range(0, self.width, block), steps, strict=True):
                rows = slice(start, start + block)
                bias -= np.einsum("i,ij->j", mean[rows], integers[rows]) * step
            if form.kernel == "blocks":
                integers, steps = dense_kernels.pack_blocks(integers, form), steps.T
            arrays[f"weights{index}"] = integers
            arrays[f"steps{index}"] = steps if form.kernel == "blocks" else steps[0]
            if is_biased:
                arrays[f"bias{index}"] = bias
        return arrays

    def emit(self, out: Emitter, x: ir.Value, form: Form, tensors: Tensors) -> list[ir.Value]:
        x = out.cast(x, self.dtype, _F32)
        if form.is_centred:
            x = out.op("Sub", x, out.constant(tensors["centre"], "centre"))
        if form.smoothing:
            x = out.op("Mul", x, out.constant(tensors["factors"], "factors"))
        is_integer = form.kernel in ("static", "rows", "batch")
        quantized = dense_kernels.quantize_input(out, x, form, tensors) if is_integer else None
        results = []
        if form.outliers:
            outliers = out.op("Gather", x, out.constant(tensors["outliers"], "outliers"), axis=-1)
        for index in range(len(self.products)):
            weights, steps = tensors[f"weights{index}"], tensors[f"steps{index}"]
            role = f"bias{index}"
            bias = out.constant(tensors[role], "bias") if role in tensors else None
            if quantized:
                y = dense_kernels.integer_product(out, quantized, weights, steps, bias)
            elif form.kernel == "blocks":
                y = dense_kernels.block_product(out, x, form, self.width, weights, steps, bias)
            else:
                y = dense_kernels.biased(
                    out, out.op("MatMul", x, out.expanded(weights, steps)), bias
                )
            if form.outliers:
                floats = out.constant(tensors[f"floats{index}"], "floats")
                y = out.op("Add", y, out.op("MatMul", outliers, floats))
            results.append(out.cast(y, _F32, self.dtype))
        return results

    def _inputs(self, seen: Statistics) -> _Inputs:
        products = self._narrowed(_COLUMNS_FOR_PEAKS).products
        return _Inputs(seen, np.max([np.abs(p.matrix()).max(1) for p in products], axis=0))

    def _block(self, form: Form) -> int:
        return form.block or self.width

    def _narrowed(self, columns: int) -> Self:
        stride = math.ceil(self.columns / columns)
        return replace(self, products=[replace(p, stride=stride) for p in self.products])


def _limit(form: Form) -> int:
    """onnxruntime's block kernels widen their products, so those may use the whole range."""
    return 2 ** (form.bits - 1) - 1 if form.kernel in ("blocks", "stored") else SAFE_LIMIT
