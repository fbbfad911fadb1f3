"""Turn the cells of a column into numbers, and into labels."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphmill.plugins.samples.records import LABEL_NAMES, Record, is_number

_WORDS = {"true": 1, "false": 0} | dict.fromkeys(["", "na", "n/a", "#n/a", "null"], math.nan)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def numbers(records: Sequence[Record], keys: Sequence[str]) -> dict[str, list[Any]]:
    """These columns' numbers, with NaN for an empty cell. JSON's values stay as they are."""
    texts = [cell for r in records for key in keys if isinstance(cell := r.fields.get(key), str)]
    # A comma is a decimal mark if some cell cannot mean thousands by it, and none has a point.
    has_decimal_comma = not any("." in text for text in texts) and any(
        "," in text and not _MAY_BE_THOUSANDS.fullmatch(text) for text in texts
    )

    def number(record: Record, key: str) -> Any:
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
    records: Sequence[Record], taken: Sequence[str], classes: Mapping[str, int]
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
