"""Make one phase's candidate: run its chain, save the model, and verify it unless it is lossy.

A rule or pass that makes the model wrong is left out, and so is one whose change cannot be checked.
If nothing can be checked, the candidate is its parent, unchanged.
"""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphmill.engine.build.candidate import Candidate, Contents
from graphmill.engine.build.source import freezing_advice
from graphmill.engine.errors import ModelError, UnverifiedError, WrongResultError
from graphmill.engine.gates.interface import (
    Reported,
    changed_shapes,
    keep_reported_shapes,
    reported_shapes,
)
from graphmill.engine.model.graphs import count_operators
from graphmill.engine.model.load import load_model, source_files
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.chain import Chain
from graphmill.engine.passes.context import Context, Retries
from graphmill.engine.passes.prepare import RESIZED
from graphmill.engine.runtime.releases import MICROSOFT, minimum_version, model_needs, version_text
from graphmill.engine.runtime.target import unmet_needs
from graphmill.engine.verify.blame import Fault, find_fault, report_of
from graphmill.engine.verify.check import Report, Verifier
from graphmill.engine.verify.inputs.sizes import tensor_type

MIN_VERSION_KEY = "graphmill.min_onnxruntime"
MAX_FAULTS = 5
"""How many wrong rules or passes may be left out, and how many that cannot be checked."""
_REMEDY = "give sample --inputs or the model's --custom-ops, or pass --accept-unverified"


def make_candidate(
    chain: Chain,
    parent: Path,
    reference: Path,
    path: Path,
    retries: Retries | None = None,
    parent_shapes: Reported | None = None,
) -> Candidate:
    """Run `chain` on `parent` and save the model at `path`. It is verified against `reference`."""
    maker = _Maker(chain, parent, reference, path, retries)
    maker.parent_shapes = parent_shapes
    try:
        maker.make()
    except ModelError as error:
        return replace(maker.made, error=error)
    return maker.made


