"""The Python call for one model, in a file or in memory."""

import logging
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

import onnx
import onnx_ir as ir

from graphmill.engine.build import optimize_file
from graphmill.engine.errors import ModelError
from graphmill.engine.model.external import data_files
from graphmill.engine.model.load import MAX_FILE_BYTES
from graphmill.engine.model.protos import proto_bodies, proto_tensors
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.registry import load_plugins
from graphmill.engine.result import Result
from graphmill.engine.settings import Settings

_Model = TypeVar("_Model", Path, onnx.ModelProto, ir.Model)
_Path = str | PathLike[str]
_IN_MEMORY = "the model"


@dataclass(frozen=True)
class Optimized(Generic[_Model]):
    """What `optimize` gives."""

    model: _Model
    """With an `output`, its path. Otherwise an onnx-ir model for an onnx-ir model, and else a
    `ModelProto`."""
    result: Result
    """What `graphmill optimize --json` prints for the model."""
    emitted: dict[str, bytes]
    """Where there is no `output`, the files that would stand beside it, by suffix."""


@overload
def optimize(
    model: _Path | onnx.ModelProto | ir.Model,
    settings: Settings | None = None,
    *,
    output: _Path,
    plugins: Iterable[str | Path] = (),
) -> Optimized[Path]: ...
@overload
def optimize(
    model: ir.Model, settings: Settings | None = None, *, plugins: Iterable[str | Path] = ()
) -> Optimized[ir.Model]: ...
@overload
def optimize(
    model: _Path | onnx.ModelProto,
    settings: Settings | None = None,
    *,
    plugins: Iterable[str | Path] = (),
) -> Optimized[onnx.ModelProto]: ...
def optimize(
    model: _Path | onnx.ModelProto | ir.Model,
    settings: Settings | None = None,
    *,
    output: _Path | None = None,
    plugins: Iterable[str | Path] = (),
) -> Optimized[Any]:
    """Optimize and verify `model`, which stays as it is, and write the result to any `output`.

    `plugins` are wheels or `.py` files, beside those installed. Raises ConfigError for wrong
    settings and ModelError for a model that fails.
    """
    if not isinstance(settings, Settings | None):
        raise TypeError("the second argument is a Settings; give a file to write as output=")
    registry = load_plugins(files=plugins)
    for fault in registry.faults:
        logging.getLogger("graphmill").warning(fault)
    # A model in memory goes through a file too: the same checks, and so the same bytes.
    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
        in_memory = isinstance(model, onnx.ModelProto | ir.Model)
        source = _as_file(model, Path(folder, "source.onnx"))
        target = Path(folder, "result.onnx") if output is None else Path(output)
        settings = settings or Settings()
        result = optimize_file(source, target, settings, registry, requires_samples=True)
        result.source = _IN_MEMORY if in_memory else result.source
        if result.status == "failed":
            reason = (result.error or "").removeprefix(f"{source.name}: ")
            raise ModelError(f"{result.source}: {reason}")
        if output is not None:
            return Optimized(target, result, {})
        emitted = {
            name.removeprefix(target.stem): Path(folder, name).read_bytes()
            for name in result.files
            if name not in (target.name, *data_files(target))
        }
        result.output, result.files = None, []
        proto = onnx.load(target)
    if isinstance(model, ir.Model):
        return Optimized(ir.serde.deserialize_model(proto), result, emitted)
    return Optimized(proto, result, emitted)


def _as_file(model: _Path | onnx.ModelProto | ir.Model, scratch: Path) -> Path:
    if isinstance(model, onnx.ModelProto):
        tensors = [tensor for body, _ in proto_bodies(model) for tensor in proto_tensors(body)]
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
            raise ModelError(f"{_IN_MEMORY}: its external data is not loaded; pass its path")
        if sum(tensor.ByteSize() for tensor in tensors) < MAX_FILE_BYTES // 2:
            scratch.write_bytes(model.SerializeToString())
            return scratch
        model = ir.serde.deserialize_model(model)  # too large, perhaps, for one message
    if isinstance(model, ir.Model):
        write_model(model, scratch)
        return scratch
    return Path(model)
