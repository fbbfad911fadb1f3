"""Motifs that compute: identities, chains, and layers with what may be folded into them."""

import numpy as np
from onnx import numpy_helper

from tests.engine.differential.moves import (
    pad,
    padded,
    pieces,
    ranked,
    reshaped,
    slices,
    transposed,
    with_dim,
)
from tests.engine.differential.sketch import (
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    broadcast,
    combined,
    element_type,
)

CASTS = [F16, F32, F32, F64, I32, I64, BOOL, np.dtype("u1"), np.dtype("i1")]


def floats(g, least=0):
    shape = g.random_shape(g.randint(max(least, 1), 4))
    return g.pick(lambda v: v.is_float and v.rank >= least, shape)


def filled(g, shape, number, dtype):
    """One number throughout: stored, or made by ConstantOfShape or Expand."""
    if all(isinstance(dim, int) for dim in shape) and g.chance(0.7):
        return g.constant(np.full(shape, number), dtype)
    target = g.sizes(g.entries(shape))
    if g.chance(0.5):
        return g.op("Expand", g.constant(number, dtype), target, shape=shape)
    value = numpy_helper.from_array(np.array([number], dtype))
    return g.op("ConstantOfShape", target, value=value, shape=shape, dtype=dtype)


def operand(g, x):
    """Something that broadcasts with `x`."""
    shape = g.thinned(x.shape)
    if g.chance(0.5):
        return g.weight(tuple(dim if isinstance(dim, int) else 1 for dim in shape), x.dtype)
    return g.pick(lambda v: v.dtype == x.dtype and v.shape in (shape, x.shape), shape, x.dtype)


def numbers(g):
    dtype = g.choice([g.float] * 4 + [I32, I64])
    return g.pick(lambda v: v.is_float or v.dtype in (I32, I64), dtype=dtype)


def identity(g):
    x = numbers(g)
    name, number = g.choice([
        ("Mul", 1), ("Div", 1), ("Add", 0), ("Sub", 0), ("Mul", 0), ("Add", -0.0), ("Sub", -0.0),
        ("Div", 0), ("Pow", 1), ("Mul", -1),
    ])  # fmt: skip
    c = g.hidden(lambda: filled(g, g.thinned(x.shape), g.rarely(number, number + 2**-7), x.dtype))
    if name == "Pow" and not x.is_float:
        name = "Mul"
    if name == "Div" and (not number or g.chance(0.4)):
        if not (x.is_float and x.exact and g.math == "safe"):
            x = g.binary("Add", g.op("Abs", x), 1)
        return g.binary("Div", c, x)
    y = g.binary(
        name,
        *(g.choice([(x, c), (c, x)]) if name == "Sub" else (x, c)),
        exact=x.exact and name != "Pow",
    )
    if y.is_float and y.exact and g.math == "safe" and g.chance(0.2):  # tells -0 from +0
        return g.binary("Div", 1, y)
    return y


def binary(g):
    x = numbers(g)
    for _ in range(g.choice([1, 1, 2])):
        name = g.choice(["Add", "Add", "Mul", "Mul", "Sub", *["Max", "Sum"] * x.is_float])
        g.takes_nan &= name != "Max"
        x = g.binary(name, x, operand(g, x))
    return x


def unary(g):
    x = floats(g)
    steps = ["Floor", "Ceil", "Sign"] * x.exact
    names = ["Neg", "Neg", "Abs", "Relu", "Identity", "Dropout", "Tanh", "Sigmoid", *steps]
    name = g.choice(names)
    for name in g.choice([[name], [name, name], [name, g.choice(names[:6])]]):  # noqa: B020
        g.takes_nan &= name not in ("Relu", "Sign")
        x = g.op(name, x, exact=name not in ("Tanh", "Sigmoid"))
    return x


def divide_by_root(g):
    x = floats(g)
    root = g.op("Sqrt", g.binary("Add", g.op("Abs", operand(g, x)), 0.5))
    return g.binary("Mul", x, g.op("Reciprocal", root))


def clipped(g, x, low, high):
    g.takes_nan = False
    if g.opset < 11:
        return g.op("Clip", x, min=low, max=high)
    return g.op(
        "Clip", x, *(None if end is None else g.constant(end, x.dtype) for end in (low, high))
    )


