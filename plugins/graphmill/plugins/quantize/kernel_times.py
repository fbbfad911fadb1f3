"""Time each distinct layer in each of its forms, on the target and at the samples' sizes."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, Run, Target, time_rounds
from graphmill.plugins.quantize.layers import STORED, Emitter, Form, Layer, weight_tensor
from graphmill.plugins.quantize.statistics import Statistics

_BUDGET_S = 0.12
_WEIGHTS_IN_A_SESSION = 4 << 20
_MOST_COPIES = 8

Shapes = Mapping[str, Sequence[tuple[int, ...]]]
"""For each workload, the shape of a layer's input at each site that it runs."""
_Build = Callable[[Emitter, ir.Value], list[ir.Value]]


@dataclass
class Times:
    """One layer's CPU seconds on one workload. Stored weights take the same time as floats."""

    kernels: dict[Form, float] = field(default_factory=lambda: defaultdict(float))
    overhead_s: float = 0.0


def time_layers(
    layers: Sequence[Layer],
    forms: Sequence[Sequence[Form]],
    shapes: Sequence[Shapes],
    seen: Sequence[Statistics],
    target: Target,
    opset: int,
) -> list[dict[str, Times]]:
    """For each layer, its times by workload."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        if set(forms[index]) - {STORED} and layer.signature() is not None:
            alike[layer.signature(), repr(shapes[index])].append(index)
    times: list[dict[str, Times]] = [{name: Times() for name in found} for found in shapes]
    for first, *others in alike.values():
        kernels = list(dict.fromkeys([STORED, *(form.bare for form in forms[first])]))
        bench = _Bench(layers[first], kernels, seen[first], 1 + len(others), target, opset)
        measured = {name: bench.time(found) for name, found in shapes[first].items()}
        for index in (first, *others):
            times[index] = measured
    return times


class _Bench:
    """A session for each form of a layer.

    A session holds several copies, so that small weights do not stay in the CPU's caches as they
    would not in the model, and so that the cost of the call counts for little.
    """

    def __init__(
        self,
        layer: Layer,
        kernels: Sequence[Form],
        seen: Statistics,
        count: int,
        target: Target,
        opset: int,
    ) -> None:
        weights = sum(weight_tensor(value).size for value in layer.weights)
        self._copies = min(count, math.ceil(_WEIGHTS_IN_A_SESSION / weights), _MOST_COPIES)
        self._layer, self._factor = layer.for_timing()
        self._kernels, self._target, self._opset = kernels, target, opset
        builds: list[_Build] = [
            lambda out, x: [out.op("Shape", x)],  # what any call costs
            lambda out, x: [self._layer.emit_overhead(out, x)],
        ]
        self._runs = [self._open(build) for build in builds]
        for form in kernels:
            arrays = self._layer.encode(form, seen, is_rough=True)
            self._runs.append(self._open(partial(self._emit, form, arrays)))

    def time(self, shapes: Sequence[tuple[int, ...]]) -> Times:
        times = Times()
        for shape in dict.fromkeys(shapes):
            x = np.random.default_rng(0).standard_normal(shape).astype(self._layer.dtype.numpy())
            feeds = {f"x{copy}": x for copy in range(self._copies)}
            actions = [partial(run, feeds) for run in self._runs]
            threads = self._target.threads
            rounds = time_rounds(actions, budget_s=_BUDGET_S, threads=threads, warm=False)
            idle, *others = map(median, rounds)
            share = shapes.count(shape) / self._copies
            overhead, *kernels = (max(seconds - idle, seconds / 20) * share for seconds in others)
            times.overhead_s += overhead
            for form, seconds in zip(self._kernels, kernels, strict=True):
                times.kernels[form] += seconds * self._factor
        return times

    def _emit(
        self, form: Form, arrays: Mapping[str, Array], out: Emitter, x: ir.Value
    ) -> list[ir.Value]:
        tensors = {role: ir.Tensor(array) for role, array in arrays.items()}
        return self._layer.emit(out, x, form, tensors)

    def _open(self, build: _Build) -> Run:
        inputs = [ir.val(f"x{copy}", self._layer.dtype) for copy in range(self._copies)]
        graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": self._opset}, name="layer")
        out = Emitter(ir.Model(graph, ir_version=10), self._target)
        graph.outputs.extend([y for x in inputs for y in build(out, x)])
        graph.extend(out.take())
        session = self._target.open(ir.to_proto(out.model).SerializeToString(), "serving")
        return partial(session.run, None)
