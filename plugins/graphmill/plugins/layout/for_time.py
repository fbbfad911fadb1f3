"""Find the fastest layout within a memory budget, by choosing a strategy for each operation.

Operation i runs at moment 2i. At 2i + 1 its outputs move to the placements that they are held in.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from graphmill.engine import Effort
from graphmill.plugins.layout.dimensions import Dimension, Strategy, Way
from graphmill.plugins.layout.placement import WHOLE, Placement
from graphmill.plugins.layout.plan import Costs, LayoutPlan, Move
from graphmill.plugins.layout.program import LayoutProgram, Op
from graphmill.plugins.layout.solvers.least_time import (
    ChoiceProblem,
    CostTable,
    MemoryUse,
    OverLimit,
    Table,
    least_time,
)
from graphmill.plugins.reshard.layouts import Mesh


@dataclass(frozen=True)
class _Port:
    """A tensor's placement under each choice of one node of the problem."""

    node: int
    placements: tuple[Placement, ...]
    moment: int = 0


def plan_for_time(
    costs: Costs,
    dimensions: Sequence[Dimension],
    pins: Mapping[Dimension, str],
    budget_bytes: int,
    effort: Effort,
) -> LayoutPlan:
    """Find the fastest plan on one mesh. Raises OverLimit if none fits the budget."""
    program, mesh = costs.tiles.program, costs.tiles.mesh
    strategies = strategies_by_op(program, mesh, dimensions, pins)
    if not all(strategies.values()):
        raise OverLimit(None, proved=True)
    builder = _Builder(costs, strategies)
    problem = builder.problem
    solution = least_time(problem, budget_bytes, effort, fallback=[0] * len(problem.counts))
    chosen = {op: own[solution.choices[node]] for node, (op, own) in enumerate(strategies.items())}
    held = {v: port.placements[solution.choices[port.node]] for v, port in builder.held.items()}
    return LayoutPlan(program, mesh, chosen, held, "time", solution.gap)


def strategies_by_op(
    program: LayoutProgram,
    mesh: Mesh,
    dimensions: Sequence[Dimension],
    pins: Mapping[Dimension, str],
) -> dict[Op, list[Strategy]]:
    """List each operation's strategies.

    Along each mesh axis it splits one factor or none. A pin on that axis leaves only the pinned.
    """
    free: dict[Op, list[Way]] = defaultdict(list)
    pinned: dict[tuple[Op, str], list[Way]] = defaultdict(list)
    for dimension in dimensions:
        for way in dimension.ways:
            (pinned[way.op, pins[dimension]] if dimension in pins else free[way.op]).append(way)
    strategies = {}
    for op in program.ops:
        found: list[dict[str, Way]] = [{}]
        for axis, parts in mesh.axes:
            enough = [way for way in free[op] if way.cut.units.at(program.dims) >= parts > 1]
            ways = {
                (op.factors.index(way.factor), way.cut.simplest(parts)): way
                for way in pinned[op, axis] or enough
            }
            found = ([] if pinned[op, axis] else found) + [
                {**start, axis: way}
                for start in found
                for _, way in sorted(ways.items())
                if not any(map(way.rivals, start.values()))
            ]
        strategies[op] = [Strategy.of(op, ways, mesh) for ways in found]
    return strategies


