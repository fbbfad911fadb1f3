"""The equivalence gate: verify a candidate, and repair it by leaving out what makes it wrong."""

import shutil
from contextlib import ExitStack
from functools import partial

from graphmill.engine.errors import UnverifiedError, WrongResultError
from graphmill.engine.gates.blame import find_fault, judge, leave_out
from graphmill.engine.gates.candidate import Candidate
from graphmill.engine.gates.equivalence.check import Report, Verifier
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.registry import Registry
from graphmill.engine.settings import Settings

MAX_FAULTS = 5
"""Rules or passes that may be left out before the model itself fails."""


def write_verified(
    candidate: Candidate, ctx: Context, settings: Settings, registry: Registry
) -> None:
    """Write the model of `ctx` as `candidate`, making it again until it matches its parent."""
    folder, reproducers = candidate.path.parent, {}
    with ExitStack() as cleanup:
        verifier = Verifier(candidate.reference or candidate.parent, settings, cleanup)
        while (report := _write_and_check(candidate, ctx, verifier)).verdict == "failed":
            replayed = settings
            for rolled_back in (done.name for done in candidate.passes if done.error):
                replayed = leave_out(rolled_back, replayed, registry)
            fault = None
            if report.value not in ctx._runners and len(candidate.blamed) < MAX_FAULTS:
                fault = find_fault(candidate.load_parent, replayed, registry, verifier)
            if fault is None:
                raise WrongResultError(f"the result is wrong: {report.reason}")
            candidate.blamed.append(fault.blame)
            if settings.strict:
                raise WrongResultError(str(fault.blame))
            if fault.reproducer:
                fault.blame.reproducer = f"{candidate.path.stem}.fault-{len(candidate.blamed)}.zip"
                reproducers[folder / fault.blame.reproducer] = fault.reproducer
            settings = leave_out(fault.skip, settings, registry)
            ctx = candidate.run(settings, registry)
            shutil.rmtree(folder)
            folder.mkdir()
    if report.verdict == "unverified" and settings.verify.required:
        raise UnverifiedError(f"the result cannot be verified: {report.reason}")
    for path, data in reproducers.items():
        path.write_bytes(data)
    candidate.emitted[:0] = reproducers


def _write_and_check(candidate: Candidate, ctx: Context, verifier: Verifier) -> Report:
    def check() -> Report:
        candidate.write(ctx)
        stem = candidate.path.with_suffix("")
        runners = {label: partial(runner, stem) for label, runner in ctx._runners.items()}
        return verifier.check_file(candidate.path, runners)

    report = judge(check)
    candidate.verification, candidate.verification_reason = report.verdict, report.reason
    candidate.coverage = report.coverage
    return report
