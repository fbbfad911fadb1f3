"""Results as plain text and as JSON. Cheap to import, for the sake of single files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from graphmill.engine.result import Result


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def printable(text: str) -> str:
    """Names and errors come from files, and must not steer the terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json(models: Iterable[Any], **more: Any) -> None:
    rows = [row if isinstance(row, dict) else row.model_dump(mode="json") for row in models]
    click.echo(json.dumps({"version": 1, "models": rows, **more}))


def size_text(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.95 or unit == "GB":
            break
        size_bytes /= 1000
    return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"


def duration_text(seconds: float) -> str:
    """As a job file would give it: `90s`, `30m` or `2h`."""
    for unit, length_s in (("h", 3600), ("m", 60)):
        if seconds % length_s == 0:
            return f"{seconds / length_s:g}{unit}"
    return f"{seconds:g}s"


def outcome_text(result: Result) -> str:
    if result.status == "failed":
        return f"failed ({result.cause}): {result.error}"
    if result.status == "cancelled":
        return "cancelled"
    reason = f" ({result.verification_reason})" if result.verification_reason else ""
    return (
        f"{result.nodes_before} -> {result.nodes_after} nodes, "
        f"{size_text(result.bytes_before or 0)} -> {size_text(result.bytes_after or 0)}, "
        f"{result.verification}{reason}, {result.seconds:.1f} s"
    )


def warnings_of(result: Result) -> Iterator[str]:
    yield from map(str, result.blamed)
    for report in result.passes:
        if report.error:
            yield f"{report.name} was rolled back: {report.error}"
        yield from (f"{report.name}: {warning}" for warning in report.warnings)
