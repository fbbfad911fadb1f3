"""Results as plain text and as JSON. Cheap to import, for the sake of single files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.runtime_errors import in_plain_words

if TYPE_CHECKING:
    from graphmill.engine.result import Cost, Result, Timing

PROGRESS_EVERY_S = 20.0
"""How often to say what a long build is doing."""


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot steer the terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json(models: Iterable[Any], **more: Any) -> None:
    rows = [row if isinstance(row, dict) else row.model_dump(mode="json") for row in models]
    click.echo(json.dumps({"version": 1, **more, "models": rows}))


def size_text(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.95 or unit == "GB":
            break
        size_bytes /= 1000
    return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"


def time_text(seconds: float) -> str:
    """A measured time, to three digits."""
    for unit, size_s in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size_s * 0.9995:
            return f"{seconds / size_s:.3g} {unit}"
    return f"{seconds * 1e6:.0f} \N{MICRO SIGN}s"


def change_text(before: float, after: float) -> str:
    if not before or round(after / before - 1, 3) == 0:
        return "0%" if before or not after else ""
    return f"{after / before - 1:+.1%}".replace("-", "\N{MINUS SIGN}")


def duration_text(seconds: float) -> str:
    """As a job file would give it: `90s`, `30m` or `2h`."""
    for unit, length_s in (("h", 3600), ("m", 60)):
        if seconds % length_s == 0:
            return f"{seconds / length_s:g}{unit}"
    return f"{seconds:g}s"


def outcome_text(result: Result) -> str:
    if result.status == "failed":
        return f"failed ({result.cause}): {in_plain_words(result.error or '')}"
    if result.status == "cancelled":
        return "cancelled"
    reason = (
        f" ({in_plain_words(result.verification_reason)})" if result.verification_reason else ""
    )
    return (
        f"{''.join(_cost_texts(result.cost)) if result.cost else ''}"
        f"{result.nodes_before} -> {result.nodes_after} nodes, "
        f"{size_text(result.bytes_before or 0)} -> {size_text(result.bytes_after or 0)}, "
        f"{result.verification}{reason}, {result.seconds:.1f} s"
    )


def speedup_text(timing: Timing) -> str:
    bound = f"{timing.speedup:.2f}x, from {timing.speedup_low:.2f} to {timing.speedup_high:.2f}"
    return bound if timing.saved_s else f"within the noise: {bound}"


def _cost_texts(cost: Cost) -> Iterator[str]:
    if timing := cost.timing:
        times = f"{time_text(timing.before_s)} -> {time_text(timing.after_s)}"
        yield f"CPU time {times} ({speedup_text(timing)}), "
    if cost.peak_bytes_before and cost.peak_bytes_after:
        before, after = size_text(cost.peak_bytes_before), size_text(cost.peak_bytes_after)
        yield f"peak memory {before} -> {after}, "


def warnings_of(result: Result) -> Iterator[str]:
    if result.cost and result.cost.problem:
        yield f"not measured: {in_plain_words(result.cost.problem)}"
    yield from map(str, result.blamed)
    for report in result.passes:
        if report.error:
            yield f"{report.name} was rolled back: {report.error}"
        yield from (f"{report.name}: {warning}" for warning in report.warnings)
