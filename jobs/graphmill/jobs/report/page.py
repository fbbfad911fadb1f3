"""The report as one HTML page that loads nothing else."""

import base64
import gzip
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from posixpath import dirname, join
from typing import Any

import jinja2
from markupsafe import Markup

from graphmill.jobs.report import plot
from graphmill.jobs.report.fleet import CHANGES, Entry, Fleet
from graphmill.jobs.report.savings import budget_used
from graphmill.jobs.report.sections import sections_of, shortened
from graphmill.jobs.stores import Store, open_output
from graphmill.jobs.wording import change_text, count_text, size_text, time_text

MOST_PICTURES = 200
"""Memory pictures in one page, for the largest arenas. The others stand beside their models."""
_MOST_PICTURE_BYTES = 1 << 20
_BATCH = 50  # models whose details are compressed together, and unpacked when one is opened
_MOST_LISTED = 5


def as_html_text(fleet: Fleet) -> str:
    assets = files(__package__) / "assets"
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": size_text,
        "duration": time_text,
        "number": "{:,}".format,
        "models": count_text,
        "plain": lambda text, most=400: shortened(text, most),
        "code": _with_code,
        "utc": lambda when: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when)),
    }
    template = environment.from_string((assets / "page.html").read_text("utf-8"))
    return template.render(
        fleet=fleet,
        problems=_problems(fleet.entries),
        changes=_changes(fleet.entries),
        plot=plot.plot_of(fleet.entries),
        area=plot,
        most=_MOST_LISTED,
        change_text=change_text,
        data={"batch": _BATCH, "rows": [*map(_row, fleet.entries)], "details": _details(fleet)},
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _problems(entries: Sequence[Entry]) -> list[tuple[str, list[Entry]]]:
    """Group the models by kind of problem: failures first, and within a kind the new ones first."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.change is None):
        if problem := entry.problem:
            groups[problem[0]].append(entry)

    def rank(kind: str) -> tuple[bool, ...]:
        first = groups[kind][0]
        wrong = kind in ("verification", "wrong_rule", "slower")
        return first.outcome != "failed", not wrong, first.change is None

    return [(kind, groups[kind]) for kind in sorted(groups, key=lambda kind: (rank(kind), kind))]


def _changes(entries: Sequence[Entry]) -> list[tuple[str, list[Entry]]]:
    groups = [(change, [e for e in entries if e.change == change]) for change in CHANGES]
    return [(change, group) for change, group in groups if group]


def _row(entry: Entry) -> dict[str, Any]:
    kind, message, _ = entry.problem or (None, "", "")
    row = {
        "name": shortened(entry.model.name, 1000),
        "outcome": entry.outcome,
        "change": entry.change,
        "pinned": "yes" if entry.model.pinned else None,
        "problem": kind,
        "message": shortened(message, 400) or None,
        "accuracy": entry.accuracy and shortened(entry.accuracy, 100),
        "budget_used": budget_used(entry.model) if entry.accuracy else None,
        **entry.figures(),
    }
    return {key: value for key, value in row.items() if value is not None}


def _details(fleet: Fleet) -> list[str]:
    pictures, packed = _pictures(fleet), []
    for start in range(0, len(fleet.entries), _BATCH):
        batch = fleet.entries[start : start + _BATCH]
        text = json.dumps([sections_of(entry, pictures.get(entry.model.name)) for entry in batch])
        packed.append(base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode())
    return packed


def _pictures(fleet: Fleet) -> dict[str, str]:
    """Read the memory pictures by model name, leaving out any that cannot be read."""
    largest = sorted(fleet.entries, key=lambda entry: -(entry.figures()["arena_bytes"] or 0))
    wanted = [
        (entry.model.name, join(dirname(entry.model.name), file))
        for entry in largest
        for file in entry.model.files
        if file.endswith(".memory.svg")
    ][:MOST_PICTURES]
    if not wanted or not isinstance(store := open_output(fleet.run.output), Store):
        return {}

    def read(item: tuple[str, str]) -> tuple[str, str]:
        try:
            content = store.read(item[1])
        except OSError:
            content = b""
        return item[0], content.decode(errors="replace") * (len(content) <= _MOST_PICTURE_BYTES)

    return dict(store.each(read, wanted))


def _with_code(text: str) -> Markup:
    """Set the backquoted parts of a remedy as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if at % 2 else part for at, part in parts)
