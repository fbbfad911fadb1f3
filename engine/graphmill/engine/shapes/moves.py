"""Numpy versions of the data movement operators, for constants and symbolic elements."""

from collections.abc import Callable

import numpy as np

from graphmill.engine.shapes.rules import slice_range
from graphmill.engine.shapes.site import Array, Site, Unknown, static

Read = Callable[[int], Array]
"""Gives the contents of the input at an index."""
Move = Callable[[Site, Read, list[int]], Array]
"""Computes the output, whose shape is given."""


def _reshape(site: Site, read: Read, shape: list[int]) -> Array:
    return read(0).reshape(shape)


def _slice(site: Site, read: Read, shape: list[int]) -> Array:
    data = read(0)
    index = [slice(None)] * data.ndim
    for axis, (start, end, step) in site.slices().items():
        first, count = static(slice_range(data.shape[axis], start, end, step))
        stop = first + count * step
        index[axis] = slice(first, stop if stop >= 0 else None, step) if count else slice(0)
    return data[tuple(index)]


def check_indices(indices: Array, size: int) -> None:
    """Raise Unknown if an index is out of range, so that the runtime reports it."""
    if indices.size and not (-size <= indices.min() and indices.max() < size):
        raise Unknown


def _gather(site: Site, read: Read, shape: list[int]) -> Array:
    data, indices = read(0), read(1)
    if indices.dtype == object:
        indices = np.array(static(list(indices.flat)), np.int64)
    check_indices(indices, data.shape[site.axis()])
    return np.take(data, indices.ravel(), site.axis()).reshape(shape)


MOVES: dict[str, Move] = {
    **dict.fromkeys(["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"], _reshape),
    "Concat": lambda site, read, _: np.concatenate(
        [read(index) for index in range(len(site.facts))], site.axis()
    ),
    "Expand": lambda site, read, shape: np.broadcast_to(read(0), shape),
    "Gather": _gather,
    "Slice": _slice,
    "Tile": lambda site, read, _: np.tile(read(0), static(site.elements(1))),
    "Transpose": lambda site, read, _: read(0).transpose(site.perm()),
}
