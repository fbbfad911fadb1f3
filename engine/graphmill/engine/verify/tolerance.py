"""Comparing two values: how far apart they are, and how far apart they may be."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.engine.runtime.values import Array, dtype_name, is_float

TOLERANCE = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
"""Relative error allowed by type. Narrower floats and all other types must be equal."""
_BLOCK = 1 << 18
_SAMPLE = 4096
_MASK_SIZE = 1000
_NOT_A_NUMBER = 2.0**100  # the error of a stray NaN: above any other, but below a wrong shape's


@dataclass(frozen=True)
class Distance:
    """How much a value differs from the one that was expected."""

    error: float
    """The largest relative error; for exact types, the share of elements that differ."""
    mean_error: float
    """The mean relative error, with no element counting for more than 1."""
    share: float
    """The share of nonzero elements that are beyond the tolerance."""
    text: str = ""
    """What differs. Empty within the tolerance."""


SAME = Distance(0, 0, 0)


def incomparable(text: str) -> Distance:
    """The distance between values of different types or shapes."""
    return Distance(np.inf, 1, 1, text)


def loses_numbers(want: Any, got: Any) -> bool:
    """Whether `got` has NaN or an infinity where `want` has a number."""
    return Tolerance(assumes_finite=True).distance(want, got).error == _NOT_A_NUMBER


@dataclass(frozen=True)
class Tolerance:
    """The error that is allowed between two values."""

    relative: float | None = None
    """Replaces the tolerance of each float type where it is larger."""
    assumes_finite: bool = False
    """Whether anything may stand where the source has NaN or an infinity."""
    ignores_empty: bool = False
    """Whether two tensors without elements agree, whatever their shapes."""

    def allowed(self, array: Array) -> float:
        return max(TOLERANCE.get(dtype_name(array.dtype), 0), self.relative or 0)

    def distance(self, want: Any, got: Any) -> Distance:
        """Compare tensors, or sequences, maps or optionals of them."""
        wants, gots = list(leaves(want)), list(leaves(got))
        if len(wants) != len(gots):
            return incomparable(f"has {len(gots)} items, not {len(wants)}")
        return max(
            map(self._tensors, wants, gots), key=lambda d: (bool(d.text), d.error), default=SAME
        )

    def _tensors(self, want: Array, got: Array) -> Distance:
        if want.dtype != got.dtype and not {want.dtype.kind, got.dtype.kind} <= set("OUS"):
            return incomparable(f"has type {got.dtype}, not {want.dtype}")
        if self.ignores_empty and not want.size and not got.size:
            return SAME
        if want.shape != got.shape:
            return incomparable(f"has shape {list(got.shape)}, not {list(want.shape)}")
        if is_float(want):
            return self._floats(want.reshape(-1), got.reshape(-1))
        if not (unequal := int(np.count_nonzero(want != got))):
            return SAME
        share = unequal / want.size
        return Distance(share, share, share, f"differs in {unequal:,} of {want.size:,} elements")

    def _floats(self, want: Array, got: Array) -> Distance:
        """Each error is relative to its element's size plus a typical small size of the tensor."""
        wide: Any = np.float64 if want.itemsize > 4 else np.float32
        allowed, typical = self.allowed(want), None
        worst, total, place, beyond, nonzero = 0.0, 0.0, 0, 0, 0
        for start in range(0, want.size, _BLOCK):
            a, b = (x[start : start + _BLOCK].astype(wide, copy=False) for x in (want, got))
            nonzero += int(np.count_nonzero(a != 0))
            if not (a != b).any():
                continue
            typical = typical or _typical(want[:: want.size // _SAMPLE | 1].astype(wide))
            errors = self._errors(a, b, typical)
            if errors[at := int(errors.argmax())] > worst:
                worst, place = float(errors[at]), start + at
            if errors[at] > allowed:
                beyond += int(np.count_nonzero(errors > allowed))
            total += float((np.minimum(errors, 1) if errors[at] > 1 else errors).sum())
        mean = total / (want.size or 1)
        if not beyond:
            return Distance(worst, mean, 0)
        example = f"such as {float(got[place]):.6g} for {float(want[place]):.6g}"
        text = f"differs in {beyond:,} of {want.size:,} elements, {example}"
        return Distance(worst, mean, min(beyond / (nonzero or 1), 1), text)

    def _errors(self, want: Array, got: Array, typical: Any) -> Array:
        with np.errstate(all="ignore"):
            errors: Array = np.abs(want - got) / (np.abs(want) + typical)
        if np.isfinite(errors.max()):
            return errors
        excused = (want == got) | (np.isnan(want) & np.isnan(got))
        excused |= self.assumes_finite & ~np.isfinite(want)
        return np.where(excused, 0, np.where(np.isfinite(errors), errors, _NOT_A_NUMBER))


def _typical(sample: Array) -> Any:
    """A small size that is typical of a tensor's elements.

    The maximum will not do, since a mask's -1e38 would hide any error beside it. A low quantile
    alone will not do either, since in a sparse activation it is only rounding noise.
    """
    sizes = np.sort(np.abs(sample[np.isfinite(sample) & (sample != 0)]))
    if not sizes.size:
        return sample.dtype.type(1e-3)
    unmasked = sizes[sizes < _MASK_SIZE]
    return max(sizes[sizes.size // 4], unmasked[-1] / 50 if unmasked.size else 0)


def leaves(value: Any) -> Iterator[Array]:
    """The arrays in a tensor, sequence, map or optional."""
    if isinstance(value, dict):
        yield np.array(list(value))
        items = np.array(list(value.values()))
        yield items.astype(np.float32) if is_float(items) else items
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item)
    elif value is not None:
        yield np.asarray(value)
