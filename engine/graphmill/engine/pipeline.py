"""One model's whole way: load, chain, save, verify, publish."""

import time
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.chain import PassFailed, plan_chain, run_chain
from graphmill.engine.context import Context
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.graphs import count_operators
from graphmill.engine.host import Registry, load_plugins
from graphmill.engine.result import Result
from graphmill.engine.settings import Settings
from graphmill.engine.storage.load import load_model, stored_bytes
from graphmill.engine.storage.save import publish, staging, write_model


def optimize_file(
    source: Path, output: Path, settings: Settings, registry: Registry | None = None
) -> Result:
    """Optimize the model at `source` and publish it at `output`, unless it fails.

    Raises only ConfigError. A fault of the model is a result with the status `failed`.
    """
    source, output, registry = Path(source), Path(output), registry or load_plugins()
    plan_chain(settings, registry)
    if output.exists() and source.exists() and output.samefile(source):
        raise ConfigError(f"{output} is the source itself; choose another output")
    result, start = Result(source=str(source), status="done"), time.perf_counter()
    try:
        _optimize(source, output, settings, registry, result)
    except ConfigError:
        raise
    except Exception as error:
        result.status, result.cause = "failed", _cause(error)
        known = isinstance(error, ModelError)
        result.error = " ".join(
            (str(error) if known else f"{type(error).__name__}: {error}").split()
        )
    result.seconds = time.perf_counter() - start
    return result


def _cause(error: Exception) -> str:
    causes = {PassFailed: "pass", ModelError: "bad_model", MemoryError: "memory", OSError: "io"}
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), "internal")


def _optimize(
    source: Path, output: Path, settings: Settings, registry: Registry, result: Result
) -> None:
    def load() -> ir.Model:
        model = load_model(source)
        operators = count_operators(model)
        result.operators_before, result.nodes_before = dict(operators), operators.total()
        result.bytes_before = stored_bytes(model)
        return model

    outcome = run_chain(load, settings, registry)
    result.passes = outcome.reports
    with staging(output) as folder:
        emitted = _write_emitted(outcome.context, folder / output.name)
        files = write_model(outcome.context.model, folder / output.name)
        result.bytes_after = sum(file.stat().st_size for file in files)
        published = publish([*emitted, *files], folder, output)
    operators = count_operators(outcome.context.model)
    result.operators_after, result.nodes_after = dict(operators), operators.total()
    result.output = str(output)
    result.files = [file.relative_to(output.parent).as_posix() for file in published]


def _write_emitted(ctx: Context, model_path: Path) -> list[Path]:
    files = []
    for suffix, content in ctx._files.items():
        path = Path(f"{model_path.with_suffix('')}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, ir.Model):
            files += write_model(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            files.append(path)
    return files
