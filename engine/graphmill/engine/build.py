"""One model's way from source to result: build candidates, judge them, and publish the best.

Each phase of the chain makes one candidate, as a file. The exact phase starts from the source, and
each later phase from the last candidate that the gates accepted, or else from the exact one.
"""

import hashlib
import pickle
import shutil
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphmill.engine.edited_source import freezing_advice, open_source
from graphmill.engine.errors import ConfigError, ModelError, UnverifiedError, WrongResultError
from graphmill.engine.files import atomic_write
from graphmill.engine.gates.candidate import Candidate
from graphmill.engine.gates.panel import judge_candidate
from graphmill.engine.gates.trial import Trial
from graphmill.engine.gates.verdict import explain_verdict
from graphmill.engine.model.load import load_model
from graphmill.engine.model.publish import publish, staging
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.chain import PassFailed, plan_chain
from graphmill.engine.passes.context import Retries
from graphmill.engine.passes.phases import Subchain, split_chain
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.result import Cause, Judgement, Result
from graphmill.engine.runtime.target import Target
from graphmill.engine.samples.dataset import Dataset
from graphmill.engine.settings import Settings, stage_names

MAX_TRIES = 6
"""Candidates that one phase may offer to the gates."""

_CONFIDENCE = ("failed", "unverified", "approximate", "verified")
_CAUSES = {
    WrongResultError: Cause.VERIFICATION,
    UnverifiedError: Cause.UNVERIFIED,
    PassFailed: Cause.PASS,
    ModelError: Cause.BAD_MODEL,
    MemoryError: Cause.MEMORY,
}


def optimize_file(
    source: Path,
    output: Path,
    settings: Settings,
    registry: Registry | None = None,
    shared: Path | None = None,
    *,
    requires_samples: bool = False,
) -> Result:
    """Optimize the model at `source` and publish it at `output`, unless it fails.

    Raises only ConfigError. A fault of the model is a result with the status `failed`.
    Calls that are given the same private folder as `shared`, one after another, run the exact phase
    only once for each source and settings. Without enough real samples a lossy phase is left out,
    or with `requires_samples` is a ConfigError.
    """
    source, output, registry = Path(source), Path(output), registry or load_plugins()
    plan_chain(settings, registry)
    target, start = Target.of(settings, registry).name, time.perf_counter()
    result = Result(source=str(source), status="done", goal=settings.goal, target=target)
    try:
        if output.is_dir():
            raise ConfigError(f"{output} is a folder; name the file to write")
        if output.exists() and source.exists() and output.samefile(source):
            raise ConfigError(f"{output} is the source itself; choose another output")
        with staging(output) as folder, open_source(source, settings, registry, folder) as opened:
            build = _Build(source, output, settings, registry, result, folder, shared)
            build.reference, build.samples = opened.reference, opened.samples
            build.run(requires_samples)
    except ConfigError:
        raise
    except Exception as error:
        known = isinstance(error, ModelError | OSError)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        result.status, result.error, result.cause = "failed", " ".join(text.split()), _cause(error)
    result.seconds = time.perf_counter() - start
    return result


def _cause(error: Exception) -> Cause:
    if isinstance(error, OSError):
        return Cause.of_os_error(error)
    return next((c for kind, c in _CAUSES.items() if isinstance(error, kind)), Cause.INTERNAL)


