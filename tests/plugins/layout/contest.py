"""Reading the ASPLOS 2025 sharding contest's problems."""

import gzip
import json

import numpy as np

from graphmill.plugins.layout.solvers.least_time import FORBIDDEN, ChoiceProblem, Cost, Holding


def read_contest(path):
    """The problem and its memory limit."""
    data = json.loads(gzip.decompress(path.read_bytes()))["problem"]
    nodes, edges, problem = data["nodes"], data["edges"], ChoiceProblem()

    def table(costs):
        return np.array([min(cost, FORBIDDEN) for cost in costs])

    for costs, usage, span in zip(nodes["costs"], nodes["usages"], nodes["intervals"], strict=True):
        node = problem.add_node(len(costs))
        problem.costs.append(Cost((node,), table(costs)))
        problem.holdings.append(Holding((node,), np.array(usage), *span))
    for pair, costs in zip(edges["nodes"], edges["costs"], strict=True):
        problem.costs.append(Cost(tuple(pair), table(costs).reshape(problem.counts[pair[0]], -1)))
    return problem, data["usage_limit"]
