"""The packing problem, as callers state it and as solvers see it, and the check of an answer."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

MAX_TOTAL_BYTES = 2**60
"""Keeps every sum that a solver forms within 64 bits."""


class Buffer(NamedTuple):
    """`size` bytes, held from step `lower` until just before step `upper`."""

    name: str
    lower: int
    upper: int
    size: int
    alignment: int = 1


@dataclass(frozen=True)
class PackingProblem:
    """A packing problem in compressed form: its nonempty buffers, sorted by their start.

    Time is counted in sections, one for each maximal set of buffers that are live together. Sizes
    and alignments are counted in units of `unit_bytes`.
    """

    source: Ints
    """Each buffer's index in the caller's list."""
    start: Ints
    end: Ints
    size: Ints
    alignment: Ints
    unit_bytes: int

    @classmethod
    def of(cls, buffers: Sequence[Buffer]) -> PackingProblem:
        rows = [(i, *b[1:]) for i, b in enumerate(buffers) if b.size and b.lower < b.upper]
        table = np.array(sorted(rows, key=lambda row: row[1]), np.int64).reshape(-1, 5)
        source, lower, upper, size, alignment = table.T
        unit = math.gcd(*size.tolist()) or 1
        if (unit % alignment).any():
            unit = math.gcd(unit, *alignment[alignment > 1].tolist())
        moments = np.unique(lower[np.searchsorted(lower, upper) - 1])  # last start before an end
        start, end = np.searchsorted(moments, lower), np.searchsorted(moments, upper)
        return cls(source, start, end, size // unit, np.maximum(alignment // unit, 1), unit)

    def __len__(self) -> int:
        return len(self.size)

    @property
    def sections(self) -> int:
        return int(self.end.max(initial=0))

    def per_section(self, amounts: Ints) -> Ints:
        """Sum `amounts` over the buffers that are live in each section."""
        change = np.zeros(self.sections + 1, np.int64)
        np.add.at(change, self.start, amounts)
        np.subtract.at(change, self.end, amounts)
        return change.cumsum()[:-1]

    def height(self, offsets: Ints) -> int:
        return int((offsets + self.size).max(initial=0))


def placement_fault(buffers: Sequence[Buffer], offsets: Sequence[int], arena: int) -> str | None:
    """Describe the first fault in these offsets, if any. This shares no code with the solvers."""
    events = []
    for buffer, offset in zip(buffers, offsets, strict=True):
        if not buffer.size or buffer.lower == buffer.upper:
            continue
        if offset < 0 or offset + buffer.size > arena or offset % buffer.alignment:
            return f"{buffer.name} is misaligned or outside the arena"
        extent = (offset, offset + buffer.size, buffer.name)
        events += [(buffer.lower, True, extent), (buffer.upper, False, extent)]
    live: list[tuple[int, int, str]] = []
    for _, begins, extent in sorted(events):
        at = bisect_left(live, extent)
        if not begins:
            del live[at]
            continue
        for low, high, name in live[max(at - 1, 0) : at + 1]:
            if low < extent[1] and extent[0] < high:
                return f"{extent[2]} overlaps {name}"
        live.insert(at, extent)
    return None
