"""A plugin whose pass plants one seeded fault, as a buggy optimizer might."""

import random

import numpy as np
import onnx_ir as ir

from graphmill.engine import Context, Options, Registry, constant, hookimpl

KINDS = ("weight-row", "axis", "operands", "frozen-dim", "mask")
ORDERED = {"Sub", "Div", "Pow", "MatMul", "Concat", "Where", "Less", "Greater", "LessOrEqual"}


class Plant(Options):
    kind: str
    seed: int = 0
    dims: dict[str, int] = {}  # noqa: RUF012
    """The sizes at which a dimension is frozen."""
    rows: tuple[int, ...] = ()
    """Rows of a table that real inputs look up. Most others would change no output."""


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


FAULTS = dict(zip(KINDS, [weight_row, axis, operands, frozen_dim, mask], strict=True))


def plant(ctx: Context, options: Plant) -> None:
    """Make one wrong edit, if the model has a place for it."""
    rng = random.Random(options.seed)
    if places := list(FAULTS[options.kind](ctx, options, rng)):
        node, edit = rng.choice(places)
        edit()
        ctx.count(options.kind)
        ctx.detail(node=f"{node.op_type} {node.name}")


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.transform("plant", plant, once=True)
