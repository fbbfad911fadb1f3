"""Rejecting misspelt operator and attribute names, which would otherwise silently never match."""

from collections.abc import Collection, Iterator

import onnx

from graphmill.engine.errors import unknown_name


def check_spelling(operators: Collection[str], keywords: Collection[str] = ()) -> None:
    """Each standard operator exists, and each keyword belongs to one of them, in some opset."""
    standard = [name for name in operators if "." not in name]
    for name in standard:
        if not onnx.defs.has(name):
            known = (schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
            raise unknown_name("operator", name, known)
    if standard and len(standard) == len(operators):
        for keyword in keywords:
            if keyword not in _keywords(standard):
                raise unknown_name(f"{standard[0]} attribute", keyword, set(_keywords(standard)))


def _keywords(operators: Collection[str]) -> Iterator[str]:
    """Attributes and inputs, the newest first, since a search mostly ends there."""
    for name in operators:
        opset = onnx.defs.onnx_opset_version()
        while onnx.defs.has(name, opset):
            schema = onnx.defs.get_schema(name, opset)
            yield from schema.attributes
            yield from (formal.name for formal in schema.inputs)
            opset = schema.since_version - 1
