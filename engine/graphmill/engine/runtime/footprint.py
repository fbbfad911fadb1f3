"""Measure the peak memory and start-up time of a process that does nothing but serve one model."""

import json
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.sessions import import_runtime, open_session

_RUNS = 2  # the second run allocates by the memory pattern that the first has recorded
_START_BUDGET_S = 0.2


class Footprint(NamedTuple):
    peak_bytes: int
    start_s: float
    """CPU time to open a session."""


def measure_footprint(
    model: Path, feeds: Sequence[Mapping[str, Any]], threads: int, libraries: Sequence[str]
) -> Footprint:
    """Serve `model` on each of `feeds` in a new process."""
    request = pickle.dumps((model, [*map(dict, feeds)], threads, libraries))
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request, capture_output=True
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(said or f"serving it ended with status {done.returncode}")
    return Footprint(*json.loads(done.stdout.splitlines()[-1]))


def _serve(
    model: Path, feeds: Sequence[Mapping[str, Any]], threads: int, libraries: Sequence[str]
) -> Footprint:
    starts: list[float] = []

    def start() -> Any:
        began = time.process_time()
        session = open_session(model, threads, libraries, "serving")
        starts.append(time.process_time() - began)
        return session

    import_runtime()
    session = start()
    for given in [*feeds] * _RUNS:
        session.run(None, given)
    peak_bytes = _peak_bytes()
    del session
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


if __name__ == "__main__":
    print(json.dumps(_serve(*pickle.load(sys.stdin.buffer))))
