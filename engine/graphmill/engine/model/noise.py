"""Making a model that draws random numbers comparable with a changed copy of it."""

import zlib
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.model.graphs import bodies, op_name, walk
from graphmill.engine.model.load import load_model
from graphmill.engine.model.operators import is_random


def seed_for(output: str) -> int:
    """The seed of the random operator that makes this value. It is exact as a float."""
    return zlib.crc32(output.encode()) % 2**23 + 1


def with_fixed_noise(model: Path | ir.Model) -> Path | ir.Model:
    """The model itself, or if it has random operators without a seed, a copy with seeds.

    Two models with the same random operators then draw the same numbers, provided that each is
    newly opened and gets the same calls in the same order.
    """
    loaded = load_model(model) if isinstance(model, Path) else model
    if not _unseeded(loaded):
        return model
    copy = loaded.clone()
    copy.meta.update(loaded.meta)
    for node in _unseeded(copy):
        seed = seed_for(node.outputs[0].name or "")
        is_whole = node.op_type == "Dropout"
        node.attributes.add(
            ir.AttrInt64("seed", seed) if is_whole else ir.AttrFloat32("seed", seed)
        )
    return copy


def _unseeded(model: ir.Model) -> list[ir.Node]:
    nodes = (node for body in bodies(model) for node in walk(body))
    return [n for n in nodes if is_random(op_name(n), n.inputs) and "seed" not in n.attributes]
