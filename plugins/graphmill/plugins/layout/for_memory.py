"""Find the layout with the least peak memory. A dimension has one mesh axis in the whole graph."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import onnx_ir as ir

from graphmill.engine import Effort
from graphmill.plugins.layout.dimensions import Dimension, Strategy, Way
from graphmill.plugins.layout.plan import LayoutPlan
from graphmill.plugins.layout.program import LayoutProgram, Op
from graphmill.plugins.layout.solvers.least_memory import (
    MemoryProblem,
    Operation,
    SplitTensor,
    least_memory,
)
from graphmill.plugins.reshard.layouts import Mesh

PADDED_FROM = 16
"""From this many units on each device, an uneven split wastes so little that it counts as even."""


def plan_for_memory(
    program: LayoutProgram,
    dimensions: Sequence[Dimension],
    pins: Mapping[Dimension, str],
    meshes: Sequence[Mesh],
    effort: Effort,
) -> LayoutPlan | None:
    """Find the plan with the lowest peak on any of `meshes`. Returns None if the pins clash."""
    # All that is pinned to one axis counts as one dimension, though a tensor between two parts of
    # it may have to move, as a flattened mask does between two parts of the batch.
    named = {
        dimension: f"pinned to {pins[dimension]}" if dimension in pins else str(index)
        for index, dimension in enumerate(dimensions)
        if dimension in pins or _is_splittable(program, dimension)
    }
    ways: dict[Op, dict[str, Way]] = {op: {} for op in program.ops}
    devices, sizes, splits = meshes[0].size, {}, Counter[str]()
    for dimension, name in named.items():
        own = set(dimension.ways)
        for way in dimension.ways:
            first = ways[way.op].setdefault(name, way)
            if first not in own and not (
                way.cut.units.symbols and way.cut.units == first.cut.units
            ):
                return None  # two pins meet in one operation
        units = dimension.units.at(program.dims)
        padded = dimension in pins or units >= PADDED_FROM * devices
        sizes[name] = -(-units // devices) * devices if padded else units
        # Counting operations lets heads, which pass through attention, win over a head's width.
        splits[name] += len(dimension.ways)
    problem = replace(
        _graph(program, ways),
        sizes=sizes,
        rivals=[
            (a, b)
            for own in ways.values()
            for a, b in combinations(own, 2)
            if own[a].rivals(own[b])
        ],
        splits=splits,
        pins={named[dimension]: axis for dimension, axis in pins.items()},
    )
    solution = least_memory(problem, [mesh.sizes for mesh in meshes], effort)
    if solution is None:
        return None
    mesh, axes = Mesh(tuple(solution.mesh.items())), solution.assignment
    strategies = {
        op: Strategy.of(op, {axes[name]: w for name, w in ways[op].items() if name in axes}, mesh)
        for op in (program.ops[index] for index in problem.order)
    }
    held = {}
    for op, strategy in strategies.items():
        for value in op.writes:
            readers = (reader for reader in program.readers.get(value, []) if not reader.measures)
            wanted = {strategies[reader].placements[value] for reader in readers}
            made = replace(strategy.placements[value], partial=())
            held[value] = wanted.pop() if len(wanted) == 1 else made
    return LayoutPlan(program, mesh, strategies, held, "memory", solution.gap)


def _is_splittable(program: LayoutProgram, dimension: Dimension) -> bool:
    """Say whether a dimension may be split throughout the graph.

    It may not if an operation has it twice or needs it whole, as Softmax does its axis. An
    operation that cannot be split at all does not count, since its inputs are gathered.
    """
    members = Counter(way.op for way in dimension.ways)
    made = [value for way in dimension.ways for value, _, _ in way.spots if value in way.op.writes]
    readers = (reader for value in made for reader in program.readers.get(value, []))
    if not made and not any(program.is_given(value) for value, _, _ in dimension.spots):
        return False  # a sum over tensors that are whole anyway
    return max(members.values()) == 1 and all(op in members or not op.factors for op in readers)


def _graph(program: LayoutProgram, ways: Mapping[Op, Mapping[str, Way]]) -> MemoryProblem:
    tensors: dict[str, SplitTensor] = {}
    names: dict[ir.Value, str] = {}
    operations, kept = [], set()
    for op in program.ops:
        dims: dict[ir.Value, dict[str, None]] = defaultdict(dict)
        for name, way in ways[op].items():
            for value, _, _ in way.spots:
                dims[value][name] = None
        reads = [v for v in op.reads if not (op.measures and program.is_given(v) and v in names)]
        for value in (*filter(program.is_given, reads), *op.writes):
            # A weight or an input that readers cut differently is held once for each.
            names[value] = name = repr((value.name, *dims[value]))
            tensors[name] = SplitTensor(program.bytes_of(value), tuple(dims[value]))
            if program.is_weight(value) or value.is_graph_output():
                kept.add(name)
        operations.append(
            Operation(*(tuple(names[v] for v in side) for side in (reads, op.writes)))
        )
    return MemoryProblem(tensors, operations, {}, frozenset(kept))