class _Builder:
    """States the choice problem.

    It has a node for each operation, and one for the placement of each tensor that several read.
    """

    def __init__(self, costs: Costs, strategies: Mapping[Op, Sequence[Strategy]]) -> None:
        tiles = costs.tiles
        self.costs, self.program = costs, tiles.program
        self.problem, self.end = ChoiceProblem(), 2 * len(strategies) + 1
        self.held: dict[ir.Value, _Port] = {}
        self._move_tables: dict[object, Table] = {}
        self._bytes: Callable[[ir.Value, Placement], int] = cache(tiles.tile_bytes)
        made: dict[ir.Value, _Port] = {}
        read: dict[ir.Value, list[_Port]] = {value: [] for value in self.program.readers}
        last = dict.fromkeys(self.program.model.graph.outputs, self.end - 1)
        for op, own in strategies.items():
            node = self.problem.add_node(len(own))
            run_ns = np.array([round(1e9 * costs.run_s(op, strategy)) for strategy in own])
            self.problem.costs.append(CostTable((node,), run_ns))
            self._hold((node,), np.array([tiles.extra_bytes(op, s) for s in own]), 0, self.end)
            for value in (*op.reads, *op.writes):
                port = _Port(node, tuple(s.placements[value] for s in own), 2 * node)
                last[value] = max(last.get(value, 0), port.moment)
                if value in op.writes:
                    made[value] = port
                elif not op.measures:
                    read[value].append(port)
        for value, readers in read.items():
            if value not in made:
                self._add_given(value, readers, last[value] + 1)
        for value, port in made.items():
            self._add_computed(value, port, read.get(value, []), last[value] + 1)

    def _add_given(self, value: ir.Value, readers: list[_Port], end: int) -> None:
        """Count the memory of a weight or input: one shared tile, and one for each other cut."""
        end = self.end if self.program.is_weight(value) else end
        if value.is_graph_output() or not readers:
            held = _Port(self.problem.add_node(1), (WHOLE,))
        else:
            held = readers[0] if len(readers) == 1 else self._shared(readers)
        self._hold((held.node,), self._sizes(value, held), 0, end)
        for reader in (reader for reader in readers if reader is not held):
            copies = _differ(held, reader) * self._sizes(value, reader)
            self._hold((held.node, reader.node), copies, 0, end)

    def _add_computed(self, value: ir.Value, made: _Port, readers: list[_Port], end: int) -> None:
        summed = replace(made, placements=tuple(replace(p, partial=()) for p in made.placements))
        alone = len(readers) == 1 and not value.is_graph_output()
        self.held[value] = held = readers[0] if alone else self._shared([summed, *readers])
        now, sizes = made.moment, self._sizes(value, made)
        self._hold((made.node,), sizes, now, now + 1)
        self._hold((held.node,), self._sizes(value, held), now + 1, max(end, now + 2))
        self._add_move(value, made, held, sizes[:, None], now + 1)
        for reader in (reader for reader in readers if reader is not held):
            self._add_move(value, held, reader, self._sizes(value, reader), reader.moment)

    def _shared(self, ports: Sequence[_Port]) -> _Port:
        placements = tuple(dict.fromkeys(p for port in ports for p in port.placements))
        return _Port(self.problem.add_node(len(placements)), placements)

    def _add_move(
        self, value: ir.Value, source: _Port, target: _Port, copy: Table, at: int
    ) -> None:
        tensor = self.program.sizes(value), self.program.bytes_of(value)
        key = tensor, source.placements, target.placements
        if key not in self._move_tables:
            rows = ([Move(value, a, b) for b in target.placements] for a in source.placements)
            self._move_tables[key] = np.array([[*map(self._move_ns, row)] for row in rows])
        nodes, table = (source.node, target.node), self._move_tables[key]
        if table.any():
            self.problem.costs.append(CostTable(nodes, table))
            self._hold(nodes, (table > 0) * copy, at, at + 1)

    def _hold(self, nodes: tuple[int, ...], table: Table, start: int, end: int) -> None:
        if table.any():
            self.problem.memory_uses.append(MemoryUse(nodes, table, start, end))

    def _sizes(self, value: ir.Value, port: _Port) -> Table:
        return np.array([self._bytes(value, placement) for placement in port.placements])

    def _move_ns(self, move: Move) -> int:
        return 0 if move.source == move.target else round(1e9 * self.costs.move_s(move))


def _differ(first: _Port, second: _Port) -> Table:
    return np.array([[a != b for b in second.placements] for a in first.placements], np.int64)
