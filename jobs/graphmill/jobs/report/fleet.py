"""What the report says, in any format: the last run, held against the one before."""

from dataclasses import dataclass
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cause
from graphmill.jobs.report.remedies import REMEDIES
from graphmill.jobs.report.totals import OUTCOMES, Totals, is_published, outcome_of, totals_of
from graphmill.jobs.state.runs import ModelResult, Run, last_runs

CHANGES = (
    "newly failed",
    "fails differently",
    "no longer verified",
    "fixed",
    "now verified",
    "new",
    "source changed",
    "result changed",
)
"""Worst first."""


@dataclass(frozen=True)
class Entry:
    model: ModelResult
    before: ModelResult | None
    """The same model in the run before."""
    change: str | None

    @property
    def outcome(self) -> str:
        return outcome_of(self.model)

    @property
    def problem(self) -> tuple[str, str, str] | None:
        """If the model needs attention: the kind of problem, its message and the remedy."""
        model = self.model
        if model.status == "failed":
            cause = model.cause or Cause.INTERNAL
            message = (model.error or "").removeprefix(f"{model.name.rpartition('/')[2]}: ")
            return cause, message, REMEDIES.get(cause, REMEDIES[Cause.INTERNAL])
        if model.status == "cancelled":
            return "cancelled", "", "The next run takes it up again."
        if model.blamed:
            remedy = (
                "It was left out of the result. Report it, with NAME.fault-N.zip, to its plugin."
            )
            return "wrong_rule", "; ".join(map(str, model.blamed)), remedy
        if errors := [f"{p.name}: {p.error}" for p in model.passes if p.error]:
            remedy = "The other passes ran. Report it to the pass's plugin, or `skip` the pass."
            return "rolled_back", "; ".join(errors), remedy
        if model.verification == "verified":
            return None
        reason = model.verification_reason or ""
        if model.coverage is None:  # verification did not even begin
            return "not_checked", reason, "Run without `--no-verify` or `verify: false`."
        remedy = "Give real `inputs`, or `verify.libraries` for custom operators."
        return "not_comparable", reason, remedy

    def details(self, pass_name: str) -> dict[str, Any]:
        return next((p.details for p in self.model.passes if p.name == pass_name), {})

    def figures(self) -> dict[str, float | None]:
        """Without those that would mislead: an unpublished result's, and a partial arena."""
        model, measured, memory = self.model, self.details("measure"), self.details("inplace")
        figures = {
            "nodes_before": model.nodes_before,
            "nodes_after": model.nodes_after,
            "bytes_before": model.bytes_before,
            "bytes_after": model.bytes_after,
            "arena_bytes": None if memory.get("unplanned") else memory.get("arena_bytes"),
            "latency_before_s": measured.get("latency_before_s"),
            "latency_after_s": measured.get("latency_after_s"),
            "start_before_s": measured.get("start_before_s"),
            "start_after_s": measured.get("start_after_s"),
        }
        shown = figures if is_published(model) else dict.fromkeys(figures)
        return {**shown, "seconds": model.seconds or None}


@dataclass(frozen=True)
class Fleet:
    name: str
    run: Run
    previous: Run | None
    entries: list[Entry]
    """Worst outcome first, then by name."""
    gone: list[str]
    """Models of the run before that this one did not have."""
    totals: Totals


def read_fleet(state: str, name: str | None = None) -> Fleet:
    if not (runs := last_runs(state)):
        raise ConfigError(f"no finished run in {state}: let one finish, or give --state")
    return fleet_of(runs[0], runs[1] if len(runs) > 1 else None, name)


def fleet_of(run: Run, previous: Run | None, name: str | None = None) -> Fleet:
    earlier = {model.name: model for model in previous.models} if previous else {}
    entries = []
    for model in run.models:
        before = earlier.pop(model.name, None)
        entries.append(Entry(model, before, _change(before, model) if previous else None))
    entries.sort(key=lambda entry: (OUTCOMES.index(entry.outcome), entry.model.name))
    name = name or run.output.rpartition("/")[2]
    return Fleet(name, run, previous, entries, sorted(earlier), totals_of(run.models))


def _change(before: ModelResult | None, now: ModelResult) -> str | None:
    was, outcome = before and outcome_of(before), outcome_of(now)
    if outcome == "failed":
        return None if now.known else "fails differently" if was == "failed" else "newly failed"
    if before is None:
        return "new"
    if outcome == "cancelled":
        return None
    if was == "failed":
        return "fixed"
    if was != outcome and was != "cancelled":
        return "now verified" if outcome == "verified" else "no longer verified"
    if before.digest and before.digest != now.digest:
        return "source changed"
    same = (before.operators_after, before.bytes_after) == (now.operators_after, now.bytes_after)
    return None if same else "result changed"