@dataclass
class _Build:
    """Fills in `result` as it goes, so that a failure keeps what was learnt before it."""

    source: Path
    output: Path
    settings: Settings
    registry: Registry
    result: Result
    folder: Path
    shared: Path | None
    samples: Dataset = field(init=False)
    reference: Path = field(init=False)
    """The source, with any interface edits that the user asked for."""

    def run(self, requires_samples: bool) -> None:
        first, *later = self._plan(requires_samples)
        exact = self._make_exact(first)
        lineage = [exact]  # the candidates that the result descends from
        source = self.reference
        trial = Trial(source, exact.path, source, exact.path, "exact", self.settings, self.registry)
        subchains = {subchain.phase: subchain for subchain in later}
        if "lossy" in subchains:
            lineage += self._improve(exact, subchains["lossy"], replace(trial, baseline=exact.path))
        # Timing two float models takes the most memory of all, so it waits until it is needed.
        is_lossy = len(lineage) > 1
        is_accepted = is_lossy or self._accepts(trial)
        if "lower" in subchains:
            baseline = lineage[-1].path if is_accepted else source
            trial = replace(trial, baseline=baseline, has_lossy_parent=is_lossy)
            lineage += self._improve(lineage[-1], subchains["lower"], trial)
            is_accepted |= lineage[-1] is not exact
        if not is_accepted:  # only the edits that the user asked for are left
            no_passes = first.settings.model_copy(update={"chain": ()})
            lineage = [self._make(self.source, replace(first, settings=no_passes))]
        is_changed = is_accepted and not lineage[-1].is_passed_through
        self.result.published = lineage[-1].phase if is_changed else "source"
        for subchain in (subchain for subchain in later if subchain.phase == "plan"):
            lineage.append(self._make(lineage[-1].path, subchain))
        self._publish(lineage)

    def _plan(self, requires_samples: bool) -> list[Subchain]:
        """Write the reference, and return the phases to run, given the samples that there are."""
        subchains, dataset = split_chain(self.settings, self.registry), self.samples
        if all(subchain.phase != "lossy" for subchain in subchains):
            return subchains
        if dataset.shortage and requires_samples:
            raise ConfigError(f"{self.source}: {dataset.shortage}")
        if dataset.shortage:
            self.result.needs_samples = dataset.shortage
            return [subchain for subchain in subchains if subchain.phase != "lossy"]
        return subchains

    def _make_exact(self, subchain: Subchain) -> Candidate:
        if self.shared is None:
            return self._make(self.source, subchain)
        # The later phases' options do not change this one.
        names = {name for stage in subchain.settings.chain for name in stage_names(stage)}
        options = {name: v for name, v in subchain.settings.options.items() if name in names}
        settings = subchain.settings.model_copy(update={"options": options, "gates": ()})
        key = hashlib.sha256(repr((self.source, settings)).encode()).hexdigest()
        if (note := self.shared / f"{key}.pickle").exists():
            candidate: Candidate = pickle.loads(note.read_bytes())
            # Emitted files are named after their model, and may name it inside.
            if candidate.path.name == self.output.name or not candidate.emitted:
                self._record(candidate)
                return candidate
        candidate = self._make(self.source, subchain, self.shared)
        with atomic_write(note) as draft:
            draft.write_bytes(pickle.dumps(candidate))
        return candidate

    def _improve(self, parent: Candidate, subchain: Subchain, trial: Trial) -> list[Candidate]:
        """The first candidate of this phase that the gates accept, if there is one."""
        retries, passes_before = Retries(), len(self.result.passes)
        for _ in range(MAX_TRIES):
            del self.result.passes[passes_before:]  # only the last try is reported
            retries.is_offered = False
            try:
                candidate = self._make(parent.path, subchain, retries=retries)
            except (WrongResultError, UnverifiedError) as error:
                if self.settings.strict:
                    raise
                refusal = Judgement(
                    passed=False, reason=str(error), gate="equivalence", phase=subchain.phase
                )
                self.result.gates.append(refusal)
                break  # the parent is still good
            if not candidate.is_edited:
                break
            if self._accepts(replace(trial, candidate=candidate.path, phase=subchain.phase)):
                return [candidate]
            shutil.rmtree(candidate.path.parent)
            if not retries.is_offered:
                break
            retries.refusals.append(self.result.gates[-1])
        return []

    def _make(
        self,
        parent: Path,
        subchain: Subchain,
        folder: Path | None = None,
        retries: Retries | None = None,
    ) -> Candidate:
        """Run one phase on `parent` and save the model. All but lossy ones are verified."""
        path = Path(tempfile.mkdtemp(dir=folder or self.folder), self.output.name)
        candidate = Candidate(subchain.phase, parent, path)
        if parent == self.source:
            candidate.reference = self.reference
        settings, registry = subchain.settings, subchain.registry
        try:
            ctx = candidate.run(settings, registry, retries)
            if any(file.path.resolve() == self.output.resolve() for file in candidate.parent_files):
                raise ConfigError(
                    f"{self.output} holds the source's weights; choose another output"
                )
            if subchain.phase in ("lossy", "lower") and not candidate.is_edited:
                return candidate
            if subchain.phase == "lossy":
                candidate.write(ctx)
                candidate.verification = "approximate"
            elif settings.verify.enabled:
                from graphmill.engine.verify.repair import write_verified

                write_verified(candidate, ctx, settings, registry)
            else:
                candidate.write(ctx)
                candidate.verification_reason = "verification was turned off"
            if parent == self.source and (advice := freezing_advice(parent, ctx)):
                candidate.passes[0].warnings.append(advice)
        finally:
            self._record(candidate)
        return candidate

    def _accepts(self, trial: Trial) -> bool:
        judgements = judge_candidate(trial)
        self.result.gates += judgements
        return all(judgement.passed for judgement in judgements)

    def _record(self, candidate: Candidate) -> None:
        result = self.result
        result.passes += [report.model_copy() for report in candidate.passes]
        result.blamed += candidate.blamed
        result.left_out += candidate.left_out
        if (
            candidate.parent == self.source
            and (operators := candidate.parent_operators) is not None
        ):
            result.operators_before, result.nodes_before = dict(operators), operators.total()
            result.bytes_before = sum(file.size for file in candidate.parent_files)
            result.coverage = candidate.coverage
        result.verification = candidate.verification
        result.verification_reason = candidate.verification_reason

    def _publish(self, lineage: list[Candidate]) -> None:
        """Move the last candidate into place, with the files that its ancestors have emitted."""
        result, chosen = self.result, lineage[-1]
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        files, is_renamed = {}, chosen.path.name != self.output.name  # shared by another variant
        for candidate in lineage:
            is_own = candidate.path.is_relative_to(self.folder)
            model = chosen.model_files if candidate is chosen and not is_renamed else []
            for file in candidate.emitted + model:
                files[file] = folder / file.relative_to(candidate.path.parent)
                files[file].parent.mkdir(parents=True, exist_ok=True)
                (shutil.move if is_own else shutil.copy)(file, files[file])
        ordered = list(dict.fromkeys(files.values()))
        if is_renamed:
            ordered += write_model(load_model(chosen.path), folder / self.output.name)
        published = publish(ordered, folder, self.output, lineage[0].parent_files)
        result.output = str(self.output)
        result.files = [file.relative_to(self.output.parent).as_posix() for file in published]
        result.operators_after, result.nodes_after = (
            dict(chosen.operators),
            chosen.operators.total(),
        )
        result.bytes_after = chosen.size_bytes
        weakest = min(lineage, key=lambda made: _CONFIDENCE.index(made.verification))
        result.verification = weakest.verification
        result.verification_reason = weakest.verification_reason
        kept = {report.name for made in lineage for report in made.passes}
        for report in result.passes:
            report.is_discarded = report.name not in kept
        result.verification_reason = explain_verdict(result)
