"""A plugin whose pass plants one seeded fault, as a buggy optimizer might."""

import random

import numpy as np
import onnx_ir as ir

from graphmill.engine import Context, Options, Registry, constant, hookimpl, subgraphs

ORDERED = {"Sub", "Div", "Pow", "MatMul", "Concat", "Where", "Less", "Greater", "LessOrEqual"}


class Plant(Options):
    kind: str
    seed: int = 0
    dims: dict[str, int] = {}  # noqa: RUF012
    """The sizes at which a dimension is frozen."""
    rows: tuple[int, ...] = ()
    """Rows of a table that real inputs look up. Most others would change no output."""
    renames: bool = False
    """Give every inner value and weight another name too."""


def rename_values(model):
    graphs, ends = [model.graph], {*model.graph.inputs, *model.graph.outputs}
    for graph in graphs:
        graphs += [inner for node in graph for inner in subgraphs(node)]
    values = [
        v for g in graphs for v in (*g.initializers.values(), *(v for n in g for v in n.outputs))
    ]
    for index, value in enumerate(reversed(values)):
        if value.name and value not in ends:
            value.name = f"renamed_{index}"
    for node in (node for graph in graphs for node in graph):
        node.name = None


def insert_before(node, index, op_type, *constants, **attributes):
    """Pass one input of `node` through a new node, whose other inputs are `constants`."""
    operands = [node.inputs[index]]
    for array in constants:
        name = f"planted_{len(node.graph.initializers)}"
        operands.append(ir.Value(name=name, const_value=ir.tensor(array)))
        node.graph.register_initializer(operands[-1])
    new = ir.node(op_type, operands, attributes)
    new.outputs[0].name = f"planted_{len(node.graph.initializers)}_{op_type}"
    node.graph.insert_before(node, new)
    node.replace_input_with(index, new.outputs[0])


def activations(ctx):
    """Each node whose first input is a computed float tensor, with that input's type and shape."""
    for node in ctx.model.graph:
        value = node.inputs[0] if node.inputs else None
        if value is None or constant(value) is not None or node.op_type in ("Shape", "Size"):
            continue
        dtype = ctx.shapes.dtype(value)
        if dtype is not None and dtype.is_floating_point():
            yield node, dtype.numpy(), ctx.shapes.shape(value)


def set_constant(node, index, array, name):
    value = ir.Value(name=name, const_value=ir.tensor(array))
    node.graph.register_initializer(value)
    old = node.inputs[index]
    node.replace_input_with(index, value)
    if old.is_initializer() and not old.uses():
        del node.graph.initializers[old.name]


