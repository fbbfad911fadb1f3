"""Measure what a model costs to serve, before and after: CPU time, peak memory and start-up."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from graphmill.engine.edited_source import Source, open_source
from graphmill.engine.model.load import load_model
from graphmill.engine.passes.registry import load_plugins
from graphmill.engine.result import Cost, Timing
from graphmill.engine.runtime.footprint import measure_footprint
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import compare_speed
from graphmill.engine.samples.workloads import Workload
from graphmill.engine.settings import Settings

BUDGET_S = 2.0
"""CPU time for each workload, unless the fewest rounds take longer."""


def measure_cost(source: Path, result: Path, settings: Settings) -> Cost:
    """Serve both files as users do. What cannot be measured is left out, and `problem` says why."""
    with open_source(source, settings, load_plugins()) as opened:
        return _measure(opened, result, settings)


def _measure(opened: Source, result: Path, settings: Settings) -> Cost:
    cost, target, samples = Cost(), Target.of(settings), opened.samples
    try:
        if not (typical := [load for load in samples.workloads if load.size == "typical"]):
            return Cost(problem="no inputs were found on which the model runs")
        sample, loads = typical[0].feeds, [load.feeds for load in typical]
        # A source that cannot take the result's inputs is measured under the same cut.
        inputs = (value for value in load_model(opened.path).graph.inputs)
        is_fed = all(value.name in sample or value.is_initializer() for value in inputs)
        source = opened.path if is_fed and not settings.cut_inputs else opened.reference
        cost.has_real_inputs = samples.has_real_workloads
        cost.inputs = {name: list(getattr(value, "shape", ())) for name, value in sample.items()}
        cost.timings = _time(source, result, typical, target)
        before, after = (
            measure_footprint(path, loads, target.threads, target.libraries)
            for path in (source, result)
        )
        cost.peak_bytes_before, cost.start_before_s = before
        cost.peak_bytes_after, cost.start_after_s = after
    except Exception as error:  # a result is worth having without its figures
        cost.problem = runtime_message(error)
    return cost


def _time(source: Path, result: Path, loads: Sequence[Workload], target: Target) -> list[Timing]:
    before, after = (target.load(path, "serving") for path in (source, result))
    timings = []
    for load in loads:
        runs = partial(before, load.feeds), partial(after, load.feeds)
        found = compare_speed(*runs, budget_s=BUDGET_S, threads=target.threads)
        timings.append(
            Timing(
                workload=load.name,
                before_s=found.before_s,
                after_s=found.before_s / found.ratio,
                speedup_low=found.low,
                speedup_high=found.high,
            )
        )
    return timings
