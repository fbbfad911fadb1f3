"""A chosen layout, as the steps that every rank takes, with their memory, traffic and time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, starmap
from math import prod

import onnx_ir as ir

from graphmill.engine import size_at
from graphmill.plugins.layout.dimensions import Strategy
from graphmill.plugins.layout.options import DeviceFigures
from graphmill.plugins.layout.placement import WHOLE, Placement
from graphmill.plugins.layout.program import LayoutProgram, Op
from graphmill.plugins.layout.rules import LOOKUP
from graphmill.plugins.reshard.layouts import Mesh
from graphmill.plugins.reshard.planner import plan_transfer
from graphmill.plugins.reshard.steps import Plan as Transfer

Tile = tuple[ir.Value, Placement]
STAGE_S = 5e-5
"""What it costs to leave onnxruntime and enter it again."""
MAX_EXACT_GRID = 4
"""On a grid of more devices, planning each of some 10,000 possible transfers takes too long."""


@dataclass(frozen=True)
class Compute:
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
class TileSizes:
    """Computes tile sizes and traffic on one mesh, at the planned sizes."""

    program: LayoutProgram
    mesh: Mesh

    def tile_bytes(self, value: ir.Value, placement: Placement) -> int:
        """Return the size of the largest tile."""
        elements = prod(self.program.sizes(value))
        share = placement.largest_share(self.mesh, self.program.dims, elements)
        return self.program.bytes_of(value, share)

    def extra_bytes(self, op: Op, strategy: Strategy) -> int:
        """The memory that an operation needs beside its operands.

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
class LayoutPlan(TileSizes):
    strategies: Mapping[Op, Strategy]
    """Each operation's strategy, in the order of running."""
    held: Mapping[ir.Value, Placement]
    """The placement in which each computed tensor is kept, so that its readers share one move."""
    objective: str
    gap: float

    @cached_property
    def steps(self) -> list[Compute | Move]:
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
        """The most bytes of weights and live tensors that any rank holds at one time."""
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

    def _around(self, op: Op, strategy: Strategy) -> Iterator[Compute | Move]:
        reads = []
        for value in op.reads:
            wanted = self._any_tile(value) if op.measures else strategy.placements[value]
            if self.held.get(value, wanted) != wanted:
                yield Move(value, self.held[value], wanted)
            reads.append((value, wanted))
        writes = tuple((value, strategy.placements[value]) for value in op.writes)
        yield Compute(op, strategy, tuple(reads), writes)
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


@dataclass(frozen=True)
class Costs:
    tiles: TileSizes
    figures: DeviceFigures

    def run_s(self, op: Op, strategy: Strategy) -> float:
        """2 * multiply-adds / arithmetic rate + bytes read and written / memory bandwidth."""
        program, figures = self.tiles.program, self.figures
        if op.folded or op.rule.equation is None:  # a reshape moves no data
            return 0.0
        work = float(size_at(op.work, program.dims) or 0)
        work *= prod(program.sizes(op.writes[0])) if work else 0
        for axis, way in strategy.ways.items():
            units = max(way.cut.units.at(program.dims), 1)
            work *= -(-units // self.tiles.mesh.sizes[axis]) / units
        dtypes = map(program.shapes.dtype, op.reads[:2])
        is_integer = any(dtype and dtype.is_integer() for dtype in dtypes)
        rate = (is_integer and figures.integer_ops) or figures.flops
        # An operation that does no arithmetic reads no more than it writes.
        touched = strategy.placements if op.work else op.writes
        moved = sum(self.tiles.tile_bytes(value, strategy.placements[value]) for value in touched)
        return 2 * work / rate + moved / figures.memory_bandwidth

    def move_s(self, move: Move) -> float:
        """Rounds of messages * latency + bytes that the busiest rank receives / link bandwidth."""
        rounds, received = self._traffic(move)
        return (
            STAGE_S
            + rounds * self.figures.link_latency_s
            + received / self.figures.link_bandwidth
            + self.tiles.tile_bytes(move.value, move.target) / self.figures.memory_bandwidth
        )

    def rounds(self, plan: LayoutPlan) -> int:
        """How often the ranks wait for each other in one run."""
        return sum(self._traffic(step)[0] for step in plan.steps if isinstance(step, Move))

    def plan_s(self, plan: LayoutPlan) -> float:
        """One run, from handing out the inputs to holding the whole outputs."""
        if plan.mesh.size == 1:
            return self.one_device_s()
        program, figures = plan.program, self.figures
        steps_s = sum(
            self.run_s(step.op, step.strategy) if isinstance(step, Compute) else self.move_s(step)
            for step in plan.steps
        )
        inputs = {t for s in plan.steps for t in s.reads if t[0].is_graph_input()}
        sent = sum(plan.tile_bytes(*tile) for tile in inputs if not program.is_weight(tile[0]))
        returned = sum(program.bytes_of(value) for value, _ in plan.results)
        joined = sum(program.bytes_of(value) for value, held in plan.results if held != WHOLE)
        return (
            steps_s
            + 2 * figures.link_latency_s
            + (sent * plan.mesh.size + returned) / figures.link_bandwidth
            + joined / figures.memory_bandwidth
        )

    def one_device_s(self) -> float:
        """One run of the whole model in one session."""
        ops, mesh = self.tiles.program.ops, self.tiles.mesh
        return sum(self.run_s(op, Strategy.of(op, {}, mesh)) for op in ops)

    def _traffic(self, move: Move) -> tuple[int, float]:
        """The rounds of messages, and the bytes that the busiest rank receives."""
        mesh, program = self.tiles.mesh, self.tiles.program
        if move.source == move.target:
            return 1, program.bytes_of(move.value)
        if len(mesh.axes) > 1 and mesh.size > MAX_EXACT_GRID:
            return _axis_by_axis(move, mesh, self.tiles.tile_bytes(move.value, move.source))
        transfer = self.tiles.transfer(move)
        rounds = sum(
            1 if step.is_pairwise_sum else len(step.rounds)
            for step in transfer.steps
            if step.kind != "slice"
        )
        return rounds, program.bytes_of(move.value, max(transfer.received))


def _axis_by_axis(move: Move, mesh: Mesh, tile_bytes: float) -> tuple[int, float]:
    """Rounds and bytes received with one collective for each axis, those that shrink first."""
    before, after = ({s.axis: s for s in p.splits} for p in (move.source, move.target))
    rounds, received = 0, 0.0
    for axis in sorted(mesh.sizes, key=lambda axis: (axis in before) - (axis in after)):
        parts, summed = mesh.sizes[axis], axis in move.source.partial
        gathered = axis not in after and (summed or axis in before)
        if summed or (axis in before and axis in after and before[axis] != after[axis]):
            rounds, received = rounds + 1, received + tile_bytes * (parts - 1) / parts
        if summed or (axis in after and axis not in before):
            tile_bytes /= parts
        if gathered:
            rounds, received = rounds + 1, received + tile_bytes * (parts - 1)
            tile_bytes *= parts
    return rounds, received
