"""The contents of small integer and boolean tensors, which is how models compute shapes.

The operators that only move data are written in numpy, so they serve for constants too.
"""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphmill.engine.shapes.dims import (
    Dim,
    at_least,
    bounds,
    floor_divide,
    is_size,
    maximum,
    minimum,
    product,
    unknown_value,
)
from graphmill.engine.shapes.rules import slice_range
from graphmill.engine.shapes.site import Array, Site, Unknown, boxed, static

Read = Callable[[int], Array]
"""Gives the contents of the input at an index."""
Move = Callable[[Site, Read, list[int]], Array]
"""Computes the output, whose shape is given."""
RANGES = {
    ir.DataType.BOOL: (0, 1),
    ir.DataType.INT32: (-(2**31), 2**31 - 1),
    ir.DataType.INT64: (-(2**63), 2**63 - 1),
}
"""The types whose elements are followed."""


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


def _decide(yes: bool, no: bool) -> Dim | None:
    return 1 if yes else 0 if no else None


def _equal(a: Dim, b: Dim) -> Dim | None:
    return _decide(a == b, at_least(a, b + 1) or at_least(b, a + 1))


def _divide(a: Dim, b: Dim) -> Dim | None:
    """Divide what is not negative. Div rounds toward zero, which only then is rounding down."""
    positive = at_least(b, 1) if isinstance(b, int) else at_least(b, 0)  # dividing by 0 fails
    return floor_divide(a, b) if positive and at_least(a, 0) else None


_SCALAR: dict[str, Callable[..., Dim | None]] = {
    "Abs": lambda a: a if at_least(a, 0) else -a if at_least(0, a) else None,
    "Add": operator.add,
    "And": minimum,
    "Div": _divide,
    "Equal": _equal,
    "Greater": lambda a, b: _decide(at_least(a, b + 1), at_least(b, a)),
    "GreaterOrEqual": lambda a, b: _decide(at_least(a, b), at_least(b, a + 1)),
    "Less": lambda a, b: _decide(at_least(b, a + 1), at_least(a, b)),
    "LessOrEqual": lambda a, b: _decide(at_least(b, a), at_least(a, b + 1)),
    "Max": lambda *values: reduce(maximum, values),
    "Min": lambda *values: reduce(minimum, values),
    "Mod": lambda a, b: None if (whole := _divide(a, b)) is None else a - whole * b,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": maximum,
    "Sub": operator.sub,
    "Where": lambda test, a, b: a if test == 1 or a == b else b if test == 0 else None,
}


def _cast(site: Site, shape: list[int], dtype: ir.DataType) -> list[Dim | None]:
    if site.fact().dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and RANGES[dtype][1] > 1:
        # PyTorch writes a Range's bounds as floats. Casts of whole numbers agree everywhere.
        return [int(n) if n.is_integer() else None for n in site.array(0).ravel().tolist()]
    if dtype is ir.DataType.BOOL and site.fact().dtype is not dtype:
        return [None if (zero := _equal(e, 0)) is None else 1 - zero for e in site.elements(0)]
    return list(site.elements(0))


def _filled(site: Site, shape: list[int], dtype: ir.DataType) -> list[Dim | None]:
    return [int(site.attr("value").numpy().item())] * int(np.prod(shape))


def _range(site: Site, shape: list[int], dtype: ir.DataType) -> list[Dim | None]:
    return [site.elements(0)[0] + site.elements(2)[0] * index for index in range(shape[0])]


def _whole(combine: Callable[[list[Dim]], Dim]) -> Callable[..., list[Dim | None]]:
    def rule(site: Site, shape: list[int], dtype: ir.DataType) -> list[Dim | None]:
        if np.prod(shape) != 1 or not site.elements(0):
            raise Unknown
        return [combine(site.elements(0))]

    return rule


_TENSOR: dict[str, Callable[[Site, list[int], ir.DataType], list[Dim | None]]] = {
    "Cast": _cast,
    "CastLike": _cast,
    "ConstantOfShape": _filled,
    "Range": _range,
    "ReduceProd": _whole(product),
    "ReduceSum": _whole(sum),
    "Shape": lambda site, *_: list(site.shape()[site.attr("start") : site.attr("end")]),
    "Size": lambda site, *_: [product(site.shape())],
}


def _computed(site: Site, shape: list[int], dtype: ir.DataType) -> list[Dim | None]:
    def read(index: int) -> Array:
        return boxed(site.elements(index), site.shape(index))

    op = "" if site.node.domain else site.node.op_type
    if op in _TENSOR:
        return _TENSOR[op](site, shape, dtype)
    if op in MOVES:
        return list(MOVES[op](site, read, shape).flat)
    if op in _SCALAR:
        operands = [np.broadcast_to(read(index), shape).flat for index in range(len(site.facts))]
        return [_SCALAR[op](*values) for values in zip(*operands, strict=True)]
    raise Unknown


def _fitted(element: Dim | None, dtype: ir.DataType) -> Dim:
    """Return the element, or a fresh unknown if it is not known or may have overflowed."""
    low, high = RANGES[dtype]
    if element is not None:
        if isinstance(element, int):
            if low <= element <= high:
                return element
        elif is_size(element) or (low <= (ends := bounds(element))[0] and ends[1] <= high):
            return element
    return unknown_value(low, high)


def opaque_elements(shape: list[int], dtype: ir.DataType) -> tuple[Dim, ...] | None:
    """Fresh symbols for a few unknown integers, so that two uses of one compare equal."""
    count = int(np.prod(shape))
    return tuple(_fitted(None, dtype) for _ in range(count)) if count <= 8 else None


def split_elements(site: Site, index: int, sizes: list[int]) -> tuple[Dim, ...]:
    """The contents of one output of a Split, whose outputs have these sizes on its axis."""
    parts = np.split(boxed(site.elements(0), site.shape()), np.cumsum(sizes), site.axis())
    return tuple(parts[index].flat)


def output_elements(site: Site, shape: list[int], dtype: ir.DataType) -> tuple[Dim, ...] | None:
    """The contents of the node's only output, which is small and of a type in RANGES."""
    try:
        elements = _computed(site, static(shape), dtype)
    except (Unknown, ValueError, IndexError):  # numpy's refusals: the node cannot run either
        return opaque_elements(shape, dtype)
    return tuple(_fitted(element, dtype) for element in elements)
