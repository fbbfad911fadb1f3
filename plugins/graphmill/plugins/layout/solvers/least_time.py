"""Least time: a choice for each node, with costs on nodes and edges and a memory limit.

This is Alpa's form of the problem. It is solved first with repeated layers tied together, and then
node by node.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from ortools.sat.python import cp_model

from graphmill.engine import Effort
from graphmill.plugins.layout.solvers.search import busy_moments, search

Table = NDArray[np.int64]
Nodes = tuple[int, ...]
"""One node or two. A table of costs or sizes has an axis for each."""

FORBIDDEN = 10**17
"""A cost of this or more rules its entry out."""
TIE_DEPTH = 2
US_PER_ENTRY = 25
"""The work of setting up one table entry. A problem too large for its budget stays tied."""


@dataclass(frozen=True)
class CostTable:
    nodes: Nodes
    table: Table


@dataclass(frozen=True)
class MemoryUse:
    """Memory that is in use from `start` up to but not including `end`."""

    nodes: Nodes
    table: Table
    start: int
    end: int


@dataclass
class ChoiceProblem:
    counts: list[int] = field(default_factory=list)
    """How many choices each node has."""
    costs: list[CostTable] = field(default_factory=list)
    memory_uses: list[MemoryUse] = field(default_factory=list)

    def add_node(self, count: int) -> int:
        self.counts.append(count)
        return len(self.counts) - 1

    @cached_property
    def moments(self) -> list[int]:
        """The moments at which memory could peak. Read it only once `memory_uses` is complete."""
        return busy_moments([(use.start, use.end) for use in self.memory_uses])

    def cost(self, choices: Sequence[int]) -> int:
        return sum(_entry(cost, choices) for cost in self.costs)

    def usage(self, choices: Sequence[int]) -> Table:
        """The memory in use at each of `moments`."""
        changes = np.zeros(len(self.moments) + 1, np.int64)
        for use in self.memory_uses:
            changes[bisect_left(self.moments, use.start)] += (size := _entry(use, choices))
            changes[bisect_left(self.moments, use.end)] -= size
        return changes.cumsum()[:-1]

    def peak(self, choices: Sequence[int]) -> int:
        return int(self.usage(choices).max(initial=0))

    def alike(self, depth: int) -> list[int]:
        """Give nodes the same class if their neighbourhoods match up to `depth` edges away.

        This finds repeated layers without knowing what a layer is.
        """
        seen: dict[object, int] = {}

        def number(key: object) -> int:
            return seen.setdefault(key, len(seen))

        links: list[list[tuple[int, int]]] = [[] for _ in self.counts]
        terms: list[CostTable | MemoryUse] = [*self.costs, *self.memory_uses]
        for term in terms:
            for side, node in enumerate(term.nodes):
                kind = number((type(term), side, term.table.shape, term.table.tobytes()))
                links[node].append((kind, term.nodes[-1 - side]))
        classes = list(self.counts)
        for _ in range(depth + 1):
            classes = [
                number((own, *sorted((kind, classes[other]) for kind, other in around)))
                for own, around in zip(classes, links, strict=True)
            ]
        return classes


def _entry(term: CostTable | MemoryUse, choices: Sequence[int]) -> int:
    return int(term.table[tuple(choices[node] for node in term.nodes)])


@dataclass(frozen=True)
class Solution:
    choices: list[int]
    cost: int
    peak: int
    gap: float = 0.0
    """The share of the cost that a better solution might still save."""


class OverLimit(Exception):
    """No solution was found within the memory limit."""

    def __init__(self, least: Solution | None, proved: bool) -> None:
        self.least = least
        """The solution with the lowest peak that was found, if the problem has any."""
        self.proved = proved


class _TimeProgram:
    """The integer program, with one Boolean for each table entry. Nodes of one class are merged."""

    def __init__(self, problem: ChoiceProblem, classes: Sequence[int]) -> None:
        self.problem, self.classes, self.model = problem, classes, cp_model.CpModel()
        self.costs: dict[Nodes, Table] = {
            (own,): np.zeros(count, np.int64)
            for own, count in zip(classes, problem.counts, strict=True)
        }
        for cost in problem.costs:
            key, table = self._merged(cost.nodes, cost.table)
            self.costs[key] = np.minimum(self.costs.get(key, 0) + table, FORBIDDEN)
        self.held = [self._merged(use.nodes, use.table) for use in problem.memory_uses]
        for key, table in self.held:
            self.costs.setdefault(key, np.zeros_like(table))
        self.variables: list[cp_model.IntVar] = []
        self.numbers = {key: self._new_variables(key) for key in self.costs}
        """Each entry's place in `variables`, or -1 if it is ruled out."""
        self.node_constraints()
        self.edge_constraints()

    def _merged(self, nodes: Nodes, table: Table) -> tuple[Nodes, Table]:
        key = tuple(self.classes[node] for node in nodes)
        if len(key) == 1:
            return key, table
        if key[0] == key[1]:
            return key[:1], table.diagonal()
        if 1 in table.shape:
            return (key[table.shape[0] == 1],), table.ravel()
        return (key, table) if key[0] < key[1] else (key[::-1], table.T)

    def _new_variables(self, key: Nodes) -> Table:
        allowed = self.costs[key] < FORBIDDEN
        if len(key) == 2:
            allowed &= np.outer(*(self.costs[(node,)] < FORBIDDEN for node in key))
        numbers, count = np.full(allowed.shape, -1), int(allowed.sum())
        numbers[allowed] = len(self.variables) + np.arange(count)
        self.variables += [self.model.new_bool_var("") for _ in range(count)]
        return numbers

    def _at(self, numbers: Table) -> list[cp_model.IntVar]:
        return [self.variables[number] for number in numbers.tolist() if number >= 0]

    def _sum(self, terms: Iterable[tuple[Nodes, Table]]) -> cp_model.LinearExpr:
        """Sum the tables. Each one's least entry becomes a constant, so most weights are 0."""
        variables, weights, constant = [], [], 0
        for key, table in terms:
            numbers = self.numbers[key]
            least = int(table[numbers >= 0].min(initial=FORBIDDEN)) % FORBIDDEN
            used = (numbers >= 0) & (table > least)
            variables += self._at(numbers[used])
            weights += (table[used] - least).tolist()
            constant += least
        return cp_model.LinearExpr.weighted_sum(variables, weights) + constant

    def node_constraints(self) -> None:
        """For each node: the sum of s[i] over its choices is 1."""
        for key, numbers in self.numbers.items():
            if len(key) == 1:
                self.model.add_exactly_one(self._at(numbers))

    def edge_constraints(self) -> None:
        """For each edge: row i of e sums to s[i] of one node, column j to s[j] of the other."""
        for key, numbers in self.numbers.items():
            if len(key) == 2:
                for node, lines in zip(key, (numbers, numbers.T), strict=True):
                    for own, line in zip(self.numbers[(node,)], lines, strict=True):
                        if own >= 0:
                            self.model.add_exactly_one([~self.variables[own], *self._at(line)])

    def memory_constraint(self, moment: int, limit: int | cp_model.IntVar) -> None:
        """The memory that is in use at this moment sums to at most the limit."""
        tables: dict[Nodes, Table] = {}
        for use, (key, table) in zip(self.problem.memory_uses, self.held, strict=True):
            if use.start <= moment < use.end:
                tables[key] = tables.get(key, 0) + table
        self.model.add(self._sum(tables.items()) <= limit)

    def minimize_cost(self) -> None:
        self.model.minimize(self._sum(self.costs.items()))

    def hint(self, choices: Sequence[int]) -> None:
        chosen = dict(zip(self.classes, choices, strict=True))
        true = {int(n[tuple(chosen[node] for node in key)]) for key, n in self.numbers.items()}
        self.model.proto.clear_solution_hint()
        self.model.proto.solution_hint.vars.extend(range(len(self.variables)))
        self.model.proto.solution_hint.values.extend(
            [int(number in true) for number in range(len(self.variables))]
        )

    def read(self, solver: cp_model.CpSolver) -> Solution:
        values = np.array([*solver.response_proto.solution, 0])
        choices = [int(values[self.numbers[(own,)]].argmax()) for own in self.classes]
        return Solution(choices, self.problem.cost(choices), self.problem.peak(choices))