def clip(g):
    x = floats(g)
    for _ in range(2):
        ends = g.choice([None, -1.0, 0.0, 1.0]), g.choice([None, -0.5, 0.5, 2.0])
        x = clipped(g, x, *ends) if g.chance(0.7) else g.rounded(g.op("Relu", x))
    return x


def cast(g):
    x = g.pick(lambda v: v.exact, dtype=g.choice(CASTS[:7]))
    for dtype in [*g.choices(CASTS, k=g.randint(1, 2)), g.choice([x.dtype, F32, I64])]:
        # A float that an integer cannot hold casts as the processor pleases.
        dtype = I32 if x.is_float and dtype.itemsize == 1 and dtype != BOOL else dtype
        g.takes_nan &= dtype.kind == "f"
        is_like = g.opset >= 15 and g.chance(0.2)
        like = [g.input((1,), dtype)] if is_like else []
        to = None if is_like else element_type(dtype)
        x = g.op(
            "CastLike" if is_like else "Cast", x, *like, to=to, dtype=dtype, exact=dtype != F16
        )
        if not x.exact:
            break
    g.values[:] = [value for value in g.values if value.dtype.itemsize > 1 or value.dtype == BOOL]
    return x


def condition(g, shape):
    if g.chance(0.3):
        return g.hidden(lambda: filled(g, shape, g.chance(0.5), BOOL))
    return g.pick(lambda v: (v.dtype, v.shape) == (BOOL, shape), shape, BOOL)


def logic(g):
    x = g.pick(lambda v: v.dtype == BOOL, dtype=BOOL)
    for _ in range(g.randint(0, 2)):
        x = g.op("Not", x)
    pair = g.sample([x, condition(g, g.thinned(x.shape))], 2)
    return g.binary(g.choice(["And", "Or", "Xor"]), *pair)


def where(g):
    x = numbers(g)
    test = condition(g, g.thinned(x.shape))
    if x.exact and g.chance(0.3):
        test = g.binary("Less", x, 0, dtype=BOOL, exact=True)
    test = g.op("Not", test) if g.chance(0.3) else test
    pair = g.sample([x, g.rarely(operand(g, x), x)], 2)
    shape = broadcast(x.shape, pair[0].shape, pair[1].shape)
    shape = shape if test.rank > len(shape) + 1 else broadcast(shape, test.shape)
    # onnxruntime's Where turns -0 into +0.
    return g.op("Where", test, *pair, shape=shape, dtype=x.dtype, exact=not x.is_float)


def reduced(g, name, x, axes, keepdims=1):
    shape = [1 if a in axes else d for a, d in enumerate(x.shape) if keepdims or a not in axes]
    settings = {"axes": [g.written(axis, x.rank) for axis in axes]}
    return g.rounded(g.set_op(name, x, settings, keepdims=keepdims, shape=shape))


def reduction(g):
    x = floats(g, 1)
    if g.chance(0.2):
        return g.rounded(g.op("Softmax", x, axis=g.axis(x.rank)))
    name = g.choice(
        ["ReduceSum", "ReduceSum", "ReduceL1", *["ReduceMean", "ReduceMax"] * (g.math == "safe")]
    )
    return reduced(g, name, x, g.sample(range(x.rank), g.randint(1, x.rank)), g.randint(0, 1))


def affine(g, x, axis):
    """Scales, shifts and normalizations, mostly along the channels."""
    for _ in range(g.randint(0, 3)):
        along = g.rarely(axis % x.rank, g.randrange(x.rank))
        size, name = x.shape[along], g.choice(["Mul", "Div", "Add", "Add", "Sub", "Norm"])
        if name == "Norm" and x.rank > 1 and isinstance(x.shape[1], int):
            statistics = [g.weight(x.shape[1:2], x.dtype, low) for low in (-2, -2, -2, 0)]
            x = g.op(
                "BatchNormalization", x, *statistics, epsilon=g.choice([None, 0.1]), exact=False
            )
        elif name != "Norm":
            shape = (size if isinstance(size, int) else 1, *[1] * (x.rank - along - 1))
            c = g.weight(g.rarely(g.choice([(), shape, shape]), (1,) * (x.rank + 1)), x.dtype)
            x = g.binary(name, *((c, x) if name == "Sub" and g.chance(0.2) else (x, c)))
    return x


