"""Deciding whether a result gives its source's answers.

Each changed segment is fed the source's own values and compared, which a sensitive model cannot
disturb. Then the saved file is run from end to end, which no segment can vouch for.
"""

import inspect
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from graphmill.engine.gates.equivalence.comparison import Comparison, Run, differences
from graphmill.engine.gates.equivalence.interface import check_declared, check_interface
from graphmill.engine.gates.equivalence.reference import Reference, Sample
from graphmill.engine.gates.equivalence.segments import find_segments
from graphmill.engine.model.load import read_outline
from graphmill.engine.model.protos import Outline
from graphmill.engine.result import Verdict
from graphmill.engine.runtime.faults import Mismatch, RunError, Unverifiable
from graphmill.engine.runtime.network import Network, seed_random
from graphmill.engine.runtime.program import Program
from graphmill.engine.runtime.sessions import check_library, open_session
from graphmill.engine.runtime.tolerance import Tolerance
from graphmill.engine.runtime.values import run_session, runtime_errors
from graphmill.engine.settings import Settings

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Runners = Mapping[str, Callable[..., Mapping[str, Any]]]
"""By label. Each takes feeds, and may take a function that opens files with our seeds."""


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    reason: str | None = None
    coverage: float | None = None
    """The share of the source's nodes that were run."""
    value: str | None = None
    """For a failure, the first value that differs."""


class Verifier:
    """Checks any number of results against one source, which it runs only once."""

    def __init__(self, source: Path, settings: Settings, cleanup: ExitStack) -> None:
        for library in settings.verify.libraries:
            check_library(library)
        self.source = Network(read_outline(source))
        self.reference: Reference | None = None
        self.witness: Sample | None = None
        """The sample that was compared last: after a failure, the one that shows it."""
        self._path, self._settings, self._cleanup = source, settings, cleanup
        self._tolerance = Tolerance(settings.verify.tolerance, settings.math != "safe")

    def check_file(self, path: Path, runners: Runners | None = None) -> Report:
        """Check a saved result, and whatever else `runners` can run."""
        return self._report(read_outline(path), path, runners or {})

    def recheck(self, outline: Outline) -> Report:
        """Quickly check a model in memory, by segments, on the sample that failed last."""
        return self._report(outline, None, {})

    def _report(self, outline: Outline, path: Path | None, runners: Runners) -> Report:
        try:
            return self._check(Network(outline, like=self.source), path, runners)
        except Mismatch as mismatch:
            return Report("failed", mismatch.reason, self._coverage(), mismatch.value)
        except Unverifiable as error:
            return Report("unverified", str(error), self._coverage() or 0.0)

    def _check(self, result: Network, path: Path | None, runners: Runners) -> Report:
        settings = self._settings
        check_interface(self.source, result, settings.dims)
        segments = find_segments(self.source, result, self._tolerance)
        taps = [*segments.feeds, *segments.changed]
        try:
            self.reference = self.reference or Reference(self.source, settings, taps, self._cleanup)
        except Unverifiable:
            if path:
                self._open(path)  # with no inputs, at least the file must load as the source does
            raise
        reference = self.reference
        program = Program(result, settings.threads, settings.verify.libraries, reference.program)
        comparison = Comparison(reference, program, segments, self._tolerance)
        samples = sorted(reference.samples, key=lambda sample: sample is not self.witness)
        samples = samples if path else samples[:1]
        for self.witness in samples:
            reference.fill(self.witness, taps)
            comparison.segments(self.witness)
            if comparison.renamed:
                comparison.outputs(self.witness, None)
        if segments.edited_weight and not comparison.renamed:
            raise segments.edited_weight
        if path is None:
            return Report("unverified", "only segments were compared")
        saved = self._open(path)
        for self.witness in samples:
            try:
                comparison.outputs(self.witness, saved)
            except Mismatch:
                if saved is None or self._file_is_faithful(self.witness):
                    raise
                comparison.outputs(self.witness, None)
            check_declared(self.source, result, self.witness.values)
        for label, run in runners.items():
            can_seed = len(inspect.signature(run).parameters) > 1
            if reference.program.stood_in or (result.is_random and not can_seed):
                comparison.doubts.append(f"{label} has random or unknown operators")
            else:
                opener = [partial(self._open_seeded, result)] * can_seed
                comparison.emitted(label, lambda feeds: run(feeds, *opener), samples)  # noqa: B023
        doubts = [*filter(None, [reference.doubt()]), *comparison.doubts]
        notes = [*reference.notes, *comparison.notes]
        if stood_in := sorted({step.operator for step in reference.program.stood_in}):
            missing = f"onnxruntime cannot run {', '.join(stood_in)}"
            (notes if self._coverage() else doubts).append(missing)
        reason = "; ".join(dict.fromkeys([*doubts[:1], *notes])) or None
        return Report("unverified" if doubts else "verified", reason, self._coverage())

    def _coverage(self) -> float | None:
        if self.reference is None:
            return None
        return 1 - len(self.reference.program.stood_in) / max(len(self.source.steps), 1)

    def _open(self, path: Path) -> Run | None:
        """The saved file as onnxruntime itself reads it, unless it refuses the source too."""
        try:
            return self._session(path)
        except RunError as error:
            try:
                self._session(self._path)
            except RunError:
                return None
            raise Mismatch(path.name, f"onnxruntime does not load the result: {error}") from None

    def _file_is_faithful(self, sample: Sample) -> bool:
        """Whether the source's file gives what its windows gave. Stale shapes can break it."""
        try:
            got = self._session(self._path)(sample.feeds)
        except RunError:
            return False
        return self.source.is_random or not differences(self._tolerance, sample, got)

    def _open_seeded(self, like: Network, path: Path) -> "InferenceSession":
        """A session for an emitted file, whose random operators draw as those of `like` do."""
        options = self._settings.threads, self._settings.verify.libraries
        model = onnx.load(path, load_external_data=False) if like.is_random else None
        if model is None or not seed_random(model, like.seeds):
            return open_session(path, *options)
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:  # beside its external data
            Path(file.name).write_bytes(model.SerializeToString())
            return open_session(Path(file.name), *options)

    def _session(self, path: Path) -> Run:
        with runtime_errors():
            session = open_session(path, self._settings.threads, self._settings.verify.libraries)
        names, loops = [output.name for output in session.get_outputs()], self.source.has_loops
        return lambda feeds: dict(zip(names, run_session(session, feeds, loops), strict=True))
