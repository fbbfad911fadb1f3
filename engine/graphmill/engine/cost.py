"""Measure what a model costs to serve, before and after: CPU time, peak memory and start-up."""

import tempfile
from functools import partial
from pathlib import Path

from graphmill.engine.edited_source import write_edited_source
from graphmill.engine.model.load import load_model
from graphmill.engine.result import Cost, Timing
from graphmill.engine.runtime.dataset import real_samples
from graphmill.engine.runtime.footprint import measure_footprint
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import compare_speed
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.runtime.workloads import workloads
from graphmill.engine.settings import Settings
from graphmill.engine.verify import sample_inputs

BUDGET_S = 2.0
"""CPU time for each workload, unless the fewest rounds take longer."""


def measure_cost(source: Path, result: Path, settings: Settings) -> Cost:
    """Serve both files as users do. What cannot be measured is left out, and `problem` says why."""
    if (settings.outputs or settings.cut_inputs) and _fed(source) != _fed(result):
        # The source cannot take the result's inputs, so it is measured under the same cut.
        with tempfile.TemporaryDirectory() as folder:
            edited, settings = write_edited_source(source, settings, Path(folder), False)
            return _measure(edited, result, settings)
    return _measure(source, result, settings)


def _fed(path: Path) -> set[str | None]:
    return {value.name for value in load_model(path).graph.inputs if not value.is_initializer()}


def _measure(source: Path, result: Path, settings: Settings) -> Cost:
    cost, target = Cost(), Target.of(settings)
    try:
        model = load_model(result)
        real = real_samples(model, settings).typical
        if (sample := real or sample_inputs(model, settings)) is None:
            return Cost(problem="no inputs were found on which the model runs")
        cost.has_real_inputs = real is not None
        cost.inputs = {name: list(getattr(value, "shape", ())) for name, value in sample.items()}
        cost.timings, loads = _time(source, result, sample, target)
        before, after = (
            measure_footprint(path, loads, target.threads, target.libraries)
            for path in (source, result)
        )
        cost.peak_bytes_before, cost.start_before_s = before
        cost.peak_bytes_after, cost.start_after_s = after
    except Exception as error:  # a result is worth having without its figures
        cost.problem = runtime_message(error)
    return cost


def _time(
    source: Path, result: Path, sample: Feeds, target: Target
) -> tuple[list[Timing], list[Feeds]]:
    before, after = (target.load(path, "serving") for path in (source, result))
    loads, timings = workloads(sample, after), []
    for name, feeds in loads.items():
        runs = partial(before, feeds), partial(after, feeds)
        found = compare_speed(*runs, budget_s=BUDGET_S, threads=target.threads)
        timings.append(
            Timing(
                workload=name,
                before_s=found.before_s,
                after_s=found.before_s / found.ratio,
                speedup_low=found.low,
                speedup_high=found.high,
            )
        )
    return timings, [*loads.values()]
