"""Reading the ASPLOS 2025 sharding contest's problems."""

import gzip
import json

import numpy as np

from graphmill.plugins.layout.solvers.least_time import (
    FORBIDDEN,
    ChoiceProblem,
    CostTable,
    MemoryUse,
)


def read_contest(path):
    """The problem and its memory limit."""
    data = json.loads(gzip.decompress(path.read_bytes()))["problem"]
    nodes, edges, problem = data["nodes"], data["edges"], ChoiceProblem()

    def table(costs):
        return np.array([min(cost, FORBIDDEN) for cost in costs])

    for costs, usage, span in zip(nodes["costs"], nodes["usages"], nodes["intervals"], strict=True):
        node = problem.add_node(len(costs))
        problem.costs.append(CostTable((node,), table(costs)))
        problem.memory_uses.append(MemoryUse((node,), np.array(usage), *span))
    for pair, costs in zip(edges["nodes"], edges["costs"], strict=True):
        problem.costs.append(
            CostTable(tuple(pair), table(costs).reshape(problem.counts[pair[0]], -1))
        )
    return problem, data["usage_limit"]
