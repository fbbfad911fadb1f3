"""Loading and checking a model. A file that cannot be optimized raises an error of one line."""

import math
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, GraphProto, ModelProto

from graphmill.engine.errors import ModelError
from graphmill.engine.model import wire
from graphmill.engine.model.external import relative_name
from graphmill.engine.model.protos import (
    Body,
    Outline,
    hide,
    proto_bodies,
    proto_subgraphs,
    proto_tensors,
)
from graphmill.engine.model.tensors import DataFile, StoredTensor, replace_tensors, tensor_bytes

MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's limit. Larger models keep their weights as external data."""
ORIGIN = "graphmill.origin"
_KNOWN_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_SPAN = struct.Struct("<QQB")
MAX_NODES = 1_000_000
MAX_NESTING = 24
"""Subgraphs within subgraphs. Protobuf itself gives up at about 32."""
_Operator = tuple[str, str, str]

_OTHER_FORMATS = [
    (rb"\Z", "the file is empty"),
    (rb"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|error)", "it is an HTML or XML page"),
    (rb"(?s).{4}ORTM", "it is in onnxruntime's .ort format"),
    (rb"(?s).{4}TFL3", "it is a TensorFlow Lite model"),
    (rb"PK\x03\x04", "it is a zip archive, such as a PyTorch checkpoint"),
    (rb"\x80[\x02-\x05]", "it is a Python pickle, such as a PyTorch checkpoint"),
    (rb"(?s).{3}\0{5}\{\"", "it is a safetensors file"),
    (rb"GGUF", "it is a GGUF file"),
    (rb"\x89HDF", "it is an HDF5 file"),
    (rb"\x1f\x8b", "it is compressed with gzip"),
    (rb"\0\x05\x16\x07", "it holds macOS file attributes"),
    (rb"\s*\{\s*\"", "it is JSON"),
    (rb"\s*<?\s*ir_version", "it is a model as text, not in the binary format"),
]


@dataclass
class LoadedFrom:
    """What the source looked like. It is kept in `model.meta`, so that saving can follow it."""

    files: list[DataFile] = field(default_factory=list)
    """The model's file, then its external data."""
    data: dict[str, DataFile] = field(default_factory=dict)
    """The external data by name, relative to the model's folder."""
    node_names: set[str] = field(default_factory=set)
    described: set[str] = field(default_factory=set)
    """Values with a `value_info`."""


def load_model(path: Path) -> ir.Model:
    """Load the model at `path`, leaving its large tensors on disk. Raises ModelError."""
    with _naming(path):
        source, origin = _Source(Path(path).absolute()), LoadedFrom()
        for body in source.bodies:
            origin.node_names.update(node.name for node in body.node)
            origin.described.update(value.name for value in body.value_info)
            hide(body)
        try:
            model = ir.serde.deserialize_model(source.proto)
        except (ir.serde.SerdeError, ValueError, TypeError) as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise ModelError(f"the model is invalid: {cause!s:.200}") from None
        replace_tensors(model, source.attach)
        origin.files = list(dict.fromkeys([source.file, *source.external.values()]))
        origin.data = {relative_name(name): file for name, file in source.external.items()}
        model.meta[ORIGIN] = origin
        return model


def read_outline(path: Path) -> Outline:
    """Parse and check the file as `load_model` does, but return protobuf and not a graph."""
    with _naming(path):
        source = _Source(Path(path).absolute())

    def tensor(proto: onnx.TensorProto) -> ir.TensorProtocol:
        with _naming(path):
            return source.attach(ir.serde.deserialize_tensor(proto))

    return Outline(source.proto, tensor)


def source_files(model: ir.Model) -> list[DataFile]:
    """The files that `model` was loaded from."""
    return list(model.meta.get(ORIGIN, LoadedFrom()).files)


def placeholder(payload: wire.Field) -> bytes:
    """Bytes that stand for a large tensor's data, and say where in the file it lies."""
    span = _SPAN.pack(payload.body, payload.end - payload.body, payload.number)
    return span.ljust(wire.LARGE_BYTES, b"\0")


def payload_span(tensor: onnx.TensorProto) -> tuple[int, int, int] | None:
    """The offset, length and field number of the data that a placeholder stands for."""
    data = tensor.raw_data
    return _SPAN.unpack_from(data) if len(data) == wire.LARGE_BYTES else None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{Path(path).name}: {' '.join(str(error).split())}") from None


