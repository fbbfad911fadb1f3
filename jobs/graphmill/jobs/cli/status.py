"""`graphmill status`."""

from __future__ import annotations

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.cli.flags import json_flag, queue_arguments
from graphmill.jobs.wording import outcome_text, print_json, printable

if TYPE_CHECKING:
    from graphmill.jobs.state.queue import Record


@click.command("status")
@queue_arguments
@json_flag
def command(target: str, patterns: tuple[str, ...], state: str | None, as_json: bool) -> None:
    """Count the models by status, and list those that run or have failed, or all that match."""
    from graphmill.jobs.state.control import find_state, select, status_of
    from graphmill.jobs.state.queue import Queue

    records = select(Queue(find_state(target, state)), patterns)
    models = [(r, status_of(r)) for r in records if not r.companion or status_of(r) == "failed"]
    if as_json:
        print_json(_as_json(record, status) for record, status in models)
        return
    for record, status in models:
        if (
            patterns
            or status in ("running", "failed")
            or record.holdings.pinned
            or record.holdings.staged
        ):
            click.echo(printable(f"{record.name}: {_describe(record)}"))
    counts = Counter(status for _, status in models)
    click.echo(", ".join(f"{count} {status}" for status, count in sorted(counts.items())))


def _describe(record: Record) -> str:
    from graphmill.jobs.state.queue import CLAIM_S

    if record.holdings.pinned and record.holdings.current:
        return f"pinned at version {record.holdings.current.number}"
    if record.state == "finished" and record.commit:
        held = "; not published until its neighbours are ready" if record.holdings.staged else ""
        return outcome_text(record.commit.result) + held
    if record.state != "running":
        return record.state
    silent_s = time.time() - record.updated_at
    silence = f"; silent for {silent_s:.0f} s, so a run will take it over" * (silent_s > CLAIM_S)
    return f"running on {record.host}, attempt {record.attempts}{silence}"


def _as_json(record: Record, status: str) -> dict[str, Any]:
    from graphmill.engine.result import Result

    finished = record.commit if record.state == "finished" else None
    result = finished.result if finished else Result(source=record.source, status="cancelled")
    about = record.model_dump(include={"name", "attempts", "host", "queued_at", "updated_at"})
    return {
        **result.model_dump(mode="json"),
        **about,
        "status": status,
        "pinned": record.holdings.pinned,
    }
