"""Comparing the two saved files from end to end, opened as users open them.

Comparing segments is not enough: with a whole file, onnxruntime trusts the declared shapes, reads
the external data, and by default fuses nodes across the segments' borders.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.engine.runtime.faults import Mismatch, RunError
from graphmill.engine.runtime.isolation import Isolated
from graphmill.engine.runtime.sessions import Mode, open_session, output_shapes
from graphmill.engine.runtime.values import Feeds, is_float, run_session, runtime_errors
from graphmill.engine.settings import Settings
from graphmill.engine.verify.comparison import Comparison, mismatch, tolerance_for
from graphmill.engine.verify.edges import EdgeCases
from graphmill.engine.verify.interface import check_declared
from graphmill.engine.verify.network import Network
from graphmill.engine.verify.noise import Diagnosis, classify
from graphmill.engine.verify.reference import Sample, subset
from graphmill.engine.verify.tolerance import Distance, loses_numbers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_EDGE_LIMIT_S = 10.0
_EDGE_TOLERANCE = 1e-3
"""For the edge cases of a large model, whose faults are large and whose noise is slow to
measure."""
_MAX_REPACKED_BYTES = 4 << 20
_SESSIONS_TO_TRUST = 24
_QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}
Run = Callable[..., Mapping[str, Any]]


class SavedModels(AbstractContextManager["SavedModels"]):
    """Runs saved models in a process of their own, which has one of them open at a time."""

    def __init__(self, source: Network, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._isolated = Isolated(self._run)
        self._sessions: dict[tuple[Path, Mode], InferenceSession] = {}
        self.output_shapes: dict[Path, dict[str, list[int]]] = {}
        """What the sessions at onnxruntime's default level have reported."""

    def __exit__(self, *_: object) -> None:
        self._isolated.close()
        self._sessions.clear()

    def open(self, path: Path, mode: Mode) -> Run:
        """Load a model, and return a function from its inputs to its outputs. Raises RunError."""
        shapes = self._isolated(path, mode, None)
        if mode == "optimized":
            self.output_shapes[path] = shapes
        return partial(self._isolated, path, mode)

    def always_runs(self, path: Path, feeds: Feeds) -> bool:
        """Whether each of many sessions at onnxruntime's default level accepts these inputs."""
        try:
            for _ in range(_SESSIONS_TO_TRUST):
                self._isolated(path, "optimized", feeds, None, True)
        except RunError:
            return False
        return True

    def _run(
        self,
        path: Path,
        mode: Mode,
        feeds: Feeds | None,
        limit_s: float | None = None,
        reopens: bool = False,
    ) -> dict[str, Any]:
        if reopens or (path, mode) not in self._sessions:
            self._sessions.clear()
            options = self._settings.threads, self._settings.verify.libraries
            repacks = self._source.weight_bytes <= _MAX_REPACKED_BYTES  # it copies every weight
            with runtime_errors():
                self._sessions[path, mode] = open_session(path, *options, mode, repacks=repacks)
        session = self._sessions[path, mode]
        if feeds is None:
            return output_shapes(session)
        outputs = run_session(session, feeds, self._source.has_loops, limit_s)
        return dict(zip((output.name for output in session.get_outputs()), outputs, strict=True))


def check_loads(source: Path, result: Path, models: SavedModels) -> None:
    """Raise Mismatch if onnxruntime loads the source's file but not the result's."""
    for mode in ("optimized", "literal"):
        try:
            models.open(source, mode)
        except RunError:
            continue
        _open_result(result, mode, models)
        return


@dataclass(frozen=True)
class _Case:
    """Inputs that the source's file accepts, and its outputs."""

    feeds: Feeds
    outputs: Mapping[str, Any]
    sample: Sample | None = None
    edge: str | None = None


