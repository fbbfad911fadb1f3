"""Alpa's form of the problem: a choice per node, costs on nodes and edges, and a memory limit."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from graphmill.plugins.layout.solvers.schedule import busy_moments

Table = NDArray[np.int64]
Nodes = tuple[int, ...]
"""One node or two. A table of costs or sizes has an axis for each."""

FORBIDDEN = 10**17
"""A cost of this or more rules its entry out."""


@dataclass(frozen=True)
class Cost:
    nodes: Nodes
    table: Table


@dataclass(frozen=True)
class Holding:
    """Memory that is in use from `start` up to but not including `end`."""

    nodes: Nodes
    table: Table
    start: int
    end: int


@dataclass
class ChoiceProblem:
    counts: list[int] = field(default_factory=list)
    """How many choices each node has."""
    costs: list[Cost] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)

    def add_node(self, count: int) -> int:
        self.counts.append(count)
        return len(self.counts) - 1

    @cached_property
    def moments(self) -> list[int]:
        """The moments at which memory could peak. Read it only after all holdings are added."""
        return busy_moments([(holding.start, holding.end) for holding in self.holdings])

    def cost(self, choices: Sequence[int]) -> int:
        return sum(_entry(cost, choices) for cost in self.costs)

    def usage(self, choices: Sequence[int]) -> Table:
        """The memory in use at each of `moments`."""
        changes = np.zeros(len(self.moments) + 1, np.int64)
        for holding in self.holdings:
            changes[bisect_left(self.moments, holding.start)] += (size := _entry(holding, choices))
            changes[bisect_left(self.moments, holding.end)] -= size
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
        terms: list[Cost | Holding] = [*self.costs, *self.holdings]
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


def _entry(term: Cost | Holding, choices: Sequence[int]) -> int:
    return int(term.table[tuple(choices[node] for node in term.nodes)])
