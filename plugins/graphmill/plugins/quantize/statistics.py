"""What calibration has seen of one layer. Its memory does not grow with the number of samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from graphmill.engine import Array
from graphmill.plugins.quantize.rounding import TINY, uint8_range

ROWS_TO_FIT, ROWS_TO_TEST = 2048, 192
HELD_OUT = -1
"""The number that every held-out sample has."""
_OUTLIER_ROW = 4.0
_WIDEST_ROW = 8192
_SAMPLES_APART = 24
_LEAST_HEADROOM, _MOST_HEADROOM = 1.15, 16.0
_USUAL_SPREAD = 1.25  # the greatest peak over the upper quartile, where no sample stands out


@dataclass
class Range:
    """The least and greatest value of each channel, in a row for each of the first samples.

    One more row takes in all further samples, and the last row all the held-out ones.
    """

    lows: Array = field(default_factory=lambda: np.full((_SAMPLES_APART + 2, 1), np.inf, "f"))
    highs: Array = field(default_factory=lambda: np.full((_SAMPLES_APART + 2, 1), -np.inf, "f"))

    def add(self, values: Array, channel_axis: int, sample: int) -> None:
        others = tuple(a for a in range(values.ndim) if a != channel_axis % values.ndim)
        if self.lows.shape[1] < (channels := values.shape[channel_axis]):
            self.lows, self.highs = self.lows.repeat(channels, 1), self.highs.repeat(channels, 1)
        row = min(sample, _SAMPLES_APART)
        self.lows[row] = np.minimum(self.lows[row], values.min(others))
        self.highs[row] = np.maximum(self.highs[row], values.max(others))

    def mapped(self, change: Callable[[Array], Array]) -> "Range":
        """The range after a change that keeps the order of each channel's values."""
        return Range(change(self.lows), change(self.highs))

    @property
    def is_finite(self) -> bool:
        return bool((np.maximum(self.highs, -self.lows) < np.inf).all())

    @property
    def peak(self) -> Array:
        """Each channel's peak, without the held-out samples.

        Whatever is fitted to each channel suits the samples that it saw better than later requests.
        The held-out samples stand for those requests, both in the final range and in the gate.
        """
        return np.asarray(np.maximum(self.highs, -self.lows)[:HELD_OUT].max(0))

    @property
    def headroom(self) -> float:
        """How far beyond the samples a later request may reach.

        Where one sample reaches far beyond the usual ones, another may reach as far beyond that.
        """
        peaks = np.maximum(self.highs.max(1), -self.lows.min(1))
        usual = np.quantile(peaks[peaks >= 0], 0.75, method="lower")
        ratio = float(peaks.max()) / max(_USUAL_SPREAD * float(usual), TINY)
        return min(max(ratio, _LEAST_HEADROOM), _MOST_HEADROOM)

    def uint8(self, ceiling: float = math.inf) -> tuple[np.float32, np.uint8]:
        """The scale and zero point that cover every sample, with headroom."""
        low, high = self.headroom * np.array([self.lows.min(), self.highs.max()], float)
        return uint8_range(low, min(high, ceiling))


class Statistics:
    """Ranges, and a bounded number of input rows, which are kept in files that begin with `stem`.

    Rows to fit on come from the calibration samples, and rows to test on from the tuning samples.
    """

    def __init__(self, stem: Path) -> None:
        self.inputs, self.outputs = Range(), Range()
        self.sample = 0
        """The number of the sample that is being observed."""
        self.use: Literal["fit", "test"] = "fit"
        self.rows_wanted = 0
        """How many rows to keep of the call that is being observed."""
        self.row_divisor: Array | float = 1.0
        """What the rows have been divided by since they were seen."""
        self._stem, self._width = stem, 0
        self._rng = np.random.default_rng(0)

    @property
    def is_usable(self) -> bool:
        """Whether there are rows to fit and to test on, and only finite values."""
        has_rows = all(self._stem.with_suffix(use).exists() for use in (".fit", ".test"))
        return has_rows and self.inputs.is_finite and self.outputs.is_finite

    def pick(self, count: int, width: int) -> Array:
        """Which of a call's `count` rows to keep. Of very wide rows, fewer are kept."""
        wanted = math.ceil(self.rows_wanted * min(_WIDEST_ROW / width, 1))
        return np.sort(self._rng.permutation(count)[:wanted])

    def add_rows(self, rows: Array) -> None:
        self._width = rows.shape[1]
        with self._stem.with_suffix(f".{self.use}").open("ab") as file:
            file.write(rows.astype(np.float32).tobytes())

    def test_rows(self) -> Array:
        return self._rows(".test")

    def typical_rows(self) -> Array:
        """The rows to fit on, without the huge ones that would dominate the fit."""
        rows = self._rows(".fit")
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        return np.asarray(rows[norms <= _OUTLIER_ROW * np.median(norms)])

    def _rows(self, suffix: str) -> Array:
        rows = np.fromfile(self._stem.with_suffix(suffix), np.float32).reshape(-1, self._width)
        return np.asarray(rows / self.row_divisor, np.float32)
