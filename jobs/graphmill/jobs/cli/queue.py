"""`graphmill status`, `retry` and `cancel`: looking at a queue and steering it."""

from __future__ import annotations

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.cli.flags import json_flag, queue_arguments
from graphmill.jobs.wording import outcome_text, print_json, printable, say

if TYPE_CHECKING:
    from graphmill.jobs.state.queue import Record


@click.command
@queue_arguments
@json_flag
def status(target: str, patterns: tuple[str, ...], state: str | None, as_json: bool) -> None:
    """Count the models by status, and list those that are running or have failed.

    With a PATTERN, list all that match. A result that waits for other models counts as failed,
    with the cause held_back.
    """
    from graphmill.jobs.state.control import JobState

    records = JobState(target, state).select(patterns)
    results = ((record, _result_of(record)) for record in records)
    models = [
        (r, result) for r, result in results if not r.companion or result["status"] == "failed"
    ]
    if as_json:
        print_json(result for _, result in models)
        return
    for record, result in models:
        if patterns or result["status"] in ("running", "failed") or record.holdings.pinned:
            click.echo(printable(f"{record.name}: {_describe(record)}"))
    counts = Counter(result["status"] for _, result in models)
    click.echo(", ".join(f"{count} {status}" for status, count in sorted(counts.items())))


def _describe(record: Record) -> str:
    from graphmill.jobs.state.queue import CLAIM_S

    if record.holdings.is_rolling_back:
        return "its rollback has not ended; `rollback` or a run completes it"
    if record.holdings.pinned and record.holdings.current:
        return f"pinned at version {record.holdings.current.number}"
    if record.state == "finished" and record.commit:
        held = "; waiting for the models that go out with it" if record.holdings.staged else ""
        return outcome_text(record.commit.result) + held
    if record.state != "running":
        return record.state
    silent_s = time.time() - record.updated_at
    silence = f"; silent for {silent_s:.0f} s, so a run will take it over" * (silent_s > CLAIM_S)
    return f"running on {record.host}, attempt {record.attempts}{silence}"


def _result_of(record: Record) -> dict[str, Any]:
    """A pinned model has the result that is served, and one that is held back has failed."""
    from graphmill.engine.result import Result
    from graphmill.jobs.state.control import status_of
    from graphmill.jobs.state.runs import outcome_of_record

    result, status = Result(source=record.source, status="cancelled"), status_of(record)
    if record.holdings.pinned or (record.state == "finished" and record.commit):
        result = outcome_of_record(record)
        status = "done" if result.status == "cached" else result.status
    about = record.model_dump(include={"name", "attempts", "host", "queued_at", "updated_at"})
    return {
        **result.model_dump(
            mode="json", include={*Result.model_fields, *Result.model_computed_fields}
        ),
        **about,
        "status": status,
        "pinned": record.holdings.pinned,
    }


@click.command
@queue_arguments
def retry(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Queue the failed and cancelled models, or those that match, for the next run."""
    from graphmill.jobs.state.control import JobState

    queued = JobState(target, state).retry(patterns)
    say(f"{len(queued)} queued for the next run")


@click.command
@queue_arguments
def cancel(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Cancel the queued and running models, or those that match. A later run does them."""
    from graphmill.jobs.state.control import JobState

    say(f"{len(JobState(target, state).cancel(patterns))} cancelled")
