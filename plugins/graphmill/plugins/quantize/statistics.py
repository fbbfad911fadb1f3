"""What calibration has seen of one layer. Its memory does not grow with the number of samples."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from graphmill.engine import Array

ROWS_TO_FIT, ROWS_TO_TEST = 2048, 192
_OUTLIER_ROW = 4.0
_WIDEST_ROW = 8192


@dataclass
class Range:
    """The least and greatest value of each channel."""

    low: Array = field(default_factory=lambda: np.array(np.inf, np.float32))
    high: Array = field(default_factory=lambda: np.array(-np.inf, np.float32))

    def add(self, values: Array, channel_axis: int) -> None:
        others = tuple(a for a in range(values.ndim) if a != channel_axis % values.ndim)
        self.low = np.minimum(self.low, values.min(others))
        self.high = np.maximum(self.high, values.max(others))

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))


class Statistics:
    """Ranges, and a bounded number of input rows, which wait in files that begin with `stem`.

    Rows to fit on come from the calibration samples, and rows to test on from the tuning samples.
    """

    def __init__(self, stem: Path) -> None:
        self.inputs, self.outputs = Range(), Range()
        self.is_testing = False
        self.rows_per_sample = 1
        self.row_divisor: Array | float = 1.0
        """What the rows have been divided by since they were seen."""
        self._stem, self._width = stem, 0
        self._rng = np.random.default_rng(0)

    @property
    def is_usable(self) -> bool:
        """Whether samples reached the layer, and with finite values."""
        has_rows = self._file(False).exists() and self._file(True).exists()
        return has_rows and bool(np.isfinite(self.inputs.peak).all())

    def pick(self, count: int, width: int) -> Array:
        """Which of a sample's `count` rows to keep. Of very wide rows, fewer are kept."""
        wanted = math.ceil(self.rows_per_sample * min(_WIDEST_ROW / width, 1))
        return np.sort(self._rng.permutation(count)[:wanted])

    def add_rows(self, rows: Array) -> None:
        self._width = rows.shape[1]
        with self._file(self.is_testing).open("ab") as file:
            file.write(rows.astype(np.float32).tobytes())

    def test_rows(self) -> Array:
        return self._rows(True)

    def typical_rows(self) -> Array:
        """The rows to fit on, less huge ones, such as a decoder's first token gives."""
        rows = self._rows(False)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        return np.asarray(rows[norms <= _OUTLIER_ROW * np.median(norms)])

    def _rows(self, is_testing: bool) -> Array:
        rows = np.fromfile(self._file(is_testing), np.float32).reshape(-1, self._width)
        return np.asarray(rows / self.row_divisor, np.float32)

    def _file(self, is_testing: bool) -> Path:
        return self._stem.with_suffix(".test" if is_testing else ".fit")