def matmul(g, left, right):
    shape = (
        *broadcast(left.shape[:-2], right.shape[:-2]),
        *left.shape[-2:-1],
        *right.shape[-1:][: right.rank - 1],
    )
    return g.rounded(g.op("MatMul", left, right, shape=shape))


def features(g):
    shape = (*g.random_shape(g.randint(0, 2)), g.randint(1, 4))
    return g.pick(lambda v: v.is_float and v.rank and v.shape[-1] in (1, 2, 3, 4, 6), shape)


def dense(g):
    x = features(g)
    x = g.binary(g.choice(["Mul", "Div"]), x, g.weight((), x.dtype)) if g.chance(0.25) else x
    depth, width = x.shape[-1], g.randint(1, 4)
    weight = g.weight if g.chance(0.9) else lambda shape, dtype: filled(g, shape, 0, dtype)
    if g.chance(0.5):
        shape = g.rarely((depth, width), (depth,), (1, depth, width))
        y = matmul(g, x, weight(shape, x.dtype))
        return affine(g, y, -1) if y.rank else y
    rows = combined(x.shape[:-1], "*")
    flat = x if x.rank == 2 else g.op("Reshape", x, g.constant([-1, depth]), shape=(rows, depth))
    flip_a, flip_b = g.chance(0.2), g.chance(0.5)
    flat = transposed(g, flat, [1, 0]) if flip_a else flat
    matrix = weight((width, depth) if flip_b else (depth, width), x.dtype)
    bias_shape = g.rarely((width,), (), (1, width), (rows if isinstance(rows, int) else 1, 1))
    bias = g.weight(bias_shape, x.dtype) if g.opset < 11 or g.chance(0.7) else None
    scales = {"alpha": g.rarely(None, 0.5), "beta": g.rarely(None, 2.0, 0.0)}
    y = g.op(
        "Gemm",
        flat,
        matrix,
        bias,
        transA=int(flip_a),
        transB=int(flip_b),
        shape=(rows, width),
        **scales,
    )
    y = g.rounded(y)
    return affine(g, y if x.rank == 2 else reshaped(g, y, (*x.shape[:-1], width)), -1)


def product(g):
    """A product of two activations, with scales on the way."""
    x = features(g)
    if x.rank < 2:
        return x
    sides = [affine(g, matmul(g, x, g.weight((x.shape[-1], 2), x.dtype)), -1) for _ in range(2)]
    if sides[0].shape != sides[1].shape or sides[0].rank != x.rank:
        return sides[0]
    sides[1] = transposed(g, sides[1], [*range(x.rank - 2), x.rank - 1, x.rank - 2])
    sides = [
        g.binary("Mul", side, g.choice([0.5, -0.25, 2])) if g.chance(0.5) else side
        for side in sides
    ]
    y = matmul(g, *sides)
    return g.binary(g.choice(["Mul", "Div"]), y, g.choice([0.5, 4])) if g.chance(0.6) else y


def batched_transpose(g):
    x = ranked(g, 4, 4) if g.chance(0.3) else g.input((2, *g.choices([2, 3, "N", "M"], k=3)))
    g.values.append(x)
    *front, rows, columns = x.shape
    target = g.sizes([-1, *g.entries([rows, columns])])
    flat = g.op("Reshape", x, target, shape=(combined(front, "*"), rows, columns))
    shape = (*front, *g.rarely((columns, rows), (rows, columns)))
    return reshaped(g, transposed(g, flat, [0, 2, 1]), shape)


def integer_product(g):
    if g.opset < 10:
        return numbers(g)
    byte, point = np.dtype("u1"), g.choice([0, 3])
    x, w = g.input(("N", 2), byte), g.constant(np.full((2, 3), g.choice([0, 3])), byte)
    points = [g.constant(number, byte) for number in (1, point, 5)]
    shape = (x.shape[0], 3)
    if g.chance(0.5):
        return g.op("MatMulInteger", x, w, *points[: g.choice([0, 2])], shape=shape, dtype=I32)
    half = g.constant(0.5, F32)
    inputs = x, half, points[0], w, half, points[1], half, points[2]
    y = g.hidden(lambda: g.op("QLinearMatMul", *inputs, shape=shape))
    return g.op("Cast", y, to=element_type(I32), dtype=I32)


