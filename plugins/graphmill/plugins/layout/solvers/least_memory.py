"""Least peak memory: one assignment of named dimensions to mesh axes, as in Auto-MTF."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from ortools.sat.python import cp_model

from graphmill.engine import Effort
from graphmill.plugins.layout.solvers.search import busy_moments, search

Assignment = dict[str, str]
"""Mesh axis by dimension. A dimension that is absent stays whole."""
Names = tuple[str, ...]


@dataclass(frozen=True)
class Operation:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def list_schedule(
    operations: Sequence[Operation], size_bytes: Mapping[str, int], kept: Collection[str]
) -> list[int]:
    """Always run the ready operation that frees the most bytes; of equals, the earliest."""
    readers: dict[str, set[int]] = {name: set() for name in size_bytes}
    for index, operation in enumerate(operations):
        for name in operation.inputs:
            readers[name].add(index)
    made = {name for operation in operations for name in operation.outputs}
    waiting = [len(made.intersection(operation.inputs)) for operation in operations]

    def growth(index: int) -> int:
        inputs, outputs = set(operations[index].inputs), operations[index].outputs
        freed = (name for name in inputs if len(readers[name]) == 1 and name not in kept)
        held = (name for name in outputs if readers[name] or name in kept)
        return sum(size_bytes[name] for name in held) - sum(size_bytes[name] for name in freed)

    ready = sorted((growth(index), index) for index, count in enumerate(waiting) if not count)
    order: dict[int, None] = {}
    while ready:
        _, index = heapq.heappop(ready)
        if index in order:  # growth only falls, so this is an older, higher entry
            continue
        order[index] = None
        changed = set()
        for name in set(operations[index].inputs):
            readers[name].remove(index)
            if len(readers[name]) == 1:
                changed |= readers[name]
        for name in operations[index].outputs:
            for reader in readers[name]:
                waiting[reader] -= 1
            changed |= readers[name]
        for other in changed:
            if not waiting[other]:
                heapq.heappush(ready, (growth(other), other))
    return list(order)


@dataclass(frozen=True)
class SplitTensor:
    size_bytes: int
    dims: Names


@dataclass(frozen=True)
class MemoryProblem:
    tensors: Mapping[str, SplitTensor]
    """A tensor that no operation makes is live from the start."""
    operations: Sequence[Operation]
    sizes: Mapping[str, int]
    """The dimensions that may be split. The tensors' others stay whole."""
    kept: frozenset[str] = frozenset()
    """Tensors that are never freed."""
    rivals: Sequence[Names] = ()
    """Sets of dimensions of which at most one may be split."""
    pins: Mapping[str, str] = field(default_factory=dict)
    splits: Mapping[str, int] = field(default_factory=dict)
    """How many splits a dimension counts as when peaks tie; by default one."""

    @cached_property
    def order(self) -> list[int]:
        size_bytes = {name: tensor.size_bytes for name, tensor in self.tensors.items()}
        return list_schedule(self.operations, size_bytes, self.kept)

    @cached_property
    def loads(self) -> tuple[Counter[Names], list[Counter[Names]]]:
        """Live bytes by set of dimensions: those always live, and the rest at each peak."""
        spans = dict.fromkeys(self.tensors, (0, 0))
        for step, index in enumerate(self.order):
            for name in self.operations[index].inputs:
                spans[name] = spans[name][0], step + 1
            for name in self.operations[index].outputs:
                spans[name] = step, step + 1
        for name in self.kept:
            spans[name] = spans[name][0], len(self.order) + 1
        moments = busy_moments(list(spans.values()))
        always, loads = Counter[Names](), [Counter[Names]() for _ in moments]
        for name, (start, end) in spans.items():
            dims, live = (
                self.splittable([name]),
                loads[bisect_left(moments, start) : bisect_left(moments, end)],
            )
            for load in [always] if len(live) == len(loads) else live:
                load[dims] += self.tensors[name].size_bytes
        return always, list({frozenset(load.items()): load for load in loads}.values())

    def splittable(self, tensors: Sequence[str]) -> Names:
        dims = {dim for name in tensors for dim in self.tensors[name].dims}
        return tuple(sorted(dim for dim in dims if dim in self.sizes))

    def peak_bytes(self, mesh: Mapping[str, int], assignment: Assignment) -> int:
        parts = {dim: mesh[axis] for dim, axis in assignment.items()}

        def total(load: Counter[Names]) -> int:
            return sum(-(-n // prod(parts.get(d, 1) for d in dims)) for dims, n in load.items())

        always, loads = self.loads
        return total(always) + max(map(total, loads), default=0)


@dataclass(frozen=True)
class MemorySolution:
    mesh: Mapping[str, int]
    assignment: Assignment
    peak_bytes: int
    gap: float
    """The share of the peak that a better assignment might still save."""
    variables: int


def mesh_shapes(devices: int, max_axes: int | None = None) -> list[tuple[int, ...]]:
    """Every way to write `devices` as a product of non-increasing sizes."""

    def shapes(rest: int, largest: int, axes: int) -> Iterator[tuple[int, ...]]:
        if rest == 1:
            yield ()
        elif axes:
            for size in range(min(rest, largest), 1, -1):
                if rest % size == 0:
                    yield from ((size, *tail) for tail in shapes(rest // size, size, axes - 1))

    return [shape or (1,) for shape in shapes(devices, devices, max_axes or devices)]


def allowed_axes(problem: MemoryProblem, mesh: Mapping[str, int]) -> dict[str, list[str]]:
    """Divisibility: x[d, m] exists only where the size of m divides that of d."""
    return {
        dim: [axis for axis, parts in mesh.items() if size % parts == 0]
        for dim, size in problem.sizes.items()
    }


def local_assignments(dims: Names, allowed: Mapping[str, Sequence[str]]) -> list[Assignment]:
    """Every way to give some of `dims` an axis of their own."""
    found: list[Assignment] = [{}]
    for dim in dims:
        found += [
            {**start, dim: axis}
            for start in found
            for axis in allowed[dim]
            if axis not in start.values()
        ]
    return found


class _MemoryProgram:
    """x[d, m]: dimension d lies on axis m. y[S, a]: the set of dimensions S has assignment a."""

    def __init__(self, problem: MemoryProblem, mesh: Mapping[str, int]) -> None:
        self.problem, self.mesh, self.model = problem, mesh, cp_model.CpModel()
        self.allowed = allowed_axes(problem, mesh)
        self.x = {
            dim: {axis: self.model.new_bool_var("") for axis in axes}
            for dim, axes in self.allowed.items()
        }
        always, loads = problem.loads
        self.y = {
            dims: [(a, self.model.new_bool_var("")) for a in local_assignments(dims, self.allowed)]
            for dims in dict.fromkeys(dims for load in (always, *loads) for dims in load)
        }
        self.unsplit_bytes = problem.peak_bytes(mesh, {})
        self.peak = self.model.new_int_var(0, self.unsplit_bytes, "")
        self.operation_constraints()
        self.global_constraints()
        self.local_constraints()
        self.local_to_global_constraints()
        self.memory_constraints()
        counts = {dim: problem.splits.get(dim, 1) for dim in self.x}
        splits = sum(counts[dim] * x for dim, axes in self.x.items() for x in axes.values())
        self.weight = sum(counts.values()) + 1
        self.model.minimize(self.weight * self.peak - splits)

    def operation_constraints(self) -> None:
        """For each operation and axis m: the sum of x[d, m] over its dimensions d is at most 1."""
        problem = self.problem
        together = (problem.splittable([*op.inputs, *op.outputs]) for op in problem.operations)
        for dims in dict.fromkeys(together):
            for axis in self.mesh:
                self.model.add_at_most_one(self.x[d][axis] for d in dims if axis in self.x[d])

    def global_constraints(self) -> None:
        """For each dimension d, or set of rivals: the sum of x[d, m] is at most 1. Pins hold."""
        for dims in dict.fromkeys([*((dim,) for dim in self.x), *self.problem.rivals]):
            self.model.add_at_most_one(x for dim in dims for x in self.x.get(dim, {}).values())
        for dim, pinned in self.problem.pins.items():
            self.model.add_bool_or(x for axis, x in self.x.get(dim, {}).items() if axis == pinned)

    def local_constraints(self) -> None:
        """For each set S: the sum of y[S, a] over its assignments a is 1."""
        for choices in self.y.values():
            self.model.add_exactly_one(y for _, y in choices)

    def local_to_global_constraints(self) -> None:
        """x[d, m] is the sum of y[S, a] over the a that put d on m.

        This implies Auto-MTF's implications from y to x, and has a tighter relaxation.
        """
        for dims, choices in self.y.items():
            for dim in dims:
                for axis, x in self.x[dim].items():
                    self.model.add(x == sum(y for a, y in choices if a.get(dim) == axis))

    def memory_constraints(self) -> None:
        """At each step: the sum of y[S, a] * live bytes of S / parts of a is at most the peak.

        What all steps have in common, the weights mostly, is written once.
        """
        always, loads = self.problem.loads
        rest = self.model.new_int_var(0, self.unsplit_bytes, "")
        self.model.add(self._bytes(always) + rest <= self.peak)
        for load in loads:
            self.model.add(self._bytes(load) <= rest)

    def _bytes(self, load: Mapping[Names, int]) -> cp_model.LinearExpr:
        terms = [
            (y, -(-size // prod(self.mesh[axis] for axis in a.values())))
            for dims, size in load.items()
            for a, y in self.y[dims]
        ]
        return cp_model.LinearExpr.weighted_sum([y for y, _ in terms], [c for _, c in terms])


def least_memory(
    problem: MemoryProblem, meshes: Sequence[Mapping[str, int]], effort: Effort
) -> MemorySolution | None:
    """Find the best assignment on the best of `meshes`. Returns None if the pins fit none."""
    solutions = []
    for index, mesh in enumerate(meshes):
        program = _MemoryProgram(problem, mesh)
        result = search(program.model, effort.share(1 / (len(meshes) - index)))
        if result.found:
            chosen = ((d, m, x) for d, axes in program.x.items() for m, x in axes.items())
            assignment = {dim: axis for dim, axis, x in chosen if result.solver.value(x)}
        elif result.proved or problem.pins:
            continue
        else:
            assignment = {}
        peak = problem.peak_bytes(mesh, assignment)
        bound = max(result.solver.best_objective_bound / program.weight, 0)
        gap = 0.0 if result.proved else max(1 - bound / max(peak, 1), 0.0)
        variables = len(program.model.proto.variables)
        solutions.append(MemorySolution(mesh, assignment, peak, gap, variables))
    return min(solutions, key=lambda solution: solution.peak_bytes, default=None)
