"""One model's whole way: load, chain, save, verify, publish."""

import errno
import shutil
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.model.graphs import count_operators
from graphmill.engine.model.load import load_model, source_files
from graphmill.engine.model.save import publish, staging, write_model
from graphmill.engine.passes.chain import Outcome, PassFailed, plan_chain, run_chain
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.result import Result
from graphmill.engine.settings import Settings

if TYPE_CHECKING:
    from graphmill.engine.gates.equivalence.check import Report, Verifier

MAX_FAULTS = 5
"""Rules or passes that may be left out before the model itself fails."""


class _Wrong(ModelError):
    """The result differs from its source."""


class _Unverified(ModelError):
    """The result could not be verified, and the settings require it."""


_CAUSES = {
    _Wrong: "verification",
    _Unverified: "unverified",
    PassFailed: "pass",
    ModelError: "bad_model",
    MemoryError: "memory",
    OSError: "io",
}


def optimize_file(
    source: Path, output: Path, settings: Settings, registry: Registry | None = None
) -> Result:
    """Optimize the model at `source` and publish it at `output`, unless it fails.

    Raises only ConfigError. A fault of the model is a result with the status `failed`.
    """
    source, output, registry = Path(source), Path(output), registry or load_plugins()
    plan_chain(settings, registry)
    result, start = Result(source=str(source), status="done"), time.perf_counter()
    try:
        if output.is_dir():
            raise ConfigError(f"{output} is a folder; name the file to write")
        if output.exists() and source.exists() and output.samefile(source):
            raise ConfigError(f"{output} is the source itself; choose another output")
        _Attempt(source, output, settings, registry, result).run()
    except ConfigError:
        raise
    except Exception as error:
        known = isinstance(error, ModelError | OSError)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        result.status, result.error, result.cause = "failed", " ".join(text.split()), _cause(error)
    result.seconds = time.perf_counter() - start
    return result


def _cause(error: Exception) -> str:
    codes = {errno.ENOSPC: "disk_full", errno.EDQUOT: "disk_full", errno.ENOMEM: "memory"}
    if isinstance(error, OSError) and error.errno in codes:
        return codes[error.errno]
    return next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "internal")


class _Attempt:
    """Fills in `result` as it goes, so that a failure keeps what was learnt before it."""

    def __init__(
        self, source: Path, output: Path, settings: Settings, registry: Registry, result: Result
    ) -> None:
        self._source, self._output = source, output
        self._settings, self._registry, self._result = settings, registry, result
        self._files: list[Path] = []

    def run(self) -> None:
        result, outcome = self._result, self._run_chain()
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(staging(self._output))
            if self._settings.verify.enabled:
                outcome = self._write_verified(outcome, folder, cleanup)
            else:
                result.verification_reason = "verification was turned off"
                self._write(outcome.context, folder)
            published = publish(self._files, folder, self._output, outcome.context.model)
        operators = count_operators(outcome.context.model)
        result.operators_after, result.nodes_after = dict(operators), operators.total()
        result.output = str(self._output)
        result.files = [file.relative_to(self._output.parent).as_posix() for file in published]

    def _load(self) -> ir.Model:
        model, result = load_model(self._source), self._result
        if any(file.path.resolve() == self._output.resolve() for file in source_files(model)):
            raise ConfigError(f"{self._output} holds the source's weights; choose another output")
        operators = count_operators(model)
        result.operators_before, result.nodes_before = dict(operators), operators.total()
        result.bytes_before = sum(file.size for file in source_files(model))
        return model

    def _run_chain(self) -> Outcome:
        outcome = run_chain(self._load, self._settings, self._registry)
        self._result.passes = outcome.reports
        return outcome

    def _write(self, ctx: Context, folder: Path) -> None:
        self._files = []
        for suffix, content in ctx._files.items():
            path = folder / f"{self._output.stem}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, ir.Model):
                self._files += write_model(content, path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
                self._files.append(path)
        files = write_model(ctx.model, folder / self._output.name)
        self._result.bytes_after = sum(file.stat().st_size for file in files)
        self._files += files

    def _write_verified(self, outcome: Outcome, folder: Path, cleanup: ExitStack) -> Outcome:
        """Write a result that is not wrong, leaving out the rules and passes that make it so."""
        from graphmill.engine.gates.blame import find_fault, judge, leave_out
        from graphmill.engine.gates.equivalence.check import Verifier

        result, reproducers = self._result, {}
        verifier = Verifier(self._source, self._settings, cleanup)
        while True:
            report = judge(partial(self._write_and_check, outcome.context, folder, verifier))
            result.verification, result.verification_reason = report.verdict, report.reason
            result.coverage = report.coverage
            if report.verdict != "failed":
                break
            settings = self._settings
            for rolled_back in (done.name for done in outcome.reports if done.error):
                settings = leave_out(rolled_back, settings, self._registry)
            beyond = report.value in outcome.context._runners or len(result.blamed) == MAX_FAULTS
            fault = None if beyond else find_fault(self._load, settings, self._registry, verifier)
            if fault is None:
                raise _Wrong(f"the result is wrong: {report.reason}")
            result.blamed.append(fault.blame)
            if settings.strict:
                raise _Wrong(str(fault.blame))
            if fault.reproducer:
                fault.blame.reproducer = f"{self._output.stem}.fault-{len(result.blamed)}.zip"
                reproducers[folder / fault.blame.reproducer] = fault.reproducer
            self._settings = leave_out(fault.skip, self._settings, self._registry)
            outcome = self._run_chain()
            shutil.rmtree(folder)
            folder.mkdir()
        if report.verdict == "unverified" and self._settings.verify.required:
            raise _Unverified(f"the result cannot be verified: {report.reason}")
        for path, data in reproducers.items():
            path.write_bytes(data)
        self._files[:0] = reproducers
        return outcome

    def _write_and_check(self, ctx: Context, folder: Path, verifier: "Verifier") -> "Report":
        self._write(ctx, folder)
        stem = folder / self._output.stem
        runners = {label: partial(runner, stem) for label, runner in ctx._runners.items()}
        return verifier.check_file(self._files[-1], runners)
