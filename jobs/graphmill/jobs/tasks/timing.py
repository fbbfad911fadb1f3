"""Measuring what an optimization is worth: session start and latency, before and after."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from graphmill.engine.gates.equivalence import sample_inputs
from graphmill.engine.model.load import load_model
from graphmill.engine.result import PassReport
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.values import run_session
from graphmill.engine.settings import Settings

_BUDGET_S = 2.0
_FEWEST_ROUNDS = 3


def measure(source: Path, output: Path, settings: Settings) -> PassReport:
    """Median times under onnxruntime's own optimizations, as a model server would run them."""
    report, started = PassReport(name="measure"), time.perf_counter()
    openers = [partial(_open, path, settings) for path in (source, output)]
    try:
        report.details["start_before_s"], report.details["start_after_s"] = _medians(openers, 10)
        if (feeds := sample_inputs(load_model(source), settings)) is None:
            raise ValueError("no inputs were found on which the model runs")
        runs = [partial(run_session, open_one(), feeds, has_loops=False) for open_one in openers]
        for warm_up in runs:
            warm_up()
        latencies = _medians(runs, 200)
        report.details["latency_before_s"], report.details["latency_after_s"] = latencies
        report.details["inputs"] = {n: list(getattr(v, "shape", ())) for n, v in feeds.items()}
    except Exception as error:  # onnxruntime's errors share no narrower base
        report.warnings.append(f"not measured: {runtime_message(error)}")
    report.seconds = time.perf_counter() - started
    return report


def _medians(actions: Sequence[Callable[[], object]], most_rounds: int) -> list[float]:
    """The actions take turns, so that a change in the machine's load falls on all alike."""
    timed = [(action, list[float]()) for action in actions]
    deadline = time.perf_counter() + _BUDGET_S
    for done in range(most_rounds):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for action, times in reversed(timed) if done % 2 else timed:
            started = time.perf_counter()
            made = action()
            times.append(time.perf_counter() - started)
            del made  # freeing a session is no part of starting it
    return [median(times) for _, times in timed]


def _open(path: Path, settings: Settings) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = 4
    # An idle session's spinning threads would slow the other.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in settings.verify.libraries:
        options.register_custom_ops_library(library)
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
