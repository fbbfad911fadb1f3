"""MatMul and Gemm with constant weights."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array
from graphmill.plugins.quantize import dense_kernels, rounding
from graphmill.plugins.quantize.gains import Gain, gain_before
from graphmill.plugins.quantize.layers import (
    FIRST_INT8_OPSET,
    FIRST_PAIRS_OPSET,
    STATIC,
    STORED,
    Allowed,
    Emitter,
    Form,
    Layer,
    Occurrence,
    Operands,
    Tensors,
    common_count,
)
from graphmill.plugins.quantize.rounding import ROTATED_GROUP, SAFE_LIMIT, TINY
from graphmill.plugins.quantize.statistics import Range, Statistics

_F32 = ir.DataType.FLOAT
_OUTLIERS = 16
_COLUMNS_TO_TEST, _COLUMNS_FOR_PEAKS = 96, 1024
_WEIGHTS_TO_TIME, _MOST_ROWS_TO_TIME = 6 << 20, 256
_SMALL_BLOCK = 32
_FIRST_ROTATING_OPSET = 14  # in which a Reshape can give an empty sequence its shape back
_HEAVY_TAIL = 2.0
"""An input that needs more headroom than this gets no fixed range, as samples cannot bound it."""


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
        if not form.outliers:
            return np.zeros(0, np.int64)
        peaks = self._range.mapped(partial(self.prepare, form=form)).peak
        return np.sort(np.argsort(-peaks, kind="stable")[: form.outliers])

    def divisor(self, form: Form) -> Array:
        if (key := (form.smoothing, form.is_centred)) not in self._divisors:
            self._divisors[key] = self._smooth(form) if form.smoothing else np.ones_like(self.mean)
        return self._divisors[key]

    def _smooth(self, form: Form) -> Array:
        """Share the size of each outlier channel between the input and the weights."""
        centre = self.mean * form.is_centred
        if form.smoothing == "peak":
            sizes = self._range.mapped(lambda values: values - centre).peak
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
        evened = (values - self.mean * form.is_centred) / self.divisor(form)
        return _rotated(np.asarray(evened, np.float32), form)

    def range(self, form: Form) -> Range:
        """The range of the channels that the form rounds."""
        outliers = self.outliers(form)
        return self._range.mapped(lambda v: np.delete(self.prepare(v, form), outliers, 1))

    def rounding_errors(self, rows: Array, form: Form) -> Array:
        """How far the rows that the form's kernel sees are from the true ones."""
        rows = self.prepare(rows, form)
        rows[:, self.outliers(form)] = 0
        if form.has_fixed_range:
            rounded = rounding.through_uint8(rows, *self.range(form).uint8())
        elif form.kernel == "batch":
            rounded = rounding.through_uint8(rows, *rounding.uint8_range(rows.min(), rows.max()))
        else:
            block, width = form.block or rows.shape[1], rows.shape[1]
            blocks = np.pad(rows, ((0, 0), (0, -width % block))).reshape(len(rows), -1, block)
            limit = dense_kernels.SPLIT_LIMIT if form.kernel == "split" else 127
            steps = np.abs(blocks).max(-1, keepdims=True) / limit + np.float32(TINY)
            rounded = (np.rint(blocks / steps) * steps).reshape(len(rows), -1)[:, :width]
        return np.asarray(_rotated(rounded - rows, form) * self.divisor(form))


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
        kernels = [STATIC] if allowed.opset >= FIRST_INT8_OPSET else []
        has_negative_axes = allowed.opset > FIRST_INT8_OPSET
        kernels += [Form("rows")] * has_negative_axes
        if has_negative_axes and self.width >= 16 * _OUTLIERS:
            kernels += [replace(kernel, outliers=_OUTLIERS) for kernel in kernels]
        if allowed.opset >= _FIRST_ROTATING_OPSET and self.width % ROTATED_GROUP == 0:
            kernels.append(Form("rows", is_rotated=True))
        kernels += [replace(kernel, is_unsigned=True) for kernel in kernels]
        kernels += [Form("split")] * has_negative_axes
        if has_negative_axes and not allowed.batch_independent:
            kernels.append(Form("batch"))
        if allowed.may_fuse:
            # Larger blocks are faster, unless much of the last one is padding.
            large = [size for size in (64, 128, 256) if -self.width % size <= self.width / 8]
            kernels += [Form("blocks", 8, size) for size in (_SMALL_BLOCK, *large[-2:])]
            kernels.append(Form("blocks", 4, _SMALL_BLOCK))
        elif allowed.opset >= FIRST_PAIRS_OPSET:
            kernels.append(Form("pairs"))
        prepared = [
            replace(kernel, smoothing=smoothing, is_centred=is_centred)
            for kernel in kernels
            for smoothing in (None, "peak", "spread")
            for is_centred in (False, True)
        ]
        blocks = [size for size in (_SMALL_BLOCK, _SMALL_BLOCK // 2) if self.width % size == 0]
        stored = self.stored_forms() + [replace(STORED, block=size) for size in blocks]
        if has_negative_axes:  # and ScatterElements
            stored += [replace(STORED, block=size, keeps_peaks=True) for size in (0, *blocks)]
        return prepared + stored * allowed.for_size

    def size_bytes(self, form: Form) -> int:
        blocks = math.ceil(self.width / self._block(form))
        floats = 1 + form.outliers + 2 * form.keeps_peaks
        return self.columns * (blocks * (self._block(form) * form.bits // 8 + 4) + 4 * floats)

    def observed(self, site: Occurrence) -> list[ir.Value]:
        return [site.input]

    def observe(self, seen: Statistics, arrays: Sequence[Array]) -> None:
        rows = arrays[0].reshape(-1, self.width)
        seen.inputs.add(rows, -1, seen.sample)
        if seen.rows_wanted:
            seen.add_rows(rows[seen.pick(*rows.shape)])

    def signature(self) -> Hashable:
        return self.dtype.name, *(
            (product.shape, product.bias is None) for product in self.products
        )

    def for_timing(self) -> tuple[Self, float]:
        narrow = self._narrowed(_WEIGHTS_TO_TIME // self.width + 1)
        return narrow, self.columns / narrow.columns

    def shape_to_time(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return 1, common_count(math.prod(shape[:-1]), _MOST_ROWS_TO_TIME), self.width

    def overhead_steps(self, form: Form) -> int:
        if gain := self._gain_before(self.sites[0].input):
            return form.is_centred and not gain.shifts_for_free
        return form.is_centred + bool(form.smoothing)

    def emit_overhead(self, out: Emitter, x: ir.Value) -> ir.Value:
        factors = np.full(self.width, 0.5, self.dtype.numpy())
        return out.op("Mul", x, out.constant(factors, "factors"))

    def local_errors(self, forms: Sequence[Form], seen: Statistics) -> dict[Form, float]:
        """Each row's error is relative to its size, so that a few huge rows do not dominate."""
        matrix = np.hstack([p.matrix() for p in self._narrowed(_COLUMNS_TO_TEST).products])
        inputs, rows = self._inputs(seen), seen.test_rows()
        deviations, powers = rows - inputs.mean, np.square(rows @ matrix).sum(1)
        powers = np.maximum(powers, max(np.median(powers), TINY))

        def relative(errors: Array) -> float:
            return float((np.square(errors).sum(1) / powers).mean())

        @cache
        def of_weights(form: Form, limit: int) -> float:
            divisor, block = inputs.divisor(form)[:, None], self._block(form)
            scaled = _rotated((matrix * divisor).T, form).T
            scaled[inputs.outliers(form)] = 0
            if form.keeps_peaks:
                _take_peaks(scaled)
            steps = rounding.block_steps(scaled, block, limit)
            integers = rounding.round_weights(scaled, steps, block, limit)
            errors = _rotated((rounding.expand(integers, steps, block) - scaled).T, form).T
            return relative(deviations @ (errors / divisor))

        @cache
        def of_inputs(form: Form) -> float:
            if form.has_fixed_range and inputs.range(form).headroom > _HEAVY_TAIL:
                return math.inf
            is_exact = form.kernel == "stored"
            return 0.0 if is_exact else relative(inputs.rounding_errors(rows, form) @ matrix)

        # The two errors are independent, and each is the same in several forms.
        return {
            form: of_weights(replace(form, kernel="stored", is_unsigned=False), _limit(form))
            + of_inputs(replace(form, bits=8, is_unsigned=False))
            for form in forms
        }

    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        inputs, block, limit = self._inputs(seen), self._block(form), _limit(form)
        divisor, arrays = inputs.divisor(form), {}
        if form.is_centred:
            arrays["centre"] = inputs.mean
        if form.smoothing:
            arrays["factors"] = 1 / divisor
        if form.is_rotated:
            arrays["rotation"] = rounding.hadamard()
        if form.has_fixed_range:
            arrays["scale"], arrays["zero"] = map(np.asarray, inputs.range(form).uint8())
        mean, outliers = inputs.prepare(inputs.mean, form), inputs.outliers(form)
        # A bias is free in some kernels. In the others it is not worth a node for that alone.
        is_biased = form.is_centred or form.kernel not in ("stored", "rows", "split")
        is_biased |= any(product.bias is not None for product in self.products)
        deviations = _rotated((inputs.rows - inputs.mean * is_biased) / divisor, form)
        deviations[:, outliers] = 0
        feedback = [] if is_rough or form.bits > 8 else rounding.error_feedback(deviations)
        for index, product in enumerate(self.products):
            matrix = product.matrix()
            bias = inputs.mean @ matrix
            if product.bias is not None:
                bias += product.bias[:: product.stride]
            matrix *= divisor[:, None]
            matrix = _rotated(matrix.T, form).T
            if form.outliers:
                arrays["outliers"], arrays[f"floats{index}"] = outliers, matrix[outliers]
                bias -= mean[outliers] @ matrix[outliers]
                matrix[outliers] = 0  # so it does no harm that their inputs overflow uint8
            if form.keeps_peaks:
                places, peaks = _take_peaks(matrix)
                bias -= mean[places[0]] * peaks[0]
            steps = rounding.block_steps(matrix, block, limit)
            integers = rounding.round_weights(matrix, steps, block, limit, feedback)
            del matrix
            if form.keeps_peaks:  # error feedback may have left integers where the peaks were
                rest = np.take_along_axis(integers, places, 0)
                peaks += rest * np.take_along_axis(steps, places // block, 0)
                arrays[f"places{index}"], arrays[f"peaks{index}"] = places, peaks
            # The bias corrects the rounding error of the mean input.
            for start, step in zip(range(0, self.width, block), steps, strict=True):
                rows = slice(start, start + block)
                bias -= np.einsum("i,ij->j", mean[rows], integers[rows]) * step
            arrays[f"weights{index}"], arrays[f"steps{index}"] = dense_kernels.arrange(
                integers, steps, form
            )
            if is_biased:
                arrays[f"bias{index}"] = bias
        return arrays

    def emit(self, out: Emitter, xs: Operands, form: Form, tensors: Tensors) -> list[ir.Value]:
        assert xs[0]
        x = out.cast(xs[0], self.dtype, _F32)
        if (form.is_centred or form.smoothing) and (gain := self._gain_before(x)):
            centre = tensors["centre"].numpy() if form.is_centred else None
            x = gain.emit(out, centre, tensors["factors"].numpy() if form.smoothing else 1.0)
        else:
            if form.is_centred:
                x = out.op("Sub", x, out.constant(tensors["centre"], "centre"))
            if form.smoothing:
                x = out.op("Mul", x, out.constant(tensors["factors"], "factors"))
        if form.is_rotated:
            x = out.rotated(x, tensors["rotation"])
        multiply = dense_kernels.multiplier(out, x, form, tensors, self.width)
        results = []
        if form.outliers:
            outliers = out.op("Gather", x, out.constant(tensors["outliers"], "outliers"), axis=-1)
        for index in range(len(self.products)):
            y = multiply(dense_kernels.Weights.of(out, tensors, index))
            if form.outliers:
                floats = out.constant(tensors[f"floats{index}"], "floats")
                y = out.op("Add", y, out.op("MatMul", outliers, floats))
            results.append(out.cast(y, _F32, self.dtype))
        return results

    def _gain_before(self, x: ir.Value) -> Gain | None:
        return gain_before(x, self.width, readers=len(self.products))

    def _inputs(self, seen: Statistics) -> _Inputs:
        products = self._narrowed(_COLUMNS_FOR_PEAKS).products
        return _Inputs(seen, np.max([np.abs(p.matrix()).max(1) for p in products], axis=0))

    def _block(self, form: Form) -> int:
        return form.block or self.width

    def _narrowed(self, columns: int) -> Self:
        stride = math.ceil(self.columns / columns)
        return replace(self, products=[replace(p, stride=stride) for p in self.products])


def _rotated(rows: Array, form: Form) -> Array:
    return rounding.rotated(rows) if form.is_rotated else rows


def _take_peaks(matrix: Array) -> tuple[Array, Array]:
    """Zero each column's largest weight, such as the diagonal. Returns their rows and values."""
    places = np.abs(matrix).argmax(0, keepdims=True).astype(np.int32)
    peaks = np.take_along_axis(matrix, places, 0)
    np.put_along_axis(matrix, places, 0, 0)
    return places, peaks


def _limit(form: Form) -> int:
    """Only a full uint8 input times signed weights can saturate; other kernels use every bit."""
    can_saturate = form.kernel in ("static", "pairs", "rows", "batch") and not form.is_unsigned
    return SAFE_LIMIT if can_saturate else rounding.largest_integer(form.bits)
