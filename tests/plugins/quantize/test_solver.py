from itertools import product

import numpy as np
import pytest

from graphmill.plugins.quantize.layers import FLOAT, SHARED, STATIC, STORED
from graphmill.plugins.quantize.solver import Knapsack, Link, Offer, solve


@pytest.mark.parametrize("seed", range(12))
def test_the_solver_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    offers = [
        [
            Offer(FLOAT, 1.0, 0),
            Offer(
                STATIC, rng.uniform(0.1, 0.9), 25, rng.uniform(0, 0.6), tuple(rng.normal(0, 1, 2))
            ),
            Offer(STORED, 1.0, 25, rng.uniform(0, 0.2)),
        ]
        for _ in range(5)
    ]
    offers[0].append(Offer(SHARED, 1.0, 0, 0.05))
    links = [Link(i, tuple(range(max(i - 2, 0), i)), rng.uniform(0, 0.4)) for i in range(5)]
    weights = {(0, 4): 100, (1,): 100, (2,): 100}
    problem = Knapsack(offers, weights, links, {0: 4}, size_price=rng.choice([0.03, 3]))
    fitting = [c for c in product(*offers) if sum(offer.loss for offer in c) <= 1]
    fitting = [c for c in fitting if c[0].form != SHARED or c[4].form != FLOAT]
    fitting = [c for c in fitting if np.all(sum(np.array(o.delays or 0) for o in c) <= 0)]
    choice = tuple(solve(problem, 1.0))
    assert choice in fitting
    assert problem.price(choice, 1) <= min(problem.price(c, 1) for c in fitting) + 1e-3
