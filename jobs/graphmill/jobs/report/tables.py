"""The report for programs and spreadsheets."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from graphmill.jobs.report.fleet import Entry, Fleet
from graphmill.jobs.wording import printable


def as_json_text(fleet: Fleet) -> str:
    about = {"id", "output", "started_at", "finished_at"}
    document = {
        "version": 1,
        "name": fleet.name,
        "run": fleet.run.model_dump(include=about),
        "previous_run": fleet.previous and fleet.previous.model_dump(include=about),
        "savings": [*map(asdict, fleet.savings)],
        "totals": asdict(fleet.totals),
        "gone": fleet.gone,
        "orphans": [] if fleet.run.pruned else fleet.run.orphans,
        "models": [_row(entry) | entry.model.model_dump(mode="json") for entry in fleet.entries],
    }
    return json.dumps(document)


def as_csv_text(fleet: Fleet) -> str:
    """Begins with a byte-order mark, without which Excel misreads UTF-8."""
    text = io.StringIO()
    rows = [_row(entry) for entry in fleet.entries]
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([rows[0]] if rows else [])
    writer.writerows(map(_inert, row.values()) for row in rows)
    return f"\ufeff{text.getvalue()}"


def _row(entry: Entry) -> dict[str, Any]:
    problem, message, remedy = entry.problem or (None, None, None)
    return {
        "name": entry.model.name,
        "outcome": entry.outcome,
        "status": entry.model.status,
        "change": entry.change,
        "problem": problem,
        "message": message,
        "remedy": remedy,
        **entry.figures(),
        "source": entry.model.source,
        "output": entry.model.output,
        "variant": entry.model.variant,
        "pinned": entry.model.pinned,
        "accuracy": entry.accuracy,
    }


def _inert(cell: Any) -> Any:
    """Keep a cell as text. Spreadsheets run one that begins like a formula, even if quoted."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
