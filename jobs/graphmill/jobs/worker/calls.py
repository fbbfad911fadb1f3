"""The calls that a worker makes in a child process: everything that opens a model."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphmill.engine.build import optimize_file
from graphmill.engine.build.pair import judge_pair
from graphmill.engine.build.source import open_source
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.gates.interface import reported_shapes
from graphmill.engine.model.graphs import count_operators
from graphmill.engine.model.load import load_model
from graphmill.engine.passes.registry import Registry
from graphmill.engine.pipeline.build import Part, judge_pipeline, optimize_pipeline
from graphmill.engine.pipeline.derive import NoPipeline
from graphmill.engine.result import Cause, Result
from graphmill.engine.runtime.isolation import without_isolation
from graphmill.engine.runtime.sessions import open_session, runtime_message
from graphmill.engine.samples.dataset import FEWEST_SAMPLES
from graphmill.engine.settings import Settings
from graphmill.engine.verify.check import verify_files
from graphmill.jobs.mirror.interface import DYNAMIC, Interface, Tensor
from graphmill.jobs.planning.versions import differences, versions_of
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.worker.served import Recheck

_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft")
_WARM_UP = """<ir_version: 10, opset_import: ["": 18]>
g (float[N, 2] x) => (float[N, 2] y) <float[2] c = {1, 2}, float[2, 2] w = {1, 2, 3, 4}> {
    twice = Add(c, c)
    product = MatMul(x, w)
    same = Identity(product)
    sum = Add(same, twice)
    y = Relu(sum)
}"""


def _optimize(request: dict[str, Any], registry: Registry) -> Any:
    settings = Settings.model_validate(request["settings"])
    try:
        _require_versions(request.get("versions", {}), registry)
        source, output = Path(request["source"]), Path(request["output"])
        places = {k: Path(request[k]) for k in ("shared", "receipt", "faults") if request.get(k)}
        shared, receipt, faults = map(places.get, ("shared", "receipt", "faults"))
        result = optimize_file(
            source, output, settings, registry, shared, receipt=receipt, faults=faults
        )
    except ConfigError as error:  # the driver accepted these settings, so this node differs
        result = _refusal(request["source"], error)
    return result.model_dump(mode="json")


def _optimize_pipeline(request: dict[str, Any], registry: Registry) -> Any:
    parts = _parts(request)
    try:
        _require_versions(request["versions"], registry)
        results = optimize_pipeline(parts, registry)
    except ConfigError as error:
        results = {name: _refusal(str(part.source), error) for name, part in parts.items()}
    return {name: result.model_dump(mode="json") for name, result in results.items()}


def _recheck_pipeline(request: dict[str, Any], registry: Registry) -> Recheck | str:
    try:
        verdict = judge_pipeline(_parts(request), registry)
    except NoPipeline as error:
        return Recheck(None, str(error), has_samples=False)
    except (ConfigError, ModelError) as error:
        return str(error)
    return Recheck(verdict.passed, verdict.reason)


def _parts(request: dict[str, Any]) -> dict[str, Part]:
    return {
        name: Part(Path(p["source"]), Path(p["output"]), Settings.model_validate(p["settings"]))
        for name, p in request["parts"].items()
    }


def _require_versions(needed: dict[str, str], registry: Registry) -> None:
    if wrong := differences(needed, versions_of(registry), needed):
        raise ConfigError("; ".join([f"on {os.uname().nodename}, {wrong}", *registry.faults]))


def _refusal(source: str, error: ConfigError) -> Result:
    return Result(source=source, status="failed", cause=Cause.CONFIG, error=str(error))


def _recheck(request: dict[str, Any], registry: Registry) -> Recheck | str:
    """Judge a served result on the samples as they are now, or say what is wrong with them."""
    source, served = Path(request["source"]), Path(request["served"])
    settings = Settings.model_validate(request["settings"])
    try:
        if request["is_lossy"]:
            with suppress(ConfigError):  # its cause is found below
                found = judge_pair(source, served, settings, registry)
                # Samples that no longer reach a branch say nothing against it.
                is_open = not found.passed and "changed" in found.evidence
                rejected = found.evidence.get("rejected", 0)
                return Recheck(None if is_open else found.passed, found.reason, rejected=rejected)
        with open_source(source, settings, registry) as opened:
            samples = opened.samples
            shortage = samples.shortage if request["may_be_lossy"] else None
            if request["is_lossy"]:
                is_enough = samples.count >= FEWEST_SAMPLES + samples.rejected
                return Recheck(None, shortage or "the gate cannot judge it", is_enough)
            if not settings.verify.enabled:
                return Recheck(True, has_samples=not shortage)
            report = verify_files(opened.reference, served, settings)
            passed = None if report.verdict == "unverified" else report.verdict == "verified"
            return Recheck(passed, report.reason or "", not shortage)
    except (ConfigError, ModelError) as error:
        return str(error)


def _try_loading(request: dict[str, Any], _: Registry) -> Any:
    """Say why a source does not load, or None if it does. With `run`, onnxruntime tries it too."""
    source, settings = Path(request["source"]), Settings.model_validate(request["settings"])
    problem, operators = None, None
    try:
        operators = count_operators(load_model(source))
    except ModelError as error:
        problem = str(error)
    # Only its server knows a custom operator, and onnxruntime takes some files that we refuse.
    is_custom = any(
        "." in name and not name.startswith(_RUNTIME_DOMAINS) for name in operators or ()
    )
    if not request["run"] or (is_custom and not settings.verify.libraries):
        return problem
    try:
        open_session(source, settings.threads, settings.verify.libraries)
    except Exception as error:  # its exceptions share no narrower base
        return problem or f"onnxruntime does not load it: {runtime_message(error)}"
    return None


def _interfaces(request: dict[str, Any], _: Registry) -> list[Interface]:
    return [_interface(Path(model), request["libraries"]) for model in request["models"]]


def _interface(model: Path, libraries: list[str]) -> Interface:
    """The declared inputs and outputs, with the shapes that a session reports if it loads."""
    graph, reported = load_model(model).graph, reported_shapes(model, libraries)

    def tensors(values: Iterable[ir.Value]) -> dict[str, Tensor]:
        described = {}
        for value in values:
            name, dtype = str(value.name), value.dtype.numpy().name if value.dtype else ""
            sizes = [n if isinstance(n, int) and n >= 0 else DYNAMIC for n in value.shape or ()]
            described[name] = Tensor(dtype.replace("object", "str"), reported.get(name, sizes))
        return described

    required = [value for value in graph.inputs if not value.is_initializer()]
    optional = [value for value in graph.inputs if value.is_initializer()]
    return Interface(tensors(required), tensors(optional), tensors(graph.outputs))


def _describe(_: dict[str, Any], registry: Registry) -> Any:
    return {"versions": versions_of(registry), "faults": registry.faults}


CALLS = {
    "optimize": _optimize,
    "optimize_pipeline": _optimize_pipeline,
    "recheck": _recheck,
    "recheck_pipeline": _recheck_pipeline,
    "try_loading": _try_loading,
    "interfaces": _interfaces,
    "describe": _describe,
}


def went_wrong(call: str, reply: Any) -> bool:
    """Whether a reply shows a fault, which an earlier model in the process might have caused."""
    if call != "optimize":
        return False
    rolled_back = any(report["error"] for report in reply["passes"])
    return reply["status"] == "failed" or rolled_back or bool(reply["blamed"])


def warm_up(registry: Registry) -> None:
    """Optimize a tiny model, so that children inherit what the libraries build on first use."""
    with suppress(OSError, ConfigError), scratch_folder() as folder, without_isolation():
        onnx.save(onnx.parser.parse_model(_WARM_UP), folder / "in.onnx")
        settings = Settings().model_dump(mode="json")
        paths = {"source": folder / "in.onnx", "output": folder / "out.onnx"}
        _optimize({"settings": settings, **paths}, registry)
