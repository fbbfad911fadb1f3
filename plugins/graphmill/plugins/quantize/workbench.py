"""Calibrate a model, and make and run copies of it with any mix of forms."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, Dataset, Mode, Run, Script, Target, expose, runner
from graphmill.plugins.quantize import edit
from graphmill.plugins.quantize.chains import equalize, plan_equalization
from graphmill.plugins.quantize.find import find_layers
from graphmill.plugins.quantize.layers import FLOAT, SHARED, Form, Layer, Tensors
from graphmill.plugins.quantize.statistics import HELD_OUT, ROWS_TO_FIT, ROWS_TO_TEST, Statistics
from graphmill.plugins.quantize.table import Table

_SAMPLES_TO_TEST = 8
_RESIDENT_BYTES = 1 << 14
_SMALL_SHARE = 0.3
_TIMING_S = 0.3


class Workbench:
    """Holds `model`, whose convolutions it equalizes. Layers are known by their index."""

    def __init__(
        self, model: ir.Model, target: Target, dataset: Dataset, left: Mapping[int, str]
    ) -> None:
        self.model, self.target, self._left = model.clone(), target, left
        self.model.ir_version = max(model.ir_version, 4)  # initializers need not be inputs
        self.workloads = dataset.workloads
        self.found = find_layers(self.model, left)
        self.layers = self.found.layers
        self._folder = tempfile.TemporaryDirectory(prefix="graphmill-")
        self._tensors: dict[tuple[int, Form], Tensors] = {}
        self.seen = [Statistics(Path(self._folder.name, str(i))) for i in range(len(self.layers))]
        self.shapes: list[dict[str, list[tuple[int, ...]]]] = [{} for _ in self.layers]
        """For each layer and workload, the shape of its input at each site that runs."""
        self.growth = [1.0] * len(self.layers)
        """For each convolution, the size of its output over that of its input."""
        self.later_calls_matter = True
        """False if a script's first call gives the layers far more input than all its others."""
        self._calibrate(dataset)
        self._divisors = plan_equalization(self.layers, self.seen)
        equalize(self.layers, self._divisors)

    def is_calibrated(self, index: int) -> bool:
        layer = self.layers[index]
        return not layer.observed(layer.sites[0]) or self.seen[index].is_usable

    def shortened(self, scripts: Sequence[Script]) -> list[Script]:
        """The scripts with only one later call each, if the others would add little."""
        return [s if self.later_calls_matter else replace(s, later=s.later[:1]) for s in scripts]

    def apply(self, model: ir.Model, forms: Sequence[Form]) -> None:
        """Give these forms to the layers of `model`, a copy of the one that was calibrated."""
        layers = find_layers(model, self._left).layers
        equalize(layers, self._divisors)
        edit.apply_forms(model, self.target, self._changes(layers, enumerate(forms)))

    def load(self, forms: Sequence[Form] = (), mode: Mode = "optimized") -> Run:
        """The model with these forms, in the target's runtime."""
        model, layers = self._copy()
        edit.apply_forms(model, self.target, self._changes(layers, enumerate(forms)))
        return self.target.load(model, mode)

    def open_switched(self, options: Sequence[tuple[int, Form]]) -> tuple[Run, list[str]]:
        """The float model, and for each option the name of the input that switches it on."""
        model, layers = self._copy()
        switches = edit.add_switches(model, self.target, self._changes(layers, options))
        return runner(self.target.open(model, "optimized")), switches

    def request_seconds(self, runs: Sequence[Run], fewest_rounds: int) -> list[float]:
        """What an average request takes in each of `runs`, which are timed in turns."""
        totals = np.zeros(len(runs))
        for load in (load for load in self.workloads if load.weight):
            actions = [partial(run, load.feeds) for run in runs]
            times = self.target.time_rounds(
                actions, budget_s=_TIMING_S * (len(runs) - 1), fewest_rounds=fewest_rounds
            )
            totals += [load.weight * median(rounds) for rounds in times]
        return [float(total) for total in totals]

    def _copy(self) -> tuple[ir.Model, list[Layer]]:
        model = self.model.clone()
        return model, find_layers(model, self._left).layers

    def _changes(
        self, layers: Sequence[Layer], options: Iterable[tuple[int, Form]]
    ) -> Iterator[edit.Change]:
        options = list(options)
        for index, form in options:
            if form == SHARED and isinstance(table := layers[index], Table):
                head = next(option for option in options if option[0] == table.head)
                yield table, form, self._encoded(*head)
            elif form != FLOAT:
                yield layers[index], form, self._encoded(index, form)

    def _encoded(self, index: int, form: Form) -> Tensors:
        if (index, form) not in self._tensors:
            arrays = self.layers[index].encode(form, self.seen[index])
            self._tensors[index, form] = {k: self._stored(v) for k, v in arrays.items()}
        return self._tensors[index, form]

    def _stored(self, array: Array) -> ir.TensorProtocol:
        """A large array is kept on disk until the model is written."""
        if array.nbytes <= _RESIDENT_BYTES:
            return ir.Tensor(np.array(array, order="C"))
        folder = self._folder  # which lasts as long as any tensor refers to it
        with tempfile.NamedTemporaryFile(dir=folder.name, delete=False) as file:
            np.save(file, np.ascontiguousarray(array))
        name, dtype = Path(file.name).name, ir.DataType.from_numpy(array.dtype)
        return ir.LazyTensor(
            lambda: ir.Tensor(np.load(Path(folder.name, name))), dtype, ir.Shape(array.shape)
        )

    def _calibrate(self, dataset: Dataset) -> None:
        """Held-out samples give no rows. They only widen the range of each whole tensor."""
        spy = _Spy(*self._copy(), self.target)
        fit, test = dataset.calibration.scripts, dataset.tuning.scripts[:_SAMPLES_TO_TEST]
        sizes = np.zeros(2)  # of the layers' inputs, in first calls and in later ones
        for sample, script in enumerate(fit):
            sizes += self._observe(spy, script, sample, math.ceil(ROWS_TO_FIT / len(fit)))
        self.later_calls_matter = not 0 < sizes[1] < _SMALL_SHARE * sizes[0]
        for seen in self.seen:
            seen.use = "test"
        for number, script in enumerate(self.shortened(dataset.tuning.scripts)):
            rows = math.ceil(ROWS_TO_TEST / len(test)) if number < len(test) else 0
            self._observe(spy, script, len(fit) + number, rows)
        for script in self.shortened(dataset.held_out.scripts):
            self._observe(spy, script, HELD_OUT, 0)
        for load in self.workloads:
            spy(load.feeds)
            for shapes in self.shapes:
                shapes[load.name] = []
            for index, arrays in spy.shown():
                self.shapes[index][load.name].append(arrays[0].shape)
                self.growth[index] = arrays[-1].size / arrays[0].size

    def _observe(self, spy: "_Spy", script: Script, sample: int, rows: int) -> Array:
        """Play a script. Returns how much input the layers got in its first call and its others."""
        sizes = np.zeros(2)
        for call, _ in enumerate(script.play(spy)):
            for index, arrays in spy.shown():
                seen = self.seen[index]
                seen.sample = sample
                seen.rows_wanted = math.ceil(rows / (len(script.steps) - 1)) if call else rows
                self.layers[index].observe(seen, arrays)
                sizes[min(call, 1)] += arrays[0].size
        return sizes


class _Spy:
    """Runs a model, and shows the values that each of its layers observes."""

    def __init__(self, model: ir.Model, layers: Sequence[Layer], target: Target) -> None:
        self._outputs = [str(value.name) for value in model.graph.outputs]
        sites = [(index, site) for index, layer in enumerate(layers) for site in layer.sites]
        wanted = [(i, [(s.nodes[0], v) for v in layers[i].observed(s)]) for i, s in sites]
        names = iter(expose(model, [pair for _, pairs in wanted for pair in pairs]))
        self._names = [(index, [next(names) for _ in pairs]) for index, pairs in wanted if pairs]
        self._run = runner(target.open(model, "optimized"))
        self._latest: Mapping[str, Any] = {}

    def __call__(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        self._latest = {}  # so that two calls' values are not held at once
        self._latest = self._run(feeds)
        return {name: self._latest[name] for name in self._outputs}

    def shown(self) -> Iterator[tuple[int, list[Array]]]:
        """For each site that the last call ran, its layer's index and the observed values."""
        for index, names in self._names:
            if all(self._latest[name].size for name in names):
                yield index, [self._latest[name] for name in names]
