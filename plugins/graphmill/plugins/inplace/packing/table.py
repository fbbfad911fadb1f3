"""MiniMalloc's CSV format."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from graphmill.engine import ConfigError
from graphmill.plugins.inplace.packing.problem import MAX_TOTAL_BYTES, Buffer

MAX_FILE_BYTES = 32 * 2**20

_REQUIRED = ("id", "lower", "upper", "size")
_OLD_NAMES = {"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"}
# Three decimals may be a thousands separator.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]00?)?")
_SCIENTIFIC = re.compile(r"([+-]?[0-9])\.?([0-9]{0,17})[eE]\+?([0-9]{1,2})")
_FORMULA = re.compile(r"[=@]|[+-](?![0-9]+$)")


def read_buffers(path: Path) -> tuple[list[Buffer], list[str]]:
    """Read a file's buffers, with remarks on the columns not used. Raises ConfigError."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return _parse(_rows(_decode(data)))
    except (ValueError, csv.Error) as error:
        raise ConfigError(f"{path}: {error}") from None


def placed_csv(buffers: Sequence[Buffer], offsets: Sequence[int]) -> str:
    aligned = any(buffer.alignment != 1 for buffer in buffers)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_REQUIRED, *["alignment"] * aligned, "offset"])
    for (name, lower, upper, size, alignment), offset in zip(buffers, offsets, strict=True):
        inert = f"'{name}" if _FORMULA.match(name) else name  # a spreadsheet would run it
        writer.writerow([inert, lower, upper, size, *[alignment] * aligned, offset])
    return text.getvalue()


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, as spreadsheets save
    except UnicodeDecodeError:
        raise ValueError("the encoding is not UTF-8; save it as CSV UTF-8") from None


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with its line number."""
    first = text.lstrip()[:4096].splitlines()[:1]
    delimiter = max(",;\t|", key="".join(first).count)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and cells[0].lower() != "sep=":
            yield reader.line_num, cells


def _parse(rows: Iterator[tuple[int, list[str]]]) -> tuple[list[Buffer], list[str]]:
    header = [cell.lower() for cell in next(rows, (0, list[str]()))[1]]
    columns = [_OLD_NAMES.get(name, name) for name in header]
    for name in (*_REQUIRED, "alignment"):
        if columns.count(name) > 1:
            raise ValueError(f"the header has two {name} columns")
        if name not in columns and name in _REQUIRED:
            raise ValueError(f"the header has no {name} column; it needs {','.join(_REQUIRED)}")
    buffers: dict[str, Buffer] = {}
    with_offset = 0
    for line, cells in rows:
        row = dict(zip(columns, cells, strict=False))
        try:
            if any(cells[len(columns) :]):
                raise ValueError(f"{len(cells)} cells, but the header has {len(columns)}")
            buffer = _buffer(row, last_step_included="end" in header)
            if buffers.setdefault(buffer.name, buffer) is not buffer:
                raise ValueError(f"the id {buffer.name!r} is used twice")
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        with_offset += bool(row.get("offset"))
    if 0 < with_offset < len(buffers):
        raise ValueError("some rows fix an offset, which is not supported; empty that column")
    sizes = [buffer.size for buffer in buffers.values()]
    if sizes and 2 * sizes[-1] == sum(sizes) and list(buffers)[-1].lower() in ("total", "sum"):
        raise ValueError("the last row looks like a total; remove it, or give it another id")
    if sum(buffer.size + buffer.alignment for buffer in buffers.values()) > MAX_TOTAL_BYTES:
        raise ValueError("the sizes add up to more than the limit of 2**60")
    unused = [name for name in columns if name and name not in (*_REQUIRED, "alignment")]
    return list(buffers.values()), [f"the column {name!r} is ignored" for name in unused]


def _buffer(row: dict[str, str], last_step_included: bool) -> Buffer:
    def number(column: str) -> int:
        text = row.get(column, "")
        if (found := _SCIENTIFIC.fullmatch(text)) and len(found[2]) == int(found[3]):
            return int(found[1] + found[2])  # with fewer digits, a spreadsheet may have rounded it
        if not (found := _WHOLE_NUMBER.fullmatch(text)):
            raise ValueError(f"{column} is {text[:40]!r}, not a whole number of up to 18 digits")
        return int(found[1])

    lower, upper, size = number("lower"), number("upper") + last_step_included, number("size")
    alignment = number("alignment") if row.get("alignment") else 1
    if not row.get("id"):
        raise ValueError("the id is empty")
    if upper < lower:
        raise ValueError(f"upper ({upper}) is before lower ({lower})")
    if size < 0:
        raise ValueError(f"size is negative ({size})")
    if alignment < 1:
        raise ValueError(f"alignment is {alignment}, and must be at least 1")
    return Buffer(row["id"], lower, upper, size, alignment)
