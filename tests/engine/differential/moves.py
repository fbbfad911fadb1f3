"""Motifs that move data or work with sizes. Each adds a few nodes to a sketch."""

from onnx import helper

from tests.engine.differential.sketch import BOOL, DYNAMIC, F32, I32, I64, combined, element_type

END = 2**63 - 1


def ranked(g, least=1, most=5):
    rank = g.randint(least, min(max(least, 3), most))
    return g.pick(lambda v: least <= v.rank <= most, g.random_shape(rank))


def with_dim(shape, axis, dim):
    axis %= len(shape)
    return (*shape[:axis], dim, *shape[axis + 1 :])


def transposed(g, x, perm):
    written = None if perm == sorted(perm, reverse=True) and g.chance(0.5) else perm
    return g.op("Transpose", x, perm=written, shape=[x.shape[axis] for axis in perm])


def transpose(g):
    x = ranked(g, 2)
    return transposed(g, x, g.sample(range(x.rank), x.rank))


def reshaped(g, x, shape, entries=None):
    """Reshape, with the target written in one of the ways that come to `shape`."""
    entries, allowzero = entries or g.entries(shape), g.opset >= 14 and g.chance(0.15)
    for axis, dim in enumerate(shape):
        if x.shape[axis : axis + 1] == (dim,) and not allowzero and g.chance(0.3):
            entries[axis] = 0
    if entries and -1 not in entries and g.chance(0.45):
        entries[g.randrange(len(entries))] = -1
    if allowzero and -1 in entries:  # ONNX forbids 0 beside -1 then
        allowzero = all(dim in DYNAMIC or (isinstance(dim, int) and dim) for dim in x.shape)
        g.takes_empty = False
    return g.op("Reshape", x, g.sizes(entries), allowzero=int(allowzero) or None, shape=shape)


def reshape(g):
    x = ranked(g)
    groups = [[]]
    for axis in g.rarely(range(x.rank), g.sample(range(x.rank), x.rank)):
        groups += [] if g.chance(0.4) else [[]]
        groups[-1].append(axis)
    groups = [group for group in groups if group or g.chance(0.2)]
    shape, entries = [], []
    for group in groups:
        dim = combined([x.shape[axis] for axis in group], "*")
        parts = [2, dim // 2] if dim in (4, 6, 8, 12) and g.chance(0.5) else [dim]
        shape += parts
        is_written = isinstance(dim, int) and (len(parts) > 1 or not group or g.chance(0.7))
        entries += parts if is_written else [[(x, axis) for axis in group]]
    y = reshaped(g, x, tuple(shape), entries)
    return reshaped(g, y, x.shape) if g.chance(0.25) else y


def unsqueezed(g, x, axes):
    shape, rank = list(x.shape), x.rank + len(axes)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return g.set_op("Unsqueeze", x, {"axes": [g.written(a, rank) for a in axes]}, shape=shape)


def view(g):
    x = ranked(g, 0, 4)
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1 and g.chance(0.8)]
    if ones and g.chance(0.7):
        shape = [dim for axis, dim in enumerate(x.shape) if axis not in ones]
        return g.set_op("Squeeze", x, {"axes": [g.written(a, x.rank) for a in ones]}, shape=shape)
    if x.rank and g.chance(0.3):
        axis = g.randint(0, x.rank)
        shape = [combined(dims, "*") for dims in (x.shape[:axis], x.shape[axis:])]
        return g.op("Flatten", x, axis=axis, shape=shape)
    count = g.randint(1, 2)
    return unsqueezed(g, x, g.sample(range(x.rank + count), count))


def expand(g):
    x = ranked(g, 0, 3)
    if x.rank and g.chance(0.2):
        repeats = g.choices([1, 1, 1, 2], k=x.rank)
        shape = [combined(pair, "*") for pair in zip(x.shape, repeats, strict=True)]
        return g.op("Tile", x, g.constant(repeats), shape=shape)
    sizes = [1, 2, 3, *(dim for value in g.values for dim in value.shape)]
    shape = [g.choice(sizes) if dim == 1 else dim for dim in (1,) * g.randint(0, 1) + x.shape]
    kept = [
        len(shape) - axis <= x.rank and x.shape[axis - len(shape)] == d
        for axis, d in enumerate(shape)
    ]
    entries = g.entries(
        [1 if same and g.chance(0.4) else d for d, same in zip(shape, kept, strict=True)]
    )
    y = g.op("Expand", x, g.sizes(entries), shape=shape)
    return expand(g) if g.chance(0.3) else y


