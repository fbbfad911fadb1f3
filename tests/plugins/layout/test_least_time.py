import json
from itertools import product

import numpy as np
import pytest

from graphmill.engine import Effort
from graphmill.plugins.layout.solvers.least_time import (
    FORBIDDEN,
    ChoiceProblem,
    CostTable,
    MemoryUse,
    OverLimit,
    least_time,
)
from tests.plugins.layout.contest import read_contest
from tests.plugins.layout.rig import outside_data


def random_problem(rng):
    problem = ChoiceProblem(rng.integers(1, 4, rng.integers(2, 6)).tolist())
    count = len(problem.counts)
    pairs = [tuple(rng.choice(count, 2, replace=False).tolist()) for _ in range(count + 1)]
    for nodes in [*((node,) for node in range(count)), *pairs]:
        shape, start = [problem.counts[node] for node in nodes], int(rng.integers(5))
        costs = np.where(rng.random(shape) < 0.08, FORBIDDEN, rng.integers(0, 50, shape))
        problem.costs.append(CostTable(nodes, costs))
        problem.memory_uses.append(
            MemoryUse(nodes, rng.integers(0, 9, shape), start, start + rng.integers(4))
        )
    return problem


def measure(problem, choices):
    def entry(term):
        return int(term.table[tuple(choices[node] for node in term.nodes)])

    usage = (sum(entry(h) for h in problem.memory_uses if h.start <= t < h.end) for t in range(9))
    return sum(map(entry, problem.costs)), max(usage)


def test_agrees_with_brute_force():
    seen = set()
    for seed in range(120):
        rng = np.random.default_rng(seed)
        problem, limit = random_problem(rng), int(rng.integers(8, 25))
        every = (measure(problem, choices) for choices in product(*map(range, problem.counts)))
        valid = [(cost, peak) for cost, peak in every if cost < FORBIDDEN]
        fitting = [cost for cost, peak in valid if peak <= limit]
        seen.add((bool(valid), bool(fitting)))
        if fitting:
            solution = least_time(problem, limit, Effort(25e6))
            assert measure(problem, solution.choices) == (min(fitting), solution.peak)
            assert solution.peak <= limit and solution.gap == 0
            continue
        with pytest.raises(OverLimit) as failure:
            least_time(problem, limit, Effort(25e6))
        least = failure.value.least
        assert failure.value.proved
        assert (least and least.peak) == min((peak for _, peak in valid), default=None)
    assert len(seen) == 3


def layers(count):
    """Each is either quick and large, or slow and small."""
    problem = ChoiceProblem([2] * count)
    for node in range(count):
        problem.costs.append(CostTable((node,), np.array([1, 5])))
        problem.memory_uses.append(MemoryUse((node,), np.array([2, 1]), 0, 1))
    return problem


def test_repeated_layers_are_tied_and_then_set_free():
    problem = layers(10)
    assert len(set(problem.alike(2))) == 1
    assert sum(least_time(problem, 17, Effort(25e6)).choices) == 3


def test_with_no_effort_left_the_fallback_comes_with_its_gap():
    solution = least_time(layers(10), 17, Effort(0, deadline=0), fallback=[1] * 10)
    assert (solution.cost, solution.gap) == (50, 0.8)
    with pytest.raises(OverLimit) as failure:
        least_time(layers(10), 17, Effort(0, deadline=0), fallback=[0] * 10)
    assert not failure.value.proved


@pytest.mark.slow
@pytest.mark.parametrize("name", "GB")
def test_contest_problems_reach_their_optimum(name):
    folder = outside_data("iopddl")
    known = json.loads((folder / "reference.json").read_text())["instances"]
    problem, limit = read_contest(folder / f"asplos-2025-iopddl-{name}.json.gz")
    solution = least_time(problem, limit, Effort(Effort.within(60).left_us))
    assert solution.cost == next(it["optimum"] for it in known if it["name"] == name)
    assert solution.peak <= limit
