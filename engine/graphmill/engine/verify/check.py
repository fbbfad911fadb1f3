"""Deciding whether a result gives its source's answers.

The checks go from the cheapest to the broadest: the interface, the changed segments and weights,
the subgraphs, the saved file, and any other files that a pass has emitted.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphmill.engine.model.load import load_model, read_outline
from graphmill.engine.model.protos import Outline
from graphmill.engine.model.save import outline_model
from graphmill.engine.passes.context import Runner
from graphmill.engine.result import Verdict
from graphmill.engine.runtime.faults import Mismatch, RunError, Unverifiable
from graphmill.engine.runtime.sessions import check_library
from graphmill.engine.samples.dataset import Dataset, real_samples, samples_in_use
from graphmill.engine.settings import Settings
from graphmill.engine.verify.comparison import Comparison
from graphmill.engine.verify.edges import EdgeCases, limited_values
from graphmill.engine.verify.emitted import check_emitted
from graphmill.engine.verify.files import FileComparison, SavedModels, check_loads
from graphmill.engine.verify.interface import check_interface
from graphmill.engine.verify.network import Network
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.reference import InputSearch, Reference, Sample
from graphmill.engine.verify.subgraphs import check_subgraphs
from graphmill.engine.verify.tolerance import Tolerance


@dataclass(frozen=True)
class Report:
    """The outcome of verifying one result."""

    verdict: Verdict
    reason: str | None = None
    coverage: float | None = None
    """The share of the source's nodes that were run."""
    value: str | None = None
    """For a failure, the first value that differs."""
    is_local: bool = False
    """For `unverified`: the source ran, and only some of the changes could not be checked."""


