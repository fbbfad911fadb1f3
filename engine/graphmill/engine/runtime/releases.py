"""Work out the oldest onnxruntime that loads a model.

The table says in which release each IR version, opset, kernel and attribute first came. It is
written by `tests/downstream/survey_onnxruntime.py`, from the releases themselves.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.model.graphs import bodies, op_name, walk
from graphmill.engine.model.operators import signature
from graphmill.engine.shapes.inference import Shapes

Version = tuple[int, int]
Needs = dict[str, Version]
"""Things that a model uses, in words, each with the first release that has it."""

TABLE = Path(__file__).with_suffix(".json")
OLDEST_KNOWN: Version = (1, 16)
"""The first release that lists its kernels. What it has may be older still."""
OPSETS = {"": "opset", "ai.onnx.ml": "ai.onnx.ml opset"}
MICROSOFT = "com.microsoft"
_KERNELS = {"CastLike": "Cast", "GreaterOrEqual": "Greater", "LessOrEqual": "Less"}
"""Operators that onnxruntime runs by another's kernel."""


def parse_version(text: str) -> Version:
    """The release that `1.20.1` belongs to. A build such as `1.22.0-dev` may lack any of 1.22."""
    major, minor, *_ = map(int, re.findall(r"\d+", text))
    return major, minor - ("dev" in text)


def version_text(version: Version) -> str:
    return "{}.{}".format(*version)


def minimum_version(needs: Needs) -> Version:
    return max(needs.values(), default=OLDEST_KNOWN)


def model_needs(model: ir.Model, shapes: Shapes | None = None) -> Needs:
    """All that `model` uses and that some release of onnxruntime lacks."""
    dtype = (shapes or Shapes(model)).dtype
    needs = _numbered("IR version", model.ir_version)
    for body in bodies(model):
        for domain, kind in OPSETS.items():
            if domain in body.opset_imports:
                needs |= _numbered(kind, body.opset_imports[domain])
        for node in walk(body):
            needs |= node_needs(node, body.opset_imports, dtype)
    return needs


def opset_version(opset: int) -> Version:
    return minimum_version(_numbered(OPSETS[""], opset))


def node_needs(
    node: ir.Node, opsets: Mapping[str, int], dtype: Callable[[ir.Value], ir.DataType | None]
) -> Needs:
    """What `node` needs beyond its opset: a kernel for its types, or an attribute or input."""
    name = op_name(node)
    kernel = _KERNELS.get(name, name)
    known = signature(node.domain, kernel.rpartition(".")[2], opsets.get(node.domain))
    since = _table().get(f"{kernel}-{known.schema.since_version if known else 1}", {})
    if node.domain == MICROSOFT:
        since = {"": OLDEST_KNOWN} | since
    if not since:
        return {}
    traits = (trait for trait in _traits(node, dtype) if trait in since)
    return {f"{name} with {trait}" if trait else name: since[trait] for trait in traits}


def _traits(node: ir.Node, dtype: Callable[[ir.Value], ir.DataType | None]) -> Iterator[str]:
    yield ""
    for name, attribute in node.attributes.data.items():
        yield name
        if attribute.type is ir.AttributeType.INT:
            yield f"{name}={attribute.value}"
    for side, values in (("input", node.inputs), ("output", node.outputs)):
        for index, value in enumerate(values):
            if value is not None and value.name != "":
                yield f"{side} {index}"
                if element := dtype(value):
                    yield f"{element.name.lower()} {side} {index}"


def _numbered(kind: str, number: int) -> Needs:
    """An IR version or an opset. One beyond the table needs a release beyond it."""
    table = _table()
    if since := table.get(subject := f"{kind} {number}"):
        return {subject: since[""]}
    if any(f"{kind} {older}" in table for older in range(min(number, 100))):
        major, minor = max(version for traits in table.values() for version in traits.values())
        return {subject: (major, minor + 1)}
    return {subject: OLDEST_KNOWN}


@cache
def _table() -> dict[str, dict[str, Version]]:
    return {
        subject: {trait: parse_version(text) for trait, text in traits.items()}
        for subject, traits in json.loads(TABLE.read_bytes()).items()
    }
