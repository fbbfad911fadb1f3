"""Motifs that the fusions look for, written in several ways and often not quite right."""

import math

import numpy as np

from tests.engine.differential.arithmetic import affine, clipped, floats, matmul, reduced
from tests.engine.differential.moves import (
    END,
    concatenated,
    cut,
    reshaped,
    sliced,
    transposed,
    unsqueezed,
    with_dim,
)
from tests.engine.differential.sketch import BOOL, F16, F32, broadcast, combined


def number(g, x, value):
    return g.constant(
        np.full(g.rarely((), (1,), (1,) * (x.rank + 1)), g.rarely(value, value * 1.1)), x.dtype
    )


def times(g, *factors):
    """A product in any order and grouping."""
    first, *rest = g.sample(factors, len(factors))
    for factor in rest:
        first = g.binary("Mul", first, factor)
    return first


def power(g, x, exponent):
    if g.chance(0.5):
        return g.binary("Pow", x, g.rarely(exponent, 2, 4))
    return times(g, *[x] * exponent)


def normalization(g):
    x = g.pick(
        lambda v: v.is_float and v.rank > 1 and 0 not in v.shape,
        (*g.random_shape(g.randint(1, 2)), 4),
    )
    axes = g.rarely(
        list(range(g.choice([x.rank - 1, x.rank - 1, min(2, x.rank - 1)]), x.rank)),
        [0],
        [x.rank - 2],
    )

    def mean(value):
        return reduced(g, "ReduceMean", value, g.rarely(axes, [x.rank - 1], [0]))

    center, way = mean(x), g.randrange(4)
    top = x if way == 0 else g.binary("Sub", *g.rarely((x, center), (center, x)))
    variance = mean(power(g, g.rarely(top, x), 2))
    if way == 1 and x.dtype != F16:
        variance = g.binary("Sub", mean(power(g, x, 2)), power(g, center, 2))
        variance = (
            variance
            if variance.shape == center.shape and g.math == "safe"
            else g.op("Abs", variance)
        )
    spread = g.binary("Add", variance, number(g, x, 0.25))
    inverse = g.choice([
        lambda: g.op("Reciprocal", g.op("Sqrt", spread)),
        lambda: g.binary("Div", 1, g.op("Sqrt", spread)),
        lambda: g.binary("Pow", spread, g.rarely(-0.5, 0.5, -1)),
    ])  # fmt: skip
    if way == 2:
        size = x.shape[-1:] if isinstance(x.shape[-1], int) else ()
        gain = g.binary("Mul", inverse(), g.weight(size, x.dtype))
        shift = g.binary("Sub", g.weight(size, x.dtype), g.binary("Mul", center, gain))
        return g.binary("Add", g.binary("Mul", x, gain), shift)
    y = g.binary("Div", top, g.op("Sqrt", spread)) if g.chance(0.5) else times(g, top, inverse())
    return affine(g, y, -1)


def activation(g):
    x = g.pick(lambda v: v.dtype in (F16, F32), dtype=F32)
    way = g.randrange(4)
    if way == 0:
        curve = g.op("Erf", g.binary("Div", x, number(g, x, math.sqrt(2))))
    elif way == 1:
        cubic = g.binary("Add", x, times(g, power(g, x, 3), number(g, x, 0.044715)))
        curve = g.op("Tanh", times(g, cubic, number(g, x, math.sqrt(2 / math.pi))))
    elif way == 2:
        gate = g.op("HardSigmoid", x, alpha=g.rarely(1 / 6, None), beta=g.rarely(None, 0.25))
        return g.rounded(times(g, x, gate))
    else:
        ramp = clipped(
            g, g.binary("Add", x, number(g, x, 3)), g.rarely(0.0, 1.0), g.rarely(6.0, 5.0)
        )
        return g.binary("Div", times(g, x, ramp) if g.chance(0.5) else ramp, number(g, x, 6))
    gate = g.binary(g.rarely("Add", "Sub"), curve, number(g, x, 1))
    return g.rounded(
        times(g, g.rarely(x, floats(g) if not x.rank else curve), gate, number(g, x, 0.5))
    )


def heads(g, batch, count, length, size):
    if g.chance(0.4):
        return g.input((batch, count, length, size), F32)
    x = g.input((batch, length, count * size), F32)
    return transposed(g, reshaped(g, x, (batch, length, count, size)), [0, 2, 1, 3])