def sliced(g, x, ranges):
    shape = list(x.shape)
    for axis, (start, end, step) in ranges.items():
        dim = shape[axis]
        if not isinstance(dim, int):
            shape[axis] = (
                dim if (start, end, step) == (0, END, 1) else f"{dim}[{start}:{end}:{step}]"
            )
        else:  # going backwards, ONNX clamps a start to 0 where Python would take nothing
            shape[axis] = len(range(dim)[max(start, -dim) : end : step])
    starts, ends, steps = zip(*ranges.values(), strict=True)
    settings = {"starts": starts, "ends": ends, "axes": [g.written(a, x.rank) for a in ranges]}
    settings |= {"steps": steps} if g.opset >= 10 and (set(steps) != {1} or g.chance(0.5)) else {}
    return g.set_op("Slice", x, settings, shape=shape)


def slices(g):
    x = ranked(g)
    for _ in range(g.choice([1, 1, 2])):
        ranges = {}
        for axis in g.sample(range(x.rank), min(x.rank, g.choice([1, 1, 2]))):
            step = g.choice([1, 1, 1, 1, 2, -1, -2]) if g.opset >= 10 else 1
            starts, ends = [0, 0, 0, 1, 2, -1, -2, -9], [END, END, 9, 4, 3, 2, 1, -1]
            if step < 0:
                starts, ends = [-1, -1, 2, 9, END, -9], [-END, -END, -9, 0, -2]
            ranges[axis] = (g.choice(starts), g.choice(ends), step)
        x = sliced(g, x, ranges)
    return x


def slice_by_size(g):
    """A table cut to a dynamic length, or a tensor cut at a size read from another."""
    x, other = ranked(g), ranked(g)
    if g.opset < 10:
        return x
    axis, bound = g.randrange(x.rank), g.hidden(lambda: size_sum(g, other))
    ends = g.choice([(g.constant([0]), bound), (bound, g.constant([END]))])
    return g.op("Slice", x, *ends, g.constant([axis]), shape=with_dim(x.shape, axis, g.name()))


def concatenated(g, parts, axis):
    shape = with_dim(parts[0].shape, axis, combined([part.shape[axis] for part in parts], "+"))
    return g.op("Concat", *parts, axis=g.written(axis, len(shape)), shape=shape)


def cut(g, x, axis, sizes):
    if g.chance(0.5):
        shapes = [with_dim(x.shape, axis, size) for size in sizes]
        return g.set_op("Split", x, {"split": sizes}, axis=g.written(axis, x.rank), shapes=shapes)
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    ends = [*starts[1:], g.choice([END, sum(sizes)])]
    return [sliced(g, x, {axis: (a, b, 1)}) for a, b in zip(starts, ends, strict=True)]


def pieces(g):
    x = g.pick(lambda v: any(d in (3, 4, 6) for d in v.shape), (*g.random_shape(1), 6))
    axis = g.choice([axis for axis, d in enumerate(x.shape) if d in (3, 4, 6)] or [-1]) % x.rank
    size = x.shape[axis]
    first = g.randint(1, size - 2)
    parts = cut(g, x, axis, g.choice([[size], [first, size - first], [first, 1, size - first - 1]]))
    parts = g.rarely(parts, parts[::-1], parts[:2], parts + parts[:1])
    return concatenated(g, parts, axis) if g.chance(0.5) else parts[0]


def concat(g):
    x = ranked(g)
    axis = g.randrange(x.rank)
    others = [
        g.input(with_dim(x.shape, axis, g.choice([0, 1, 2, "N", "M"])), x.dtype) for _ in range(2)
    ]
    parts = [
        x,
        *(v for v in [x, *others] if with_dim(v.shape, axis, 0) == with_dim(x.shape, axis, 0)),
    ]
    parts = g.sample(parts, g.randint(1, len(parts)))
    y, sizes = concatenated(g, parts, axis), [part.shape[axis] for part in parts]
    if all(isinstance(size, int) for size in sizes) and g.chance(0.5):
        return g.choice(cut(g, y, axis, g.rarely(sizes, sizes[::-1])))
    return concatenated(g, [y, parts[0]], axis) if g.chance(0.3) else y


def padded(g, x, pads):
    shape = [combined([d, pads[i], pads[i + x.rank]], "+") for i, d in enumerate(x.shape)]
    fill, mode = g.rarely(g.choice([None, 0.0]), 1.0), g.rarely(None, "edge")
    if g.opset < 11:
        return g.op("Pad", x, pads=pads, value=fill, mode=mode, shape=shape)
    fill = None if fill is None else g.constant(fill, x.dtype)
    return g.op("Pad", x, g.constant(pads), fill, mode=mode, shape=shape)


def pad(g):
    x = g.pick(lambda v: v.is_float and v.rank, g.random_shape(2))
    return padded(g, x, g.choices([0, 0, 0, 1], k=2 * x.rank))


