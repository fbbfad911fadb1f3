"""Measure what a model costs to serve, before and after: CPU time, memory and start-up."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from graphmill.engine.build.source import OpenedSource, open_source
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.gates.latency import MIX, time_traffic
from graphmill.engine.model.load import load_model
from graphmill.engine.passes.registry import Registry
from graphmill.engine.result import Cost, OperatorTimes, Result, Timing
from graphmill.engine.runtime.footprint import Footprint, bare_session, measure_footprint
from graphmill.engine.runtime.profile import Profile
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import Speedup
from graphmill.engine.samples.workloads import Workload
from graphmill.engine.settings import Settings


def measure_cost(
    source: OpenedSource, output: Path, target: Target, registry: Registry, result: Result
) -> Cost:
    """Serve both files as users do. What cannot be measured is left out, and `problem` says why."""
    cost = Cost()
    try:
        loads = source.samples.workloads
        if not (typical := [load for load in loads if load.size == "typical"]):
            return Cost(problem="no inputs were found on which the model runs")
        cost.has_real_inputs = source.samples.has_real_workloads
        cost.inputs = typical[0].shapes
        # A source that cannot take the result's inputs is measured under the same cut.
        before = source.path if _fed(source.path) == _fed(output) else source.reference
        found = _gates_timing(result) if before == source.reference else None
        traffic = [load for load in loads if load.weight]
        found = found or time_traffic(target, before, output, traffic)
        timings = {name: timing_of(name, speedup) for name, speedup in found.items()}
        if result.published == "source" and result.operators_after == result.operators_before:
            for timing in timings.values():  # any difference between two copies of a model is noise
                timing.speedup_low = min(timing.speedup_low, 1.0)
                timing.speedup_high = max(timing.speedup_high, 1.0)
        cost.mix, cost.timings = timings.pop(MIX), [timings.pop(load.name) for load in typical]
        cost.other_sizes = [*timings.values()]
        # A new process would not find a target that came with `--plugin`.
        if all(p.is_installed for p in registry.plugins.values() if target.name in p.targets):
            cost.peak_bytes_before, cost.start_before_s = _footprint(target, before, typical)
            cost.peak_bytes_after, cost.start_after_s = _footprint(target, output, typical)
        profiles = (target.profile(p, [load.feeds for load in typical]) for p in (before, output))
        cost.profiles = [*map(_operator_times, typical, *profiles)]
    except Exception as error:  # a result is worth having without its figures
        cost.problem = runtime_message(error)
    return cost


def profile_model(
    path: Path, settings: Settings, registry: Registry
) -> list[tuple[Workload, Profile]]:
    """Where the time goes on each workload of a typical size."""
    target = Target.of(settings, registry)
    with open_source(path, settings, registry) as source:
        loads = [load for load in source.samples.workloads if load.size == "typical"]
        if settings.verify.inputs and not source.samples.has_real_workloads:
            reasons = [f"{path} runs on none of the samples", *source.samples.misfits[:1]]
            raise ModelError(": ".join(reasons))
        if not loads:
            raise ModelError(f"{path}: it runs on no generated inputs; give some as --inputs")
    try:
        return [*zip(loads, target.profile(path, [load.feeds for load in loads]), strict=True)]
    except ConfigError:
        raise
    except Exception as error:  # runtimes' errors share no narrower base
        raise ModelError(f"{path}: {runtime_message(error)}") from None


def _fed(path: Path) -> set[str | None]:
    return {value.name for value in load_model(path).graph.inputs if not value.is_initializer()}


def _gates_timing(result: Result) -> dict[str, Speedup] | None:
    """What the latency gate measured of the published model, so that it has only one speed."""
    for judgement in reversed(result.gates):
        if judgement.passed and (judgement.gate, judgement.phase) == ("latency", result.published):
            return {name: Speedup(**one) for name, one in judgement.evidence["over_source"].items()}
    return None


def timing_of(name: str, found: Speedup) -> Timing:
    return Timing(
        workload=name,
        before_s=found.before_s,
        after_s=found.after_s,
        speedup_low=found.low,
        speedup_high=found.high,
    )


def _footprint(target: Target, model: Path, loads: Sequence[Workload]) -> Footprint:
    feeds = [load.feeds for load in loads]
    if type(target) is not Target:
        return measure_footprint(partial(target.load, model, "serving"), feeds)
    return measure_footprint(partial(bare_session, model, target.threads, target.libraries), feeds)


def _operator_times(load: Workload, before: Profile, after: Profile) -> OperatorTimes:
    return OperatorTimes(
        workload=load.name,
        before_s=before.by_operator,
        after_s=after.by_operator,
        matrix_share_before=before.matrix_share,
        matrix_share_after=after.matrix_share,
    )