def rotated(g, x):
    batch, count, length, size = x.shape
    doubled = g.chance(0.6)
    shape = g.rarely(
        g.choice([(length,), (batch, 1, length), (1, 1, length)]), (count, length), (1,)
    )
    angles = g.input((*shape, size // 2), F32)
    if doubled:
        angles = concatenated(
            g, [angles, g.rarely(angles, g.input(angles.shape, F32))], angles.rank - 1
        )
    cos, sin = g.op("Cos", angles), g.op("Sin", angles)
    low, high = cut(g, x, 3, [size // 2] * 2)
    if doubled:
        turned = concatenated(g, g.rarely([g.op("Neg", high), low], [g.op("Neg", low), high]), 3)
        return g.rounded(g.binary("Add", times(g, x, cos), times(g, turned, sin)))
    first = g.binary("Sub", times(g, low, cos), times(g, high, sin))
    second = g.binary(g.rarely("Add", "Sub"), times(g, high, cos), times(g, low, sin))
    return g.rounded(concatenated(g, [first, second], 3))


def rotary(g):
    if g.in_function:
        return floats(g)
    return rotated(g, heads(g, g.choice([1, "N"]), g.randint(1, 2), g.choice([1, 3, "M"]), 4))


def masked(g, scores, lows):
    shape = g.thinned(scores.shape)
    if g.chance(0.3):
        return g.binary("Add", scores, g.input(shape, F32))
    test = g.input(shape, BOOL)
    low = g.constant(g.choice(lows), F32)
    if g.chance(0.5):
        shape = broadcast(test.shape, scores.shape)
        return g.op("Where", test, *g.sample([scores, low], 2), shape=shape, dtype=F32)
    return g.binary("Add", scores, g.op("Where", test, g.constant(0, F32), low, dtype=F32))


def attention(g):
    if g.in_function:
        return floats(g)
    batch, length, count = g.choice([1, 2, "N"]), g.choice([1, 3, "M"]), g.choice([1, 2, 2])
    groups, past = g.choice([1, 1, 2]), g.choice([None, None, 2, "N"])

    def side():
        x = heads(g, batch, count, length, 2)
        if past:
            x = concatenated(g, [g.input((batch, count, past, 2), F32), x], 2)
        if groups == 1:
            return x
        shape = [batch, count, *x.shape[2:]]
        shape.insert(axis := g.rarely(2, 1), groups)
        many = g.op("Expand", unsqueezed(g, x, [axis]), g.sizes(g.entries(shape)), shape=shape)
        return reshaped(g, many, (batch, count * groups, *x.shape[2:]))

    q, k, v = heads(g, batch, count * groups, length, 2), side(), side()
    q = rotated(g, q) if g.chance(0.15) else q
    if g.chance(0.2):
        q, k, v = (g.input((batch, size, 2), F32) for size in (length, 3, 3))
    keys = transposed(g, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = matmul(g, *(g.binary("Mul", x, 0.75) if g.chance(0.3) else x for x in (q, keys)))
    scores = g.binary("Div", scores, g.rarely(2, -2)) if g.chance(0.6) else scores
    scores = g.binary("Mul", g.op("Tanh", scores), 3) if g.chance(0.1) else scores
    is_guarded, masks = g.chance(0.3), g.choice([0, 1, 1, 2])
    # Unguarded, a row that is -inf throughout is NaN, and the fusion states that it gives 0.
    may_be_infinite = is_guarded and g.math == "safe"
    lows = [-1e35, -1e4, -3.0, *[-np.inf] * may_be_infinite]
    lows += [np.finfo(F32).min] * (may_be_infinite or masks == 1)
    for _ in range(masks):
        scores = masked(g, scores, lows)
    weights = g.op("Softmax", scores, axis=g.rarely(scores.rank - 1, scores.rank - 2))
    if is_guarded:
        test = g.op("IsNaN", weights, dtype=BOOL)
        weights = g.op("Where", test, g.constant(0, F32), weights, dtype=F32)
    y = matmul(g, weights, v)
    if y.rank != 4 or q.rank != 4 or g.chance(0.3):
        return y
    y = transposed(g, y, [0, 2, 1, 3])
    return reshaped(g, y, (*y.shape[:2], combined(y.shape[2:], "*")))


def few_rows(g):
    """Layers of whose result only some rows are read, as a classifier reads one token."""

    def layers():
        y = attention(g) if g.chance(0.3) else g.input((*g.random_shape(g.randint(1, 2)), 4), F32)
        for _ in range(g.randint(1, 4)):
            y = row_layer(g, y)
        return y

    if g.in_function or (y := g.hidden(layers)).rank < 2:
        return floats(g)
    axis = g.rarely(g.randrange(y.rank - 1), y.rank - 1)
    size = y.shape[axis]
    if g.chance(0.35):
        return sliced(g, y, {axis: g.choice([(0, 1, 1), (-1, END, 1), (1, 2, 1), (1, END, 3)])})
    index = g.choice([0, -1 if g.opset >= 11 else 0, int(size != 1)])
    indices = g.choice([index, index, [index], [index, 0]])
    shape = (*y.shape[:axis], *np.shape(indices), *y.shape[axis + 1 :])
    return g.op("Gather", y, g.constant(indices), axis=g.written(axis, y.rank), shape=shape)


def row_layer(g, x):
    """One step that treats some axes' rows alone, and mixes those of others."""
    if x.rank < 2 or not x.is_float or not isinstance(width := x.shape[-1], int):
        return x
    axis = g.rarely(x.rank - 1, *range(x.rank))

    def dense():
        return matmul(g, x, g.weight((width, width), x.dtype))

    return g.choice([
        dense,
        lambda: g.binary("Add", dense(), x),
        lambda: g.binary("Mul", dense(), g.input(g.thinned(x.shape), x.dtype)),
        lambda: g.op("Softmax", dense(), axis=g.written(axis, x.rank), exact=False),
        lambda: g.binary("Sub", x, reduced(g, "ReduceMean", dense(), [axis])),
        lambda: transposed(g, dense(), g.sample(range(x.rank), x.rank)),
        lambda: reshaped(g, dense(), (*with_dim(x.shape, -1, 1), width)),
        lambda: reshaped(g, dense(), (combined(x.shape[:-1], "*"), width), [-1, width]),
    ])()  # fmt: skip


MOTIFS = {normalization: 3, activation: 3, rotary: 2, attention: 4, few_rows: 3}
