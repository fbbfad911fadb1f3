"""Describe how a tensor is split over the mesh, whatever the sizes of the model's inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from graphmill.engine import Array
from graphmill.plugins.reshard.layouts import Layout, Mesh

Dims = Mapping[str, int]


@dataclass(frozen=True, order=True)
class Size:
    """A number times some named input dimensions."""

    count: int = 1
    symbols: tuple[str, ...] = ()

    def __mul__(self, other: Size) -> Size:
        if self is ONE or other is ONE:
            return other if self is ONE else self
        return Size(self.count * other.count, tuple(sorted(self.symbols + other.symbols)))

    def over(self, other: Size) -> Size | None:
        """The quotient, if it is exact."""
        if other is ONE:
            return self
        if not other.count or self.common(other) != other:
            return None
        rest = Counter(self.symbols) - Counter(other.symbols) if other.symbols else None
        return Size(
            self.count // other.count, self.symbols if rest is None else (*rest.elements(),)
        )

    def common(self, other: Size) -> Size:
        """The greatest common divisor."""
        both = other.symbols and (*(Counter(self.symbols) & Counter(other.symbols)).elements(),)
        return Size(gcd(self.count, other.count), both)

    def at(self, dims: Dims) -> int:
        return self.count * prod(dims[name] for name in self.symbols)


ONE = Size()


@dataclass(frozen=True, order=True)
class Cut:
    """A dimension seen as [blocks, units, grain], whose units are divided among the devices.

    Twelve heads of 64 in a fused QKV weight are [3, 12, 64]. The units are a number, or one named
    input dimension.
    """

    units: Size
    blocks: Size = ONE
    grain: Size = ONE

    @property
    def whole(self) -> Size:
        return self.blocks * self.units * self.grain

    def within(self, outer: Size, inner: Size) -> Cut:
        """The same cut of a dimension that is [outer, this one, inner]."""
        return Cut(self.units, outer * self.blocks, self.grain * inner)

    def without(self, outer: Size, inner: Size) -> Cut | None:
        """The inverse of `within`, if the units lie wholly in the middle."""
        blocks, grain = self.blocks.over(outer), self.grain.over(inner)
        return Cut(self.units, blocks, grain) if blocks and grain else None

    def simplest(self, parts: int) -> Cut:
        """Return the canonical form of all cuts that give `parts` devices the same elements."""
        if self.units.symbols or self.units.count % parts:
            return self
        return Cut(Size(parts), self.blocks, self.grain * Size(self.units.count // parts))

    def share(self, mesh: Mesh, axis: str, rank: int, dims: Dims) -> int:
        """The size of the dimension on one rank."""
        return Placement((Split(axis, 0, self),)).region(mesh, [0], dims, rank).tile_shape[0]


@dataclass(frozen=True, order=True)
class Split:
    axis: str
    dim: int
    cut: Cut


class Region(NamedTuple):
    """A tile is `whole.reshape(view)[box].reshape(tile_shape)`."""

    view: tuple[int, ...]
    box: tuple[slice, ...]
    tile_shape: list[int]


@dataclass(frozen=True, order=True)
class Placement:
    """How a tensor is split: once at most for each mesh axis and each dimension."""

    splits: tuple[Split, ...] = ()
    partial: tuple[str, ...] = ()
    """The mesh axes along which the tiles have yet to be summed."""

    def views(self, mesh: Mesh) -> dict[int, list[tuple[Size, str | None]]]:
        """The parts that each split dimension is seen as, with the mesh axis of each."""
        views: dict[int, list[tuple[Size, str | None]]] = {}
        for split in self.splits:
            units, blocks, grain = split.cut.units, split.cut.blocks, split.cut.grain
            if units == Size(mesh.sizes[split.axis]):
                units, grain = units * grain, ONE
            parts = [(blocks, None), (units, split.axis), (grain, None)]
            views[split.dim] = [(size, axis) for size, axis in parts if axis or size != ONE]
        return views

    def layout(self, mesh: Mesh, shape: Sequence[int], dims: Dims) -> Layout:
        """Return the layout at these sizes. `shape` may be a tile's, as split sizes are not read.

        A dimension with fewer units than devices stays whole, because some kernels fail on empty
        tiles. That is sound: only dynamic units can be so few, and those are never summed over.
        """
        views, sizes, splits = self.views(mesh), [], []
        few = {s.axis for s in self.splits if s.cut.units.at(dims) < mesh.sizes[s.axis]}
        for dim, length in enumerate(shape):
            for size, axis in views.get(dim, [(Size(length), None)]):
                sizes.append(size.at(dims))
                splits.append((axis,) if axis and axis not in few else ())
        return Layout(mesh, tuple(sizes), tuple(splits), self.partial)

    def tile_shape(self, mesh: Mesh, shape: Sequence[int], dims: Dims, rank: int) -> list[int]:
        views, parts = self.views(mesh), iter(self.layout(mesh, shape, dims).tile_shape(rank))
        return [prod(next(parts) for _ in views.get(dim, [ONE])) for dim in range(len(shape))]

    def whole_shape(self, tile_shape: Sequence[int], dims: Dims) -> list[int]:
        whole = {split.dim: split.cut.whole.at(dims) for split in self.splits}
        return [whole.get(dim, size) for dim, size in enumerate(tile_shape)]

    def tile(self, mesh: Mesh, array: Array, dims: Dims, rank: int) -> Array:
        """One rank's part of a whole tensor."""
        if not self.splits:
            return array
        region = self.region(mesh, array.shape, dims, rank)
        return array.reshape(region.view)[region.box].reshape(region.tile_shape)

    def region(self, mesh: Mesh, shape: Sequence[int], dims: Dims, rank: int) -> Region:
        """Where one rank's tile lies in the whole tensor. Every run asks, so it is cached."""
        return _region(self, mesh, tuple(shape), tuple(dims.items()), rank)

    def largest_share(self, mesh: Mesh, dims: Dims, elements: int) -> int:
        """How many of a tensor's elements the fullest rank holds."""
        for split in self.splits:
            if (units := split.cut.units.at(dims)) >= (parts := mesh.sizes[split.axis]):
                elements = elements // units * -(-units // parts)
        return elements


WHOLE = Placement()


@lru_cache(maxsize=4096)
def _region(
    placement: Placement,
    mesh: Mesh,
    shape: tuple[int, ...],
    sizes: tuple[tuple[str, int], ...],
    rank: int,
) -> Region:
    dims = dict(sizes)
    layout = placement.layout(mesh, shape, dims)
    return Region(layout.shape, layout.tile(rank), placement.tile_shape(mesh, shape, dims, rank))
