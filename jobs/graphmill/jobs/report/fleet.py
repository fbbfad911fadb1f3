"""The report's content, in any format: the last run, compared with the one before."""

from collections.abc import Collection
from dataclasses import dataclass

from graphmill.engine.errors import ConfigError
from graphmill.engine.gates.verdict import accuracy_evidence
from graphmill.engine.result import Cost
from graphmill.jobs.report.problems import Problem, problem_of
from graphmill.jobs.report.savings import Savings, cpu_s, monthly_cpu_hours, savings_of, speedup_of
from graphmill.jobs.report.totals import OUTCOMES, Totals, is_published, outcome_of, totals_of
from graphmill.jobs.state.runs import ModelResult, Run, last_runs
from graphmill.jobs.wording import accuracy_text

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
    def is_published(self) -> bool:
        return is_published(self.model)

    @property
    def problem(self) -> Problem | None:
        return problem_of(self.model)

    @property
    def accuracy(self) -> str | None:
        """What the accuracy gate measured of a lossy result."""
        return (self.is_published and accuracy_text(accuracy_evidence(self.model))) or None

    def figures(self) -> dict[str, float | None]:
        """The figures of the table. An unpublished result's would mislead, and are left out."""
        model, cost = self.model, self.model.cost or Cost()
        times, hours = cpu_s(model), monthly_cpu_hours(model)
        metrics = {name: value for p in model.passes for name, value in p.metrics.items()}
        is_partial = metrics.get("arena_unplanned_tensors")
        figures = {
            "nodes_before": model.nodes_before,
            "nodes_after": model.nodes_after,
            "bytes_before": model.bytes_before,
            "bytes_after": model.bytes_after,
            "arena_bytes": None if is_partial else metrics.get("arena_bytes"),
            "latency_before_s": times.before if times else None,
            "latency_after_s": times.after if times else None,
            "start_before_s": cost.start_before_s,
            "start_after_s": cost.start_after_s,
        }
        more = {
            "speedup": speedup_of(model),
            "accuracy_lost": accuracy_evidence(model).get("score_lost"),
            "peak_bytes_before": cost.peak_bytes_before,
            "peak_bytes_after": cost.peak_bytes_after,
            "monthly_cpu_hours_before": hours.before if hours else None,
            "monthly_cpu_hours_after": hours.after if hours else None,
        }
        hidden = {} if self.is_published else dict.fromkeys([*figures, *more])
        return {**figures, "seconds": model.seconds or None, **more, **hidden}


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
    savings: list[Savings]


def read_fleet(state: str, name: str | None = None, jobs: Collection[str] = ()) -> Fleet:
    if not (runs := last_runs(state, jobs=jobs)):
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
    return Fleet(
        name, run, previous, entries, sorted(earlier), totals_of(run.models), savings_of(run.models)
    )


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
    if was != outcome and was != "cancelled" and "unverified" in (was, outcome):
        return "no longer verified" if outcome == "unverified" else "now verified"
    if before.digest and before.digest != now.digest:
        return "source changed"
    same = (before.operators_after, before.bytes_after) == (now.operators_after, now.bytes_after)
    return None if same else "result changed"