def images(g):
    shape = (g.choice([1, 2, "N"]), g.choice([1, 2, 4]), *g.choices([3, 4, "M"], k=g.randint(1, 2)))
    return g.pick(
        lambda v: v.dtype == F32 and v.rank in (3, 4) and v.shape[1] in (1, 2, 4), shape, F32
    )


def convolution(g):
    x = images(g)
    spatial = x.rank - 2
    if g.chance(0.35):
        x = padded(
            g, x, [n for _ in range(2) for n in (g.rarely(0, 1), 0, *g.choices([0, 1], k=spatial))]
        )
    elif g.chance(0.2):
        x = g.binary("Mul", x, 0.5)
    name, kernel = (
        g.choice(["Conv", "Conv", "ConvTranspose", "AveragePool", "MaxPool"]),
        g.choices([1, 2, 3], k=spatial),
    )
    settings = {"strides": g.choice([None, [2] * spatial]), "kernel_shape": kernel}
    if g.chance(0.15):
        settings["auto_pad"] = g.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])
    elif g.chance(0.5):
        settings["pads"] = [g.randrange(size) for size in kernel * 2]
    shape, channels = (*x.shape[:2], *(g.name() for _ in kernel)), x.shape[1]
    if name.endswith("Pool"):
        settings |= {"count_include_pad": g.randint(0, 1)} if name == "AveragePool" else {}
        settings |= {"ceil_mode": 1} if g.opset >= 10 and g.chance(0.2) else {}
        return g.rounded(g.op(name, x, shape=shape, **settings))
    group = g.choice([1, 1, channels, min(channels, 2)])
    width = group * g.randint(1, 2)
    pair = (width, channels // group) if name == "Conv" else (channels, width // group)
    bias = g.choice(
        [lambda: None, lambda: g.weight((width,), F32), lambda: g.constant([0] * width, F32)]
    )()
    y = g.op(
        name,
        x,
        g.weight((*pair, *kernel), F32),
        bias,
        group=group,
        shape=with_dim(shape, 1, width),
        **settings,
    )
    y = affine(g, g.rounded(y), 1)
    return gated_residual(g, y) if g.chance(0.15) else y


def gated_residual(g, x):
    gate = g.op("HardSigmoid", x, alpha=g.choice([None, 1 / 6, -0.5]), beta=g.choice([None, 0.25]))
    value = g.weight(g.choice([(), (1,) * x.rank]), x.dtype)
    return g.rounded(g.binary(g.rarely("Add", "Sub"), value, g.binary("Mul", value, gate)))


def other_layer(g):
    way = g.randrange(3)
    if way == 0 and g.opset >= 17:
        x = features(g)
        gain, bias = (g.weight(g.rarely(x.shape[-1:], (1,)), x.dtype) for _ in range(2))
        y = g.op("LayerNormalization", x, gain, g.choice([None, bias]), epsilon=0.1)
        return affine(g, g.rounded(y), -1)
    if way == 1:
        x = images(g)
        pair = [g.weight(x.shape[1:2], F32) for _ in range(2)]
        return affine(g, g.rounded(g.op("InstanceNormalization", x, *pair, epsilon=0.1)), 1)
    ids = g.input(g.random_shape(g.randint(0, 2)), I64)
    ids = g.op("Abs", ids)
    return affine(g, g.op("Gather", g.weight((9, 3), g.float), ids, shape=(*ids.shape, 3)), -1)


def other_layout(g):
    """Work between two Transposes that may cancel."""
    x = ranked(g, 2, 4)
    perm = g.sample(range(x.rank), x.rank)
    y = transposed(g, x, perm)
    for _ in range(g.randint(1, 3)):
        if g.chance(0.3) and y.rank == x.rank and y.is_float and set(y.shape) == set(x.shape):
            other = g.input([y.shape[perm.index(axis)] for axis in range(x.rank)], y.dtype)
            y = g.binary("Add", y, transposed(g, other, perm))
        else:
            y = g.choice([unary, binary, binary, reduction, slices, pad, pieces])(g)
    return transposed(g, y, [perm.index(a) for a in range(x.rank)]) if y.rank == x.rank else y


MOTIFS = {
    identity: 8, binary: 4, unary: 3, divide_by_root: 1, clip: 1, cast: 3, logic: 3, where: 3,
    reduction: 2, dense: 5, product: 2, integer_product: 1, convolution: 4, other_layer: 2,
    other_layout: 4, batched_transpose: 1,
}  # fmt: skip
