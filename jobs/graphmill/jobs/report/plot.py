"""Where the points and ticks of the plot of speed against the budget used stand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphmill.jobs.report.fleet import Entry
from graphmill.jobs.report.savings import budget_used, cpu_s, speedup_of

MOST_POINTS = 500
"""The costliest models are plotted."""
LEFT, RIGHT, TOP, BOTTOM = 46, 404, 12, 212
"""The plotting area, in the picture's own units."""


class Point(NamedTuple):
    x: float
    y: float
    entry: Entry
    text: str


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    unchanged_y: float
    """The height of a speed-up of 1."""


def plot_of(entries: Sequence[Entry]) -> Plot | None:
    measured = [
        (entry, speedup, share)
        for entry in sorted(entries, key=lambda entry: -(cpu_s(entry.model) or (0,))[0])
        if entry.is_published
        and (speedup := speedup_of(entry.model))
        and (share := budget_used(entry.model)) is not None
    ][:MOST_POINTS]
    if not measured:
        return None
    speedups = _ticks(max(2.0, *(speedup for _, speedup, _ in measured)))

    def x(share: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * share, 1)

    def y(speedup: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * speedup / speedups[-1], 1)

    return Plot(
        [
            Point(x(share), y(speedup), entry, f"{speedup:.2f}x, {entry.accuracy or 'exact'}")
            for entry, speedup, share in measured
        ],
        [(x(share), f"{share:.0%}") for share in _ticks(1.0)],
        [(y(speedup), f"{speedup:g}x") for speedup in speedups],
        y(1),
    )


def _ticks(highest: float) -> list[float]:
    """Up to six round numbers from 0, of which the last is at least `highest`."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * times for times in (1, 2, 5, 10) if power * times * 5 >= highest * 0.999)
    return [step * at for at in range(math.ceil(highest / step - 1e-9) + 1)]
