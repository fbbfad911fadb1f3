"""Turning a run's events into metrics."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import get_args

from prometheus_client import Gauge

from graphmill.engine.result import Cause, Status, Verdict
from graphmill.jobs.metrics.families import Families
from graphmill.jobs.report.remedies import REMEDIES
from graphmill.jobs.report.savings import (
    Pair,
    Sum,
    cpu_s,
    is_slower,
    peak_bytes,
    savings_of,
    size_bytes,
)
from graphmill.jobs.report.totals import is_published, totals_of
from graphmill.jobs.state.runs import ModelResult, Observer, Run
from graphmill.jobs.wording import printable

MOST_NAMED_MODELS = 100
"""Models with series of their own, so that a large fleet cannot flood Prometheus."""
_FLAGS = (
    "unchanged",
    "short_of_samples",
    "slower",
    "pinned",
    "drifted",
    "lost_saving",
    "unchecked",
)


class Recorder(Observer):
    """Counts one job's runs."""

    def __init__(self, families: Families, fleet: str) -> None:
        self._all, self._fleet = families, fleet
        self.run: Run | None = None
        """The latest run that has ended."""
        # Prometheus sees no increase in a series that first appears above zero.
        for family, values in (
            (families.jobs, get_args(Status)),
            (families.verifications, get_args(Verdict)),
            (families.failures, REMEDIES),
            (families.retries, REMEDIES),
            (families.nodes, ("before", "after")),
            (families.bytes, ("before", "after")),
            (families.runs, ("finished", "stopped", "error")),
        ):
            for value in values:
                family.labels(fleet, value)
        families.job_seconds.labels(fleet)
        families.run_error.labels(fleet)
        self.queue_changed(0, 0, 0.0)

    def planned(self, models: int, to_do: int) -> None:
        self._all.progress_at.labels(self._fleet).set_to_current_time()
        self.queue_changed(to_do, 0, 0.0)

    def queue_changed(self, waiting: int, running: int, oldest_wait_s: float) -> None:
        self._all.waiting.labels(self._fleet).set(waiting)
        self._all.running.labels(self._fleet).set(running)
        self._all.oldest_wait.labels(self._fleet).set(oldest_wait_s)

    def retried(self, name: str, cause: str, error: str) -> None:
        self._all.retries.labels(self._fleet, _bounded(cause)).inc()
        self._all.progress_at.labels(self._fleet).set_to_current_time()

    def finished(self, result: ModelResult) -> None:
        families, fleet = self._all, self._fleet
        families.jobs.labels(fleet, result.status).inc()
        families.progress_at.labels(fleet).set_to_current_time()
        if result.status == "failed":
            families.failures.labels(fleet, _bounded(result.cause)).inc()
        if result.status != "done" and not result.attempts:
            return  # its figures are an earlier run's
        if result.seconds:
            families.job_seconds.labels(fleet).observe(result.seconds)
        if result.status == "done" or result.cause in (Cause.VERIFICATION, Cause.UNVERIFIED):
            families.verifications.labels(fleet, result.verification).inc()
        for report in result.passes:
            families.pass_seconds.labels(fleet, report.name).observe(report.seconds)
            families.rollbacks.labels(fleet, report.name).inc(report.error is not None)
        if result.status == "done":
            self._count_savings(result)

    def ended(self, run: Run) -> None:
        self._end("stopped" if run.stopped else "finished")
        self.run = run
        if not run.stopped and not run.partial:
            self.show_last(run)

    def broke_off(self) -> None:
        """Record that the run raised an error, or that its process died."""
        self._end("error")

    def show_last(self, run: Run | None) -> None:
        """Describe the fleet as its last finished run left it."""
        families, fleet = self._all, self._fleet
        families.finished_at.labels(fleet).set(run.finished_at if run else 0)
        if run is None:
            return
        totals = totals_of(run.models)
        families.run_seconds.labels(fleet).set(run.finished_at - run.started_at)
        for outcome, count in totals.outcomes.items():
            families.models.labels(fleet, outcome).set(count)
        families.new_failures.labels(fleet).set(totals.new_failures)
        families.wrong_results.labels(fleet).set(totals.wrong_results)
        families.fleet_nodes.labels(fleet, "before").set(totals.nodes_before)
        families.fleet_nodes.labels(fleet, "after").set(totals.nodes_after)
        families.fleet_bytes.labels(fleet, "before").set(totals.bytes_before)
        families.fleet_bytes.labels(fleet, "after").set(totals.bytes_after)
        for flag in _FLAGS:
            families.flagged.labels(fleet, flag).set(getattr(totals, flag))
        families.rejected_samples.labels(fleet).set(totals.rejected_samples)
        self._show_work(run.models)
        self._show_costs([*filter(is_published, run.models)])
        reported = defaultdict(list)
        for model in filter(is_published, run.models):
            for report in model.passes:
                for name, value in report.metrics.items():
                    reported[name].append(value)
        families.plugins.set(fleet, reported)

    def _show_work(self, models: Sequence[ModelResult]) -> None:
        """As gauges, which mean the same whether they are scraped, pushed or read from a file."""
        families, fleet = self._all, self._fleet
        statuses = Counter(model.status for model in models)
        causes = Counter(_bounded(model.cause) for model in models if model.status == "failed")
        for status in get_args(Status):
            families.run_models.labels(fleet, status).set(statuses[status])
        for cause in REMEDIES:
            families.fleet_failures.labels(fleet, cause).set(causes[cause])
        families.run_retries.labels(fleet).set(sum(max(m.attempts - 1, 0) for m in models))
        seconds = [model.seconds for model in models if model.status == "done"] or [0.0]
        families.run_model_seconds.labels(fleet, "median").set(median(seconds))
        families.run_model_seconds.labels(fleet, "max").set(max(seconds))

    def _show_costs(self, published: Sequence[ModelResult]) -> None:
        families, fleet = self._all, self._fleet

        def show(family: Gauge, costs: Mapping[str, Pair | Sum | None], unit: float = 1) -> None:
            family.remove_by_labels({"fleet": fleet})
            for label, cost in costs.items():
                if cost is not None:
                    family.labels(fleet, label, "before").set(cost.before * unit)
                    family.labels(fleet, label, "after").set(cost.after * unit)

        timed = [(model, cpu) for model in published if (cpu := cpu_s(model))]
        sums = savings_of(model for model, _ in timed)
        show(families.fleet_cpu, {s.variant: s.cpu_s for s in sums})
        show(families.fleet_monthly, {s.variant: s.monthly_cpu_hours for s in sums}, unit=3600)
        show(families.fleet_peak, {s.variant: s.peak_bytes for s in sums})
        timed.sort(key=lambda row: (not is_slower(row[0]), -row[1].before))
        named = {printable(model.name): model for model, _ in timed[:MOST_NAMED_MODELS]}
        show(families.model_cpu, {name: cpu_s(model) for name, model in named.items()})
        show(families.model_size, {name: size_bytes(model) for name, model in named.items()})
        show(families.model_peak, {name: peak_bytes(model) for name, model in named.items()})

    def _count_savings(self, result: ModelResult) -> None:
        families, fleet = self._all, self._fleet
        families.nodes.labels(fleet, "before").inc(result.nodes_before or 0)
        families.nodes.labels(fleet, "after").inc(result.nodes_after or 0)
        families.bytes.labels(fleet, "before").inc(result.bytes_before or 0)
        families.bytes.labels(fleet, "after").inc(result.bytes_after or 0)
        for report in result.passes:
            for rule, times in report.rewrites.items():
                families.rewrites.labels(fleet, report.name, rule).inc(times)

    def _end(self, result: str) -> None:
        self._all.runs.labels(self._fleet, result).inc()
        self._all.run_error.labels(self._fleet).set(result == "error")
        self.queue_changed(0, 0, 0.0)


def _bounded(cause: str | None) -> str:
    return cause if cause and cause in REMEDIES else Cause.INTERNAL
