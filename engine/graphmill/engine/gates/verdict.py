"""Put into words what the gates found of the model that is published."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `--help` imports this module
    from graphmill.engine.result import Judgement, Result


def explain_verdict(result: Result) -> str | None:
    """The reason for the result's verdict, then the evidence that bears on it."""
    return "; ".join(filter(None, [result.verification_reason, *evidence_of(result)])) or None


def evidence_of(result: Result) -> list[str]:
    """What a lossy result has lost and gained, or why no lossy result was published."""
    findings = [
        j.reason if j.passed else f"the {j.gate} gate refused the {j.phase} candidate: {j.reason}"
        for j in deciding_judgements(result)
    ]
    return [part for part in (result.needs_samples, *findings, *pass_summaries(result)) if part]


def bare_reason(result: Result) -> str:
    """The verdict's reason without its evidence."""
    reason = f"; {result.verification_reason or ''}"
    for part in evidence_of(result):
        reason = reason.replace(f"; {part}", "", 1)
    return reason.removeprefix("; ")


def deciding_judgements(result: Result) -> list[Judgement]:
    """The refusals that kept a better candidate back, then the published one's judgements."""
    last = {(judgement.phase, judgement.gate): judgement for judgement in result.gates}.values()
    lossy = [judgement for judgement in result.gates if judgement.phase == "lossy"]
    refusal = [judgement for judgement in lossy[-1:] if not judgement.passed]
    if result.published == "source":
        return [*refusal, *(j for j in last if j.phase == "exact" and not j.passed)]
    return [*refusal, *(j for j in last if j.phase == result.published and j.passed)]


def pass_summaries(result: Result) -> list[str]:
    was_judged = any(judgement.phase == "lossy" for judgement in result.gates)
    reports = (report for report in result.passes if not (was_judged and report.is_discarded))
    return [str(summary) for report in reports if (summary := report.details.get("summary"))]


def accuracy_evidence(result: Result) -> dict[str, Any]:
    """What the accuracy gate measured of a published lossy model. Empty for any other."""
    passed = (j for j in reversed(result.gates) if j.gate == "accuracy" and j.passed)
    return next((j.evidence for j in passed if result.is_lossy), {})
