import operator
import random

import pytest

from graphmill.engine.shapes import dims
from graphmill.engine.shapes.dims import at_least, bounds, named, size_at, unknown

N, M = named("N"), named("M")


def test_equal_means_proved_equal():
    assert (N + 1) * (N - 1) == N * N - 1
    assert N * M - M * N == 0
    assert unknown() != unknown()
    assert dims.broadcast(N, M) not in (N, M)
    assert dims.broadcast(dims.minimum(N, 512), N) == N
    assert dims.exact_quotient((N + M) * N * 6, (N + M) * 2) == 3 * N
    assert dims.exact_quotient(N * 6 + 1, 2) is None


def test_repeated_squaring_gives_up_rather_than_grow():
    dim = N + M + 1
    for _ in range(40):
        dim = dim * dim
    assert size_at(dim, {"N": 1, "M": 1}) is None


@pytest.mark.parametrize("seed", range(4))
def test_expressions_and_their_bounds_agree_with_integers(seed):
    rng = random.Random(seed)
    points = [{"N": n, "M": m} for n in (0, 1, 2, 7) for m in (0, 1, 5)]
    steps = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
    steps += [(dims.minimum, min), (dims.maximum, max), (dims.floor_divide, operator.floordiv)]

    def expression(depth):
        if not depth:
            leaf = rng.choice([N, M, rng.randint(-3, 6)])
            return leaf, [size_at(leaf, point) for point in points]
        symbolic, plain = rng.choice(steps)
        (a, left), (b, right) = expression(depth - 1), expression(rng.randrange(depth))
        if plain is operator.floordiv:
            b = rng.randint(1, 4)
            right = [b] * len(points)
        if at_least(a, b):
            assert all(map(operator.ge, left, right)), (a, b)
        return symbolic(a, b), list(map(plain, left, right))

    for _ in range(300):
        dim, values = expression(3)
        low, high = bounds(dim)
        assert [size_at(dim, point) for point in points] == values, dim
        assert low <= min(values) and max(values) <= high, dim
