"""Build one model, put the chosen candidate in its place, and tell what became of it."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from graphmill.engine.build.cost import measure_cost
from graphmill.engine.build.loop import Build
from graphmill.engine.build.source import open_source
from graphmill.engine.errors import ConfigError, ModelError, UnverifiedError, WrongResultError
from graphmill.engine.files import atomic_write
from graphmill.engine.gates.verdict import explain_verdict
from graphmill.engine.model.load import load_model
from graphmill.engine.model.publish import publish, staging
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.chain import Chain, PassFailed, split_chain
from graphmill.engine.passes.registry import Gate, Registry, load_plugins
from graphmill.engine.progress import report_progress
from graphmill.engine.result import Cause, Result
from graphmill.engine.runtime.releases import OLDEST_KNOWN, parse_version
from graphmill.engine.runtime.target import Target
from graphmill.engine.samples.dataset import Dataset
from graphmill.engine.settings import Settings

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
    gates: Sequence[Gate] = (),
    receipt: Path | None = None,
    faults: Path | None = None,
) -> Result:
    """Optimize the model at `source` and publish it at `output`, unless it fails.

    Raises only ConfigError. A fault of the model is a result with the status `failed`.
    Calls that are given the same private folder as `shared`, one after another, run the exact phase
    only once for each source and settings. Without enough real samples a lossy phase is left out,
    or with `requires_samples` is a ConfigError. `gates` judge after the user's own.
    The reproducers of wrong rules go into the folder `faults`, or else into the user's own state.

    The cost is measured last. Before that the result is saved at any `receipt`, so that a caller
    loses only the figures if measuring crashes or passes a limit.
    """
    source, output, registry = Path(source), Path(output), registry or load_plugins()
    chains, start = split_chain(settings, registry), time.perf_counter()
    target, cpu_start = chains[0].target, cpu_seconds()
    result = Result(source=str(source), status="done", goal=settings.goal, target=target.name)
    try:
        if receipt:
            receipt.unlink(missing_ok=True)
        if output.is_dir():
            raise ConfigError(f"{output} is a folder; name the file to write")
        if output.exists() and source.exists() and output.samefile(source):
            raise ConfigError(f"{output} is the source itself; choose another output")
        with staging(output) as folder, open_source(source, settings, registry, folder) as opened:
            result.needs_samples = _shortage(chains, opened.samples)
            if any(chain.phase == "lossy" for chain in chains) and not result.needs_samples:
                result.rejected_samples = opened.samples.rejected
            if result.needs_samples and requires_samples:
                raise ConfigError(f"{source}: {result.needs_samples}")
            build = Build(opened, output.name, folder, shared, gates)
            try:
                build.run([c for c in chains if c.phase != "lossy" or not result.needs_samples])
            finally:
                _record(build, result)
            _publish(build, output, result)
            _keep_reproducers(build, faults)
            _explain(build, target, result)
            result.seconds = time.perf_counter() - start
            if settings.is_measured:
                if receipt:
                    with atomic_write(receipt) as draft:
                        draft.write_bytes(result.model_dump_json().encode())
                report_progress("measuring the result")
                result.cost = measure_cost(opened, output, target, registry, result)
    except ConfigError:
        raise
    except Exception as error:
        known = isinstance(error, ModelError | OSError)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        result.status, result.error, result.cause = "failed", " ".join(text.split()), _cause(error)
    result.seconds, result.cpu_seconds = time.perf_counter() - start, cpu_seconds() - cpu_start
    return result


def cpu_seconds() -> float:
    """The CPU time of this process and of its children that have ended."""
    return sum(os.times()[:4])


def _shortage(chains: Sequence[Chain], samples: Dataset) -> str | None:
    return samples.shortage if any(chain.phase == "lossy" for chain in chains) else None


def _cause(error: Exception) -> Cause:
    if isinstance(error, OSError):
        return Cause.of_os_error(error)
    return next((c for kind, c in _CAUSES.items() if isinstance(error, kind)), Cause.INTERNAL)


def _record(build: Build, result: Result) -> None:
    """Note what the build made and heard, which explains a failure too."""
    result.gates = build.judgements
    for candidate in (*build.made, *build.dropped):
        result.blamed += [blame for blame in candidate.blamed if blame not in result.blamed]
        result.left_out += [blame for blame in candidate.left_out if blame not in result.left_out]
    for candidate in build.made:
        result.passes += [report.model_copy() for report in candidate.passes]
        result.verification = candidate.verification
        result.verification_reason = candidate.verification_reason
        if candidate.phase == "exact" and (before := candidate.before):
            result.operators_before = dict(before.operators)
            result.nodes_before = before.operators.total()
            result.bytes_before = sum(file.size for file in before.files)
            result.coverage = candidate.coverage


def _keep_reproducers(build: Build, folder: Path | None) -> None:
    """A reproducer can hold a request, so only its owner may read it."""
    candidates = *build.made, *build.dropped
    for blame, content in (pair for candidate in candidates for pair in candidate.reproducers):
        name = f"{Path(build.name).stem}.fault-{hashlib.sha256(content).hexdigest()[:12]}.zip"
        with suppress(OSError, RuntimeError):  # without a home, the blame names no reproducer
            state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
            with atomic_write(path := (folder or state / "graphmill/faults") / name) as draft:
                draft.chmod(0o600)
                draft.write_bytes(content)
            blame.reproducer = str(path)


def _publish(build: Build, output: Path, result: Result) -> None:
    """Move the last candidate into place, with the files that its ancestors have emitted."""
    lineage, chosen = build.lineage, build.lineage[-1]
    assert lineage[0].before and chosen.operators is not None
    if any(file.path.resolve() == output.resolve() for file in lineage[0].before.files):
        raise ConfigError(f"{output} holds the source's weights; choose another output")
    size_bytes = sum(file.stat().st_size for file in chosen.model_files)
    folder = Path(tempfile.mkdtemp(dir=build.folder))
    files, is_renamed = {}, chosen.path.name != output.name  # shared by another variant
    for candidate in lineage:
        is_own = candidate.path.is_relative_to(build.folder)
        model = chosen.model_files if candidate is chosen and not is_renamed else []
        for file in (*candidate.emitted, *model):
            files[file] = folder / file.relative_to(candidate.path.parent)
            files[file].parent.mkdir(parents=True, exist_ok=True)
            (shutil.move if is_own else shutil.copy)(file, files[file])
    ordered = list(dict.fromkeys(files.values()))
    if is_renamed:
        ordered += write_model(load_model(chosen.path), folder / output.name)
    published = publish(ordered, folder, output, lineage[0].before.files)
    result.output, result.bytes_after = str(output), size_bytes
    result.files = [file.relative_to(output.parent).as_posix() for file in published]
    result.operators_after, result.nodes_after = dict(chosen.operators), chosen.operators.total()


def _explain(build: Build, target: Target, result: Result) -> None:
    """Say which candidate went out, and how far it can be trusted."""
    lineage = build.lineage
    last = [made for made in lineage if made.phase != "plan"][-1]
    is_source = last.is_passed_through or (last.phase == "exact" and last is not build.made[0])
    result.published = "source" if is_source else last.phase
    weakest = min(lineage, key=lambda made: _CONFIDENCE.index(made.verification))
    result.verification = weakest.verification
    reasons = [weakest.verification_reason, *build.source.samples.notes]
    result.verification_reason = "; ".join(filter(None, reasons)) or None
    kept = {report.name for made in lineage for report in made.passes}
    for report in result.passes:
        report.is_discarded = report.name not in kept
    result.min_onnxruntime = lineage[-1].min_onnxruntime
    reasons = [explain_verdict(result), _version_note(result, target)]
    result.verification_reason = "; ".join(filter(None, reasons)) or None


def _version_note(result: Result, target: Target) -> str | None:
    """Name the oldest onnxruntime, unless the result is exact and the user named no version."""
    note = f"it loads in onnxruntime {result.min_onnxruntime} and newer"
    needed = parse_version(result.min_onnxruntime or "")
    if target.is_pinned and needed > max(target.version, OLDEST_KNOWN):
        return f"like its source, it needs onnxruntime {result.min_onnxruntime}, not the target's"
    has_news = target.is_pinned or result.is_lossy or result.goal != "exact"
    return note if has_news and result.published != "source" else None
