"""How far apart two values are, and how far apart they may be."""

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
_NOT_A_NUMBER = 1e30  # the error of a stray NaN: above any other, but below a wrong shape's


@dataclass(frozen=True)
class Distance:
    error: float
    """The largest relative error; for exact types, the share of elements that differ."""
    share: float
    """The share of nonzero elements that are beyond the tolerance."""
    text: str = ""
    """What differs. Empty within the tolerance."""


SAME = Distance(0, 0)


def unrelated(text: str) -> Distance:
    return Distance(np.inf, 1, text)


@dataclass(frozen=True)
class Yardstick:
    tolerance: float | None = None
    """Replaces the tolerance of each float type where it is larger."""
    assumes_finite: bool = False
    """Whether anything may stand where the source has NaN or an infinity."""

    def allowed(self, array: Array) -> float:
        return max(TOLERANCE.get(dtype_name(array.dtype), 0), self.tolerance or 0)

    def distance(self, want: Any, got: Any) -> Distance:
        wants, gots = list(leaves(want)), list(leaves(got))
        if len(wants) != len(gots):
            return unrelated(f"has {len(gots)} items, not {len(wants)}")
        return max(
            map(self._tensors, wants, gots), key=lambda d: (bool(d.text), d.error), default=SAME
        )

    def blur(self, value: Any, rng: np.random.Generator) -> Any:
        """`value` with each float off by up to a quarter of its tolerance.

        Whole numbers stay: they are masks, counts and indices far more often than rounded results.
        """
        if not is_float(value) or not value.size:
            return value
        wide = np.float64 if value.itemsize > 4 else np.float32
        noise = rng.uniform(-1, 1, min(value.size, 8191)) * self.allowed(value) / 4
        factors = np.resize((1 + noise).astype(wide), value.shape)
        with np.errstate(all="ignore"):
            exact = value.astype(wide, copy=False)
            blurred = np.asarray(factors * exact).astype(value.dtype)
            return np.where(np.isinf(blurred) | (exact == np.rint(exact)), value, blurred)

    def _tensors(self, want: Array, got: Array) -> Distance:
        if want.dtype != got.dtype and not {want.dtype.kind, got.dtype.kind} <= set("OUS"):
            return unrelated(f"has type {got.dtype}, not {want.dtype}")
        if want.shape != got.shape:
            return unrelated(f"has shape {list(got.shape)}, not {list(want.shape)}")
        if not (unequal := int(np.count_nonzero(want != got))):
            return SAME
        if is_float(want):
            return self._floats(want.reshape(-1), got.reshape(-1))
        share = unequal / want.size
        return Distance(share, share, f"differs in {unequal:,} of {want.size:,} elements")

    def _floats(self, want: Array, got: Array) -> Distance:
        """Errors count against each element's own size plus a typical small size."""
        wide: Any = np.float64 if want.itemsize > 4 else np.float32
        typical = _typical(want[:: want.size // _SAMPLE | 1].astype(wide))
        allowed, worst, place, beyond, nonzero = self.allowed(want), 0.0, 0, 0, 0
        for start in range(0, want.size, _BLOCK):
            a, b = (x[start : start + _BLOCK].astype(wide, copy=False) for x in (want, got))
            with np.errstate(all="ignore"):
                errors = np.abs(a - b) / (np.abs(a) + typical)
            if not np.isfinite(errors.max()):
                excused = (a == b) | (np.isnan(a) & np.isnan(b))
                excused |= self.assumes_finite & ~np.isfinite(a)
                errors = np.where(excused, 0, np.where(np.isfinite(errors), errors, _NOT_A_NUMBER))
            beyond += int(np.count_nonzero(errors > allowed))
            nonzero += int(np.count_nonzero(a != 0))
            if errors[at := int(errors.argmax())] > worst:
                worst, place = float(errors[at]), start + at
        if not beyond:
            return Distance(worst, 0)
        example = f"such as {float(got[place]):.6g} for {float(want[place]):.6g}"
        text = f"differs in {beyond:,} of {want.size:,} elements, {example}"
        return Distance(worst, min(beyond / (nonzero or 1), 1), text)


def _typical(sample: Array) -> Any:
    """Not the largest size, or a mask's -1e38 would hide any error beside it. Nor only a low
    quantile, which in a sparse activation is the noise of a cancellation.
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
