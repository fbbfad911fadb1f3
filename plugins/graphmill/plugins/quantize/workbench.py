"""Calibrate a model, and make and run copies of it with any mix of forms."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    Array,
    Dataset,
    Run,
    Target,
    expose,
    runner,
    with_token_steps,
    workloads,
)
from graphmill.plugins.quantize import edit
from graphmill.plugins.quantize.chains import equalize, plan_equalization
from graphmill.plugins.quantize.find import find_layers
from graphmill.plugins.quantize.layers import FLOAT, SHARED, Form, Layer, Tensors
from graphmill.plugins.quantize.statistics import ROWS_TO_FIT, ROWS_TO_TEST, Statistics
from graphmill.plugins.quantize.table import Table

_SAMPLES_TO_TEST = 8
_RESIDENT_BYTES = 1 << 14


class Workbench:
    """Holds `model`, whose convolutions it equalizes. Layers are known by their index."""

    def __init__(
        self, model: ir.Model, target: Target, dataset: Dataset, keep: Sequence[str]
    ) -> None:
        self.model, self.target, self._keep = model.clone(), target, keep
        self.model.ir_version = max(model.ir_version, 4)  # initializers need not be inputs
        self.layers = find_layers(self.model, keep).layers
        self._folder = tempfile.TemporaryDirectory(prefix="graphmill-")
        self._tensors: dict[tuple[int, Form], Tensors] = {}
        self.seen = [Statistics(Path(self._folder.name, str(i))) for i in range(len(self.layers))]
        self.shapes: list[dict[str, list[tuple[int, ...]]]] = [{} for _ in self.layers]
        """For each layer and workload, the shape of its input at each site that runs."""
        self.growth = [1.0] * len(self.layers)
        """For each layer, the size of the last value that it shows over that of the first."""
        self._calibrate(dataset)
        self._divisors = plan_equalization(self.layers, self.seen)
        equalize(self.layers, self._divisors)

    def is_calibrated(self, index: int) -> bool:
        layer = self.layers[index]
        return not layer.observed(layer.sites[0]) or self.seen[index].is_usable

    def apply(self, model: ir.Model, forms: Sequence[Form]) -> None:
        """Give the layers of `model`, which is as this workbench's first was, these forms."""
        layers = find_layers(model, self._keep).layers
        equalize(layers, self._divisors)
        edit.apply_forms(model, self.target, self._changes(layers, enumerate(forms)))

    def open(self, forms: Sequence[Form] = ()) -> Run:
        model, layers = self._copy()
        edit.apply_forms(model, self.target, self._changes(layers, enumerate(forms)))
        return runner(self.target.open(model, "optimized"))

    def open_switched(self, options: Sequence[tuple[int, Form]]) -> tuple[Run, list[str]]:
        """The float model, and for each option the name of the input that switches it on."""
        model, layers = self._copy()
        switches = edit.add_switches(model, self.target, self._changes(layers, options))
        return runner(self.target.open(model, "optimized")), switches

    def _copy(self) -> tuple[ir.Model, list[Layer]]:
        model = self.model.clone()
        return model, find_layers(model, self._keep).layers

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
        """A large array waits on disk until the model is written."""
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
        model, layers = self._copy()
        places = [(i, site) for i, layer in enumerate(layers) for site in layer.sites]
        wanted = [[(s.nodes[0], v) for v in layers[i].observed(s)] for i, s in places]
        flat = iter(expose(model, [pair for pairs in wanted for pair in pairs]))
        names = [[next(flat) for _ in pairs] for pairs in wanted]
        run_all = runner(self.target.open(model, "optimized"))
        own = [str(value.name) for value in self.model.graph.outputs]
        latest: dict[str, Any] = {}

        def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
            latest.clear()
            latest.update(run_all(feeds))
            return {name: latest[name] for name in own}

        def shown() -> Iterator[tuple[int, list[Array]]]:
            for (index, _), site_names in zip(places, names, strict=True):
                if site_names and all(latest[name].size for name in site_names):
                    yield index, [latest[name] for name in site_names]

        tests = dataset.tuning[:_SAMPLES_TO_TEST]
        for samples, rows in ((dataset.calibration, ROWS_TO_FIT), (tests, ROWS_TO_TEST)):
            for seen in self.seen:
                seen.is_testing = samples is tests
                seen.rows_per_sample = math.ceil(rows / len(samples))
            for sample in samples:
                for _ in with_token_steps(self.model, sample, run):
                    for index, arrays in shown():
                        self.layers[index].observe(self.seen[index], arrays)
        assert dataset.typical is not None
        for name, feeds in workloads(dataset.typical, run).items():
            run(feeds)
            for shapes in self.shapes:
                shapes[name] = []
            for index, arrays in shown():
                self.shapes[index][name].append(arrays[0].shape)
                self.growth[index] = arrays[-1].size / arrays[0].size
