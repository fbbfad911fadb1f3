"""Every metric. Each has the label `fleet`, which is a job's name."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_Family = TypeVar("_Family", Counter, Gauge, Histogram)

_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600)


class Families:
    """The metrics of one process, which may run many jobs."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._families: list[Counter | Gauge | Histogram] = []
        add = self._add

        # Work that this process has seen.
        self.jobs = add(
            Counter,
            "jobs_total",
            "Each model, once a run: done, cached, failed or cancelled.",
            "status",
        )
        self.failures = add(Counter, "failures_total", "Failed models, known ones too.", "cause")
        self.retries = add(Counter, "retries_total", "Attempts that were made again.", "cause")
        self.verifications = add(
            Counter,
            "verifications_total",
            "Verdicts on new results: verified, approximate, unverified or failed.",
            "result",
        )
        self.rewrites = add(
            Counter, "rewrites_total", "Rewrites in published results.", "pass", "rule"
        )
        self.rollbacks = add(Counter, "pass_rollbacks_total", "Passes that raised.", "pass")
        self.nodes = add(Counter, "nodes_total", "Nodes of the models optimized.", "stage")
        self.bytes = add(Counter, "model_bytes_total", "Size of the models optimized.", "stage")
        self.job_seconds = add(Histogram, "job_duration_seconds", "Time for one model.")
        self.pass_seconds = add(
            Histogram, "pass_duration_seconds", "Time for one pass on one model.", "pass"
        )
        self.runs = add(Counter, "runs_total", "Runs: finished, stopped or error.", "result")

        # The present.
        self.waiting = add(Gauge, "queued_jobs", "Models waiting for a worker.")
        self.running = add(Gauge, "running_jobs", "Models being worked on.")
        self.oldest_wait = add(Gauge, "queue_oldest_age_seconds", "The longest wait in the queue.")
        self.progress_at = add(
            Gauge, "last_progress_timestamp_seconds", "When a run began or an attempt last ended."
        )
        self.run_error = add(
            Gauge,
            "run_error",
            "1 if the latest run ended with an error, or the scheduler cannot use the state.",
        )
        self.next_run_at = add(
            Gauge, "next_run_timestamp_seconds", "When the scheduler starts the next run."
        )
        self.file_error = add(
            Gauge, "job_file_error", "1 if the scheduler cannot use the job file."
        )

        # The last finished run, cached models included. These survive restarts.
        self.finished_at = add(
            Gauge, "last_run_timestamp_seconds", "When the last run finished; 0 if none has."
        )
        self.run_seconds = add(Gauge, "last_run_duration_seconds", "How long the last run took.")
        self.models = add(
            Gauge,
            "fleet_models",
            "Models that are verified, approximate, unverified, failed or cancelled.",
            "outcome",
        )
        self.new_failures = add(
            Gauge, "fleet_new_failures", "Failures that the run before did not have."
        )
        self.wrong_results = add(
            Gauge,
            "fleet_wrong_results",
            "Models on which verification caught a wrong pass, even if it was then left out.",
        )
        self.fleet_nodes = add(Gauge, "fleet_nodes", "Nodes of all published models.", "stage")
        self.fleet_bytes = add(Gauge, "fleet_size_bytes", "Size of all published models.", "stage")
        self.flagged = add(
            Gauge,
            "fleet_flagged_models",
            "Published models to look at: unchanged, short_of_samples, slower, pinned, drifted, "
            "lost_saving or unchecked.",
            "flag",
        )
        self.rejected_samples = add(
            Gauge,
            "fleet_rejected_samples",
            "Samples that were skipped, because their own source fails on them.",
        )
        self.fleet_failures = add(Gauge, "fleet_failures", "Failed models.", "cause")
        self.run_models = add(Gauge, "last_run_models", "Models of the last run.", "status")
        self.run_retries = add(Gauge, "last_run_retries", "Attempts that the last run made again.")
        self.run_model_seconds = add(
            Gauge,
            "last_run_model_seconds",
            "The median and the max of the time for one new result of the last run.",
            "statistic",
        )

        def cost(name: str, help_text: str, of: str = "variant") -> Gauge:
            return add(Gauge, name, help_text, of, "stage")

        self.fleet_cpu = cost(
            "fleet_inference_cpu_seconds", "One inference of each measured model, summed."
        )
        self.fleet_monthly = cost(
            "fleet_monthly_cpu_seconds", "CPU time for 30 days of requests_per_day."
        )
        self.fleet_peak = cost(
            "fleet_peak_memory_bytes", "Memory to serve each model alone, summed."
        )
        self.model_cpu = cost(
            "model_inference_cpu_seconds", "One inference of this model.", "model"
        )
        self.model_size = cost("model_size_bytes", "Size with external data.", "model")
        self.model_peak = cost(
            "model_peak_memory_bytes", "Memory to serve this model alone.", "model"
        )

        self.plugins = PluginMetrics(self._families)
        self.registry.register(self.plugins)

    def forget(self, fleet: str) -> None:
        """Drop a job's series, which would otherwise raise alerts for ever."""
        for family in self._families:
            family.remove_by_labels({"fleet": fleet})
        self.plugins.set(fleet, {})

    def _add(self, kind: type[_Family], name: str, help_text: str, *labels: str) -> _Family:
        more: dict[str, Any] = {"buckets": _BUCKETS_S} if kind is Histogram else {}
        family = kind(
            f"graphmill_{name}", help_text, ("fleet", *labels), registry=self.registry, **more
        )
        self._families.append(family)
        return family


class PluginMetrics(Collector):
    """The numbers that passes report for each model, as statistics over each fleet."""

    def __init__(self, built_in: Iterable[Collector]) -> None:
        names = "|".join(metric.name for family in built_in for metric in family.collect())
        self._taken = re.compile(f"({names})(_total|_sum|_count|_bucket)?")
        self._values: dict[str, dict[str, dict[str, float]]] = {}
        self._declared: dict[str, str] = {}
        """The plugin's own name for each exported one."""

    def set(self, fleet: str, values: Mapping[str, Sequence[float]]) -> None:
        self._values[fleet] = {
            self._export(name): {"max": max(numbers), "mean": fmean(numbers), "sum": sum(numbers)}
            for name, numbers in values.items()
        }

    def collect(self) -> Iterator[Metric]:
        for exported, name in [*self._declared.items()]:
            help_text = self._help.get(name, "Reported by a plugin.")
            family = GaugeMetricFamily(exported, help_text, labels=("fleet", "statistic"))
            for fleet, values in [*self._values.items()]:
                for statistic, value in values.get(exported, {}).items():
                    family.add_metric((fleet, statistic), value)
            yield family

    def _export(self, name: str) -> str:
        """Choose a valid and unused name, because any other would spoil every scrape."""
        exported = re.sub(r"\W", "_", f"graphmill_{name}", flags=re.ASCII)
        if self._taken.fullmatch(exported):
            exported = exported.replace("_", "_plugin_", 1)
        self._declared[exported] = name
        return exported

    @cached_property
    def _help(self) -> dict[str, str]:
        from graphmill.engine.passes.registry import load_plugins

        return load_plugins().metrics
