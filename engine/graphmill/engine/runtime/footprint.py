"""Measure the peak memory and start-up time of a process that does nothing but serve one model."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from graphmill.engine.runtime.child import in_child
from graphmill.engine.runtime.memory import release_memory
from graphmill.engine.runtime.sessions import import_runtime, open_session

_Loaded = TypeVar("_Loaded")
_RUNS = 2  # the second run allocates by the memory pattern that the first has recorded
_START_BUDGET_S = 0.2


class Footprint(NamedTuple):
    peak_bytes: int
    start_s: float
    """CPU time to open a session."""


def measure_footprint(
    load: Callable[[], Callable[[Any], object]], feeds: Sequence[Mapping[str, Any]]
) -> Footprint:
    """Serve each of `feeds` in a new process, with the function that `load` makes there."""
    return in_child(partial(_serve, load, [*map(dict, feeds)]), fresh=True)


def bare_session(model: Path, threads: int, libraries: Sequence[str]) -> Callable[[Any], object]:
    """Serve with onnxruntime alone, so that Graphmill's other imports take no memory."""
    return partial(open_session(model, threads, libraries, "serving").run, None)


def added_memory(load: Callable[[], _Loaded], work: Callable[[_Loaded], object]) -> int:
    """The resident bytes that `work` adds to a new process which holds what `load` has made.

    A serving session keeps all the memory that it has used, so for its runs this is their peak.
    """
    return in_child(partial(_added_by, load, work), fresh=True)


def _added_by(load: Callable[[], _Loaded], work: Callable[[_Loaded], object]) -> int:
    import psutil

    loaded, process = load(), psutil.Process()
    release_memory()
    before = process.memory_info().rss
    made = work(loaded)  # noqa: F841 (it stays alive while it is counted)
    return max(process.memory_info().rss - before, 0)


def _serve(
    load: Callable[[], Callable[[Any], object]], feeds: Sequence[Mapping[str, Any]]
) -> Footprint:
    starts: list[float] = []

    def start() -> Callable[[Any], object]:
        began = time.process_time()
        run = load()
        starts.append(time.process_time() - began)
        return run

    import_runtime()
    run = start()
    for given in [*feeds] * _RUNS:
        run(given)
    peak_bytes = _peak_bytes()
    del run
    while sum(starts) < _START_BUDGET_S and len(starts) < 10:
        start()
    return Footprint(peak_bytes, min(starts))


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # there ru_maxrss begins at the parent's figure
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
