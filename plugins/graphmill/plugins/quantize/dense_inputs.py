"""Centring, smoothing and rounding a product's input, as numbers. `dense` makes the nodes."""

import numpy as np

from graphmill.engine import Array
from graphmill.plugins.quantize import rounding
from graphmill.plugins.quantize.layers import Form
from graphmill.plugins.quantize.rounding import HEADROOM, TINY
from graphmill.plugins.quantize.statistics import Statistics


class Inputs:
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
