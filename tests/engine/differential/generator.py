"""Seeded random graphs over the operators that the rules touch."""

from dataclasses import replace

from onnx import helper

from tests.engine.differential import arithmetic, fusions, hazards, moves
from tests.engine.differential.sketch import BOOL, I64, Sketch, Value

MAX_RANK = 6


def like(g, x):
    """A value of the type and shape of `x`, after some work that may read anything in scope."""
    g.values.append(x)
    for _ in range(g.randint(0, 2)):
        add_motif(g)
    return next(v for v in reversed(g.values) if (v.dtype, v.shape) == (x.dtype, x.shape))


def branch(g):
    x = moves.ranked(g)
    test = g.choice([
        lambda: g.constant(g.chance(0.5), BOOL),
        lambda: g.input((), BOOL),
        lambda: g.binary("Greater", g.size(x, 0), g.choice([0, 1]), dtype=BOOL),
    ])()  # fmt: skip
    arms = [lambda: [like(g, x)], lambda: [like(g, x)]]
    shape = x.shape
    if g.chance(0.25):  # the branches differ in shape
        arms[1], shape = lambda: [moves.concatenated(g, [x, x], 0)], (g.name(), *shape[1:])
    g.shuffle(arms)
    then, other = map(g.scope, arms)
    return g.op(
        "If", test, then_branch=then, else_branch=other, shape=shape, dtype=x.dtype, exact=False
    )


def loop(g):
    x = moves.ranked(g)
    grows = g.chance(0.25)
    shape = (g.name(), *x.shape[1:]) if grows else x.shape
    turn, more = Value(g.name(), I64, ()), Value(g.name(), BOOL, ())
    state = replace(x, name=g.name(), shape=shape, exact=False)

    def body():
        y = like(g, state)
        return [more, moves.concatenated(g, [y, x], 0) if grows else y]

    inner = g.scope(body, [turn, more, state])
    turns = g.constant(g.choice([0, 1, 2]))
    return g.op(
        "Loop",
        turns,
        g.constant(True, BOOL),
        x,
        body=inner,
        shape=shape,
        dtype=x.dtype,
        exact=False,
    )


def call(g):
    x = moves.ranked(g)
    if g.in_function:
        return x
    outer, g.in_function = g.values, True
    formal, g.values = replace(x, name=g.name()), []
    body = g.scope(lambda: [like(g, formal)], [formal])
    g.values, g.in_function = outer, False
    name, opsets = f"F{formal.name}", [helper.make_opsetid("", g.opset)]
    ends = [formal.name], [body.output[0].name]
    g.functions.append(helper.make_function("own", name, *ends, body.node, opsets))
    return g.op(name, x, domain="own", exact=False)


PLAIN = moves.MOTIFS | arithmetic.MOTIFS | fusions.MOTIFS | hazards.MOTIFS
NESTING = {branch: 3, loop: 2, call: 1}


def add_motif(g):
    motifs = PLAIN | NESTING if g.depth < 2 else PLAIN
    (motif,) = g.choices(list(motifs), list(motifs.values()))
    if motif in (fusions.attention, fusions.rotary) and g.opset < 23 and g.chance(0.9):
        motif = moves.reshape
    motif(g)
    g.values[:] = [value for value in g.values if value.rank <= MAX_RANK]


def generate(seed):
    """A sketch and its model. A few in a hundred are invalid, which only running them tells."""
    g = Sketch(seed)
    for _ in range(g.choice([1, 2, 2, 3, 3, 4])):
        add_motif(g)
    if g.chance(0.3):
        moves.size_logic(g)
    return g, g.model()
