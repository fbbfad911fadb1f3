"""Build a pipeline's files one after another, within one accuracy budget.

Each lossy candidate is put among the files that are built already, and the whole is judged from
the request to the last token. So a later file gets whatever the earlier ones have left.
"""

import hashlib
import tempfile
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from graphmill.engine.build.cost import timing_of
from graphmill.engine.build.outcome import cpu_seconds, optimize_file
from graphmill.engine.build.source import open_source
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.gates.accuracy.answers import Answers
from graphmill.engine.gates.accuracy.gate import BUDGET_S, judgement_of
from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import load_model
from graphmill.engine.passes.registry import Gate, Registry
from graphmill.engine.pipeline.derive import NoPipeline, derive_samples
from graphmill.engine.pipeline.parts import DECODER, ENCODER, routes_of
from graphmill.engine.pipeline.route import Route
from graphmill.engine.progress import progress_of, report_progress
from graphmill.engine.result import Cause, Judgement, PipelineResult, Result, RouteResult, Timing
from graphmill.engine.runtime.sessions import Mode, runtime_message
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import speedup
from graphmill.engine.samples.rehearsal import Samples
from graphmill.engine.settings import INTERFACE_EDITS, Options, Settings

_SHARES = {ENCODER: 0.4, DECODER: 0.6}
"""How much of the budget may be spent once this file is built, unless it ends its route."""
_TIMING_S = 6.0


@dataclass(frozen=True)
class Part:
    """One file of a pipeline. The encoder's settings give the samples."""

    source: Path
    output: Path
    settings: Settings


def optimize_pipeline(parts: Mapping[str, Part], registry: Registry) -> dict[str, Result]:
    """Optimize the files that `find_pipelines` has found, and return their results by part.

    If one fails or the whole is over the budget, all fail, and no output may be used. Files that
    cannot be run together are optimized each by itself. Raises only ConfigError.
    """
    start_s = cpu_seconds()
    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
        try:
            build = _PipelineBuild(parts, registry, Path(folder))
        except (NoPipeline, ModelError) as error:
            return {name: _alone(part, registry, str(error)) for name, part in parts.items()}
        except OSError as error:
            return _failures(parts, Cause.of_os_error(error), f"cannot derive the samples: {error}")
        results = {}
        for name in parts:
            results[name] = result = build.build(name)
            if result.status == "failed":
                why = f"{parts[name].source.name} of its pipeline failed: {result.error}"
                return {**_failures(parts, result.cause, why), name: result}
        routes = [build.report(route, results) for route in routes_of(parts)]
    if refused := [route for route in routes if not route.accuracy.passed]:
        why = f"the pipeline as a whole is refused: {refused[0].accuracy.reason}"
        return _failures(parts, Cause.VERIFICATION, why)
    others_s = sum(result.cpu_seconds for name, result in results.items() if name != ENCODER)
    results[ENCODER].cpu_seconds = cpu_seconds() - start_s - others_s
    digest = hashlib.sha256()
    for name, part in parts.items():
        for file in results[name].files:
            with (part.output.parent / file).open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    whole = PipelineResult(id=digest.hexdigest()[:32], routes=routes)
    return {name: result.model_copy(update={"pipeline": whole}) for name, result in results.items()}


def judge_pipeline(parts: Mapping[str, Part], registry: Registry) -> Judgement:
    """Judge outputs that were built earlier, and give the worst route's verdict.

    Raises NoPipeline or ModelError if the sources cannot be run together on these samples.
    """
    outputs = {name: part.output for name, part in parts.items()}
    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
        build = _PipelineBuild(parts, registry, Path(folder), outputs)
        return min(map(build.verdict, routes_of(parts)), key=lambda verdict: verdict.passed)


def _alone(part: Part, registry: Registry, why: str) -> Result:
    result = optimize_file(part.source, part.output, part.settings, registry)
    note = f"the files of its pipeline were not judged together, because {why}"
    if result.needs_samples:
        result.needs_samples += f"; {note}"
    elif result.status == "done":
        result.verification_reason = "; ".join(filter(None, [result.verification_reason, note]))
    return result


def _failures(parts: Mapping[str, Part], cause: str | None, error: str) -> dict[str, Result]:
    return {
        name: Result(source=str(part.source), status="failed", cause=cause, error=error)
        for name, part in parts.items()
    }