def weight_row(ctx, options, rng):
    for node in ctx.model.graph:
        for index, value in enumerate(node.inputs):
            if (tensor := constant(value)) is not None and len(
                tensor.shape
            ) > 1 < tensor.size // 256:

                def edit(node=node, index=index, value=value, tensor=tensor):
                    array = tensor.numpy().copy()
                    rows = array.reshape(
                        -1, *array.shape[np.argmax(np.array(array.shape) > 1) + 1 :]
                    )
                    used = [
                        row for row in options.rows if row < len(rows) and node.op_type == "Gather"
                    ]
                    row = rng.choice(used or range(len(rows)))
                    rows[row] = rng.choice(
                        [rows[row - 1], 0 * rows[row], rows[row] // 2 + rows[row]]
                    )
                    if rng.random() < 0.5:
                        value.const_value = ir.tensor(array)
                    else:
                        set_constant(node, index, array, "planted")

                yield from [(node, edit)] * (8 if node.op_type == "Gather" else 1)


def axis(ctx, options, rng):
    for node in ctx.model.graph:
        shape = ctx.shapes.shape(node.inputs[0]) if node.inputs and node.inputs[0] else None
        if not shape or len(shape) < 2:
            continue
        for name in {"axis", "axes", "perm"}.intersection(node.attributes):
            old, step = node.attributes[name].value, rng.randrange(1, len(shape))
            if name == "perm":
                new = ir.AttrInt64s(name, [*old[:-2], old[-1], old[-2]])
            elif name == "axes":
                new = ir.AttrInt64s(name, [(each + step) % len(shape) for each in old])
            else:
                new = ir.AttrInt64(name, (old + step) % len(shape))
            yield node, lambda node=node, new=new: node.attributes.add(new)


def operands(ctx, options, rng):
    for node in ctx.model.graph:
        if node.op_type in ORDERED and len(set(node.inputs[-2:])) == 2:

            def edit(node=node):
                *_, first, second = node.inputs
                node.replace_input_with(len(node.inputs) - 2, second)
                node.replace_input_with(len(node.inputs) - 1, first)

            yield node, edit


def frozen_dim(ctx, options, rng):
    shapes = ctx.shapes_at(options.dims)
    for node in ctx.model.graph:
        for index, value in enumerate(node.inputs):
            is_target = node.op_type == "Reshape" and index == 1
            if value is None or (constant(value) is not None and not is_target):
                continue
            sizes, symbolic = (
                known.shape(node.outputs[0]) if is_target else known.elements(value)
                for known in (shapes, ctx.shapes)
            )
            if sizes and all(isinstance(size, int) for size in sizes) and sizes != symbolic:
                array = np.array(sizes, shapes.dtype(value).numpy()).reshape(shapes.shape(value))
                yield node, lambda n=node, i=index, a=array: set_constant(n, i, a, "planted")


def mask(ctx, options, rng):
    """A node that applies a mask is bypassed."""
    masks = {v for v in ctx.model.graph.inputs if "mask" in v.name or "length" in v.name}
    data = set(ctx.model.graph.inputs) - masks
    for node in ctx.model.graph:
        if node.op_type in ("Shape", "Size"):
            continue
        kept = [value for value in node.inputs if value in data]
        if kept and node.op_type in ("Add", "Mul", "Where") and masks.intersection(node.inputs):
            yield node, lambda n=node, v=kept[-1]: n.outputs[0].replace_all_uses_with(v)
        (data if kept else masks if masks.intersection(node.inputs) else set()).update(node.outputs)


def scale(ctx, options, rng):
    """An activation is off by 30%."""
    for node, dtype, _ in activations(ctx):
        yield node, lambda n=node, t=dtype: insert_before(n, 0, "Mul", np.array(1.3, t))


def cap(ctx, options, rng):
    """A dynamic axis is cut off at a size that ordinary samples stay below."""
    for node, _, shape in activations(ctx):
        for axis in (a for a, size in enumerate(shape or ()) if not isinstance(size, int)):
            bounds = [np.array([n]) for n in (0, rng.choice([20, 24, 32]), axis)]
            yield node, lambda n=node, b=bounds: insert_before(n, 0, "Slice", *b)


def clamp(ctx, options, rng):
    """An activation is clamped, as if Relu were Relu6."""
    for node, dtype, _ in activations(ctx):
        yield node, lambda n=node, t=dtype: insert_before(n, 0, "Min", np.array(6, t))


def epsilon(ctx, options, rng):
    for node in ctx.model.graph:
        if "epsilon" in node.attributes:
            new = ir.AttrFloat32("epsilon", max(node.attributes["epsilon"].value * 100, 1e-4))
            yield node, lambda node=node, new=new: node.attributes.add(new)
        elif node.op_type == "Add" and any(n.op_type == "Sqrt" for n in node.successors()):  # noqa: SIM102
            if (tensor := constant(node.inputs[1])) is not None and tensor.size == 1:
                array = np.asarray(np.maximum(tensor.numpy() * 100, 1e-4), tensor.dtype.numpy())
                yield node, lambda n=node, a=array: set_constant(n, 1, a, "planted")


def same_name(ctx, options, rng):
    """A size is read from another input that only names its dimensions alike."""
    inputs = list(ctx.model.graph.inputs)
    for node in ctx.model.graph:
        if node.op_type == "Shape" and (old := node.inputs[0]) in inputs:
            for other in (v for v in inputs if v is not old and str(v.shape) == str(old.shape)):
                yield node, lambda n=node, v=other: n.replace_input_with(0, v)


def stale_shape(ctx, options, rng):
    """An inner value whose shape is read declares the sizes of one sample."""
    shapes = ctx.shapes_at(options.dims)
    for node in (node for node in ctx.model.graph if node.op_type == "Shape"):
        value, sizes = node.inputs[0], shapes.shape(node.inputs[0])
        if value.producer() and sizes and all(isinstance(size, int) for size in sizes):

            def edit(value=value, sizes=sizes):
                value.shape, value.dtype = ir.Shape(sizes), shapes.dtype(value)
                value.metadata_props["planted"] = "yes"  # so that saving keeps the declaration

            yield node, edit


FAULTS = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        weight_row,
        axis,
        operands,
        frozen_dim,
        mask,
        scale,
        cap,
        clamp,
        epsilon,
        same_name,
        stale_shape,
    )
}
KINDS = tuple(FAULTS)


def plant(ctx: Context, options: Plant) -> None:
    """Make one wrong edit, if the model has a place for it."""
    rng = random.Random(options.seed)
    if places := list(FAULTS[options.kind](ctx, options, rng)):
        node, edit = rng.choice(places)
        edit()
        if options.renames:
            rename_values(ctx.model)
        ctx.count(options.kind)
        ctx.detail(node=f"{node.op_type} {node.name}")


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.transform("plant", plant, once=True)