@dataclass
class FileComparison:
    """Compares the two files. Its checks raise Mismatch, and leave any caveats in `notes`."""

    source: Path
    result: Path
    comparison: Comparison
    edges: EdgeCases
    models: SavedModels
    notes: list[str] = field(default_factory=list)
    _is_noisy: bool = False
    _latest: _Case | None = None

    def check(self) -> None:
        """Compare the files with onnxruntime's default optimizations.

        They are also compared without those if the model is small, or if the source does not run
        with them.
        """
        try:
            is_compared = self._check_at(
                "optimized", with_edges=True, is_quick=self._can_reuse_outputs
            )
        except Mismatch:
            if not self._can_reuse_outputs or not self._latest or self._latest.edge:
                raise
            is_compared = self._check_at("optimized", with_edges=True)
        if self.edges.is_small or not is_compared:
            is_compared |= self._check_at("literal", with_edges=not is_compared)
        # Without the file, or without its random operators' seeds, the graph is run in windows.
        if not is_compared or self._network.is_random or self.comparison.program.network.is_random:
            for sample in self.comparison.reference.samples:
                self._check_unsaved(sample)

    @property
    def _network(self) -> Network:
        return self.comparison.reference.program.network

    @property
    def _can_reuse_outputs(self) -> bool:
        """Whether the source's outputs can be taken from earlier runs, to save running its file.

        This is only worth it for a large model. It is wrong for one with quantizers or 16-bit
        floats: onnxruntime merges quantizers and drops casts to 16 bits, both of which change
        values.
        """
        network = self._network
        is_half = any(
            t.dtype.bitwidth == 16
            for t in network.constants.values()
            if t.dtype.is_floating_point()
        )
        return not (self.edges.is_small or is_half or _QUANTIZERS & network.operators)

    def _check_at(self, mode: Mode, with_edges: bool, is_quick: bool = False) -> bool:
        """Compare the files at one level, and return whether the source ran there at all.

        A quick check reuses the outputs that the source has already given on the ordinary samples.
        """
        try:
            run = self.models.open(self.source, mode)
        except RunError:
            return False
        cases = list(self._ordinary_cases(None if is_quick else run))
        cases += self._edge_cases(run) if with_edges else ()
        run = _open_result(self.result, mode, self.models)
        for case in cases:
            self._check_case(case, run, mode)
        return any(case.sample for case in cases)

    def _ordinary_cases(self, run: Run | None) -> Iterator[_Case]:
        for sample in self.comparison.reference.samples:
            try:
                outputs = (
                    run(dict(sample.feeds)) if run else subset(sample.values, self._network.outputs)
                )
                yield _Case(sample.feeds, outputs, sample, sample.edge)
            except RunError:  # stale declared shapes can stop a file whose nodes all run
                continue

    def _edge_cases(self, run: Run) -> Iterator[_Case]:
        for family in self.edges.families():
            accepted = 0
            for edge in family.edges:
                if accepted == family.enough:
                    break
                try:
                    case = _Case(feeds := edge.make(), run(feeds, _EDGE_LIMIT_S), edge=edge.label)
                except (RunError, MemoryError):
                    continue
                accepted += 1
                yield case

    def _check_case(self, case: _Case, run: Run, mode: Mode) -> None:
        self._latest, self.comparison.reference.latest = case, case.sample
        try:
            got = run(dict(case.feeds))
        except RunError as error:
            if mode == "optimized" and (not self._as_written(case) or self._was_lucky(case, error)):
                return
            first = next(iter(case.outputs))
            raise mismatch("the result", first, f"does not run: {error}", case.edge) from None
        result = self.comparison.program.network
        check_declared(self._network, result, got)
        if self._network.is_random or result.is_random:  # the files draw different numbers
            if not case.sample and self.edges.is_small:
                self._compare_segments(case)
            return
        distances = self._distances(case.outputs, got, case.sample)
        if case.edge and any(map(_has_nan, case.feeds.values())):
            # Kernels disagree on how a NaN compares. What counts is whether it spreads further.
            distances = {
                n: d for n, d in distances.items() if loses_numbers(case.outputs[n], got[n])
            }
        if distances and not (mode == "optimized" and self._is_as_written(case, got)):
            self._judge(case, got, distances)

    def _was_lucky(self, case: _Case, error: RunError) -> bool:
        """Whether the source's session accepted the case only by chance.

        onnxruntime lets values share memory if their dimensions have the same names, and fails if
        the sizes then differ. Which values share it can change from one session to the next.
        """
        is_reuse = "re-use buffer" in str(error)
        return is_reuse and not self.models.always_runs(self.source, dict(case.feeds))

    def _as_written(self, case: _Case) -> Sample | None:
        """The source's values on a case, without onnxruntime's optimizations.

        None for invalid inputs, whose failing Reshape onnxruntime happens to optimize away.
        """
        try:
            return case.sample or self.comparison.reference.run(case.feeds, edge=case.edge)
        except RunError:
            return None

    def _check_unsaved(self, sample: Sample) -> None:
        program = self.comparison.program
        try:
            got = dict(program.run(sample.feeds, program.network.outputs))
        except RunError as error:
            first = next(iter(program.network.outputs))
            raise mismatch("the result", first, f"does not run: {error}", sample.edge) from None
        check_declared(self._network, program.network, got)
        if distances := self._distances(sample.values, got, sample):
            self._judge(_Case(sample.feeds, sample.values, sample, sample.edge), got, distances)

    def _distances(self, want: Feeds, got: Feeds, sample: Sample | None) -> dict[str, Distance]:
        tolerance = tolerance_for(sample, self.comparison.tolerance)
        if not sample and not self.edges.is_small:
            tolerance = replace(tolerance, relative=max(tolerance.relative or 0, _EDGE_TOLERANCE))
        distances = {name: tolerance.distance(want[name], got[name]) for name in got}
        return {name: distance for name, distance in distances.items() if distance.text}

    def _is_as_written(self, case: _Case, got: Feeds) -> bool:
        """Whether the result matches the source as it runs without onnxruntime's optimizations.

        It is then the source that those optimizations break. That does not excuse a quantized
        model, whose users rely on the optimized kernels' answers.
        """
        if not self.edges.is_small or not _QUANTIZERS.isdisjoint(self._network.operators):
            return False
        written = self._as_written(case)
        return bool(written and not self._distances(written.values, got, case.sample))

    def _judge(self, case: _Case, got: Feeds, distances: Mapping[str, Distance]) -> None:
        """Raise Mismatch unless the source's noise explains why the outputs differ."""
        if not (sample := case.sample or self._compare_segments(case)):
            return
        if case.edge and self._is_noisy:  # known from the ordinary samples, and costly to measure
            return
        source, tolerance = self.comparison.reference.program, self.comparison.tolerance
        diagnoses = classify(
            source, sample, sample.feeds, distances, tolerance_for(sample, tolerance)
        )
        for name, diagnosis in diagnoses.items():
            is_lost = not case.edge and loses_numbers(case.outputs[name], got[name])
            if diagnosis is Diagnosis.FAULT or is_lost:
                raise mismatch(f"output {name!r}", name, distances[name].text, case.edge)
            if diagnosis is Diagnosis.TOO_SENSITIVE and not case.edge:
                self.notes.append(
                    f"compared by segments: the source's own {name!r} is too sensitive"
                )
        self._is_noisy |= not case.edge and not self.edges.is_small

    def _compare_segments(self, case: _Case) -> Sample | None:
        """Compare an edge case by segments too. Returns None if the source is undefined on it."""
        if not (sample := self._as_written(case)) or not self._is_defined(case, sample):
            return None
        try:
            self.comparison.check_sample(sample)
        except Mismatch:
            self.comparison.reference.samples.append(sample)  # so that blame can use it
            raise
        return sample

    def _is_defined(self, case: _Case, sample: Sample) -> bool:
        """Whether the source's outputs are defined. Empty tensors can leave memory unwritten."""
        if all(getattr(value, "size", 1) for value in case.feeds.values()):
            return True
        for step in (step for step in self._network.steps if step.operator == "Concat"):
            try:
                values = self.comparison.reference.values(sample, [*step.reads, *step.makes])
            except RunError:
                return False
            if sum(values[name].size for name in step.reads) != values[step.makes[0]].size:
                return False
        return not self._distances(sample.values, case.outputs, None)


def _open_result(path: Path, mode: Mode, models: SavedModels) -> Run:
    try:
        return models.open(path, mode)
    except RunError as error:
        raise Mismatch(path.name, f"onnxruntime does not load the result: {error}") from None


def _has_nan(value: Any) -> bool:
    return is_float(value) and bool(np.isnan(value).any())
