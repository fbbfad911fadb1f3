"""One model's part of the page, as titled facts and tables of plain text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphmill.engine.gates.verdict import accuracy_evidence, bare_reason
from graphmill.engine.result import OperatorTimes, PassReport
from graphmill.jobs.report.fleet import Entry
from graphmill.jobs.report.savings import hours_text, timing_of, workload_timings
from graphmill.jobs.report.totals import is_published
from graphmill.jobs.runtime_errors import in_plain_words
from graphmill.jobs.state.runs import ModelResult
from graphmill.jobs.wording import (
    change_text,
    judgement_title,
    printable,
    route_lines,
    size_text,
    speedup_text,
    time_text,
)

Section = dict[str, Any]

_MOST_ROWS = 200
_MOST_CHARACTERS = 2000


def sections_of(entry: Entry, picture: str | None) -> list[Section]:
    model = entry.model
    sections = [_section("", facts=_summary(entry), wide=True)]
    if is_published(model):
        sections += [_before_and_after(entry), *_passes(model)]
        if model.operators_before or model.operators_after:
            sections.insert(1, _operators(model))
        if model.cost and model.cost.profiles:
            sections.append(
                _section("Where the time goes", tables=[*map(_times, model.cost.profiles)])
            )
        sections += _measures(model)
        if model.gates:
            sections.append(_gates(model))
        sections += [_left_by(report, picture) for report in model.passes if report.details]
    return sections


def _summary(entry: Entry) -> Iterator[tuple[str, Any]]:
    model = entry.model
    if problem := entry.problem:
        yield problem[0].replace("_", " ").capitalize(), problem[1] or model.status
        yield "Remedy", problem[2]
    if model.verification == "verified":
        share = f"{model.coverage:.0%} of the nodes ran" if model.coverage is not None else None
        yield "Verified", "; ".join(filter(None, (share, model.verification_reason)))
    if model.is_lossy:
        yield "Within its budget", "; ".join(filter(None, (entry.accuracy, bare_reason(model))))
    if model.pinned:
        yield "Pinned", "Runs leave it as it is until `graphmill unpin`."
    if timing := timing_of(model):
        yield "Speed", speedup_text(timing)
    if len(timings := workload_timings(model)) > 1:
        yield from ((f"For a {timing.workload}", speedup_text(timing)) for timing in timings)
    for route in model.pipeline.routes if model.pipeline else ():
        yield "A whole request", f"{' + '.join(route.files)}: {', '.join(route_lines(route))}"
    yield from (("Warning", f"{p.name}: {text}") for p in model.passes for text in p.warnings)
    if entry.change:
        before, was = entry.before, ""
        if before and before.status == "failed":
            was = f"; it had failed: {before.error}"
        elif before and before.nodes_after is not None:
            was = f"; it had {before.nodes_after:,} nodes and {size_text(before.bytes_after or 0)}"
        yield "Since the run before", entry.change + was
    yield "Source", model.source
    yield "Output", model.output
    beside = ("".join(file.partition("/")[:2]) for file in model.files[:-1])
    yield "Beside it", ", ".join(dict.fromkeys(beside))
    if cost := model.cost:
        yield f"Timed on {'real' if cost.has_real_inputs else 'generated'} inputs", cost.inputs
        yield "Not measured", cost.problem and in_plain_words(cost.problem)


def _before_and_after(entry: Entry) -> Section:
    figures, rows = entry.figures(), []
    for label, key, text in (
        ("Inference CPU time", "latency_{}_s", time_text),
        ("CPU hours a month", "monthly_cpu_hours_{}", hours_text),
        ("Size", "bytes_{}", size_text),
        ("Peak memory", "peak_bytes_{}", size_text),
        ("Session start", "start_{}_s", time_text),
        ("Nodes", "nodes_{}", "{:,}".format),
    ):
        before, after = figures[key.format("before")], figures[key.format("after")]
        if before is not None and after is not None:
            rows.append((label, text(before), text(after), change_text(before, after)))
    return _section("Result", tables=[_table(("", "Before", "After", "Change"), rows)])


def _operators(model: ModelResult) -> Section:
    before, after = model.operators_before, model.operators_after
    counts = [(op, before.get(op, 0), after.get(op, 0)) for op in {**before, **after}]
    counts.sort(key=lambda row: (-abs(row[2] - row[1]), -row[1], row[0]))
    rows = [(op, old, new, f"{new - old:+,}" if new != old else "") for op, old, new in counts]
    table = _table(("Operator", "Before", "After", "Change"), rows)
    return _section("Operators", tables=[table], side=True)


def _times(profile: OperatorTimes) -> list[list[str]]:
    sides = profile.before_s, profile.after_s
    operators = sorted(
        {*sides[0], *sides[1]}, key=lambda op: (-max(s.get(op, 0) for s in sides), op)
    )
    shares = profile.matrix_share_before, profile.matrix_share_after
    rows = [
        ("In matrix products", *(f"{share:.0%}" for share in shares)),
        *((op, *(time_text(s[op]) if op in s else "" for s in sides)) for op in operators),
    ]
    return _table((f"For a {profile.workload}", "Before", "After"), rows)


def _gates(model: ModelResult) -> Section:
    facts = [(judgement_title(j).capitalize(), j.reason or "no reason given") for j in model.gates]
    return _section("Gates", facts, wide=True, prose=True)


def _measures(model: ModelResult) -> Iterator[Section]:
    if not (evidence := accuracy_evidence(model)).get("measures"):
        return
    rows = [
        (
            m["output"],
            m["measure"] + (f" from step {m['from_step']}" if m.get("from_step") else ""),
            *(f"{m[key]:.4g}{m['unit']}" for key in ("value", "bound", "limit")),
            f"{m['loss'] / evidence['budget']:.0%}",
        )
        for m in evidence["measures"]
    ]
    head = ("Output", "Measure", "Value", "At worst", "Limit", "Budget used")
    yield _section("Accuracy", tables=[_table(head, rows)], wide=True)


def _passes(model: ModelResult) -> Iterator[Section]:
    passes = [(p.name, p.nodes_removed, time_text(p.seconds)) for p in model.passes]
    yield _section("Passes", tables=[_table(("Pass", "Nodes removed", "Time"), passes)])
    rules = [(rule, p.name, times) for p in model.passes for rule, times in p.rewrites.items()]
    if rules:
        rules.sort(key=lambda row: -row[2])
        yield _section("Rules that fired", tables=[_table(("Rule", "Pass", "Times"), rules)])


def _left_by(report: PassReport, picture: str | None) -> Section:
    """Show what a pass left with `ctx.detail`. Lists of records and long mappings become tables."""
    facts, tables = [], []
    for key, value in report.details.items():
        label = key.removesuffix("_bytes").removesuffix("_s").replace("_", " ").capitalize()
        if key == "title":
            continue
        if key == "picture":
            facts += [] if picture else [("Picture", f"not in this page; see NAME{value}")]
        elif isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
            keys = [*dict.fromkeys(name for row in value for name in row)]
            rows = [[_text(row.get(name), name) for name in keys] for row in value]
            tables.append(_table([name.replace("_", " ").capitalize() for name in keys], rows))
        elif isinstance(value, dict) and len(value) > 4:
            tables.append(_table((label, ""), [(k, _text(v, key)) for k, v in value.items()]))
        else:
            facts.append((label, _text(value, key)))
    shown = picture if "picture" in report.details else None
    title = f"{report.details.get('title', report.name)}{' (not published)' * report.is_discarded}"
    return _section(title, facts, tables, picture=shown, wide=True)


def _section(
    title: str, facts: Iterable[tuple[str, Any]] = (), tables: Sequence[Any] = (), **more: Any
) -> Section:
    listed = [(_text(label), text) for label, value in facts if (text := _text(value))]
    return {"title": _text(title), "facts": listed, "tables": tables, **more}


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[list[str]]:
    more = [[f"and {len(rows) - _MOST_ROWS:,} more"]] if len(rows) > _MOST_ROWS else []
    return [[_text(cell) for cell in row] for row in (head, *rows[:_MOST_ROWS], *more)]


def _text(value: Any, key: str = "") -> str:
    if isinstance(value, str):
        return shortened(value, _MOST_CHARACTERS)
    if value is None or isinstance(value, bool):
        return {None: "", True: "yes", False: "no"}[value]
    if isinstance(value, int | float):
        if key.endswith("bytes"):
            return size_text(value)
        if key.endswith(("_s", "seconds")):
            return time_text(value)
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    if isinstance(value, Mapping):
        return _text(", ".join(f"{name} = {_text(item, key)}" for name, item in value.items()))
    return _text(json.dumps(value, ensure_ascii=False))


def shortened(text: str, most: int) -> str:
    text = text if len(text) <= most else f"{text[:most]}…"
    return text if text.isprintable() else printable(text)
