"""Finding the weights in a serialized model, without parsing or reading them.

Loading swaps each large payload for a placeholder and lets protobuf parse what is left. Saving
serializes placeholders and swaps the weights back in. `splice` does the swap in both directions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol

LARGE_BYTES = 1024
"""Payloads of this size or more stay on disk. Placeholders have exactly this size."""
MAX_DEPTH = 100
"""Protobuf's own limit on nested messages. Each level of subgraph takes three."""

FLOAT_DATA, RAW_DATA, DOUBLE_DATA = 4, 9, 10
_DATA_FIELDS = {FLOAT_DATA, 5, 6, 7, RAW_DATA, DOUBLE_DATA, 11}
_ITEM_BYTES = {FLOAT_DATA: 4, RAW_DATA: 1, DOUBLE_DATA: 8}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# The fields of each message that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_EXTERNAL_DATA, _ENTRY_KEY, _ENTRY_VALUE = 13, 1, 2
# Sparse tensors may have external data too, although their payloads are never swapped.
_TO_ANY_TENSOR = {
    **_CHILDREN,
    "graph": {**_CHILDREN["graph"], 15: "sparse"},
    "attribute": {**_CHILDREN["attribute"], 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {_EXTERNAL_DATA: "entry"},
}


class WireError(Exception):
    """The bytes are not protobuf, or use a form of it that ONNX writers do not."""


class Truncated(WireError):
    """A field runs past the end of the file."""


class Payload(Protocol):
    @property
    def nbytes(self) -> int: ...


Piece = bytes | Payload


@dataclass(frozen=True, slots=True)
class Field:
    number: int
    delimited: bool
    start: int
    body: int
    end: int


def splice(file: BinaryIO, size: int, swap: Callable[[Field], Piece]) -> list[Piece]:
    """The model in `file`, with `swap(field)` as the raw data of each large tensor."""
    return _splice(file, "model", 0, size, swap, 0)


def locations(
    file: BinaryIO, end: int, kind: str = "model", start: int = 0, depth: int = 0
) -> Iterator[bytes]:
    """Yield the location of each tensor in the model that has external data."""
    if depth > MAX_DEPTH:
        raise WireError("messages are nested too deeply")
    fields = (field for field in _fields(file, start, end, depth) if field.delimited)
    if kind == "entry":
        entry = {field.number: _read(file, field.body, field.end) for field in fields}
        if entry.get(_ENTRY_KEY) == b"location":
            yield entry.get(_ENTRY_VALUE, b"")
        return
    for field in fields:
        if child := _TO_ANY_TENSOR[kind].get(field.number):
            yield from locations(file, field.end, child, field.body, depth + 1)


def total_bytes(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _splice(
    file: BinaryIO, kind: str, start: int, end: int, swap: Callable[[Field], Piece], depth: int
) -> list[Piece]:
    if depth > MAX_DEPTH:
        raise WireError("messages are nested too deeply")
    fields = _fields(file, start, end, depth)
    if kind == "tensor":
        chosen = _plain_payload([field for field in fields if field.number in _DATA_FIELDS])
    else:
        chosen = [f for f in fields if f.number in _CHILDREN[kind] and _is_large(f)]
    pieces: list[Piece] = []
    for field in chosen:
        pieces.append(_read(file, start, field.start))
        if kind == "tensor":
            number, body = RAW_DATA, [swap(field)]
        else:
            number, child = field.number, _CHILDREN[kind][field.number]
            body = _splice(file, child, field.body, field.end, swap, depth + 1)
        pieces += [_varint(number << 3 | _DELIMITED) + _varint(total_bytes(body)), *body]
        start = field.end
    return [*pieces, _read(file, start, end)]


def _is_large(field: Field) -> bool:
    return field.delimited and field.end - field.body >= LARGE_BYTES


def _plain_payload(data: list[Field]) -> list[Field]:
    """A tensor's data, if it is one large block. Packed floats are laid out as raw data is."""
    large = [field for field in data if field.number in _ITEM_BYTES and _is_large(field)]
    if large and (len(data) > 1 or (data[0].end - data[0].body) % _ITEM_BYTES[data[0].number]):
        raise WireError("a tensor's data is not one block")
    return large


def _fields(file: BinaryIO, start: int, end: int, depth: int) -> Iterator[Field]:
    while start < end:
        file.seek(start)
        head = file.read(min(20, end - start))
        tag, used = _parse_varint(head, 0, 5)
        wire_type, length = tag & 7, 0
        if not tag >> 3:
            raise WireError(f"field number 0 at byte {start}")
        if wire_type == _DELIMITED:
            length, used = _parse_varint(head, used, 5)
        elif wire_type == _VARINT:
            _, used = _parse_varint(head, used, 10)
        elif wire_type in _FIXED_BYTES:
            length = _FIXED_BYTES[wire_type]
        else:
            raise WireError(f"wire type {wire_type} at byte {start}")
        field = Field(tag >> 3, wire_type == _DELIMITED, start, start + used, start + used + length)
        if field.end > end:
            cut_short = depth == 0 and field.number in _CHILDREN["model"]
            raise (Truncated if cut_short else WireError)(f"{field.end - end:,} bytes are missing")
        yield field
        start = field.end


def _parse_varint(data: bytes, start: int, max_bytes: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + max_bytes]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise WireError("a number does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