class _Source:
    """A parsed and checked model file, and the files that hold its weights."""

    def __init__(self, path: Path) -> None:
        self.file = _find(path)
        self.external: dict[str, DataFile] = {}
        self.proto, self._spliced = _parse(self.file)
        nested = list(proto_bodies(self.proto))
        check_model(self.proto, nested)
        self.bodies = [body for body, _ in nested]
        for body in self.bodies:
            _check_tensors(body, self._spliced)
        imports = [self.proto.opset_import, *(f.opset_import for f in self.proto.functions)]
        for opset in chain.from_iterable(imports):
            if opset.domain == "ai.onnx":
                opset.domain = ""

    def attach(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The tensor that a placeholder or a reference to external data stands for."""
        if isinstance(tensor, ir.ExternalTensor):
            if (location := str(tensor.location)) not in self.external:
                self.external[location] = _locate(self.file.path, location)
            return _external(tensor, self.external[location])
        inline = self._spliced and isinstance(tensor, ir.TensorProtoTensor)
        span = payload_span(tensor.raw) if inline else None
        return StoredTensor(tensor, self.file, span[0]) if span else tensor


def _find(path: Path) -> DataFile:
    try:
        file = DataFile.at(path)
    except OSError as error:
        broken = isinstance(error, FileNotFoundError) and path.is_symlink()
        raise ModelError("the link leads nowhere" if broken else str(error.strerror)) from None
    if not path.is_file():
        raise ModelError("not a regular file")
    return file


def _parse(file: DataFile) -> tuple[onnx.ModelProto, bool]:
    """Parse the file. Also returns whether its large tensors were replaced by placeholders."""
    try:
        with file.open() as stream:
            if kind := _other_format(stream.read(512)):
                raise ModelError(f"not an ONNX model: {kind}")
            if file.size > MAX_FILE_BYTES:
                raise ModelError("not an ONNX model: larger than protobuf's limit of 2 GiB")
            try:
                pieces = wire.splice(stream, file.size, placeholder)
            except wire.Truncated as error:
                raise ModelError(f"the file is truncated: {error}") from None
            except wire.WireError:  # protobuf knows forms that no ONNX writer uses
                stream.seek(0)
                return onnx.ModelProto.FromString(stream.read()), False
            return onnx.ModelProto.FromString(b"".join(pieces)), True  # type: ignore[arg-type]
    except (DecodeError, UnicodeDecodeError) as error:  # the second from pure-Python protobuf
        if "depth" in str(error).lower():
            raise ModelError("subgraphs are nested more deeply than protobuf allows") from None
        raise ModelError("not an ONNX model, or a damaged one: it cannot be parsed") from None
    except OSError as error:
        raise ModelError(str(error.strerror)) from None


def _check_tensors(body: Body, spliced: bool) -> None:
    """Check that each tensor's data fits its shape now, since passes read it much later."""
    for tensor in proto_tensors(body):
        if tensor.data_type not in _KNOWN_TYPES:
            raise ModelError(f"tensor {tensor.name!r} has the unknown type {tensor.data_type}")
        if min(tensor.dims, default=0) < 0 or tensor.HasField("segment"):
            raise ModelError(f"tensor {tensor.name!r} is segmented or has a negative dimension")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            continue
        dtype, count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
        if dtype is ir.DataType.STRING:
            have, need = len(tensor.string_data), count
        elif tensor.HasField("raw_data"):
            span = payload_span(tensor) if spliced else None
            have = span[1] if span else len(tensor.raw_data)
            need = tensor_bytes(dtype, count) or 0
        else:
            have = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
            need = (tensor_bytes(dtype, count) or 0) if dtype.bitwidth in (2, 4) else count
            need *= 2 if dtype.name.startswith("COMPLEX") else 1
        if have != need:
            raise ModelError(f"the data of tensor {tensor.name!r} does not fit its shape")


def _locate(model: Path, location: str) -> DataFile:
    """Find an external data file. It may link only within the model's folder or Hub cache."""
    name, folders = relative_name(location), (model.parent.resolve(), model.resolve().parent)
    snapshots = [folder for folder in folders[0].parents if folder.name == "snapshots"]
    blobs = [owner / "blobs" for folder in snapshots for owner in folder.parents[:2]]
    for folder in folders:
        if (path := folder / name).exists():
            if not any(path.resolve().is_relative_to(allowed) for allowed in (*folders, *blobs)):
                raise ModelError(f"external data {name!r} links outside the model's folder")
            try:
                file = _find(path)
                with file.open() as stream:
                    pointer = stream.read(30).startswith(b"version https://git-lfs")
            except (ModelError, OSError) as error:
                raise ModelError(f"external data {name!r}: {error}") from None
            if pointer:
                raise ModelError(f"external data {name!r} is a Git LFS pointer; run `git lfs pull`")
            return file
    raise ModelError(f"external data {name!r} is missing")


def _external(tensor: ir.ExternalTensor, file: DataFile) -> ir.TensorProtocol:
    if tensor.dtype is ir.DataType.STRING or tensor.length not in (None, 0, tensor.nbytes):
        raise ModelError(f"the external data of tensor {tensor.name!r} does not fit its shape")
    offset = tensor.offset or 0
    if (missing := offset + tensor.nbytes - file.size) > 0:
        raise ModelError(
            f"external data {file.path.name!r} ends {missing:,} bytes short of {tensor.name!r}"
        )
    stored = StoredTensor(tensor, file, offset)
    if stored.nbytes >= wire.LARGE_BYTES:
        return stored
    return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(stored))


