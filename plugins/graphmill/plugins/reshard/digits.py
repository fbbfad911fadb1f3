"""The planner's representation of a layout, in terms of the prime digits of a device's number.

Devices that differ in a digit of radix p hold copies, or partial sums, or different elements. In
the last case the digit has a stride s, and a device keeps the flat positions for which `position //
s % p` equals its digit. The shape plays no part in this, so a reshape is free.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from math import lcm, prod

from graphmill.plugins.reshard.layouts import Layout, Mesh
from graphmill.plugins.reshard.refine import (
    cuts_of,
    is_chain,
    on_one_shape,
    parts_of,
    refine_mesh,
    sizes_between,
)

COPY = 0
ADDEND = -1
State = tuple[int, ...]
"""For each digit, COPY, ADDEND or its stride."""


@dataclass(frozen=True)
class Space:
    """One transfer, in terms of digits.

    An unevenly split dimension is treated as a small even one, with one element for each of its
    finest blocks. Only its leading digits may be split.
    """

    mesh: Mesh
    """One axis for each digit."""
    coarse: Mesh
    """The same devices, on the mesh that the caller gave."""
    elements: int
    start: State
    goal: State
    uneven: tuple[tuple[int, int, int], ...]
    """For each unevenly split dimension: its stride, the stride above it, and its real size."""
    dimensions: tuple[int, ...]
    """The strides of the caller's dimensions, which steps keep where they can."""

    @cached_property
    def radices(self) -> tuple[int, ...]:
        return tuple(self.mesh.sizes.values())

    def cuts(self, *states: State) -> set[int]:
        cuts = {1, self.elements, *(cut for low, high, _ in self.uneven for cut in (low, high))}
        for state in states:
            for stride, radix in zip(state, self.radices, strict=True):
                if stride > 0:
                    cuts.update((stride, stride * radix))
        return cuts

    def compatible(self, *states: State) -> bool:
        """Say whether one shape can express all these states."""
        for low, high, _ in self.uneven:
            if any(low < top < high for state in states for top in self._run_tops(state)):
                return False
        return is_chain(self.cuts(*states))

    def copies(self, state: State) -> int:
        """Count the devices that hold each element, or a partial sum of it."""
        return prod(radix for role, radix in zip(state, self.radices, strict=True) if role <= 0)

    def layouts(self, before: State, after: State) -> tuple[Layout, Layout]:
        """Convert two compatible states to layouts of one shape, as coarse as it can be."""
        cuts = self.cuts() | self._run_tops(before) | self._run_tops(after)
        needed = self.cuts(before, after)
        for stride in self.dimensions:
            if is_chain([*needed, *cuts, stride]):
                cuts.add(stride)
        bounds = list(pairwise(sorted(cuts)))[::-1] or [(1, 1)]
        real = {low: size for low, _, size in self.uneven}
        shape = tuple(real.get(low, high // low) for low, high in bounds)

        def layout(state: State) -> Layout:
            named = sorted(zip(state, self.mesh.sizes, strict=True), reverse=True)
            splits = (tuple(n for s, n in named if low <= s < high) for low, high in bounds)
            partial = tuple(name for role, name in named if role == ADDEND)
            return Layout(self.mesh, shape, tuple(splits), partial)

        return self._rejoined(layout(before), layout(after))

    def _run_tops(self, state: State) -> set[int]:
        """Find where each run of adjacent strides ends. A dimension must begin there."""
        tops = {s * radix for s, radix in zip(state, self.radices, strict=True) if s > 0}
        return tops - set(state)

    def _rejoined(self, source: Layout, target: Layout) -> tuple[Layout, Layout]:
        """Merge the digits of an axis back into it, where they stay together on both sides."""
        whole: dict[str, str] = {}
        for axis in self.coarse.sizes:
            parts = parts_of([axis], self.coarse, self.mesh)
            if len(parts) > 1 and _together(parts, source) and _together(parts, target):
                whole |= dict.fromkeys(parts, axis)
        if not whole:
            return source, target

        def renamed(axes: Sequence[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(whole.get(axis, axis) for axis in axes))

        sizes = self.coarse.sizes | self.mesh.sizes
        axes = tuple((axis, sizes[axis]) for axis in renamed(list(self.mesh.sizes)))
        mesh = Mesh(axes, self.mesh.devices)
        first, second = (
            Layout(mesh, side.shape, tuple(map(renamed, side.splits)), renamed(side.partial))
            for side in (source, target)
        )
        return first, second


def spaces(source: Layout, target: Layout) -> Iterator[Space]:
    """Yield the transfer for each order of digits that both meshes allow: 6 is 2x3 or 3x2."""
    coarse = source.mesh
    if not (source.even and target.even):
        source, target = on_one_shape(source, target)
        if source.shape != target.shape:
            return
    mesh_cuts = {*cuts_of(source.mesh.sizes.values()), *cuts_of(target.mesh.sizes.values())}
    if source.mesh.devices != target.mesh.devices or not is_chain(mesh_cuts):
        return
    source_shape, target_shape = list(source.shape), list(target.shape)
    ragged = {
        dim for side in (source, target) for dim, n in enumerate(side.counts) if side.shape[dim] % n
    }
    for dim in ragged:
        source_shape[dim] = target_shape[dim] = lcm(source.counts[dim], target.counts[dim])
    above = _strides(source_shape)
    uneven = tuple((above[dim + 1], above[dim], source.shape[dim]) for dim in sorted(ragged))
    dimensions = (*above, *_strides(target_shape))
    for orders in product(*map(_prime_orders, sizes_between(mesh_cuts))):
        mesh = refine_mesh(coarse, cuts_of(prime for order in orders for prime in order))
        start, goal = _state(source, source_shape, mesh), _state(target, target_shape, mesh)
        yield Space(mesh, coarse, above[0], start, goal, uneven, dimensions)


def _strides(shape: Sequence[int]) -> list[int]:
    """Return the number of elements, followed by each dimension's stride."""
    return cuts_of(reversed(shape))[::-1]


def _state(layout: Layout, shape: Sequence[int], mesh: Mesh) -> State:
    roles = dict.fromkeys(mesh.sizes, COPY)
    roles |= dict.fromkeys(parts_of(layout.partial, layout.mesh, mesh), ADDEND)
    for stride, axes in zip(_strides(shape), layout.splits, strict=False):
        for digit in parts_of(axes, layout.mesh, mesh):
            roles[digit] = stride = stride // mesh.sizes[digit]
    return tuple(roles.values())


def _prime_orders(number: int) -> list[tuple[int, ...]]:
    primes: list[int] = []
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % prime for prime in primes):
            primes.append(factor)
    return [(p, *rest) for p in primes for rest in _prime_orders(number // p)] or [()]


def _together(parts: tuple[str, ...], layout: Layout) -> bool:
    for axes in (*layout.splits, layout.partial):
        if parts[0] in axes:
            return axes[axes.index(parts[0]) :][: len(parts)] == parts
    return not set(parts) & {*layout.split_axes, *layout.partial}
