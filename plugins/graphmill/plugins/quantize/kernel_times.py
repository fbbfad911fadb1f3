"""Time each distinct layer in each of its forms, on the target and at the samples' sizes.

Timings are remembered, so a fleet times an architecture only once on each kind of CPU.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from statistics import median

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, Remembered, Run
from graphmill.plugins.quantize.layers import FLOAT, STORED, Emitter, Form, Layer, weight_tensor
from graphmill.plugins.quantize.statistics import Statistics
from graphmill.plugins.quantize.workbench import Workbench

_BUDGET_S, _FEWEST_ROUNDS = 0.15, 7
_WEIGHTS_IN_A_SESSION = 4 << 20
_MOST_COPIES = 8
_VERSION = 2  # raise it when a form's nodes or the way of timing them change

OVERHEAD = "overhead"
"""The step that some forms add to their kernel."""
Times = Mapping[str, float]
"""A layer's seconds for the overhead, and for each bare form that the target can run, by name."""
_Build = Callable[[Emitter, ir.Value], list[ir.Value]]


def time_layers(bench: Workbench, forms: Sequence[Sequence[Form]]) -> list[dict[str, Times]]:
    """For each layer, its times by workload. They are 0 in a workload that does not run it."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, layer in enumerate(bench.layers):
        alike[layer.signature(), *forms[index]].append(index)
    times: list[dict[str, Times]] = [{} for _ in bench.layers]
    for indices in alike.values():
        layer, seen = bench.layers[indices[0]], bench.seen[indices[0]]
        timer = _LayerTimer(layer, forms[indices[0]], seen, len(indices), bench)
        for index in indices:
            times[index] = {name: timer.time(found) for name, found in bench.shapes[index].items()}
    return times


class _LayerTimer:
    """A session for each form of a layer.

    A session holds several copies, so that small weights do not stay in the CPU's caches as they
    would not in the model, and so that the cost of the call counts for little.
    """

    def __init__(
        self,
        layer: Layer,
        forms: Sequence[Form],
        seen: Statistics,
        count: int,
        bench: Workbench,
    ) -> None:
        weights = sum(weight_tensor(value).size for value in layer.weights)
        self._copies = min(count, math.ceil(_WEIGHTS_IN_A_SESSION / weights), _MOST_COPIES)
        self._layer, self._factor = layer.for_timing()
        self._kernels = list(dict.fromkeys(form.bare for form in (FLOAT, *forms)))
        self._seen, self._target = seen, bench.target
        self._opset = bench.model.opset_imports[""]
        self._by_shape: dict[tuple[int, ...], Times] = {}
        self._runs: dict[str, Run] = {}

    def time(self, shapes: Sequence[tuple[int, ...]]) -> Times:
        """The time of one call on each of `shapes`."""
        if not shapes or self._kernels == [FLOAT]:
            return dict.fromkeys([OVERHEAD, *map(str, self._kernels)], 0.0)
        total = defaultdict[str, float](float)
        for shape in shapes:
            if (timed := self._layer.shape_to_time(shape)) not in self._by_shape:
                self._by_shape[timed] = self._recall_or_measure(timed)
            for name, seconds in self._by_shape[timed].items():
                total[name] += seconds * math.prod(shape) / math.prod(timed)
        return total

    def _recall_or_measure(self, shape: tuple[int, ...]) -> Times:
        layer = self._layer.signature(), self._factor, self._kernels, self._copies, shape
        remembered = Remembered(dict[str, float], self._target, (_VERSION, self._opset, *layer))
        if not (times := remembered.recall()):
            remembered.keep(times := self._measure(shape))
        return times

    def _measure(self, shape: tuple[int, ...]) -> dict[str, float]:
        x = np.random.default_rng(0).standard_normal(shape).astype(self._layer.dtype.numpy())
        self._runs = self._runs or self._open_all(shape)
        feeds = {f"x{copy}": x for copy in range(self._copies)}
        actions = [partial(run, feeds) for run in self._runs.values()]
        rounds = self._target.time_rounds(
            actions, budget_s=_BUDGET_S, fewest_rounds=_FEWEST_ROUNDS, warm=False
        )
        medians = dict(zip(self._runs, map(median, rounds), strict=True))
        idle = medians.pop("idle")
        return {
            name: max(s - idle, s / 20) / self._copies * (1 if name == OVERHEAD else self._factor)
            for name, s in medians.items()
        }

    def _open_all(self, shape: tuple[int, ...]) -> dict[str, Run]:
        dims: list[int | None] = [None] * len(shape)
        dims[self._layer.channel_axis] = shape[self._layer.channel_axis]
        load = partial(self._load, dims)
        runs = {
            "idle": load(lambda out, x: [out.op("Shape", x)]),  # what any call costs
            OVERHEAD: load(lambda out, x: [self._layer.emit_overhead(out, x)]),
        }
        floats = self._layer.encode(STORED, self._seen, is_rough=True)
        floats = {role: array.astype(np.float32) for role, array in floats.items()}
        runs[str(FLOAT)] = load(partial(self._emit, STORED, floats))
        for form in self._kernels[1:]:
            arrays = self._layer.encode(form, self._seen, is_rough=True)
            try:
                runs[str(form)] = load(partial(self._emit, form, arrays))
            except MemoryError:
                raise
            except Exception:  # the runtime has no kernel for this form, so it is not offered
                continue
        return runs

    def _emit(
        self, form: Form, arrays: Mapping[str, Array], out: Emitter, x: ir.Value
    ) -> list[ir.Value]:
        # onnxruntime keeps equal weights only once, so later copies would find them in the cache.
        shift = out.model.graph.inputs.index(x)
        tensors = {
            role: ir.Tensor(np.roll(array, shift) if role.startswith("weights") else array)
            for role, array in arrays.items()
        }
        return self._layer.emit(out, [x], form, tensors)

    def _load(self, dims: Sequence[int | None], build: _Build) -> Run:
        dtype = self._layer.dtype
        inputs = [ir.val(f"x{copy}", dtype, ir.Shape(dims)) for copy in range(self._copies)]
        graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": self._opset}, name="layer")
        out = Emitter(ir.Model(graph, ir_version=10), self._target)
        graph.outputs.extend([y for x in inputs for y in build(out, x)])
        graph.extend(out.take())
        return self._target.load(ir.to_proto(out.model).SerializeToString(), "serving")