def _other_format(head: bytes) -> str | None:
    """Name the format of a file that begins with `head`, if it is a known one other than ONNX."""
    if head.startswith(b"\x08"):  # the IR version, with which every writer begins
        return None
    return next((kind for pattern, kind in _OTHER_FORMATS if re.match(pattern, head)), None)


def check_model(model: ModelProto, bodies: Sequence[tuple[Body, int]]) -> None:
    """Raise ModelError unless passes can work on `model` and all of it can be saved again."""
    if not model.HasField("graph") or not model.ir_version:
        raise ModelError("not an ONNX model, or a truncated one: it has no graph or no IR version")
    if not model.opset_import:
        raise ModelError("it names no opset: the file is truncated, or older than ONNX 1.0")
    if (nodes := sum(len(body.node) for body, _ in bodies)) > MAX_NODES:
        raise ModelError(f"{nodes:,} nodes exceed the limit of {MAX_NODES:,}")
    if model.functions and _expanded_nodes(model) > MAX_NODES:
        raise ModelError(f"its local functions expand to more than {MAX_NODES:,} nodes")
    if max(depth for _, depth in bodies) > MAX_NESTING:
        raise ModelError(f"subgraphs are nested more deeply than the limit of {MAX_NESTING}")
    if model.training_info:
        raise ModelError("it holds training_info, which optimizing would invalidate")
    if model.configuration and model.ir_version < 11:
        raise ModelError("it has device configurations, which need IR version 11")
    data = model.SerializeToString()
    model.DiscardUnknownFields()
    if model.ByteSize() != len(data):
        raise ModelError("it has fields that this version of onnx does not know; upgrade onnx")
    try:
        _strict_model_type().FromString(data)
    except DecodeError:
        raise ModelError("the model is invalid: a name or a description is not UTF-8") from None
    for body in (model.graph, *model.functions):
        _check_names(body, [])  # type: ignore[arg-type]


def _expanded_nodes(model: ModelProto) -> int:
    """The nodes of the main graph once every call is inlined, as a runtime does on loading."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    operators = {key: Counter(_operators(function)) for key, function in functions.items()}
    calls = {key: [op for op in used if op in functions] for key, used in operators.items()}
    sizes: dict[_Operator, int] = {}

    def size(used: Counter[_Operator]) -> int:
        return min(sum(sizes.get(key, 1) * times for key, times in used.items()), MAX_NODES + 1)

    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = max(size(operators[key]), 1)
    except CycleError as error:
        raise ModelError(f"its local function {error.args[1][0][1]!r} calls itself") from None
    return size(Counter(_operators(model.graph)))


def _operators(body: Body) -> Iterator[_Operator]:
    for node in body.node:
        yield node.domain, node.op_type, node.overload
        for graph in proto_subgraphs(node):
            yield from _operators(graph)


@cache
def _strict_model_type() -> type[Message]:
    """ONNX's schema as proto3, whose parser checks that text is UTF-8; ONNX's own does not."""
    schema = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"
    return message_factory.GetMessages([schema])[ModelProto.DESCRIPTOR.full_name]


def _check_names(body: Body, outer: list[set[str]]) -> None:
    """Every value is defined once in its graph, and every use has a definition in scope."""
    if isinstance(body, GraphProto):
        weights = [tensor.name for tensor in body.initializer]
        weights += [sparse.values.name for sparse in body.sparse_initializer]
        if len(set(weights)) < len(weights) or "" in weights:
            raise ModelError("the model is invalid: its initializers do not have distinct names")
        defined = {*weights, *(value.name for value in body.input)}
        outputs = [value.name for value in body.output]
    else:
        defined, outputs = set(body.input), list(body.output)
    for node in body.node:
        for name in filter(None, node.output):
            if name in defined:
                raise ModelError(f"the model is invalid: {name!r} is defined twice")
            defined.add(name)
    scopes = [defined, *outer]
    used = [name for node in body.node for name in node.input if name not in defined]
    for name in filter(None, [*used, *outputs]):
        if not any(name in scope for scope in scopes):
            raise ModelError(f"the model is invalid: {name!r} is used but never defined")
    for node in body.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.UNDEFINED and not attribute.ref_attr_name:
                raise ModelError(f"the model is invalid: attribute {attribute.name!r} has no type")
        for graph in proto_subgraphs(node):
            _check_names(graph, scopes)
