"""Read lines of text, JSON Lines and CSV as records, and their cells as numbers and labels.

A long file is sampled all through.
"""

import csv
import heapq
import json
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import numpy as np

from graphmill.engine import Misfit, SampleFile

LABEL_NAMES = ("label", "labels", "target", "class", "y", "score")
_MOST_TITLE_ROWS = 20
_Item = TypeVar("_Item")

FindColumns = Callable[[list[list[str]]], tuple[int, Sequence[str]] | None]
"""Takes a table's first rows, and gives the first row of data and the names of the columns."""
_WORDS = {"true": 1, "false": 0} | dict.fromkeys(["", "na", "n/a", "#n/a", "null"], math.nan)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class SampleRecord(NamedTuple):
    line: int
    fields: dict[str, Any]
    """By the `column_key` of their names."""


def column_key(name: str) -> str:
    """A name as it is compared. Exporters turn `petal width (cm)` into `petal_width__cm_`."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", cell, re.IGNORECASE))


def read_records(file: SampleFile, find_columns: FindColumns, wanted: str) -> list[SampleRecord]:
    """Up to `file.limit` records. `wanted` names the columns in the message if there are none."""
    suffix = file.path.suffix.lower()
    try:
        with _open(file.path) as stream:
            if suffix in (".csv", ".tsv"):
                records = _rows(stream, find_columns, f"{file.path.name} has no {wanted}")
            else:
                records = _lines(stream, is_json=suffix != ".txt")
            if chosen := _spread(records, file.limit):
                return chosen
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except csv.Error as error:
        raise ValueError(f"{error}; look for a quotation mark that is not closed") from None
    raise Misfit(f"{file.path.name} holds no requests")


def _open(path: Path) -> TextIO:
    with path.open("rb") as stream:
        return path.open(encoding=json.detect_encoding(stream.read(4)))  # by its byte-order mark


def _spread(items: Iterable[_Item], count: int) -> list[_Item]:
    """A random choice that is the same on every run, in the order of the file."""
    draw = random.Random(0).random
    chosen = heapq.nsmallest(count, enumerate(items), key=lambda _: draw())
    return [item for _, item in sorted(chosen, key=lambda numbered: numbered[0])]


def _lines(stream: TextIO, is_json: bool) -> Iterator[SampleRecord]:
    for line, text in enumerate(map(str.strip, stream), 1):
        if not text:
            continue
        try:
            value = json.loads(text) if is_json else text
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line} is not JSON: {error.msg}") from None
        fields = value if isinstance(value, dict) else {"text": value}
        yield SampleRecord(line, {column_key(name): field for name, field in fields.items()})


def _rows(stream: TextIO, find_columns: FindColumns, otherwise: str) -> Iterator[SampleRecord]:
    """The delimiter is the one that gives the most columns that `find_columns` recognizes."""
    layouts = []
    for delimiter in "\t,;|" if stream.name.lower().endswith(".tsv") else ",;\t|":
        head = []
        with suppress(csv.Error):  # reported below, if this is the right delimiter
            for _, cells in islice(_split(stream, delimiter), _MOST_TITLE_ROWS):
                head.append(cells)
        if head and (found := find_columns(head)):
            layouts.append((*found, delimiter))
    if not layouts:
        raise Misfit(otherwise)
    start, header, delimiter = max(layouts, key=lambda layout: (len(layout[1]), -layout[0]))
    keys = [*map(column_key, header)]
    if repeated := [key for key in keys if key and keys.count(key) > 1]:
        raise ValueError(f"two columns are called {repeated[0]!r}")
    for line, cells in islice(_split(stream, delimiter), start, None):
        if any(cells[len(keys) :]):
            raise ValueError(
                f"line {line} has {len(cells)} cells and not {len(keys)}; "
                f"a cell that holds {delimiter!r} needs quotation marks"
            )
        if cells != header:  # files that were joined repeat it
            padded = cells + [""] * len(keys)
            yield SampleRecord(
                line, {key: cell for key, cell in zip(keys, padded, strict=False) if key}
            )


def _split(stream: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line."""
    stream.seek(0)
    lines = iter(stream.readline, "")
    if delimiter == "\t":  # data sets leave quotation marks bare there, and spreadsheets do not
        rows = enumerate(([*map(_unquote, line.split("\t"))] for line in lines), 1)
        numbered: Iterator[tuple[int, list[str]]] = rows
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        numbered = ((reader.line_num, row) for row in reader)
    stripped = ((line, [cell.strip() for cell in row]) for line, row in numbered)
    return ((line, cells) for line, cells in stripped if any(cells))


def _unquote(cell: str) -> str:
    quoted = re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def numbers(records: Sequence[SampleRecord], keys: Sequence[str]) -> dict[str, list[Any]]:
    """These columns' numbers, with NaN for an empty cell. JSON's values stay as they are."""
    texts = [cell for r in records for key in keys if isinstance(cell := r.fields.get(key), str)]
    # A comma is a decimal mark if some cell cannot mean thousands by it, and none has a point.
    has_decimal_comma = not any("." in text for text in texts) and any(
        "," in text and not _MAY_BE_THOUSANDS.fullmatch(text) for text in texts
    )

    def number(record: SampleRecord, key: str) -> Any:
        if not isinstance(cell := record.fields.get(key), str):
            return math.nan if cell is None else cell
        if cell.casefold() in _WORDS:
            return _WORDS[cell.casefold()]
        try:
            text = cell.replace(",", ".") if has_decimal_comma else cell
            return int(text) if text.lstrip("+-").isdigit() else float(text)
        except ValueError:
            raise ValueError(
                f"line {record.line} has {cell!r} for {key}; write a plain number, such as 1234.5"
            ) from None

    return {key: [number(record, key) for record in records] for key in keys}


def labels(
    records: Sequence[SampleRecord], taken: Sequence[str], classes: Mapping[str, int]
) -> list[dict[str, Any]]:
    """For each record, its `label` as a batch of one, if a column that is not `taken` holds one.

    `classes` gives the numbers of the labels that are written as names.
    """
    key = next((k for k in LABEL_NAMES if k in records[0].fields and k not in taken), None)
    if key is None:
        return [{} for _ in records]
    cells = [record.fields.get(key) for record in records]
    texts = [cell.casefold() for cell in cells if isinstance(cell, str)]
    names = [text for text in texts if not is_number(text) and text not in _WORDS]
    known = {name.casefold(): number for name, number in classes.items()}
    if names and known.keys() >= {*texts} - {""}:
        cells = [known.get(str(cell).casefold(), math.nan) for cell in cells]
    elif 2 * len(names) < len(cells):
        cells = numbers(records, [key])[key]
    return [{"label": np.array([cell])} for cell in cells]
