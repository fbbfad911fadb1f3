"""Read the rows of a table as the inputs of a tabular model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Misfit, SampleFile
from graphmill.plugins.samples.records import (
    LABEL_NAMES,
    SampleRecord,
    column_key,
    is_number,
    labels,
    numbers,
    read_records,
)


def read_table(file: SampleFile) -> Iterator[dict[str, Any]]:
    """Each input takes the column of its name. A model's only input may take all the columns."""
    inputs = [value for value in file.inputs if not value.is_initializer()]
    keys, width = [column_key(str(value.name)) for value in inputs], _width(inputs)
    numbered = [*map(str, range(width))]  # as pandas calls the columns of an array

    def find_columns(rows: list[list[str]]) -> tuple[int, Sequence[str]] | None:
        for at, row in enumerate(rows):
            names = [*map(column_key, row)]
            is_data = sum(map(is_number, row)) > len(row) / 2 and _features(names) != numbered
            if {*keys} <= {*names} or (not is_data and 0 < width == len(_features(names))):
                return at + 1, row
            if is_data:  # a table without a header
                return (at, numbered) if len(row) == width else None
        return None

    wanted = f"header with the columns {', '.join(str(value.name) for value in inputs)}"
    wanted = f"{width} columns, apart from one called label" if width else wanted
    records = read_records(file, find_columns, wanted)
    columns = [[key] for key in keys]
    if not records[0].fields.keys() >= {*keys}:
        if not 0 < width == len(features := _features([*records[0].fields])):
            raise Misfit(f"{file.path.name} has no {wanted}")
        columns = [features]
    taken = dict(zip(inputs, columns, strict=True))
    numeric = [key for v in inputs if v.dtype != ir.DataType.STRING for key in taken[v]]
    cells = {key: [_text(r.fields.get(key)) for r in records] for c in columns for key in c}
    cells |= numbers(records, numeric)
    arrays = {str(v.name): _rows(records, [cells[key] for key in taken[v]], v) for v in inputs}
    for at, label in enumerate(labels(records, [*cells], {})):
        yield {**label, **{name: rows[at] for name, rows in arrays.items()}}


def _width(inputs: Sequence[ir.Value]) -> int:
    """How many columns a model's only input has, or 0 for any other model."""
    shape = inputs[0].shape if len(inputs) == 1 else None
    return shape[1] if shape and len(shape) == 2 and isinstance(shape[1], int) else 0


def _features(keys: Sequence[str]) -> list[str]:
    """The columns that are neither a label nor the row numbers that pandas saves."""
    label = next((name for name in LABEL_NAMES if name in keys), None)
    return [key for key in keys if key not in ("", "unnamed_0", label)]


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _rows(
    records: Sequence[SampleRecord], columns: Sequence[list[Any]], value: ir.Value
) -> list[Any]:
    """For each record, its cells in these columns as a batch of one in the input's rank."""
    rank, rows = len(value.shape) if value.shape is not None else 2, []
    for record, cells in zip(records, zip(*columns, strict=True), strict=True):
        row = np.array(cells if len(cells) > 1 else cells[0], ndmin=rank)
        if value.dtype and value.dtype.is_integer() and row.dtype.kind == "f" and (row % 1).any():
            raise ValueError(f"line {record.line} has no whole number for {value.name}")
        rows.append(row)
    return rows
