"""`Fact` is what is proved of a value. `Site` is a node with the facts of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphmill.engine.model.operators import attribute, signature
from graphmill.engine.shapes.dims import Dim, unknown

Shape = tuple[Dim, ...]
"""A tuple of `Dim`."""
Array = NDArray[Any]
"""A numpy array."""
MAX_ELEMENTS = 64
"""Integer and boolean tensors up to this size are followed element by element."""
_Known = TypeVar("_Known")


class Unknown(Exception):
    """Something needed is not proved. A rule that raises it declines."""


def proved(fact: _Known | None) -> _Known:
    """Return `fact`, or raise Unknown if it is None."""
    if fact is None:
        raise Unknown
    return fact


@dataclass(frozen=True, slots=True)
class Fact:
    """What is proved of one tensor. None is "not known"."""

    dtype: ir.DataType | None = None
    """The element type."""
    shape: Shape | None = None
    """The dimensions, each a number or symbolic."""
    elements: tuple[Dim, ...] | None = None
    """The flattened contents of a small integer tensor. Booleans are 0 and 1."""
    tensor: ir.TensorProtocol | None = None
    """Set for a constant."""


class Site:
    """A node, its attributes and the facts of its inputs. Accessors raise Unknown."""

    __slots__ = ("facts", "node", "opset", "signature")

    def __init__(self, node: ir.Node, facts: Sequence[Fact | None], opsets: Mapping[str, int]):
        self.node = node
        """The onnx-ir node."""
        self.facts = facts
        """What is proved of each input."""
        self.opset = opsets.get(node.domain)
        """The version of the node's domain."""
        self.signature = signature(node.domain, node.op_type, self.opset)
        """The operator's schema, for `attribute_key`."""

    def attr(self, name: str) -> Any:
        """The attribute's value, else its default, else None."""
        return attribute(self.node, name, self.signature)

    def position(self, name: str) -> int | None:
        """The index of the input that the standard calls `name`, if the node is given it."""
        if not self.signature or name not in self.signature.inputs:
            return None
        index = self.signature.inputs.index(name)
        return index if self.has(index) else None

    def has(self, index: int) -> bool:
        """Whether the node is given this input."""
        return index < len(self.facts) and self.facts[index] is not None

    def fact(self, index: int = 0) -> Fact:
        """What is proved of one input."""
        if index >= len(self.facts) or (fact := self.facts[index]) is None:
            raise Unknown
        return fact

    def shape(self, index: int = 0) -> Shape:
        """An input's shape."""
        return proved(self.fact(index).shape)

    def array(self, index: int) -> Array:
        """A constant input."""
        return proved(self.fact(index).tensor).numpy()

    def elements(self, index: int) -> list[Dim]:
        """The flattened contents of a small integer input."""
        return list(proved(self.fact(index).elements))

    def dims(self, name: str) -> list[Dim] | None:
        """An integer list that is an attribute or an input, as the opset has it; None if absent."""
        index = self.position(name)
        return self.attr(name) if index is None else self.elements(index)

    def ints(self, name: str) -> list[int] | None:
        """Like `dims`, where every entry is a known number."""
        return None if (dims := self.dims(name)) is None else static(dims)

    def axis(self, name: str = "axis", rank: int | None = None) -> int:
        """An axis attribute, counted from the front."""
        return normalize([self.attr(name)], len(self.shape()) if rank is None else rank)[0]

    def axes(self, rank: int | None = None) -> list[int] | None:
        """The `axes`, counted from the front; None if absent."""
        if (axes := self.ints("axes")) is None:
            return None
        return normalize(axes, len(self.shape()) if rank is None else rank)

    def perm(self) -> list[int]:
        """A Transpose's permutation, which by default reverses the axes."""
        return self.attr("perm") or list(reversed(range(len(self.shape()))))

    def slices(self) -> dict[int, tuple[Dim, Dim, int]]:
        """A Slice's start, end and step by axis, as written."""
        starts, ends = self.dims("starts") or [], self.dims("ends") or []
        axes = self.axes() or range(len(starts))
        steps = self.ints("steps") or [1] * len(starts)
        if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
            raise Unknown
        return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


def static(dims: Sequence[Dim]) -> list[int]:
    """Return the dimensions as integers. Raises Unknown if one is symbolic."""
    numbers = [dim for dim in dims if isinstance(dim, int)]
    if len(numbers) != len(dims):
        raise Unknown
    return numbers


def normalize(axes: Sequence[int], rank: int) -> list[int]:
    """Make negative axes positive. Raises Unknown for invalid or repeated ones."""
    if any(axis is None or not -rank <= axis < rank for axis in axes):
        raise Unknown
    normal = [axis % rank for axis in axes]
    if len(set(normal)) != len(normal):
        raise Unknown
    return normal


def unknown_shape(rank: int) -> Shape:
    return tuple(unknown() for _ in range(rank))


def boxed(elements: Sequence[Dim], shape: Sequence[Dim]) -> Array:
    """Symbolic elements as an array that numpy can rearrange."""
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(static(shape))


ShapeRule = Callable[[Site], Shape | Fact | list[Shape | Fact | None] | None]
"""Takes a `Site`, and returns a `Fact`, a list with one for each output, or None. A bare `Shape`
will do where ONNX knows the type."""
