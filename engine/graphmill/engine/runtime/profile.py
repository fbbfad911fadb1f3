"""Find where a model's time goes, by node and by operator."""

from __future__ import annotations

import json
import re
import tempfile
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphmill.engine.runtime.sessions import open_session

_MATRIX_PRODUCT = re.compile("MatMul|Gemm|Conv(?!ert)|Attention|Einsum|FullyConnected|LSTM|GRU|RNN")
_CONTROL_FLOW = ("If", "Loop", "Scan")  # their time is that of the nodes inside them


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


def profile_session(
    model: Path | bytes, threads: int, libraries: Sequence[str], feeds: Mapping[str, Any], runs: int
) -> Profile:
    """Profile a serving session of onnxruntime."""
    from graphmill.engine.runtime.values import runner

    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
        session = open_session(model, threads, libraries, "serving", profile_in=Path(folder))
        run = runner(session)
        try:
            for _ in range(runs):
                run(feeds)
        finally:
            trace = Path(session.end_profiling()).read_text(errors="replace")
    return _read_trace(json.loads(trace))


def _read_trace(events: Sequence[Mapping[str, Any]]) -> Profile:
    """onnxruntime records wall time, so each node gets its least over the runs."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    micros: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for event in events:
        name, is_kernel, _ = event["name"].rpartition("_kernel_time")
        if is_kernel and (operator := event["args"]["op_name"]) not in _CONTROL_FLOW:
            micros[name, operator][bisect(starts, event["ts"])] += event["dur"]
    return Profile(tuple(NodeTime(*node, min(by.values()) / 1e6) for node, by in micros.items()))
