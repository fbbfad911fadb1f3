"""Checking a placement, without any of the solvers' code."""

from bisect import bisect_left
from collections.abc import Sequence

from graphmill.plugins.inplace.packing.problem import Buffer


def placement_fault(buffers: Sequence[Buffer], offsets: Sequence[int], arena: int) -> str | None:
    """Describe the first thing that is wrong with these offsets, or return None."""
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
