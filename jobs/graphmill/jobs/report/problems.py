"""Which models need a person, why, and what that person can do."""

from typing import NamedTuple

from graphmill.engine.result import Cause
from graphmill.jobs.report.remedies import REMEDIES
from graphmill.jobs.report.savings import is_slower, workload_timings
from graphmill.jobs.runtime_errors import in_plain_words
from graphmill.jobs.state.runs import ModelResult
from graphmill.jobs.wording import speedup_text

_BRING_INPUTS = "Give real `inputs`, or `verify.libraries` for custom operators."
_REMEDIES = REMEDIES | {
    "cancelled": "The next run takes it up again.",
    "wrong_rule": "It was left out of the result. Send its reproducer to the rule's author.",
    "drift": "It was built again from the new samples. Find out why the requests have changed.",
    "lost_saving": "Add samples or raise `max_loss`. To accept the cost, set `goal: exact`.",
    "unchecked": "The result stays as it was. It is judged again when the samples change.",
    "slower": "`graphmill rollback` undoes it, and `goal: latency` publishes only what is faster.",
    "unchanged": f"No change could be verified, so the source was published. {_BRING_INPUTS}",
    "short_of_samples": "Put real requests beside the model, or set `goal: exact` for it.",
    "rolled_back": "The other passes ran. Tell the pass's author, or `skip` the pass.",
    "left_out": f"A rewrite could not be verified, and was left out. {_BRING_INPUTS}",
    "not_checked": "Run without `--no-verify` or `verify: false`.",
    "not_comparable": _BRING_INPUTS,
}


class Problem(NamedTuple):
    kind: str
    """A cause of failure, or what is amiss with a published model."""
    message: str
    remedy: str


def problem_of(model: ModelResult) -> Problem | None:
    """The model's worst problem, if it has one."""
    if (found := _find(model)) is None:
        return None
    kind, message = found
    return Problem(kind, in_plain_words(message), _REMEDIES.get(kind, REMEDIES[Cause.INTERNAL]))


def _find(model: ModelResult) -> tuple[str, str] | None:
    reason = model.verification_reason or ""
    if model.status == "failed":
        file_name = model.name.rpartition("/")[2]
        return model.cause or Cause.INTERNAL, (model.error or "").removeprefix(f"{file_name}: ")
    if model.status == "cancelled":
        return "cancelled", ""
    if model.blamed:
        return "wrong_rule", "; ".join(map(str, model.blamed))
    if is_slower(model):
        return "slower", speedup_text(
            min(workload_timings(model), key=lambda timing: timing.speedup)
        )
    for alarm in ("lost_saving", "drift", "unchecked"):
        if message := getattr(model, alarm):
            return alarm, message
    if model.pinned and model.published == "source":
        return None  # a person has chosen that
    if model.is_passed_through:
        return "unchanged", reason
    if model.needs_samples:
        return "short_of_samples", model.needs_samples
    if errors := [f"{p.name}: {p.error}" for p in model.passes if p.error]:
        return "rolled_back", "; ".join(errors)
    if model.left_out:
        return "left_out", "; ".join(map(str, model.left_out))
    if model.verification == "unverified":
        return "not_checked" if model.coverage is None else "not_comparable", reason
    return None