@dataclass
class _PipelineBuild:
    _parts: Mapping[str, Part]
    _registry: Registry
    _folder: Path
    _built: dict[str, Path] = field(default_factory=dict)
    _held_out: Samples = field(init=False)
    _answers: dict[tuple[str, ...], Answers] = field(default_factory=dict)
    """The source's, by route."""

    def __post_init__(self) -> None:
        """Derive the samples. Raises NoPipeline."""
        parts, encoder = self._parts, self._parts[ENCODER]
        if any(getattr(part.settings, edit) for part in parts.values() for edit in INTERFACE_EDITS):
            raise NoPipeline("their inputs or outputs are edited")
        self._settings, self._target = encoder.settings, Target.of(encoder.settings, self._registry)
        self._budget = min(p.settings.max_loss for p in parts.values() if p.settings.max_loss)
        self._sources = {name: part.source for name, part in parts.items()}
        inputs = {name: list(load_model(path).graph.inputs) for name, path in self._sources.items()}
        route = routes_of(parts)[0]
        with open_source(encoder.source, encoder.settings, self._registry) as opened:
            if not opened.samples.count:
                raise NoPipeline("no sample fits the encoder")
            try:
                source = self._open(route, {})
            except Exception as error:  # runtimes' errors share no narrower base
                raise NoPipeline(f"one does not load: {runtime_message(error)}") from None
            self._held_out = derive_samples(
                opened.samples._distinct, source, inputs, encoder.source.parent, self._folder
            )

    def build(self, name: str) -> Result:
        part = self._parts[name]
        route = next(route for route in routes_of(self._parts) if name in route)
        limit = self._budget * (1 if name == route[-1] else _SHARES[name])
        verify = part.settings.verify.model_copy(update={"inputs": (str(self._folder / name),)})
        changes = {"verify": verify, "metric": ()}  # labels belong to the final output
        if name != ENCODER:  # whose own measure is only a proxy for the loss in the answers
            changes["max_loss"] = min(limit, part.settings.max_loss)
        settings = part.settings.model_copy(update=changes)

        def judge(trial: Trial, _: Options) -> Judgement:
            if trial.phase != "lossy" and not trial.has_lossy_parent:
                return Judgement(passed=True)
            found = self._judge(route, {**self._built, name: trial.candidate}, limit)
            # The pass tightens its choice by how far `loss` is over the file's own budget.
            loss = min(found.evidence["loss"] / limit * settings.max_loss, 1.0)
            return Judgement(passed=found.passed, reason=found.reason, evidence={"loss": loss})

        gate = Gate("pipeline", "graphmill", "", judge, Options, ("lossy", "lower"))
        with progress_of(f"building {part.source.name}"):
            result = optimize_file(part.source, part.output, settings, self._registry, gates=[gate])
        self._built[name] = part.output
        return result

    def verdict(self, route: tuple[str, ...]) -> Judgement:
        """Judge the files of one route as they are published."""
        try:
            found = self._judge(route, self._built, self._budget)
        except (ConfigError, MemoryError):
            raise
        except Exception as error:  # runtimes' errors share no narrower base
            found = Judgement(passed=False, reason=f"it fails: {runtime_message(error)}")
        return found.model_copy(update={"gate": "pipeline", "phase": "lossy"})

    def report(self, route: tuple[str, ...], results: Mapping[str, Result]) -> RouteResult:
        report_progress("judging and timing the whole pipeline")
        accuracy = self.verdict(route)
        return RouteResult(
            files=[self._parts[name].output.name for name in route],
            bytes_before=sum(results[name].bytes_before or 0 for name in route),
            bytes_after=sum(results[name].bytes_after or 0 for name in route),
            accuracy=accuracy,
            timing=self._time(route) if accuracy.passed and self._settings.is_measured else None,
        )

    def _open(
        self, route: tuple[str, ...], files: Mapping[str, Path], mode: Mode = "optimized"
    ) -> Route:
        """A route with these files, and the source's in place of those that are not given."""
        return Route({n: self._target.load(files.get(n, self._sources[n]), mode) for n in route})

    def _judge(self, route: tuple[str, ...], files: Mapping[str, Path], limit: float) -> Judgement:
        if route not in self._answers:
            decoder, source = load_model(self._sources[route[-1]]), self._open(route, {})
            self._answers[route] = Answers(
                decoder, source, self._held_out, BUDGET_S, self._settings
            )
            del source  # so that one pipeline at a time is in memory
        answers = self._answers[route]
        return judgement_of(answers.examine(self._open(route, files), limit), len(answers), limit)

    def _time(self, route: tuple[str, ...]) -> Timing:
        """One whole request, whose answer is of the median length."""
        scripts = sorted(self._held_out.scripts, key=lambda script: len(script.later))

        def serve(run: Route) -> None:
            deque(scripts[len(scripts) // 2].play(run), maxlen=0)

        sides = (self._open(route, files, "serving") for files in ({}, self._built))
        times = self._target.time_rounds([partial(serve, run) for run in sides], budget_s=_TIMING_S)
        return timing_of("request", speedup(*times))