def _cheapest(
    program: _TimeProgram, limit: int, watched: set[int], best: Solution | None, effort: Effort
) -> tuple[Solution | None, float]:
    """Return the best solution found, and a lower bound on the cost.

    Few moments ever come near the memory limit, so a moment's constraint is added only once a
    solution has exceeded it. Such moments are collected in `watched`.
    """
    program.minimize_cost()
    bound, new = 0.0, set(watched)
    while effort.remains():
        for moment in sorted(new):
            program.memory_constraint(moment, limit)
        if best:
            program.hint(best.choices)
        result = search(program.model, effort)
        if not result.found:
            return best, FORBIDDEN if result.proved else bound
        bound = max(bound, round(result.solver.best_objective_bound))
        found = program.read(result.solver)
        if found.peak <= limit:
            return (best if best and best.cost <= found.cost else found), bound
        new = _fullest(program.problem, found, limit)
        watched |= new
    return best, bound


def _fullest(problem: ChoiceProblem, found: Solution, limit: int) -> set[int]:
    """Find the moment that most exceeds the limit, in each of a few parts of the schedule."""
    usage = problem.usage(found.choices)
    stretches = np.array_split(np.arange(len(usage)), min(len(usage), 24))
    worst = (int(stretch[usage[stretch].argmax()]) for stretch in stretches)
    return {problem.moments[index] for index in worst if usage[index] > limit}


