"""Layouts in MindSpore's terms: a device arrangement, a tensor map and a tensor shape.

A map entry counts mesh axes from the right, -1 leaves the dimension whole, and a list of
entries puts several axes on it.
"""

from collections.abc import Sequence
from typing import TypedDict

from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh


class TensorLayout(TypedDict):
    device_arrangement: list[int]
    tensor_map: list[int | list[int]]
    tensor_shape: list[int]


def from_mindspore(
    device_arrangement: Sequence[int],
    tensor_map: Sequence[int | Sequence[int]],
    tensor_shape: Sequence[int],
) -> Layout:
    """The layout, on a mesh whose axis `mK` is the one that the map calls K."""
    rank = len(device_arrangement)
    mesh = Mesh(tuple((f"m{rank - 1 - i}", size) for i, size in enumerate(device_arrangement)))
    entries = [entry if isinstance(entry, Sequence) else [entry] for entry in tensor_map]
    if wrong := [k for entry in entries for k in entry if not -1 <= k < rank]:
        raise LayoutError(f"tensor map entry {wrong[0]} is outside -1 to {rank - 1}")
    splits = tuple(tuple(f"m{k}" for k in entry if k >= 0) for entry in entries)
    return Layout(mesh, tuple(tensor_shape), splits)


def to_mindspore(layout: Layout) -> TensorLayout:
    if layout.partial or layout.mesh != Mesh(layout.mesh.axes):
        raise LayoutError("a tensor map can express neither a partial sum nor a device order")
    number = {axis: k for k, axis in enumerate(reversed(layout.mesh.sizes))}
    entries = [[number[axis] for axis in axes] or [-1] for axes in layout.splits]
    return TensorLayout(
        device_arrangement=list(layout.mesh.sizes.values()),
        tensor_map=[entry if len(entry) > 1 else entry[0] for entry in entries],
        tensor_shape=list(layout.shape),
    )