class Verifier:
    """Checks any number of results against one source, whose samples it finds only once."""

    def __init__(self, source: Path, settings: Settings, cleanup: ExitStack) -> None:
        for library in settings.verify.libraries:
            check_library(library)
        self.source = Network(read_outline(source))
        program = Program(self.source, settings.threads, settings.verify.libraries)
        self.reference = Reference(program, cleanup)
        self._path, self._settings = source, settings
        self._tolerance = Tolerance(settings.verify.tolerance, settings.math != "safe")
        self._search: InputSearch | None = None
        self._coverage: float | None = None
        self.output_shapes: dict[Path, dict[str, list[int]]] = {}
        """What sessions reported for the source and the result, in the last check of a file."""

    def check_file(self, path: Path, runners: Mapping[str, Runner] | None = None) -> Report:
        """Check a saved result, and the emitted files that `runners` run, by their labels."""
        return self._report(partial(self._check_file, path, runners or {}))

    def check_graph(self, outline: Outline) -> Report:
        """Check a model in memory, which is quicker, but misses what only the file would show."""
        return self._report(lambda: self._conclude(self._compare_graphs(outline), []))

    def _report(self, check: Callable[[], Report]) -> Report:
        try:
            return check()
        except Mismatch as mismatch:
            return Report("failed", mismatch.reason, self._coverage, mismatch.value)
        except Unverifiable as error:
            is_local = bool(self.reference.samples)
            return Report("unverified", str(error), self._coverage or 0.0, is_local=is_local)

    def _check_file(self, path: Path, runners: Mapping[str, Runner]) -> Report:
        with SavedModels(self.source, self._settings) as models:
            self.output_shapes = models.output_shapes
            try:
                comparison = self._compare_graphs(read_outline(path))
            except Unverifiable:
                check_loads(self._path, path, models)
                raise
            files = FileComparison(self._path, path, comparison, self._edges(comparison), models)
            files.check()
        report = self._conclude(comparison, files.notes)
        for label, runner in runners.items():
            if (
                doubts := check_emitted(label, runner, comparison)
            ) and report.verdict == "verified":
                report = Report("unverified", doubts[0], report.coverage)
        return report

    def _compare_graphs(self, outline: Outline) -> Comparison:
        result = Network(outline, like=self.source)
        check_interface(self.source, result, self._settings.dims)
        ends = {name: name for name in (*result.inputs, *result.outputs)}
        comparison = Comparison(self.reference, result, ends, self._tolerance)
        if not self.reference.samples:
            self._find_samples(comparison)
        comparison.check(self.reference.samples, partial(self._edge_samples, comparison))
        coverage = check_subgraphs(self.reference, comparison)
        self._coverage = coverage.ran / coverage.total if coverage.total else 1.0
        comparison.unchecked += coverage.unchecked
        return comparison

    def _find_samples(self, comparison: Comparison) -> None:
        """Run the source, and keep the inner values that this comparison will ask for."""
        kept = set(comparison.segments.kept.values())
        changed = [step for step in self.source.steps if step not in kept]
        operands = [name for step in self.source.steps if step.bodies for name in step.reads]
        taps = [*comparison.taps, *limited_values(self.source, changed), *operands]
        self.reference.taps = [name for name in taps if name in self.source.maker]
        given = samples_in_use(self._settings)
        if not given and self._settings.verify.inputs:
            given = real_samples(load_model(self._path), self._settings)
        self._search = InputSearch(self.reference, self._settings, given)
        self._search.find_all()
        # Outputs behind a threshold stay constant until the inputs come near the graph's constants.
        for sample in self._edge_samples(comparison) if self.reference.why_uninformative() else ():
            self.reference.samples.append(sample)
            if not self.reference.why_uninformative():
                break
            self.reference.samples.pop()

    def _edges(self, comparison: Comparison) -> EdgeCases:
        assert self._search
        return EdgeCases(self._search, comparison, self._settings)

    def _edge_samples(self, comparison: Comparison) -> Iterator[Sample]:
        for edge in self._edges(comparison).values():
            with suppress(RunError):
                yield self.reference.run(edge.make(), edge=edge.label)

    def _conclude(self, comparison: Comparison, notes: list[str]) -> Report:
        """The verdict on a comparison that found no difference."""
        assert self._search
        notes, useless = [*self._search.notes, *notes], self.reference.why_uninformative()
        if useless and comparison.is_informative():
            notes, useless = [*notes, f"compared by segments: {useless}"], None
        if missing := sorted({step.operator for step in self.reference.program.stood_in}):
            text = f"onnxruntime cannot run {', '.join(missing)}"
            notes, useless = ([*notes, text], useless) if self._coverage else (notes, text)
        doubt = useless or next(iter(comparison.unchecked), None)
        reason = "; ".join(dict.fromkeys(filter(None, [doubt, *notes]))) or None
        verdict: Verdict = "unverified" if doubt else "verified"
        return Report(verdict, reason, self._coverage, is_local=bool(doubt and not useless))


def verify_files(source: Path, result: Path, settings: Settings | None = None) -> Report:
    """Whether the model at `result` gives the answers of that at `source`."""

    with ExitStack() as cleanup:
        return Verifier(Path(source), settings or Settings(), cleanup).check_file(Path(result))


def sample_inputs(
    model: ir.Model, settings: Settings, dims: Mapping[str, int] | None = None
) -> dict[str, Any] | None:
    """Inputs on which `model` runs with `dims` at these sizes: the user's, or else generated."""

    return generated_inputs(model, settings, real_samples(model, settings), dims)


def generated_inputs(
    model: ir.Model,
    settings: Settings,
    preferred: Dataset | None = None,
    dims: Mapping[str, int] | None = None,
) -> dict[str, Any] | None:
    """Made-up inputs on which `model` runs, unless it runs on one of the `preferred` samples."""

    program = Program(Network(outline_model(model)), settings.threads, settings.verify.libraries)
    with ExitStack() as cleanup:
        sample = InputSearch(Reference(program, cleanup), settings, preferred, dims).find_one()
        return dict(sample.feeds) if sample else None
