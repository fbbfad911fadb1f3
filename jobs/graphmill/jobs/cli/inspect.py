"""`graphmill inspect`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from graphmill.jobs.cli.flags import json_flag
from graphmill.jobs.wording import print_json, size_text

_MOST_CHARACTERS = 100


@click.command("inspect")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument(
    "other", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@json_flag
def command(model: Path, other: Path | None, as_json: bool) -> None:
    """Show MODEL's interface, weights and operators, beside OTHER's if it is given."""
    from graphmill.jobs.cli.summary import print_table
    from graphmill.jobs.report.inspection import describe

    models = [describe(path) for path in (model, other) if path]
    if as_json:
        print_json(models)
        return
    rows = [*_rows([_overview(one) for one in models])]
    for part in ("inputs", "outputs", "weight_bytes", "operators", "metadata"):
        if found := [*_rows([one[part] for one in models], part)]:
            rows += [[""], [part.replace("_bytes", "s").upper()], *found]
    print_table(["", *(one["path"] for one in models), *["change"] * bool(other)], rows)


def _overview(model: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "size": model["size_bytes"],
        "nodes": model["nodes"],
        "weights": model["weight_elements"],
        "subgraphs": model["subgraphs"],
        "functions": model["functions"],
        "opsets": ", ".join(f"{domain} {version}" for domain, version in model["opsets"].items()),
        "IR version": str(model["ir_version"]),
        "producer": model["producer"],
        "external data": ", ".join(model["external_data"]),
    }


def _rows(tables: Sequence[Mapping[str, Any]], part: str = "") -> Iterator[list[str]]:
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table.get(key) for table in tables]
        if part or any(values):
            in_bytes = part == "weight_bytes" or (not part and key == "size")
            cells = [_text(value, in_bytes) for value in values]
            yield [
                key,
                *cells,
                *([_change(values[0], values[1], in_bytes)] if len(values) == 2 else []),
            ]


def _change(before: Any, after: Any, in_bytes: bool) -> str:
    if before == after:
        return ""
    if isinstance(before, str) or isinstance(after, str):
        return "differs"
    difference = (after or 0) - (before or 0)
    return "+-"[difference < 0] + _text(abs(difference), in_bytes)


def _text(value: Any, in_bytes: bool) -> str:
    if isinstance(value, int):
        return size_text(value) if in_bytes else f"{value:,}"
    text = "-" if value is None else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
