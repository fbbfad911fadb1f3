"""Find where a model's time goes, by node and by operator."""

from __future__ import annotations

import json
import re
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from graphmill.engine.runtime.sessions import open_session

_MATRIX_PRODUCT = re.compile("MatMul|Gemm|Conv(?!ert)|Attention|Einsum|FullyConnected|LSTM|GRU|RNN")
_CONTROL_FLOW = ("If", "Loop", "Scan")  # their time is that of the nodes inside them
_LEAST_COMMON_SHARE = 0.65
_TELLING_SHARE = 0.01  # of a run, below which an operator's time is too coarse to compare
_MOST_OVERHEAD_S = 3e-6  # that the profiler adds to each node
_BUDGET_S, _FEWEST_RUNS, _MOST_RUNS = 0.05, 3, 10
_TINY_S = 1e-9


@dataclass(frozen=True)
class NodeTime:
    """One node of the graph that the runtime ran, which may stand for several of the model's."""

    name: str
    """The node's name in the runtime's graph."""
    operator: str
    """Its operator."""
    seconds: float
    """Its time in one run."""


@dataclass(frozen=True)
class Profile:
    """The time of one run, by node."""

    nodes: tuple[NodeTime, ...]
    """Each node's time."""

    @property
    def seconds(self) -> float:
        """The sum of the nodes' times."""
        return sum(node.seconds for node in self.nodes)

    @property
    def by_operator(self) -> dict[str, float]:
        """Seconds by operator, the costliest first."""
        totals: dict[str, float] = defaultdict(float)
        for node in self.nodes:
            totals[node.operator] += node.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def matrix_share(self) -> float:
        """The share of the time in matrix products, with convolutions and fused attention."""
        products = sum(n.seconds for n in self.nodes if _MATRIX_PRODUCT.search(n.operator))
        return products / self.seconds if products else 0.0


def comparable_seconds(before: Profile, after: Profile) -> tuple[float, float] | None:
    """The times of two variants of a model, as if the nodes that both have ran equally fast.

    Two sessions of one model can differ by more than a rewrite gains, and a machine's speed drifts.
    So the common nodes only tell how much faster the second session was, for each operator.
    Gives None if the variants have too little in common for that.
    """
    old, new = _without_overhead(before), _without_overhead(after)
    common: dict[str, Any] = defaultdict(lambda: np.zeros(2))
    for key in (key for key in old if key in new):
        common[key[1]] += old[key], new[key]
    before_s = max(sum(old.values()), _TINY_S)
    if sum(s[0] for s in common.values()) < _LEAST_COMMON_SHARE * before_s:
        return None
    least_s = _TELLING_SHARE * before_s
    paces = {operator: s[0] / s[1] for operator, s in common.items() if min(s) > least_s}
    usual = median(paces.values()) if paces else 1.0
    added_s = sum(s * paces.get(key[1], usual) for key, s in new.items() if key not in old)
    after_s = added_s + sum(s[0] for s in common.values())
    return before_s, max(float(after_s), _TINY_S)


def _without_overhead(profile: Profile) -> dict[tuple[str, str], float]:
    """The time of the quickest node is mostly the profiler's own, which would favor fewer nodes."""
    overhead_s = 0.75 * min([_MOST_OVERHEAD_S, *(node.seconds for node in profile.nodes)])
    return {(node.name, node.operator): node.seconds - overhead_s for node in profile.nodes}


def profile_session(
    model: Path | bytes,
    threads: int,
    libraries: Sequence[str],
    calls: Sequence[Mapping[str, Any]],
    folder: Path,
) -> list[Profile]:
    """Profile each call in one serving session of onnxruntime, whose trace goes to `folder`."""
    from graphmill.engine.runtime.values import runner

    owners: list[int] = []  # for each run, the index of its call
    session = open_session(model, threads, libraries, "serving", profile_in=folder)
    run = runner(session)
    try:
        for index, feeds in enumerate(calls):
            deadline = time.process_time() + _BUDGET_S
            for done in range(_MOST_RUNS):
                if done < _FEWEST_RUNS or time.process_time() < deadline:
                    run(feeds)
                    owners.append(index)
    finally:
        trace = Path(session.end_profiling()).read_text(errors="replace")
    return _read_trace(json.loads(trace), owners)


def _read_trace(events: Sequence[Mapping[str, Any]], owners: Sequence[int]) -> list[Profile]:
    """onnxruntime records wall time, so each node gets its least over the runs of a call."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    micros = {call: defaultdict[tuple[str, str], Counter[int]](Counter) for call in owners}
    for event in events:
        name, is_kernel, _ = event["name"].rpartition("_kernel_time")
        if is_kernel and (operator := event["args"]["op_name"]) not in _CONTROL_FLOW:
            run = bisect(starts, event["ts"]) - 1
            micros[owners[run]][name, operator][run] += event["dur"]
    return [
        Profile(tuple(NodeTime(*node, min(by.values()) / 1e6) for node, by in nodes.items()))
        for nodes in micros.values()
    ]
