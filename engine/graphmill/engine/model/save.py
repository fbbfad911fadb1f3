"""Saving a model, one tensor in memory at a time."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from graphmill.engine.model import wire
from graphmill.engine.model.external import names_after
from graphmill.engine.model.load import (
    MAX_FILE_BYTES,
    ORIGIN,
    LoadedFrom,
)
from graphmill.engine.model.protos import Body, Outline, proto_bodies, proto_tensors, reveal
from graphmill.engine.model.tensors import DataFile, StoredTensor, chunks, replace_tensors

MAX_INLINE_BYTES = MAX_FILE_BYTES - 2**24
_PAGE_BYTES = 4096
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MAX_OPERAND_BYTES = 1 << 24  # a longer list of integers is data, and not a shape
_Stub = tuple[onnx.TensorProto, ir.TensorProtocol]
"""A placeholder in the model's protobuf, and the tensor that it stands for."""
_CHUNK_NAME = re.compile(r"\.onnx_data(_\d+)?$")
_GENERATED_NAME = re.compile(r"node_\w+_\d+")


def write_model(model: ir.Model, path: Path) -> list[Path]:
    """Write `model` in place, and return the files written, with the model last.

    Weights stay external if the source's were, with its names and its split into files. They also
    become external near protobuf's limit of 2 GiB.
    """
    proto, tensors = _outline(model)
    origin: LoadedFrom = model.meta.get(ORIGIN) or LoadedFrom()
    if origin.data or proto.ByteSize() + sum(t.nbytes for t in tensors) > MAX_INLINE_BYTES:
        data = _write_external(_inline_shape_operands(proto, _stubs(proto, tensors)), origin, path)
        path.write_bytes(proto.SerializeToString())
        return [*data, path]
    with path.open("wb") as file:
        _write_inline(proto, tensors, file)
    return [path]


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as it would be saved, with all its weights in memory."""
    proto, tensors = _outline(model)
    for stub, tensor in _stubs(proto, tensors):
        stub.raw_data = tensor.tobytes()
    return proto


def outline_model(model: ir.Model) -> Outline:
    """The model as it would be saved, with its weights left where they are."""
    proto, tensors = _outline(model)

    def tensor(stub: onnx.TensorProto) -> ir.TensorProtocol:
        if len(data := stub.raw_data) == wire.LARGE_BYTES:
            return tensors[int.from_bytes(data, "little")]
        return ir.serde.deserialize_tensor(stub)

    return Outline(proto, tensor)


def _outline(model: ir.Model) -> tuple[onnx.ModelProto, list[ir.TensorProtocol]]:
    """The model with numbered placeholders for its large tensors, and those tensors."""
    tensors: list[ir.TensorProtocol] = []
    originals: dict[int, ir.TensorProtocol] = {}

    def stub(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if _stays_in_proto(tensor):
            if not isinstance(tensor, ir.ExternalTensor):
                return tensor
            data = tensor.tobytes()
        else:
            data = len(tensors).to_bytes(wire.LARGE_BYTES, "little")
            tensors.append(tensor)
        proto = onnx.TensorProto(
            name=tensor.name or None,
            doc_string=tensor.doc_string or None,
            dims=tensor.shape.numpy(),
            data_type=tensor.dtype,
            raw_data=data,
        )
        standin = ir.serde.TensorProtoTensor(proto)
        standin.metadata_props.update(tensor.metadata_props)
        originals[id(standin)] = tensor
        return standin

    try:
        replace_tensors(model, stub)
        proto = ir.serde.serialize_model(model)
    finally:
        replace_tensors(model, lambda tensor: originals.get(id(tensor), tensor))
    for body, _ in proto_bodies(proto):
        if origin := model.meta.get(ORIGIN):
            _drop_additions(body, origin)
        for tensor in (tensor for tensor in proto_tensors(body) if tensor.metadata_props):
            entries = {entry.key: entry.value for entry in tensor.metadata_props}
            onnx.helper.set_metadata_props(tensor, entries)  # onnx-ir writes each entry twice
        reveal(body)
    return proto, tensors


def _stays_in_proto(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype is ir.DataType.STRING or tensor.nbytes < wire.LARGE_BYTES:
        return True
    # Integers written as varints can be an eighth of their raw size.
    proto = tensor.raw if isinstance(tensor, ir.TensorProtoTensor) else None
    return bool(proto and (proto.int32_data or proto.int64_data or proto.uint64_data))


def _drop_additions(body: Body, origin: LoadedFrom) -> None:
    """Remove the node names and value_info that onnx-ir adds, which can double a small file."""
    for node in body.node:
        if node.name not in origin.node_names and _GENERATED_NAME.fullmatch(node.name):
            node.ClearField("name")
    kept = [v for v in body.value_info if v.name in origin.described or v.metadata_props]
    if len(kept) < len(body.value_info):
        body.ClearField("value_info")
        body.value_info.extend(kept)


def _stubs(proto: onnx.ModelProto, tensors: Sequence[ir.TensorProtocol]) -> list[_Stub]:
    found = (tensor for body, _ in proto_bodies(proto) for tensor in proto_tensors(body))
    stubs = (tensor for tensor in found if len(tensor.raw_data) == wire.LARGE_BYTES)
    return [(stub, tensors[int.from_bytes(stub.raw_data, "little")]) for stub in stubs]


def _write_inline(
    proto: onnx.ModelProto, tensors: Sequence[ir.TensorProtocol], file: BinaryIO
) -> None:
    outline = proto.SerializeToString()
    if not tensors:
        file.write(outline)
        return

    def swap(field: wire.Field) -> wire.Piece:
        return tensors[int.from_bytes(outline[field.body : field.end], "little")]

    for piece in wire.splice(io.BytesIO(outline), len(outline), swap):
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            _stream(piece, file.write)  # type: ignore[arg-type]


def _inline_shape_operands(proto: onnx.ModelProto, stubs: list[_Stub]) -> list[_Stub]:
    """Put into `proto` the tensors that shape inference may read. Returns the other stubs.

    A model does not load if one of those is external. They are the lists of integers, which any
    operator may take as sizes, and the indices of a OneHot.
    """
    nodes = (node for body, _ in proto_bodies(proto) for node in body.node)
    indices = {name for node in nodes if node.op_type == "OneHot" for name in node.input[:1]}
    weights, room = [], MAX_INLINE_BYTES - proto.ByteSize()
    for stub, tensor in stubs:
        is_list = tensor.dtype in _SIZE_TYPES and len(tensor.shape) == 1
        if (is_list or stub.name in indices) and tensor.nbytes <= min(room, _MAX_OPERAND_BYTES):
            stub.raw_data = tensor.tobytes()
            room -= tensor.nbytes
        else:
            weights.append((stub, tensor))
    return weights


def _write_external(stubs: Sequence[_Stub], origin: LoadedFrom, path: Path) -> list[Path]:
    names = [f"{path.name}_data"]
    if origin.data:
        names = names_after(list(origin.data), origin.files[0].path.name, path.name)
    written = []
    for name, held in zip(names, _split(stubs, list(origin.data.values())), strict=True):
        if not held:
            continue
        written.append(path.parent / name)
        written[-1].parent.mkdir(parents=True, exist_ok=True)
        with written[-1].open("wb") as file:
            for stub, tensor in held:
                # Aligned tensors can be used where they are mapped. The padding stays under 1%.
                alignment = _PAGE_BYTES if tensor.nbytes >= 256 * _PAGE_BYTES else 8
                file.write(bytes(-file.tell() % alignment))
                stub.ClearField("raw_data")
                stub.data_location = onnx.TensorProto.EXTERNAL
                entries = {"location": name, "offset": file.tell(), "length": tensor.nbytes}
                for key, value in entries.items():
                    stub.external_data.add(key=key, value=str(value))
                _stream(tensor, file.write)
    return written


def _split(stubs: Sequence[_Stub], files: Sequence[DataFile]) -> list[list[_Stub]]:
    """Share the tensors among the source's data files, which loaders may limit in size.

    An unchanged tensor stays in its file. Any other goes to the file that has the most room left.
    """
    if not files:
        return [list(stubs)]
    index = {file: at for at, file in enumerate(files)}
    homes = [index.get(t.file) if isinstance(t, StoredTensor) else None for _, t in stubs]
    held: list[list[_Stub]] = [[] for _ in files]
    room = [file.size for file in files]
    unchanged_first = sorted(
        zip(homes, stubs, strict=True), key=lambda pair: (pair[0] is None, -pair[1][1].nbytes)
    )
    for home, stub in unchanged_first:
        at = room.index(max(room)) if home is None else home
        held[at].append(stub)
        room[at] -= stub[1].nbytes
    # Loaders are told how many numbered chunks to fetch, so none may be left empty.
    for file, chunk in zip(files, held, strict=True):
        if not chunk and _CHUNK_NAME.search(file.path.name) and len(most := max(held, key=len)) > 1:
            chunk.append(most.pop())
    return held


def _stream(tensor: ir.TensorProtocol, write: Callable[[bytes], Any]) -> None:
    written = 0
    for chunk in chunks(tensor):
        write(chunk)
        written += len(chunk)
    if written != tensor.nbytes:
        raise ValueError(f"tensor {tensor.name!r} gave {written} bytes, not {tensor.nbytes}")
