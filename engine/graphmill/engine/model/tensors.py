"""Tensors: those that stay in their file until they are read, constants, and derived ones."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from graphmill.engine.errors import ModelError
from graphmill.engine.model.graphs import all_graphs, bodies
from graphmill.engine.model.internals import TensorBase

CHUNK_BYTES = 1 << 20
LAZY_BYTES = 1 << 16
"""A derived tensor above this size is computed whenever it is read, and never kept."""
_MAX_LAZY_STEPS = 8  # beyond this, recomputing costs more than keeping
LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclass(frozen=True)
class DataFile:
    """A file as it was when the model was loaded. No descriptor is held: there may be thousands."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
                raise ModelError(f"{self.path.name} changed while it was being read")
            yield file


class StoredTensor(TensorBase):
    """A tensor that is read from disk each time, so that it is resident only while in use."""

    def __init__(self, like: ir.TensorProtocol, file: DataFile, offset: int) -> None:
        super().__init__(like.name, like.doc_string, dict(like.metadata_props))
        self.file, self.offset = file, offset
        self._dtype, self._shape = like.dtype, ir.Shape(like.shape.numpy(), frozen=True)

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._shape

    @cached_property
    def nbytes(self) -> int:
        return super().nbytes

    @property
    def raw(self) -> DataFile:
        return self.file

    def __repr__(self) -> str:
        return f"StoredTensor<{self.dtype},{self.shape}>({self.name!r}, {self.file.path.name!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return np.array(self).__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def numpy(self) -> npt.NDArray[Any]:
        """A read-only view, which may be unaligned. Its memory is released with the view."""
        dims = self.shape.numpy()
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=dims, raw_data=self.tobytes())
            return ir.serde.TensorProtoTensor(packed).numpy()
        if self.nbytes <= CHUNK_BYTES:  # each mapping holds a descriptor
            return np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(dims)
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.open() as file:
            pages = mmap.mmap(
                file.fileno(),
                skip + self.nbytes,
                access=mmap.ACCESS_READ,
                offset=self.offset - skip,
            )
        return np.frombuffer(pages, self.dtype.numpy(), offset=skip).reshape(dims)

    def tobytes(self) -> bytes:
        with self.file.open() as file:
            file.seek(self.offset)
            return file.read(self.nbytes)


def tensor_bytes(dtype: ir.DataType | None, count: int) -> int | None:
    """The bytes of `count` packed elements. None for strings, and for an unknown type."""
    if dtype in (None, ir.DataType.UNDEFINED, ir.DataType.STRING):
        return None
    return -(-count * dtype.bitwidth // 8)


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """The tensor's raw data in pieces of `CHUNK_BYTES`, holding as little as it can."""
    if isinstance(tensor, ir.LazyTensor):
        yield from chunks(tensor.raw())
    elif isinstance(tensor, StoredTensor):
        with tensor.file.open() as file:
            file.seek(tensor.offset)
            for start in range(0, tensor.nbytes, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, tensor.nbytes - start))
    elif tensor.dtype.bitwidth < 8:
        data = tensor.tobytes()
        yield from (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
    else:
        yield from _array_chunks(np.atleast_1d(tensor.numpy()))


def _array_chunks(array: npt.NDArray[Any]) -> Iterator[bytes]:
    """A few rows at a time, so that a transposed view is never copied whole."""
    pending = bytearray()
    rows = max(4 * CHUNK_BYTES * len(array) // max(array.nbytes, 1), 1)
    for start in range(0, len(array), rows):
        pending += np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8).data
        while len(pending) >= CHUNK_BYTES:
            yield bytes(pending[:CHUNK_BYTES])
            del pending[:CHUNK_BYTES]
    if pending:
        yield bytes(pending)


def replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Put `replace(tensor)` in the place of every initializer and tensor attribute."""
    tables: list[Any] = [function.attributes for function in model.functions.values()]
    for graph in (graph for body in bodies(model) for graph in all_graphs(body)):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        tables.extend(node.attributes for node in graph)
    for table in tables:
        for name, old in list(table.items()):
            if old.type is ir.AttributeType.TENSOR and old.value is not None:
                if (new := replace(old.value)) is not old.value:
                    table[name] = ir.AttrTensor(name, new, old.doc_string)
            elif old.type is ir.AttributeType.TENSORS and old.value is not None:
                table[name] = ir.AttrTensors(name, list(map(replace, old.value)), old.doc_string)


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor that `value` always holds. An initializer that callers can override has none."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    if node.op_type != "Constant" or node.domain or len(node.attributes.data) != 1:
        return None
    ((name, attr),) = node.attributes.data.items()
    if attr.is_ref():
        return None
    if name in LITERALS:
        return ir.Tensor(np.array(attr.value, LITERALS[name]))
    return attr.value if name == "value" and attr.type is ir.AttributeType.TENSOR else None


def stored_bytes(tensor: ir.TensorProtocol) -> int:
    """About how much of the file a tensor takes, found without reading numeric data."""
    if tensor.dtype is ir.DataType.STRING:
        return sum(len(text) + 2 for text in tensor.numpy().flat)
    return tensor.nbytes


class _Derived(ir.LazyTensor):
    steps = 0


def derived(
    compute: Callable[..., Any],
    sources: Sequence[ir.TensorProtocol],
    dtype: ir.DataType,
    shape: tuple[int, ...],
) -> ir.TensorProtocol:
    """Return `compute(*arrays)` as a tensor. A large one is computed only when it is read."""

    def tensor(order: Literal["C", "K"] = "K") -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            result = compute(*(source.numpy() for source in sources))
            return ir.Tensor(np.asarray(result, dtype.numpy(), order=order).reshape(shape))

    lazy = _Derived(tensor, dtype, ir.Shape(shape))
    lazy.steps = 1 + sum(source.steps for source in sources if isinstance(source, _Derived))
    return lazy if lazy.nbytes > LAZY_BYTES and lazy.steps <= _MAX_LAZY_STEPS else tensor("C")
