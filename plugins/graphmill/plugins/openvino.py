"""The target `openvino`: results are timed and judged in OpenVINO, on the CPU."""

import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module, metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphmill.engine import ConfigError, Mode, NodeTime, Profile, Run, Target, hookimpl

_TELEMETRY = "openvino_telemetry"
_PROFILE_RUNS = 5


class OpenVino(Target):
    """OpenVINO's CPU device at its default settings, which on some CPUs compute in bfloat16."""

    domains = ("",)

    def runtime(self) -> tuple[str, str]:
        return "openvino", _installed_version()

    def load(self, model: Path | bytes | ir.Model, mode: Mode = "optimized") -> Run:
        if mode == "literal":  # OpenVINO always rewrites the graph
            return super().load(model, mode)
        return _Request(self._compile(model))

    def profile(
        self, model: Path | bytes | ir.Model, calls: Sequence[Mapping[str, Any]]
    ) -> list[Profile]:
        return [self._profile(model, feeds) for feeds in calls]

    def _profile(self, model: Path | bytes | ir.Model, feeds: Mapping[str, Any]) -> Profile:
        """Each node gets its least time, since the first run also compiles and packs weights."""
        run = _Request(self._compile(model, PERF_COUNT=True))
        totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0])
        for count in range(1, _PROFILE_RUNS + 1):
            run(feeds)
            for node in run.request.profiling_info:  # which has the mean of the runs so far
                if node.status == node.Status.EXECUTED:
                    total_s = count * node.real_time.total_seconds()
                    totals[node.node_name, node.node_type].append(total_s)
        least = {node: min(b - a for a, b in pairwise(own)) for node, own in totals.items()}
        return Profile(tuple(NodeTime(*node, max(seconds, 0)) for node, seconds in least.items()))

    def clock(self) -> float:
        """Even with one thread, OpenVINO may compute on another than the caller's."""
        return time.process_time()

    def _compile(self, model: Path | bytes | ir.Model, **properties: Any) -> Any:
        properties |= {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_CPU_PINNING": False,  # or all the workers of a node would share its first core
        }
        with self.saved(model) as saved:
            return _core().compile_model(_core().read_model(saved), "CPU", properties)


class _Request:
    """A compiled model as a `Run`."""

    def __init__(self, compiled: Any) -> None:
        self.request = compiled.create_infer_request()
        self._inputs = {name: n for n, port in enumerate(compiled.inputs) for name in port.names}
        self._outputs = [_output_name(port) for port in compiled.outputs]

    def __call__(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        taken = {self._inputs[name]: value for name, value in feeds.items() if name in self._inputs}
        return dict(zip(self._outputs, self.request.infer(taken).to_tuple(), strict=True))


def _output_name(port: Any) -> str:
    """A tensor also takes the names of the values that OpenVINO merged into it."""
    name: str = port.node.friendly_name.removesuffix("/sink_port_0")
    return name if name in port.names else port.any_name


@cache
def _installed_version() -> str:
    try:
        return metadata.version("openvino")
    except metadata.PackageNotFoundError:
        raise ConfigError("the target openvino needs the extra graphmill[openvino]") from None


@cache
def _core() -> Any:
    # Importing OpenVINO sends an event, unless its telemetry package fails to import.
    modules: dict[str, Any] = sys.modules
    telemetry, modules[_TELEMETRY] = modules.get(_TELEMETRY), None
    try:
        return import_module("openvino").Core()
    finally:
        del modules[_TELEMETRY]
        if telemetry:
            modules[_TELEMETRY] = telemetry


@hookimpl
def register_targets() -> dict[str, type[Target]]:
    return {"openvino": OpenVino}
