"""`graphmill history`, `rollback`, `pin` and `unpin`: the versions that were published."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.cli.flags import adopt_flag, json_flag, queue_arguments
from graphmill.jobs.wording import count_text, print_json, say, size_text

if TYPE_CHECKING:
    from graphmill.jobs.state.history import Version
    from graphmill.jobs.state.queue import Record


@click.command
@queue_arguments
@json_flag
def history(target: str, patterns: tuple[str, ...], state: str | None, as_json: bool) -> None:
    """List each model's published version, and the earlier versions that are kept."""
    from graphmill.jobs.cli.summary import print_table
    from graphmill.jobs.service.history import History

    models: list[dict[str, Any]] = [
        {"name": record.name, "pinned": record.holdings.pinned, "versions": _versions(record)}
        for record in History(target, state).select(patterns)
    ]
    if as_json:
        print_json(models)
        return
    headings = ("model", "version", "published (UTC)", "kind", "size", "verification", "")
    print_table(
        headings, (_row(model, version) for model in models for version in model["versions"])
    )


def _versions(record: Record) -> list[dict[str, Any]]:
    by_number = {version.number: version for version in reversed([*record.holdings.versions()])}
    return [_describe(by_number[number], record) for number in sorted(by_number, reverse=True)]


def _describe(version: Version, record: Record) -> dict[str, Any]:
    result = version.result if version.kind == "optimized" else None
    size_bytes = sum(file.size_bytes for file in version.files.values())
    return {
        **version.model_dump(include={"number", "kind", "published_at"}),
        "current": version is record.holdings.current,
        "size_bytes": size_bytes or (result and result.bytes_after),
        "verification": result and result.verification,
        "files": [*version.files],
    }


def _row(model: dict[str, Any], version: dict[str, Any]) -> tuple[str, ...]:
    published = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(version["published_at"]))
    return (
        model["name"],
        str(version["number"]),
        published if version["published_at"] else "",
        version["kind"],
        size_text(version["size_bytes"] or 0),
        version["verification"] or "",
        ("current, pinned" if model["pinned"] else "current") if version["current"] else "",
    )


@click.command
@queue_arguments
@click.option("--to", metavar="N|source", help="A version, or the source.  [default: one back]")
@adopt_flag
def rollback(
    target: str, patterns: tuple[str, ...], state: str | None, to: str | None, adopt: bool
) -> None:
    """Put back an earlier version of the models, with their companions, and pin them."""
    from graphmill.jobs.service.history import History

    if to is not None and to != "source" and not to.isdecimal():
        raise click.BadParameter(f"{to!r} is neither a number nor `source`", param_hint="--to")
    models = History(target, state)
    number = None if to is None or to == "source" else int(to)
    for record in models.roll_back(patterns, "source" if to == "source" else number, adopt, say):
        assert record.holdings.current
        version = "its source" if to == "source" else f"version {record.holdings.current.number}"
        say(f"{record.name}: rolled back to {version}, and pinned until `graphmill unpin`")


@click.command
@queue_arguments
def pin(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Keep the published version of the models, so that no run replaces it."""
    from graphmill.jobs.service.history import History

    say(f"{count_text(len(History(target, state).pin(patterns, True)))} pinned")


@click.command
@queue_arguments
def unpin(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Let the next run bring the models up to date again."""
    from graphmill.jobs.service.history import History

    say(f"{count_text(len(History(target, state).pin(patterns, False)))} unpinned")