def gather(g):
    x = ranked(g, 1, 4)
    axis = g.randrange(x.rank)
    every = list(range(x.shape[axis])) if isinstance(x.shape[axis], int) else [0]
    indices = g.constant(
        g.choice([0, -1, [0], every, every, [every], every[::-1]]), g.choice([I64, I32])
    )
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return g.op("Gather", x, indices, axis=g.written(axis, x.rank), shape=shape)


def sequence(g):
    """Sequences are kept out of the sketch's values, which are tensors."""
    x = ranked(g, 1, 3)
    if g.opset < 11:
        return x
    axis, position = g.randrange(x.rank), g.constant(g.choice([0, 0, -1, 1]))
    if g.chance(0.5):
        each, keepdims = g.choice([None, 1, 2]), g.randint(0, 1)
        split = each and g.constant(each)
        items = g.hidden(lambda: g.op("SplitToSequence", x, split, axis=axis, keepdims=keepdims))
        shape = with_dim(x.shape, axis, g.name() if each else 1)
        shape = shape if each or keepdims else shape[:axis] + shape[axis + 1 :]
        return g.op("SequenceAt", items, position, shape=shape)
    other = g.pick(lambda v: (v.shape, v.dtype) == (x.shape, x.dtype), x.shape, x.dtype)
    other = other if other.shape == x.shape else x
    items = g.hidden(
        lambda: g.op(
            "SequenceInsert", g.op("SequenceConstruct", x), other, g.choice([None, position])
        )
    )
    if g.chance(0.2):
        g.op("SequenceLength", items, shape=(), dtype=I64)
    if g.chance(0.4):
        return g.op("SequenceAt", items, position)
    stacked = (*x.shape[:axis], 2, *x.shape[axis:])
    shape = g.choice([stacked, with_dim(x.shape, axis, combined([x.shape[axis]] * 2, "+"))])
    return g.op("ConcatFromSequence", items, axis=axis, new_axis=len(shape) - x.rank, shape=shape)


def size_sum(g, x):
    size = g.size(x, g.randrange(x.rank))
    for _ in range(g.randint(0, 2)):
        name = g.choice(
            ["Add", "Sub", "Sub", "Mul", "Div", *["Mod", "Min", "Max"] * (g.opset >= 12)]
        )
        other = g.constant([g.choice([1, 2, 3, -1, -2])])
        if name not in ("Div", "Mod") and g.chance(0.4):
            other = g.size(x, g.randrange(x.rank))
        size = g.binary(
            name, *(g.choice([(size, other), (other, size)]) if name == "Sub" else (size, other))
        )
    return size


def size_logic(g):
    """Whatever shape inference believes of a value comes out here, folded."""
    x, way = ranked(g), g.randrange(7)
    whole = g.op("Shape", x, shape=(x.rank,), dtype=I64)
    if way == 0:
        return g.op("Size", x, shape=(), dtype=I64)
    if way == 1:
        name = g.choice(["Equal", "Less", "Greater"])
        test = g.binary(name, size_sum(g, x), g.choice([-1, 0, 1, 2, size_sum(g, x)]), dtype=BOOL)
        return g.op("Where", test, size_sum(g, x), whole, shape=whole.shape, dtype=I64)
    if way == 2 and g.opset >= 11:
        limit = g.op("Reshape", size_sum(g, x), g.constant([]), shape=())
        start, step = g.constant(g.choice([0, 0, 1, 3])), g.constant(g.choice([1, 1, 2, -1]))
        return g.op("Range", start, limit, step, shape=(g.name(),))
    if way == 3:
        dtype = g.choice([I32, F32, BOOL])
        there = g.op("Cast", size_sum(g, x), to=element_type(dtype), dtype=dtype)
        return g.op("Cast", there, to=element_type(I64), dtype=I64)
    if way == 4:
        return g.op("ReduceProd", whole, keepdims=0, shape=())
    return concatenated(g, [size_sum(g, x), whole, size_sum(g, x)], 0) if way == 5 else whole


def repeat(g):
    """A node again, now and then with its operands the other way round."""
    made = {node.output[0]: node for node in g.nodes if len(node.output) == 1}
    plain = [v for v in g.values if v.name in made and made[v.name].op_type not in ("If", "Loop")]
    if not plain:
        return ranked(g)
    old = g.choice(plain[-3:])
    new = g.op("Identity", old)
    node = made[old.name]
    swaps = node.op_type in ("Add", "Mul", "Sub", "Less", "Max") and g.chance(0.5)
    inputs = node.input[::-1] if swaps else node.input
    g.nodes[-1] = helper.make_node(node.op_type, inputs, [new.name], domain=node.domain)
    g.nodes[-1].attribute.extend(node.attribute)
    return new


MOTIFS = {
    transpose: 4, reshape: 6, view: 4, expand: 3, slices: 4, slice_by_size: 1, pieces: 2, concat: 3,
    pad: 1, gather: 2, sequence: 2, size_logic: 5, repeat: 2,
}  # fmt: skip