def _smallest(program: _TimeProgram, effort: Effort) -> tuple[Solution | None, float]:
    """Find the solution with the lowest peak, and a lower bound on the peak."""
    most = sum(int(use.table.max()) for use in program.problem.memory_uses)
    peak = program.model.new_int_var(0, most, "")
    program.model.minimize(peak)
    best, bound = None, 0.0
    while (result := search(program.model, effort)).found:
        found, bound = program.read(result.solver), max(bound, result.solver.best_objective_bound)
        best = best if best and best.peak <= found.peak else found
        if found.peak <= result.solver.value(peak):
            break
        for moment in sorted(_fullest(program.problem, found, result.solver.value(peak))):
            program.memory_constraint(moment, peak)
    return best, bound


def least_time(
    problem: ChoiceProblem, limit: int, effort: Effort, fallback: Sequence[int] | None = None
) -> Solution:
    """Find the cheapest solution whose peak is within `limit`, or raise OverLimit.

    `fallback` is any solution that the caller knows, for when the effort runs out.
    """
    tied, free = problem.alike(TIE_DEPTH), range(len(problem.counts))
    known = (
        [Solution([*fallback], problem.cost(fallback), problem.peak(fallback))] if fallback else []
    )
    known = [solution for solution in known if solution.cost < FORBIDDEN]
    watched: set[int] = set()
    affordable = US_PER_ENTRY * sum(cost.table.size for cost in problem.costs) <= effort.left_us
    # A fifth is kept back for finding any solution at all, until there is one.
    first, reserve_us = effort.share(0.8), 0.2 * effort.left_us
    best, _ = _cheapest(_TimeProgram(problem, tied), limit, watched, None, first)
    bound, second = 0.0, effort if best else first
    if affordable and second.remains():
        best, bound = _cheapest(_TimeProgram(problem, free), limit, watched, best, second)
    if best is None:
        reserve = replace(effort, left_us=max(effort.left_us, reserve_us))
        for classes in (tied, free) if affordable else (tied,):
            smallest, _ = _smallest(_TimeProgram(problem, classes), reserve)
            known += [smallest] if smallest else []
        fitting = [solution for solution in known if solution.peak <= limit]
        if not fitting:
            least = min(known, key=lambda solution: solution.peak, default=None)
            raise OverLimit(least, proved=bound >= FORBIDDEN)
        best = min(fitting, key=lambda solution: solution.cost)
    bound = max(bound, sum(int(cost.table.min()) for cost in problem.costs))
    return Solution(best.choices, best.cost, best.peak, max(1 - bound / max(best.cost, 1), 0.0))
