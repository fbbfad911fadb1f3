"""A model's answers on real samples, and how far another model's answers are from them."""

import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.gates.accuracy.findings import Errors, Finding
from graphmill.engine.gates.accuracy.labels import LabelledOutput
from graphmill.engine.gates.accuracy.measures import Array, Measure, Outputs, TopAgreement
from graphmill.engine.gates.accuracy.metrics import Tally
from graphmill.engine.gates.accuracy.selection import select_measures
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.rehearsal import Samples
from graphmill.engine.samples.scripts import scripts_of
from graphmill.engine.settings import Settings

_FEWEST_SAMPLES = 12
_SAMPLES_FOR_INPUTS = 64


@dataclass(frozen=True)
class AccuracyFindings:
    """All that was measured of another model."""

    findings: list[Finding]
    """Those that decide, the worst first."""
    same_tokens: list[bool]
    """For each token that a decoder generated, whether the other model would choose it too."""
    notes: list[str]
    """Why labels did not decide."""


@dataclass
class _Playback:
    """What another model did with the scripts."""

    errors: list[Errors]
    tallies: list[dict[int, Tally | None]]
    same_tokens: list[bool] = field(default_factory=list)


class Answers:
    """What `model`, which `run` runs, answers on `samples`. The answers wait on disk.

    Samples beyond the first dozen are used for as long as `budget_s` of CPU time lasts. With
    `settings`, labels count as its `metric` says. To steer by other samples than the gate's, give
    the number of those as `held_out`, since it decides how much the labels can show.
    """

    def __init__(
        self,
        model: ir.Model,
        run: Run,
        samples: Sequence[Feeds],
        budget_s: float = math.inf,
        settings: Settings | None = None,
        held_out: int | None = None,
    ) -> None:
        self._scripts = scripts_of(model, samples, run)
        self._folder = tempfile.TemporaryDirectory(prefix="graphmill-")
        self._calls: list[list[Outputs]] = []
        caches = {name for script in self._scripts for name in script.caches}
        start = time.process_time()
        for index, script in enumerate(self._scripts):
            if index >= _FEWEST_SAMPLES and time.process_time() - start > budget_s:
                break
            self._calls.append([self._save(outputs, caches) for _, outputs in script.play(run)])
        self.run_s = (time.process_time() - start) / len(self)
        """The CPU time of one sample."""
        self.measures = self._select_measures(model, samples)
        """The measures that suit the model's outputs."""
        self._labelled: list[LabelledOutput] = []
        if settings and isinstance(samples, Samples):
            firsts, growth = [calls[0] for calls in self._calls], (held_out or 0) / len(self) or 1
            self._labelled = [
                LabelledOutput(metric, firsts, samples, self.measures, settings.max_loss, growth)
                for metric in settings.metric
            ]

    def __len__(self) -> int:
        return len(self._calls)

    def outputs(self, index: int) -> Outputs:
        """The model's own outputs on one sample."""
        return self._calls[index][0]

    def compare(self, run: Run, max_loss: float) -> list[Finding]:
        """Measure another model on all the samples. The worst finding comes first."""
        return self.examine(run, max_loss).findings

    def estimate_losses(self, run: Run, count: int | None = None) -> list[float]:
        """Another model's loss on the first `count` samples, by each measure that adds up."""
        measures = [measure for measure in self.measures if measure.is_smooth] or self.measures
        usable = [labelled for labelled in self._labelled if labelled.proxies]
        proxies = [measure for labelled in usable for measure in labelled.proxies]
        errors = self._play(run, [*measures, *proxies], count).errors
        losses = [(each.measure, each.estimate_loss()) for each in errors]
        estimated, outputs = losses[: len(measures)], {labelled.output for labelled in usable}
        found = [loss for measure, loss in estimated if measure.output not in outputs]
        for labelled in usable:
            unlabelled = [loss for measure, loss in estimated if measure.output == labelled.output]
            expected = max(loss for measure, loss in losses if labelled.has_proxy(measure))
            found.append(labelled.steering_loss(expected, max(unlabelled, default=math.inf)))
        return found

    def examine(self, run: Run, max_loss: float) -> AccuracyFindings:
        """As `compare`, with a decoder's agreement and notes on the labels."""
        usable = [labelled for labelled in self._labelled if not labelled.shortage]
        proxies = [measure for labelled in usable for measure in labelled.proxies]
        played = self._play(run, [*self.measures, *proxies], labelled=usable)
        notes = [labelled.shortage for labelled in self._labelled if labelled.shortage]
        findings, replaced = [], list[Measure]()
        has_later_calls = any(script.later for script in self._scripts)
        for labelled, tallies in zip(usable, played.tallies, strict=True):
            finding, is_clear = labelled.judge(tallies)
            if not is_clear:
                notes.append(f"the labels leave the answer open: {finding}")
                continue
            findings.append(finding)
            # Labels belong to a sample's own call, so the later ones still need a measure.
            if labelled.proxies or not has_later_calls:
                replaced += [m for m in self.measures if m.output == labelled.output]
            replaced += [] if has_later_calls else labelled.proxies
        for errors in played.errors:
            if not any(errors.measure is measure for measure in replaced):
                findings += errors.findings(max_loss)
        return AccuracyFindings(sorted(findings, key=lambda f: -f.loss), played.same_tokens, notes)

    def _select_measures(self, model: ir.Model, samples: Sequence[Feeds]) -> list[Measure]:
        inputs = [samples[index] for index in range(min(len(self), _SAMPLES_FOR_INPUTS))]
        calls = [_Unpadded(own[0], samples[index]) for index, own in enumerate(self._calls)]
        state = {name for script in self._scripts for name in script.state.links.values()}
        later = [outputs for own in self._calls for outputs in own[1:]]
        return select_measures(model, [*calls, *later], inputs, state)

    def _play(
        self,
        run: Run,
        measures: Sequence[Measure],
        count: int | None = None,
        labelled: Sequence[LabelledOutput] = (),
    ) -> _Playback:
        played = _Playback([Errors(measure) for measure in measures], [{} for _ in labelled])
        logits = next((m for m in measures if isinstance(m, TopAgreement)), None)
        for index, calls in enumerate(self._calls[:count]):
            script = self._scripts[index]
            steps = zip(script.steps, calls, script.play(run), strict=True)
            for step, stored, (feeds, outputs) in steps:
                old, new = dict(stored), as_arrays({name: outputs[name] for name in stored})
                if not step:
                    for each, tallies in zip(labelled, played.tallies, strict=True):
                        tallies[index] = each.tally(index, old, new)
                if logits and script.state.tokens:
                    played.same_tokens += _same_tokens(old[logits.output], new[logits.output])
                expected, actual = dict(_Unpadded(old, feeds)), dict(_Unpadded(new, feeds))
                for errors in played.errors:
                    errors.add(step, expected, actual, is_stream=not script.state.tokens)
        return played

    def _save(self, outputs: Feeds, ignored: set[str]) -> Outputs:
        arrays = as_arrays({n: v for n, v in outputs.items() if n not in ignored} or outputs)
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        files = {name: folder / f"{number}.npy" for number, name in enumerate(arrays)}
        for name, file in files.items():
            np.save(file, arrays[name], allow_pickle=False)
        return _Stored(files)


def _same_tokens(old: Array, new: Array) -> list[bool]:
    """For each row of a batch, whether both logits choose the same next token."""
    if old.shape != new.shape:
        return [False] * len(old)
    old, new = (logits[:, -1] if logits.ndim == 3 else logits for logits in (old, new))
    return list((old.argmax(-1) == new.argmax(-1)).ravel().tolist())


class _Unpadded(Mapping[str, Array]):
    """Outputs in which each padded position repeats a real one, so that measures pass over it."""

    def __init__(self, outputs: Outputs, feeds: Feeds) -> None:
        self._outputs, self._mask = outputs, np.asarray(feeds.get("attention_mask", 1)) == 1

    def __getitem__(self, name: str) -> Array:
        array, mask = self._outputs[name], self._mask
        if mask.all() or array.ndim < 3 or array.shape[:2] != mask.shape or not mask.any(1).all():
            return array
        real = np.where(mask, np.arange(mask.shape[1]), mask.argmax(1)[:, None])
        return np.asarray(array[np.arange(len(mask))[:, None], np.maximum.accumulate(real, 1)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)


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
