"""A chosen layout, as the steps that every rank takes, with their memory and traffic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, starmap
from math import prod

import onnx_ir as ir

from graphmill.plugins.layout.dimensions import Strategy
from graphmill.plugins.layout.placement import WHOLE, Placement
from graphmill.plugins.layout.program import LayoutProgram, Op
from graphmill.plugins.layout.rules import LOOKUP
from graphmill.plugins.reshard.layouts import Mesh
from graphmill.plugins.reshard.planner import plan_transfer
from graphmill.plugins.reshard.steps import Plan as Transfer

Tile = tuple[ir.Value, Placement]


@dataclass(frozen=True)
class Run:
    op: Op
    strategy: Strategy
    reads: tuple[Tile, ...]
    writes: tuple[Tile, ...]


@dataclass(frozen=True)
class Move:
    """A transfer between placements. From whole to whole, it broadcasts rank 0's random tensor."""

    value: ir.Value
    source: Placement
    target: Placement

    @property
    def reads(self) -> tuple[Tile, ...]:
        return ((self.value, self.source),)

    @property
    def writes(self) -> tuple[Tile, ...]:
        return ((self.value, self.target),)


@dataclass(frozen=True)
class Scales:
    """Computes tile sizes and traffic on one mesh, at the planned sizes."""

    program: LayoutProgram
    mesh: Mesh

    def tile_bytes(self, value: ir.Value, placement: Placement) -> int:
        """Return the size of the largest tile."""
        elements = prod(self.program.sizes(value))
        share = placement.largest_share(self.mesh, self.program.dims, elements)
        return self.program.bytes_of(value, share)

    def extra_bytes(self, op: Op, strategy: Strategy) -> int:
        """What an operation keeps for itself.

        That is a copy of each shared weight that it repacks, and the table of 32-bit row numbers
        with which a rank finds its rows of an embedding.
        """
        factors = (way.factor for way in strategy.ways.values())
        copied = (value for value in op.repacked if len(self.program.readers[value]) > 1)
        return sum(4 * factor.size.count for factor in factors if factor.letter == LOOKUP) + sum(
            self.tile_bytes(value, strategy.placements[value]) for value in copied
        )

    def transfer(self, move: Move) -> Transfer:
        shape, dims = self.program.sizes(move.value), self.program.dims
        return plan_transfer(
            *(p.layout(self.mesh, shape, dims) for p in (move.source, move.target))
        )

    def collectives(self, move: Move) -> list[str]:
        if move.source == move.target:
            return ["broadcast"]
        return [step.kind for step in self.transfer(move).steps]

    def received_bytes(self, move: Move) -> list[int]:
        """Return what each rank receives."""
        if move.source == move.target:
            return [0] + [self.program.bytes_of(move.value)] * (self.mesh.size - 1)
        return [self.program.bytes_of(move.value, n) for n in self.transfer(move).received]


@dataclass(frozen=True)
class LayoutPlan(Scales):
    strategies: Mapping[Op, Strategy]
    """Each operation's strategy, in the order of running."""
    held: Mapping[ir.Value, Placement]
    """The placement in which each computed tensor is kept, so that its readers share one move."""
    objective: str
    gap: float

    @cached_property
    def steps(self) -> list[Run | Move]:
        return [
            step for op, strategy in self.strategies.items() for step in self._around(op, strategy)
        ]

    @cached_property
    def results(self) -> list[Tile]:
        return [(value, self.held.get(value, WHOLE)) for value in self.program.model.graph.outputs]

    @cached_property
    def traffic_bytes(self) -> int:
        """What all ranks together receive from each other in one run."""
        return sum(sum(self.received_bytes(s)) for s in self.steps if isinstance(s, Move))

    @cached_property
    def peak_bytes(self) -> int:
        """The weights and live tensors of the fullest rank, at its fullest."""
        end = len(self.steps)
        changes = [0] * (end + 2)
        needed = dict.fromkeys(self.results, end)

        def hold(tile: Tile, first: int, last: int) -> None:
            changes[first] += self.tile_bytes(*tile)
            changes[last + 1] -= self.tile_bytes(*tile)

        for index, step in reversed(list(enumerate(self.steps))):
            for tile in step.writes:
                if tile not in step.reads:
                    hold(tile, index, needed.pop(tile, index))
            for tile in step.reads:
                needed.setdefault(tile, index)
        for tile, last in needed.items():
            hold(tile, 0, end if self.program.is_weight(tile[0]) else last)
        return max(accumulate(changes)) + sum(starmap(self.extra_bytes, self.strategies.items()))

    def _around(self, op: Op, strategy: Strategy) -> Iterator[Run | Move]:
        reads = []
        for value in op.reads:
            wanted = self._any_tile(value) if op.measures else strategy.placements[value]
            if self.held.get(value, wanted) != wanted:
                yield Move(value, self.held[value], wanted)
            reads.append((value, wanted))
        writes = tuple((value, strategy.placements[value]) for value in op.writes)
        yield Run(op, strategy, tuple(reads), writes)
        for value, made in writes:
            if op.random and self.mesh.size > 1:
                yield Move(value, WHOLE, WHOLE)
            if self.held[value] != made:
                yield Move(value, made, self.held[value])

    def _any_tile(self, value: ir.Value) -> Placement:
        if value in self.held:
            return self.held[value]
        readers = (op for op in self.program.readers[value] if not op.measures)
        return next((self.strategies[op].placements[value] for op in readers), WHOLE)
