"""Find the dimensions that run through the graph, by joining neighbouring operations' factors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

import onnx_ir as ir

from graphmill.plugins.layout.equations import Factor
from graphmill.plugins.layout.placement import Cut, Placement, Size, Split
from graphmill.plugins.layout.program import LayoutProgram, Op
from graphmill.plugins.reshard.layouts import Mesh

MAX_CUTS = 6
"""The most cuts that one factor may have. Chains of reshapes can make very many."""
Spot = tuple[ir.Value, int, Cut]
"""A cut of one dimension of a tensor."""


@dataclass(frozen=True, eq=False)
class Way:
    """One way to split an operation: a cut of one of its factors."""

    op: Op
    factor: Factor
    cut: Cut

    @cached_property
    def spots(self) -> list[Spot]:
        return [
            (self.op.operands[operand], place.dim, self.cut.within(place.outer, place.inner))
            for operand, place in self.factor.places.items()
        ]

    def rivals(self, other: Way) -> bool:
        """Whether the two would cut the same dimension of some tensor."""
        theirs = other.factor.places
        return any(i in theirs and theirs[i].dim == p.dim for i, p in self.factor.places.items())


@dataclass(frozen=True)
class Strategy:
    """How one operation runs: what it splits along each mesh axis."""

    ways: Mapping[str, Way]
    placements: Mapping[ir.Value, Placement]

    @classmethod
    def of(cls, op: Op, ways: Mapping[str, Way], mesh: Mesh) -> Strategy:
        splits: dict[ir.Value, dict[Split, None]] = {value: {} for value in op.operands.values()}
        ways = {axis: ways[axis] for axis, size in mesh.axes if axis in ways and size > 1}
        for axis, way in ways.items():
            for value, dim, cut in way.spots:
                splits[value][Split(axis, dim, cut.simplest(mesh.sizes[axis]))] = None
        summed, writes = tuple(axis for axis, way in ways.items() if way.factor.summed), op.writes
        placements = {v: Placement((*s,), summed if v in writes else ()) for v, s in splits.items()}
        return cls(ways, placements)


@dataclass(eq=False)
class Dimension:
    """A dimension that runs through several operations, which can split it with no transfer."""

    name: str
    units: Size
    ways: list[Way] = field(default_factory=list)
    spots: dict[Spot, None] = field(default_factory=dict)

    def matches(self, pattern: str) -> list[Spot]:
        """Find where `pattern` names this dimension, as an input dimension or as `TENSOR:AXIS`."""
        if self.units.symbols and is_named(self.name, pattern):
            return list(self.spots)
        names = ((f"{spot[0].name}:{spot[1]}", spot) for spot in self.spots)
        return [spot for name, spot in names if is_named(name, pattern)]


def is_named(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def find_dimensions(program: LayoutProgram) -> list[Dimension]:
    ways = _spread_cuts(program)
    touching: dict[Spot, list[Way]] = defaultdict(list)
    for way in ways:
        for spot in way.spots:
            touching[spot].append(way)

    def unites(spot: Spot) -> bool:
        """Say whether splits join through this tensor.

        They do not if its producer leaves it whole, or if it is a given vector, such as a bias that
        two layers happen to share.
        """
        value = spot[0]
        if program.is_given(value):
            return len(program.sizes(value)) > 1
        return any(way.op.node is value.producer() for way in touching[spot])

    dimensions, seen = [], set()
    for first in ways:
        if first in seen:
            continue
        seen.add(first)
        members, spots = [first], dict[Spot, None]()
        for way in members:
            for spot in (spot for spot in way.spots if spot not in spots):
                spots[spot] = None
                joined = [w for w in touching[spot] if w not in seen] if unites(spot) else []
                seen.update(joined)
                members += dict.fromkeys(joined)
        value, dim, _ = max(
            spots, key=lambda spot: program.is_weight(spot[0]) * len(program.sizes(spot[0]))
        )
        dynamic = program.symbols.name(first.cut.units)
        name = program.symbols.declared[dynamic] if dynamic else f"{value.name}:{dim}"
        dimensions.append(Dimension(name, first.cut.units, members, spots))
    return dimensions


def _spread_cuts(program: LayoutProgram) -> list[Way]:
    """List every factor's cuts, including those that it inherits from its neighbours.

    This is how the split into attention heads reaches the weights.
    """
    users: dict[tuple[ir.Value, int], list[tuple[Op, Factor, int]]] = defaultdict(list)
    cuts: dict[Factor, list[Cut]] = defaultdict(list)
    ways: list[Way] = []

    def offer(op: Op, factor: Factor, cut: Cut | None) -> None:
        if cut is None or cut in cuts[factor] or len(cuts[factor]) == MAX_CUTS:
            return
        sizes = [factor.size, *(s for p in factor.places.values() for s in (p.outer, p.inner))]
        known = all(name in program.dims for size in sizes for name in size.symbols)
        if known and not (factor.summed and cut.units.symbols):
            cuts[factor].append(cut)
            ways.append(Way(op, factor, cut))

    for op in program.ops:
        operands = op.operands
        for factor in op.factors:
            for operand, place in factor.places.items():
                users[operands[operand], place.dim].append((op, factor, operand))
            size = factor.size
            if size.count > 1 if not size.symbols else size == Size(1, size.symbols[:1]):
                offer(op, factor, Cut(size))
    spread = set()
    for way in ways:
        for spot in way.spots:
            if spot not in spread:
                spread.add(spot)
                for op, factor, operand in users[spot[:2]]:
                    place = factor.places[operand]
                    offer(op, factor, spot[2].without(place.outer, place.inner))
    return ways


def pinned_by(pattern: str, dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Find the dimensions that a pin names. Of several cuts of one axis it means the outermost."""
    best: dict[tuple[ir.Value, int], tuple[tuple[int, ...], Dimension]] = {}
    for dimension in dimensions:
        for value, dim, cut in dimension.matches(pattern):
            merit = (-len(cut.blocks.symbols), -cut.blocks.count, len(dimension.ways))
            if (value, dim) not in best or merit > best[value, dim][0]:
                best[value, dim] = merit, dimension
    return list(dict.fromkeys(dimension for _, dimension in best.values()))
