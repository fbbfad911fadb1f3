"""Read text, or pairs of texts, through the model's tokenizer."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Misfit, SampleFile, empty_cache
from graphmill.plugins.samples.processors import find_companion, load_processor
from graphmill.plugins.samples.records import (
    SampleRecord,
    column_key,
    is_number,
    labels,
    read_records,
)

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model", "*.spm")
_COLUMNS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "context"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    *((name,) for name in ("text", "sentence", "prompt", "query", "question", "input", "inputs")),
)
# What the tokenizer's outputs are for, by the names that exporters give their inputs.
_ROLES = {
    "attention_mask": re.compile("mask"),
    "token_type_ids": re.compile("type|segment"),
    "position_ids": re.compile("position"),
    "input_ids": re.compile(r"(^|_)(input|word|token)_?ids|^(ids|tokens|text|inputs?|x)$"),
}
_UNLIMITED = 1 << 20  # a tokenizer without a greatest length gives a huge one


def takes_text(file: SampleFile) -> bool:
    """Whether the model takes tokens, or one string of whatever name."""
    inputs = _fed(file)
    if len(inputs) == 1 and inputs[0].dtype == ir.DataType.STRING:
        return _length(inputs[0]) in (None, 1)
    # One input of so many integers may as well be a row of a table.
    may_be_a_row = len(inputs) == 1 and _length(inputs[0]) and file.path.suffix.lower() != ".txt"
    return bool(_roles(inputs) and (not may_be_a_row or find_companion(file, _VOCABULARIES)))


def read_text(file: SampleFile) -> Iterator[dict[str, Any]]:
    if not takes_text(file):
        raise Misfit(f"{file.path.name} holds text, and the model's inputs are not a tokenizer's")
    inputs = _fed(file)
    if roles := _roles(inputs):
        tokenizer = load_processor(file, "AutoTokenizer", _VOCABULARIES)
    choices = [*_COLUMNS] if roles else [(column_key(str(inputs[0].name)),), *_COLUMNS]
    wanted = "column called text (and text_pair for a second text)"
    records = read_records(file, lambda rows: _find_columns(rows, choices), wanted)
    if not (keys := _text_columns(records[0].fields, choices)):
        raise Misfit(f"{file.path.name} has no {wanted}")
    for record, label in zip(records, labels(records, keys, _classes(file)), strict=True):
        if not any(texts := [_text(record, key) for key in keys]):
            continue
        if roles:
            yield {**label, **_tokenize(tokenizer, texts, roles), **empty_cache(file.inputs)}
        else:
            rank = 1 if inputs[0].shape is None else len(inputs[0].shape)
            yield {**label, str(inputs[0].name): np.array(texts[0], ndmin=rank)}


def _fed(file: SampleFile) -> list[ir.Value]:
    cache = empty_cache(file.inputs)
    return [
        value for value in file.inputs if not value.is_initializer() and value.name not in cache
    ]


def _roles(inputs: Sequence[ir.Value]) -> dict[str, ir.Value]:
    """The input for each of a tokenizer's outputs, or nothing if the model needs others too."""
    roles = {}
    for value in inputs:
        name = column_key(str(value.name))
        if value.shape is None or len(value.shape) == 2:
            roles[next((role for role, names in _ROLES.items() if names.search(name)), "")] = value
    tokens = roles.get("input_ids")
    has_tokens = tokens and tokens.dtype and tokens.dtype.is_integer()
    return roles if has_tokens and "" not in roles and len(roles) == len(inputs) else {}


def _length(value: ir.Value, axis: int = 1) -> int | None:
    size = value.shape[axis] if value.shape and len(value.shape) > axis else None
    return size if isinstance(size, int) and size > 0 else None


def _tokenize(tokenizer: Any, texts: Sequence[str], roles: dict[str, ir.Value]) -> dict[str, Any]:
    fixed, rows = _length(roles["input_ids"]), _length(roles["input_ids"], axis=0) or 1
    if fixed and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(
        *texts,
        truncation=True,
        max_length=fixed or min(tokenizer.model_max_length, _UNLIMITED),
        padding="max_length" if fixed else False,
        return_attention_mask=True,
        return_token_type_ids=True,
    )
    encoded["position_ids"] = np.maximum(np.cumsum(encoded["attention_mask"]) - 1, 0)
    return {str(value.name): np.array([encoded[role]] * rows) for role, value in roles.items()}


def _text_columns(keys: Collection[str], choices: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    return next((names for names in choices if all(name in keys for name in names)), ())


def _find_columns(
    rows: list[list[str]], choices: Sequence[tuple[str, ...]]
) -> tuple[int, Sequence[str]] | None:
    """The header. A table needs none if it is one or two texts and then a number."""
    for at, row in enumerate(rows):
        if _text_columns([*map(column_key, row)], choices):
            return at + 1, row
    layouts = {tuple(map(is_number, row)) for row in rows}
    if layouts in ({(False, True)}, {(False, False, True)}):
        return 0, [*_COLUMNS[0][: len(rows[0]) - 1], "label"]
    return None


def _text(record: SampleRecord, key: str) -> str:
    if not isinstance(text := record.fields.get(key), str):
        raise ValueError(f"line {record.line} has no text under {key!r}")
    return text


def _classes(file: SampleFile) -> dict[str, int]:
    """The numbers of a classifier's classes, by their names."""
    config = find_companion(file, ["config.json"])
    try:
        names = json.loads(config.read_bytes()).get("id2label", {}) if config else {}
        return {str(name): int(number) for number, name in names.items()}
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{config} is damaged: {error}") from None
