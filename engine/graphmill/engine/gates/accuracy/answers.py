"""A model's answers on real samples, and how far another model's answers are from them."""

import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.gates.accuracy.measures import Array, Equality, Measure, Outputs
from graphmill.engine.gates.accuracy.selection import select_measures
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.scripts import scripts_of

CONFIDENCE = 0.95
_FEWEST_SAMPLES = 12
_WORST_WEIGHT = 0.3
_SAMPLES_FOR_SELECTION = 32


@dataclass(frozen=True)
class Finding:
    """One measure of one output."""

    output: str
    measure: str
    unit: str
    value: float
    """The mean over the samples."""
    bound: float
    """The value after the allowance for how few the samples are."""
    limit: float
    """The value at which the budget is spent."""
    loss: float
    """The share of a task's score that `bound` stands for."""

    def __str__(self) -> str:
        subject = f"{self.measure} of {self.output!r}" if self.output else self.measure
        return (
            f"{subject} is {self.value:.4g}{self.unit} "
            f"(at worst {self.bound:.4g}, limit {self.limit:.4g})"
        )


class Answers:
    """What `model`, which `run` runs, answers on `samples`. The answers wait on disk.

    Samples beyond the first dozen are used for as long as `budget_s` of CPU time lasts.
    """

    def __init__(
        self, model: ir.Model, run: Run, samples: Sequence[Feeds], budget_s: float = math.inf
    ) -> None:
        self._scripts = scripts_of(model, samples, run)
        self._folder = tempfile.TemporaryDirectory(prefix="graphmill-")
        self._cases: list[list[dict[str, Path]]] = []
        ignored, start = set[str](), time.process_time()
        for index, script in enumerate(self._scripts):
            if index >= _FEWEST_SAMPLES and time.process_time() - start > budget_s:
                break
            ignored |= script.caches
            self._cases.append([])
            for _, outputs in script.play(run):
                kept = {name: value for name, value in outputs.items() if name not in ignored}
                self._cases[-1].append(self._save(as_arrays(kept or outputs)))
        self.run_s = (time.process_time() - start) / len(self)
        """The CPU time of one sample."""
        shown = [_Stored(files) for case in self._cases[:_SAMPLES_FOR_SELECTION] for files in case]
        self.measures = select_measures(model, shown, ignored)

    def __len__(self) -> int:
        return len(self._cases)

    def outputs(self, index: int) -> Outputs:
        """The model's own outputs on one sample."""
        return _Stored(self._cases[index][0])

    def compare(self, run: Run, max_loss: float) -> list[Finding]:
        """Measure another model on all the samples. The worst finding comes first."""
        errors = np.array([self._errors(run, i, self.measures) for i in range(len(self))])
        has_floats = any(measure.is_smooth for measure in self.measures)
        findings = []
        for measure, column in zip(self.measures, errors.T, strict=True):
            # Flips are too rare to have a spread; the smooth measures carry their allowance.
            bound = upper_bound(column) if measure.is_smooth else float(column.mean())
            if isinstance(measure, Equality) and not has_floats:
                # Labels alone give no sign of near misses, so agreeing on a few proves little.
                answers = sum(self.outputs(i)[measure.output].size for i in range(len(self)))
                bound = max(bound, 1 - (1 - CONFIDENCE) ** (1 / max(answers, 1)))
            findings.append(
                Finding(
                    output=measure.output,
                    measure=measure.name,
                    unit=measure.unit,
                    value=measure.value(float(column.mean())),
                    bound=measure.value(bound),
                    limit=measure.value(max_loss / measure.weight),
                    loss=bound * measure.weight,
                )
            )
        return sorted(findings, key=lambda finding: -finding.loss)

    def estimate_losses(self, run: Run, count: int | None = None) -> list[float]:
        """Another model's mean loss on the first `count` samples, by each measure that adds up.

        One sample near a decision can outweigh all the others, and says little about how common
        such samples are, so the worst sample counts for less.
        """
        indices = range(len(self))[:count]
        measures = [measure for measure in self.measures if measure.is_smooth] or self.measures
        ranked = np.sort([self._errors(run, index, measures) for index in indices], axis=0)
        errors = np.average(ranked, axis=0, weights=[1.0] * (len(ranked) - 1) + [_WORST_WEIGHT])
        return [float(m.weight * error) for m, error in zip(measures, errors, strict=True)]

    def _errors(self, run: Run, index: int, measures: Sequence[Measure]) -> Array:
        steps = self._scripts[index].play(run)
        errors = []
        for files in self._cases[index]:
            if (step := next(steps, None)) is None:
                return np.full(len(measures), math.inf)
            expected, actual = _Stored(files), as_arrays(step[1])
            errors.append([measure.error(expected, actual) for measure in measures])
        return np.asarray(np.nan_to_num(np.mean(errors, axis=0), nan=math.inf, posinf=math.inf))

    def _save(self, outputs: Outputs) -> dict[str, Path]:
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        files = {name: folder / f"{number}.npy" for number, name in enumerate(outputs)}
        for name, file in files.items():
            np.save(file, outputs[name], allow_pickle=False)
        return files


def upper_bound(errors: Array) -> float:
    """The one-sided confidence bound on the mean, by Student's t."""
    if not np.isfinite(errors).all() or len(errors) < 2:
        return math.inf
    z, freedom = NormalDist().inv_cdf(CONFIDENCE), len(errors) - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return float(errors.mean() + t * errors.std(ddof=1) / math.sqrt(len(errors)))


class _Stored(Mapping[str, Array]):
    """Outputs that are read from their files when they are used."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files

    def __getitem__(self, name: str) -> Array:
        is_large = self._files[name].stat().st_size > 1 << 20
        return np.asarray(np.load(self._files[name], mmap_mode="r" if is_large else None))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def as_arrays(outputs: Mapping[str, Any]) -> Outputs:
    return {name: _as_array(value) for name, value in outputs.items()}


def _as_array(value: Any) -> Array:
    """Any ONNX value as one array: a map as its values, and a sequence as its items in a row."""
    if isinstance(value, dict):
        return np.array([[value[key] for key in sorted(value)]])
    if isinstance(value, list) and value:
        items = [_as_array(item) for item in value]
        is_table = all(item.ndim and item.shape[1:] == items[0].shape[1:] for item in items)
        return np.concatenate(items if is_table else [item.ravel() for item in items])
    array = np.asarray([] if value is None else value)
    if array.dtype.kind in "biuf" and "float8" not in array.dtype.name:
        return array
    return array.astype(str if array.dtype.kind in "OUS" else np.float32)
