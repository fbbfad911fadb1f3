"""Where the points and ticks of the plot of speed-up against accuracy lost stand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphmill.jobs.report.fleet import Entry
from graphmill.jobs.report.savings import accuracy_lost, timing_of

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
        (entry, timing, loss)
        for entry in entries
        if entry.is_published
        and (timing := timing_of(entry.model))
        and (loss := accuracy_lost(entry.model)) is not None
    ]
    measured = sorted(measured, key=lambda row: -row[1].before_s)[:MOST_POINTS]
    if not measured:
        return None
    losses = _ticks(max(0.01, *(loss for *_, loss in measured)))
    speedups = _ticks(max(2.0, *(timing.speedup for _, timing, _ in measured)))

    def x(loss: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * loss / losses[-1], 1)

    def y(speedup: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * speedup / speedups[-1], 1)

    return Plot(
        [
            Point(x(loss), y(timing.speedup), entry, f"{timing.speedup:.2f}x, {loss:.2%} lost")
            for entry, timing, loss in measured
        ],
        [(x(loss), f"{100 * loss:g}%") for loss in losses],
        [(y(speedup), f"{speedup:g}x") for speedup in speedups],
        y(1),
    )


def _ticks(highest: float) -> list[float]:
    """Up to six round numbers from 0, of which the last is at least `highest`."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * times for times in (1, 2, 5, 10) if power * times * 5 >= highest * 0.999)
    return [step * at for at in range(math.ceil(highest / step - 1e-9) + 1)]
