"""The equivalence gate: verify a candidate, and repair it by leaving out what does not verify.

A rule or pass that makes the model wrong is left out, and so is one whose change cannot be checked.
If nothing can be checked, the candidate is its parent, unchanged.
"""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from graphmill.engine.errors import UnverifiedError, WrongResultError
from graphmill.engine.gates.candidate import Candidate
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.registry import Registry
from graphmill.engine.settings import Settings
from graphmill.engine.verify.blame import Fault, find_fault, leave_out, report_of
from graphmill.engine.verify.check import Report, Verifier
from graphmill.engine.verify.inputs.sizes import tensor_type
from graphmill.engine.verify.network import Network

MAX_FAULTS = 5
"""How many wrong rules or passes may be left out, and how many that cannot be checked."""
_REMEDY = "give sample --inputs or the model's --custom-ops, or pass --accept-unverified"


def write_verified(
    candidate: Candidate, ctx: Context, settings: Settings, registry: Registry
) -> None:
    """Write the model of `ctx` as `candidate`, making it again until it matches its parent."""
    with ExitStack() as cleanup:
        verifier = Verifier(candidate.reference or candidate.parent, settings, cleanup)
        _Repair(candidate, ctx, settings, registry, verifier).run()


@dataclass
class _Repair:
    candidate: Candidate
    ctx: Context
    settings: Settings
    registry: Registry
    verifier: Verifier
    reproducers: dict[str, bytes] = field(default_factory=dict)

    def run(self) -> None:
        policy = self.settings.verify
        accepts_unverified = policy.accept_unverified and not policy.required
        while (report := self._write_and_check()).verdict != "verified":
            is_wrong = report.verdict == "failed"
            if accepts_unverified and not is_wrong:
                break
            if not (fault := (self._blame_wrong if is_wrong else self._blame_unchecked)(report)):
                self._pass_through(report)
                break
            self._make_again(leave_out(fault.skip, self.settings, self.registry))
        for name, data in self.reproducers.items():
            (path := self.candidate.path.with_name(name)).write_bytes(data)
            self.candidate.emitted.insert(0, path)

    def _write_and_check(self) -> Report:
        candidate = self.candidate

        def check() -> Report:
            candidate.write(self.ctx)
            stem = candidate.path.with_suffix("")
            runners = {label: partial(runner, stem) for label, runner in self.ctx._runners.items()}
            return self.verifier.check_file(candidate.path, runners)

        report = report_of(check)
        candidate.verification, candidate.verification_reason = report.verdict, report.reason
        candidate.coverage = report.coverage
        return report

    def _make_again(self, settings: Settings) -> None:
        self.settings = settings
        self.ctx = self.candidate.run(settings, self.registry)
        shutil.rmtree(self.candidate.path.parent)
        self.candidate.path.parent.mkdir()

    def _find_fault(self, report: Report) -> Fault | None:
        settings = self.settings
        for rolled_back in (done.name for done in self.candidate.passes if done.error):
            settings = leave_out(rolled_back, settings, self.registry)
        load = self.candidate.load_parent
        return find_fault(load, settings, self.registry, self.verifier, report)

    def _blame_wrong(self, report: Report) -> Fault:
        """Record the rule or pass that made the model wrong, or else fail the model."""
        blamed = self.candidate.blamed
        can_blame = report.value not in self.ctx._runners and len(blamed) < MAX_FAULTS
        if not can_blame or not (fault := self._find_fault(report)):
            raise WrongResultError(f"the result is wrong: {report.reason}")
        blamed.append(fault.blame)
        if self.settings.strict:
            raise WrongResultError(str(fault.blame))
        if fault.reproducer:
            fault.blame.reproducer = f"{self.candidate.path.stem}.fault-{len(blamed)}.zip"
            self.reproducers[fault.blame.reproducer] = fault.reproducer
        return fault

    def _blame_unchecked(self, report: Report) -> Fault | None:
        """Record the rule or pass whose change cannot be checked, if the model can do without."""
        if not report.is_local or len(self.candidate.left_out) == MAX_FAULTS:
            return None
        fault = self._find_fault(report)
        if not fault or self.registry.passes[fault.blame.pass_name].phase == "plan":
            return None
        self.candidate.left_out.append(fault.blame)
        return fault

    def _pass_through(self, report: Report) -> None:
        """Make the candidate a copy of its parent, unless that is not what the user asked for."""
        candidate, settings = self.candidate, self.settings
        if request := self._unmet_request():
            raise UnverifiedError(f"{request} cannot be verified: {report.reason}; {_REMEDY}")
        if settings.verify.required:
            raise UnverifiedError(f"the result cannot be verified: {report.reason}")
        for name in (done.name for done in candidate.passes):
            if self.registry.passes[name].edits:
                settings = leave_out(name, settings, self.registry)
        self._make_again(settings)  # so that analyses describe the model that goes out
        candidate.write(self.ctx)
        if len(candidate.model_files) == len(candidate.parent_files) == 1:
            shutil.copyfile(candidate.parent, candidate.path)
            candidate.size_bytes = candidate.path.stat().st_size
        candidate.is_passed_through = True

    def _unmet_request(self) -> str | None:
        """Name what the user asked for that the parent, unchanged, would not give."""
        settings, candidate, source = self.settings, self.candidate, self.verifier.source
        phases = {self.registry.passes[done.name].phase for done in candidate.passes}
        if "plan" in phases or self.ctx._runners:
            return "the plan"
        if candidate.reference not in (None, candidate.parent):
            return "the model with its new inputs or outputs"
        if settings.opset and settings.opset > source.opsets.get("", settings.opset):
            return f"the model at opset {settings.opset}"
        if fixed := [name for name in _dimension_names(source) if name in settings.dims]:
            return f"the model with {fixed[0]} fixed"
        return None


def _dimension_names(network: Network) -> list[str]:
    shapes = (tensor_type(declared).tensor_type.shape for declared in network.inputs.values())
    return [dim.dim_param for shape in shapes for dim in shape.dim]
