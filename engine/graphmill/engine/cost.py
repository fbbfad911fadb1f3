"""Measure what a model costs to serve, before and after: CPU time, peak memory and start-up."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from graphmill.engine.gates.equivalence import sample_inputs
from graphmill.engine.model.load import load_model, read_outline
from graphmill.engine.result import Cost, Timing
from graphmill.engine.runtime.footprint import measure_footprint
from graphmill.engine.runtime.network import Network
from graphmill.engine.runtime.samples import read_sample, sample_paths
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import compare_speed
from graphmill.engine.runtime.values import run_session
from graphmill.engine.runtime.workloads import Feeds, typical_sample, workloads
from graphmill.engine.settings import Settings

BUDGET_S = 2.0
"""CPU time for each workload, unless the fewest rounds take longer."""
_MOST_SAMPLES = 32


def measure_cost(source: Path, result: Path, settings: Settings) -> Cost:
    """Serve both files as users do. What cannot be measured is left out, and `problem` says why."""
    cost, target = Cost(), Target.of(settings)
    try:
        real = _real_sample(result, settings)
        if (sample := real or sample_inputs(load_model(result), settings)) is None:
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


def _real_sample(model: Path, settings: Settings) -> Feeds | None:
    network = Network(read_outline(model))
    read = (read_sample(path, network, {}) for path in sample_paths(settings.verify.inputs))
    samples = [*islice((feeds for feeds in read if isinstance(feeds, dict)), _MOST_SAMPLES)]
    return typical_sample(samples) if samples else None


def _time(
    source: Path, result: Path, sample: Feeds, target: Target
) -> tuple[list[Timing], list[Feeds]]:
    before, after = _server(source, target), _server(result, target)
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


def _server(model: Path, target: Target) -> Callable[[Feeds], dict[str, Any]]:
    session = target.open(model, "serving")
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, run_session(session, feeds, False), strict=True))
