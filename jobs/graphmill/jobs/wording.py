"""Results as plain text and as JSON. Cheap to import, for the sake of single files."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from graphmill.engine.gates import verdict
from graphmill.jobs.runtime_errors import in_plain_words

if TYPE_CHECKING:
    from graphmill.engine.result import Judgement, Result, RouteResult, Timing

PROGRESS_EVERY_S = 20.0
"""How often to say what a long build is doing."""
_MEASURING = ("accuracy", "latency", "size")


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot steer the terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json(models: Iterable[Any], **more: Any) -> None:
    rows = [row if isinstance(row, dict) else row.model_dump(mode="json") for row in models]
    click.echo(json.dumps({"version": 1, **more, "models": rows}))


def count_text(count: int, noun: str = "model") -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
    """One line for a log: what was saved, and the verdict."""
    if result.status == "failed":
        error = (result.error or "").removeprefix(f"{result.source.rpartition('/')[2]}: ")
        return f"failed ({result.cause}): {in_plain_words(error)}"
    if result.status == "cancelled":
        return "cancelled"
    reasons = f" ({'; '.join(found)})" if (found := _verdict_reasons(result)) else ""
    return f"{_savings_text(result)}, {result.verification}{reasons}, {result.seconds:.1f} s"


def result_lines(result: Result, is_verbose: bool = False) -> Iterator[str]:
    """What `optimize` says of one file."""
    if result.status != "done":
        yield outcome_text(result)
        return
    yield from summary_lines(result, is_verbose)
    more = "; -v gives the evidence" * bool(verdict.deciding_judgements(result) and not is_verbose)
    yield f"  took {result.seconds:.1f} s ({result.cpu_seconds:.1f} s of CPU time){more}"


def summary_lines(result: Result, is_verbose: bool = False) -> Iterator[str]:
    """A few lines for a person: what was saved, how it was judged, and what to do next."""
    yield _savings_text(result)
    reasons = _verdict_reasons(result)
    yield f"  {': '.join([result.verification, *reasons[:1]])}"
    yield from (f"  {reason}" for reason in reasons[1:])
    if is_verbose:
        yield from evidence_lines(result)
    else:
        yield from (f"  {in_plain_words(remark)}" for remark in _remarks(result))


def evidence_lines(result: Result) -> Iterator[str]:
    """Every judgement in order, and all that was measured."""
    lines = [result.needs_samples, *verdict.pass_summaries(result)]
    lines += [f"{judgement_title(j)}: {j.reason or 'no reason given'}" for j in result.gates]
    if (cost := result.cost) and cost.peak_bytes_before and cost.peak_bytes_after:
        before, after = size_text(cost.peak_bytes_before), size_text(cost.peak_bytes_after)
        lines.append(f"peak memory {before} -> {after}")
    return (f"  {in_plain_words(line)}" for line in lines if line)


def judgement_title(judgement: Judgement) -> str:
    outcome = "passed" if judgement.passed else "refused by"
    return f"{judgement.phase} candidate {outcome} {judgement.gate}"


def _savings_text(result: Result) -> str:
    sizes = f"{size_text(result.bytes_before or 0)} -> {size_text(result.bytes_after or 0)}"
    nodes = f"{result.nodes_before} -> {result.nodes_after} nodes"
    return _after_time(result.cost.timing if result.cost else None, f"{nodes}, {sizes}")


def route_lines(route: RouteResult) -> list[str]:
    """What the files of a pipeline save on one request, and how they were judged together."""
    sizes = f"{size_text(route.bytes_before)} -> {size_text(route.bytes_after)}"
    judged = (
        accuracy_text(route.accuracy.evidence) if route.accuracy.passed else route.accuracy.reason
    )
    return [_after_time(route.timing, sizes), judged]


def _after_time(timing: Timing | None, text: str) -> str:
    if not timing:
        return text
    if not timing.saved_s:
        return f"CPU time {time_text(timing.before_s)} (no measurable change), {text}"
    times = f"{time_text(timing.before_s)} -> {time_text(timing.after_s)}"
    return f"CPU time {times} ({timing.speedup:.2f}x the speed), {text}"


def _verdict_reasons(result: Result) -> list[str]:
    reasons = [in_plain_words(verdict.bare_reason(result))]
    if (evidence := verdict.accuracy_evidence(result)).get("budget"):
        found = accuracy_text(evidence)
        reasons.insert(0, f"{found} on {evidence['samples']} samples, within the budget")
    elif result.published == "source" and result.verification == "verified":
        reasons.insert(0, "no optimization was kept")
    return [reason for reason in reasons if reason]


def _remarks(result: Result) -> Iterator[str]:
    """What else the user should know, without the figures of the gates that measure."""
    judgements, summaries = verdict.deciding_judgements(result), verdict.pass_summaries(result)
    for each in judgements:
        if not each.passed:
            reason = each.reason.partition(":")[0] if each.gate in _MEASURING else each.reason
            yield f"the {each.gate} gate refused the {each.phase} candidate: {reason}"
        elif each.gate not in _MEASURING and each.reason:
            yield each.reason
    yield from verdict.accuracy_evidence(result).get("notes", ())
    yield from filter(None, (result.needs_samples, *summaries))
    is_held_back = any("accuracy budget" in summary for summary in summaries)
    if is_held_back or any(each.gate == "accuracy" and not each.passed for each in judgements):
        yield "to gain more, give labels with --metric, or a larger --max-loss"


def accuracy_text(evidence: Mapping[str, Any]) -> str:
    """What the accuracy gate measured, in a few words. Only labels allow a claim about a task."""
    if (lost := evidence.get("score_lost")) is not None:
        return f"{evidence['metric']} under {max(math.ceil(1e4 * lost), 1) / 1e4:.2%} worse"
    if (share := evidence.get("next_token_agreement")) is not None:
        return f"the same next token in {share:.1%} of the steps"
    worst = next(iter(evidence.get("measures", ())), None)
    return f"{worst['measure']} {worst['value']:.4g}{worst['unit']}" if worst else ""


def speedup_text(timing: Timing) -> str:
    bound = f"from {timing.speedup_low:.2f}x to {timing.speedup_high:.2f}x"
    return f"{timing.speedup:.2f}x, {bound}" if timing.saved_s else f"no measurable change, {bound}"


def warnings_of(result: Result) -> Iterator[str]:
    if result.cost and result.cost.problem:
        yield f"not measured: {in_plain_words(result.cost.problem)}"
    yield from map(str, [*result.blamed, *result.left_out])
    for report in result.passes:
        if report.error:
            yield f"{report.name} was rolled back: {report.error}"
        yield from (f"{report.name}: {warning}" for warning in report.warnings)
