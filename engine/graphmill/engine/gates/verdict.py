"""Put into words what the gates found of the model that is published."""

from graphmill.engine.result import Result


def explain_verdict(result: Result) -> str | None:
    """The reason for the result's verdict, then the gates' findings that bear on it.

    These are what a lossy result has lost and gained, or why no lossy result was published.
    """
    last = {(judgement.phase, judgement.gate): judgement for judgement in result.gates}
    lossy = [judgement for judgement in result.gates if judgement.phase == "lossy"]
    parts = [result.verification_reason, result.needs_samples]
    if lossy and not lossy[-1].passed:
        parts.append(f"the {lossy[-1].gate} gate refused the lossy candidate: {lossy[-1].reason}")
    if result.published == "source":
        refusals = (j for j in last.values() if j.phase == "exact" and not j.passed)
        parts += [f"the {j.gate} gate refused the exact candidate: {j.reason}" for j in refusals]
    else:
        parts += [j.reason for j in last.values() if j.phase == result.published and j.passed]
    parts += [r.details.get("summary") for r in result.passes if not (lossy and r.is_discarded)]
    return "; ".join(str(part) for part in parts if part) or None