class _Maker:
    ctx: Context
    verifier: Verifier
    parent_shapes: Reported | None

    def __init__(
        self, chain: Chain, parent: Path, reference: Path, path: Path, retries: Retries | None
    ) -> None:
        self.chain, self.parent, self.reference, self.retries = chain, parent, reference, retries
        self.settings = chain.settings
        self.made = Candidate(chain.phase, path)

    def make(self) -> None:
        self._run(self.chain)
        if self.chain.phase in ("lossy", "lower") and not self.made.is_edited:
            return
        if self.chain.phase == "lossy":
            self._write(verification="approximate")
            self._keep_output_shapes({})
        elif not self.settings.verify.enabled:
            self._write(verification_reason="verification was turned off")
        else:
            with ExitStack() as cleanup:
                self.verifier = Verifier(self.reference, self.settings, cleanup)
                self._write_verified()
        if self.chain.phase == "exact" and (advice := freezing_advice(self.parent, self.ctx)):
            self.made.passes[0].warnings.append(advice)

    def _learn(self, **fields: Any) -> None:
        self.made = replace(self.made, **fields)

    def _load_parent(self) -> ir.Model:
        model = load_model(self.parent)
        self._learn(before=Contents(source_files(model), count_operators(model)))
        return model

    def _run(self, chain: Chain) -> None:
        outcome = chain.run(self._load_parent, self.retries)
        self.chain, self.ctx = chain, outcome.context
        self._learn(passes=outcome.reports)

    def _write(self, **verdict: Any) -> None:
        """Save the model, and the files that passes have emitted, in place of any earlier try."""
        path, emitted = self.made.path, []
        self._note_needs()
        if self.made.model_files:
            shutil.rmtree(path.parent)
            path.parent.mkdir()
        for suffix, content in self.ctx._files.items():
            file = path.parent / f"{path.stem}{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, ir.Model):
                emitted += write_model(content, file)
            else:
                file.write_bytes(content.encode() if isinstance(content, str) else content)
                emitted.append(file)
        files, operators = write_model(self.ctx.model, path), count_operators(self.ctx.model)
        self._learn(model_files=files, emitted=emitted, operators=operators, **verdict)

    def _keep_output_shapes(self, known: Mapping[Path, Reported]) -> bool:
        """Edit the model and save it again, if a session reports other shapes than the parent's.

        `known` has what the sessions of verification reported, which spares opening new ones.
        """
        if not self.settings.verify.enabled:
            return False
        model, path = self.ctx.model, self.made.path
        ask = partial(reported_shapes, libraries=self.settings.verify.libraries)
        if self.parent_shapes is None:  # with other inputs, the outputs' sizes are meant to follow
            is_resized = RESIZED in model.meta or self.settings.cut_inputs
            self.parent_shapes = {} if is_resized else known.get(self.parent) or ask(self.parent)
        shapes = known.get(path) or ask(path)
        if is_edited := keep_reported_shapes(model, self.parent, self.parent_shapes, shapes):
            self._write()
            shapes = ask(path)
        changes = changed_shapes(self.parent_shapes, shapes).values()
        self._learn(output_shapes=shapes, shape_change=next(iter(changes), ""))
        return is_edited

    def _note_needs(self) -> None:
        """Work out which onnxruntime the model needs, and say so in its metadata."""
        model, target = self.ctx.model, self.ctx.target
        needs = model_needs(model, self.ctx.shapes)
        oldest = version_text(minimum_version(needs))
        # Whoever asks for a plan asks for the IR version that its annotations need.
        is_planned = not target.is_pinned and any(s.phase == "plan" for s in self.chain.passes)
        unsupported = [
            f"{name} needs onnxruntime {version_text(since)}, "
            f"and the target is {version_text(target.version)}"
            for name, since in unmet_needs(target, needs).items()
            if not (is_planned and name.startswith("IR version"))
        ]
        if self.settings.target and not target.allows(MICROSOFT):
            added = {name for name in needs if name.startswith(MICROSOFT)}
            if added and not any(name.startswith(MICROSOFT) for name in self.ctx._source_needs):
                unsupported.append(f"the target {target.name} has no {min(added)}")
        self._learn(min_onnxruntime=oldest, unsupported=unsupported)
        # The goal `exact` adds nothing to a model, and only keeps an earlier statement true.
        is_stated = self.settings.goal != "exact" or self.chain.phase == "lossy"
        if self.made.is_edited and (is_stated or MIN_VERSION_KEY in model.metadata_props):
            model.metadata_props[MIN_VERSION_KEY] = oldest

    def _write_verified(self) -> None:
        policy = self.settings.verify
        accepts_unverified = policy.accept_unverified and not policy.required
        while (report := self._write_and_check()).verdict != "verified":
            is_wrong = report.verdict == "failed"
            if accepts_unverified and not is_wrong:
                break
            if not (fault := (self._blame_wrong if is_wrong else self._blame_unchecked)(report)):
                self._pass_through(report)
                break
            self._run(self.chain.without(fault.skip))

    def _write_and_check(self) -> Report:
        def check() -> Report:
            self._write()
            stem = self.made.path.with_suffix("")
            runners = {label: partial(runner, stem) for label, runner in self.ctx._runners.items()}
            report = self.verifier.check_file(self.made.path, runners)
            if report.verdict != "failed" and self._keep_output_shapes(self.verifier.output_shapes):
                return self.verifier.check_file(self.made.path, runners)
            return report

        report = report_of(check)
        self._learn(verification=report.verdict, verification_reason=report.reason)
        self._learn(coverage=report.coverage)
        return report

    def _find_fault(self, report: Report) -> Fault | None:
        chain = self.chain.without(*(done.name for done in self.made.passes if done.error))
        return find_fault(self._load_parent, chain, self.verifier, report, self.retries)

    def _blame_wrong(self, report: Report) -> Fault:
        """Record the rule or pass that made the model wrong, or else fail the model."""
        can_blame = report.value not in self.ctx._runners and len(self.made.blamed) < MAX_FAULTS
        if not can_blame or not (fault := self._find_fault(report)):
            raise WrongResultError(f"the result is wrong: {report.reason}")
        self._learn(blamed=[*self.made.blamed, fault.blame])
        if self.settings.strict:
            raise WrongResultError(str(fault.blame))
        if fault.reproducer:
            self._learn(reproducers=[*self.made.reproducers, (fault.blame, fault.reproducer)])
        return fault

    def _blame_unchecked(self, report: Report) -> Fault | None:
        """Record the rule or pass whose change cannot be checked, if the model can do without."""
        if not report.is_local or len(self.made.left_out) == MAX_FAULTS:
            return None
        fault = self._find_fault(report)
        if not fault or self.chain.registry.passes[fault.blame.pass_name].phase == "plan":
            return None
        self._learn(left_out=[*self.made.left_out, fault.blame])
        return fault

    def _pass_through(self, report: Report) -> None:
        """Make the candidate a copy of its parent, unless that is not what the user asked for."""
        if request := self._unmet_request():
            raise UnverifiedError(f"{request} cannot be verified: {report.reason}; {_REMEDY}")
        if self.settings.verify.required:
            raise UnverifiedError(f"the result cannot be verified: {report.reason}")
        # Analyses run again, so that they describe the model that goes out.
        self._run(self.chain.without(*(step.name for step in self.chain.passes if step.edits)))
        self._write(is_passed_through=True)
        if self.made.before and len(self.made.model_files) == len(self.made.before.files) == 1:
            shutil.copyfile(self.parent, self.made.path)
        self._keep_output_shapes({})

    def _unmet_request(self) -> str | None:
        """Name what the user asked for that the parent, unchanged, would not give."""
        settings, source = self.settings, self.verifier.source
        if any(step.phase == "plan" for step in self.chain.passes) or self.ctx._runners:
            return "the plan"
        if self.chain.phase != "exact":
            return None
        if self.reference != self.parent:
            return "the model with its new inputs or outputs"
        if settings.opset and settings.opset > source.opsets.get("", settings.opset):
            return f"the model at opset {settings.opset}"
        shapes = (tensor_type(declared).tensor_type.shape for declared in source.inputs.values())
        names = (dim.dim_param for shape in shapes for dim in shape.dim)
        return next((f"the model with {n} fixed" for n in names if n in settings.dims), None)
