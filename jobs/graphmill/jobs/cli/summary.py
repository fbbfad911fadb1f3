"""A run's summary for the terminal: what it saves, then the models that need a person."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from posixpath import dirname, join

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from graphmill.engine.gates.verdict import accuracy_evidence
from graphmill.engine.result import Cause
from graphmill.jobs.report.fleet import Entry
from graphmill.jobs.report.remedies import REMEDIES
from graphmill.jobs.report.savings import (
    Pair,
    cpu_s,
    pipelines_of,
    savings_of,
    size_bytes,
    timing_of,
)
from graphmill.jobs.report.totals import is_published
from graphmill.jobs.state.runs import ModelResult, Run
from graphmill.jobs.wording import (
    accuracy_text,
    change_text,
    count_text,
    outcome_text,
    printable,
    route_lines,
    size_text,
    summary_lines,
    time_text,
)

_MOST_ROWS = 30


def print_summary(run: Run, shown: Sequence[ModelResult], err: bool) -> None:
    """The table has a row for each of `shown`. All else describes the whole run."""
    if len(shown) == len(run.models) == 1:  # it needs neither a table nor totals
        first, *others = summary_lines(shown[0])
        lines = [f"{shown[0].name}: {first}", *others]
    else:
        costliest = sorted(shown, key=_cost, reverse=True)[:_MOST_ROWS]
        if rows := [_row(model) for model in sorted(costliest, key=lambda model: model.name)]:
            headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
            print_table(headings, ([row[heading] for heading in headings] for row in rows), err)
        lines = [f"... and {len(shown) - _MOST_ROWS} smaller models"] * (len(shown) > _MOST_ROWS)
        lines += _totals(run)
    for line in (*lines, *_attention(run), _ending(run)):
        click.echo(printable(line), err=err)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], err: bool = False) -> None:
    table = Table(*(Column(h, overflow="fold") for h in headings), box=box.SIMPLE_HEAD)
    table.show_edge, table.pad_edge, table.collapse_padding = False, False, True
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(stderr=err)
    (console if console.is_terminal else Console(stderr=err, width=1000)).print(table)


def _cost(model: ModelResult) -> tuple[float, int]:
    timing = timing_of(model)
    return timing.before_s if timing else 0.0, model.bytes_before or 0


def _row(model: ModelResult) -> dict[str, str]:
    def both(pair: Pair | None, text: Callable[[float], str]) -> str:
        return f"{text(pair.before)} -> {text(pair.after)}" if pair else ""

    timing = timing_of(model)
    verdict = "unchanged" if model.is_passed_through else str(model.verification)
    return {
        "model": model.name,
        "CPU time": both(cpu_s(model), time_text),
        "speed": "" if not timing else f"{timing.speedup:.2f}x" if timing.saved_s else "the same",
        "size": both(size_bytes(model), size_text),
        "nodes": "" if timing else f"{model.nodes_before} -> {model.nodes_after}",
        "verdict": verdict,
        "accuracy": accuracy_text(accuracy_evidence(model)),
    }


def _totals(run: Run) -> Iterator[str]:
    for pipeline, files in [*pipelines_of(filter(is_published, run.models))][:_MOST_ROWS]:
        for route in pipeline.routes:
            yield f"{join(dirname(files[0].name), ' + '.join(route.files))}, for a whole request:"
            yield from (f"  {line}" for line in route_lines(route))
    for savings in savings_of(run.models):
        for label, total, before, after in savings.rows():
            of = f" of {savings.variant}" if savings.variant else ""
            change = change_text(total.before, total.after).replace("\N{MINUS SIGN}", "-")
            yield f"{label}, over {count_text(total.models)}{of}: {before} -> {after} ({change})"


def _attention(run: Run) -> Iterator[str]:
    """New failures come last, where the eye falls."""
    published = [Entry(model, None, None) for model in run.models if is_published(model)]
    problems = [(e.model.name, p) for e in published if (p := e.problem) and p[0] != "not_checked"]
    for remedy in dict.fromkeys(problem.remedy for _, problem in problems[:_MOST_ROWS]):
        for name, problem in problems[:_MOST_ROWS]:
            if problem.remedy == remedy:
                yield f"{problem.kind.replace('_', ' ')}: {name}: {problem.message}"
        yield f"  {remedy}"
    if len(problems) > _MOST_ROWS:
        yield f"... and {len(problems) - _MOST_ROWS} more, which the report lists"
    if pinned := [model.name for model in run.models if model.pinned]:
        yield f"pinned: {', '.join(pinned[:_MOST_ROWS])}{', ...' * (len(pinned) > _MOST_ROWS)}"
    failures = sorted(run.failures(), key=lambda model: (not model.known, model.cause or ""))
    for cause, models in groupby(failures, key=lambda model: model.cause or Cause.INTERNAL):
        for model in models:
            yield f"{'known' if model.known else 'NEW'}: {model.name} {outcome_text(model)}"
        yield f"  {REMEDIES.get(cause, REMEDIES[Cause.INTERNAL])}"
    for name in run.orphans:
        action = "removed" if run.pruned else "--prune removes it"
        yield f"{name}: its source is gone or no longer included; {action}"


def _ending(run: Run) -> str:
    statuses = Counter(model.status for model in run.models)
    parts = [f"{count} {status}" for status, count in sorted(statuses.items())]
    verdicts = Counter(model.verification for model in run.models if is_published(model))
    judged = f"{verdicts['verified']} of {verdicts.total()} verified"
    if "approximate" in verdicts:
        names = {"approximate": "within the accuracy budget"}
        judged = ", ".join(f"{n} {names.get(kind, kind)}" for kind, n in verdicts.most_common())
    spent_s = sum(model.cpu_seconds for model in run.models if model.attempts)
    output = run.output
    with suppress(FileNotFoundError):  # the working directory has been removed
        output = output.removeprefix(f"{Path.cwd()}/")
    return (
        f"{'Stopped' if run.stopped else 'Finished'} in {run.finished_at - run.started_at:.1f} s: "
        f"{', '.join(parts)}; {judged}; {spent_s:.1f} s of CPU time; output in {output}"
    )
