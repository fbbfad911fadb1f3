"""Motifs on which a rewrite that is right on paper goes wrong in onnxruntime."""

from dataclasses import replace

import numpy as np

from tests.engine.differential import moves
from tests.engine.differential.sketch import BOOL, F16, F32, I64, element_type

U8 = np.dtype("u1")


def no_op(g, x):
    return g.choice([
        lambda: g.op("Reshape", x, g.constant(x.shape)),
        lambda: g.op("Concat", x, axis=0),
        lambda: g.op("Identity", x),
        lambda: moves.transposed(g, moves.transposed(g, x, [1, 0]), [1, 0]),
        lambda: moves.sliced(g, x, {0: (0, moves.END, 1)}),
    ])()  # fmt: skip


def quantizers(g):
    """Two pairs of quantizers, which onnxruntime merges once nothing stands between them."""
    x = g.input((3, 4), F32)
    if g.opset < 13:
        return x

    def pairs(x):
        for scale in (0.5, g.rarely(0.02, 0.5)):
            settings = g.constant(scale, F32), g.constant(128, U8)
            for name, dtype in [("QuantizeLinear", U8), ("DequantizeLinear", F32)]:
                x = g.op(name, x, *settings, dtype=dtype)
                x = no_op(g, x) if g.chance(0.4) else x
        return x

    return g.op("Neg", g.hidden(lambda: pairs(g.op("Neg", x))))


def counted(g):
    """Whole numbers, summed and divided exactly, ahead of a step function."""
    divisor = g.choice([10, 41, 47, 49, 55])

    def share():
        counts = g.binary("Mul", g.op("Floor", g.input(("N", 3), F32)), divisor)
        weights = g.constant(g.noise.integers(1, 4, (3, 2)), F32)
        total = g.op("MatMul", g.op("Abs", counts), weights, shape=(counts.shape[0], 2))
        return replace(g.binary("Div", total, divisor), exact=True)

    x = g.hidden(share)
    return g.choice([
        lambda: g.op(g.choice(["Floor", "Ceil"]), x),
        lambda: g.op("Cast", x, to=element_type(I64), dtype=I64),
        lambda: g.op("Less", x, g.constant(g.randint(4, 12), F32), dtype=BOOL),
    ])()  # fmt: skip


def half_constant(g):
    """A number that float16 cannot hold, which onnxruntime never stores as one."""

    def product():
        number = g.constant(g.choice([-3.4e38, 1e5, 3.0]), F32)
        half = g.op("Cast", number, to=element_type(F16), dtype=F16)
        return g.binary("Mul", g.op("Sign", g.input((4,), F16)), half)

    return g.op("Cast", g.hidden(product), to=element_type(F32), dtype=F32)


def empty_cache(g):
    """A Concat whose empty operand disagrees on the other axes."""
    x = g.input(("N", 2))
    parts = g.sample([g.input((g.choice([1, "M"]), 0)), x], 2)
    joined = g.hidden(lambda: g.op("Concat", *parts, axis=1, shape=x.shape))
    return g.op("Shape", joined, shape=(2,), dtype=I64)


def long_split(g):
    """Sizes of 1 KiB, which must not go to external data."""
    x = g.input((128,))
    shapes = [(1,)] * 128
    return g.op(
        "Neg", g.hidden(lambda: g.set_op("Split", x, {"split": [1] * 128}, shapes=shapes))[7]
    )


MOTIFS = {quantizers: 2, counted: 2, half_constant: 1, empty_cache: 1, long_split: 0.3}
