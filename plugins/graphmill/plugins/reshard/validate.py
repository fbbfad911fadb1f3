"""Check a model's multi-device annotations, which neither ONNX's checker nor onnxruntime does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import onnx_ir as ir

from graphmill.engine import Context, ModelError, walk
from graphmill.plugins.reshard.annotations import Irregular, addends_of, from_spec
from graphmill.plugins.reshard.layouts import MAX_DEVICES, MAX_RANK, LayoutError


def validate(ctx: Context) -> None:
    """Raise ModelError at the first annotation that is invalid at every input size."""
    declared: dict[str, ir.ModelConfiguration] = {}
    for configuration in ctx.model.device_configurations:
        name, count = configuration.name, configuration.num_devices
        with blaming(f"device configuration {name!r}"):
            if name in declared:
                raise LayoutError("it is declared twice")
            if not 1 <= count <= MAX_DEVICES:
                raise LayoutError(f"num_devices is {count}; it must be from 1 to {MAX_DEVICES}")
            if (named := len(configuration.device_names)) not in (0, count):
                raise LayoutError(f"it names {named} devices but num_devices is {count}")
        declared[name] = configuration
    for body in (ctx.model.graph, *(function.graph for function in ctx.model.functions.values())):
        for node in walk(body):
            with blaming(label(node)):
                _check_node(ctx, node, declared)


def label(node: ir.Node) -> str:
    if node.name or not node.outputs:
        return f"{node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that gives {node.outputs[0].name!r}"


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise ModelError(f"reshard: {place}: {error}") from error


def _check_node(ctx: Context, node: ir.Node, declared: dict[str, ir.ModelConfiguration]) -> None:
    seen = set()
    for entry in node.device_configurations:
        name = entry.configuration.name if entry.configuration else ""
        if name not in declared:
            raise LayoutError(f"the model declares no device configuration {name!r}")
        if (entry.pipeline_stage or 0) < 0:
            raise LayoutError(f"pipeline stage {entry.pipeline_stage} is negative")
        addends = addends_of(node, name)
        for spec in entry.sharding_specs:
            value = spec.value
            if value is None or value not in (*node.inputs, *node.outputs):
                raise LayoutError(f"it shards {value and value.name!r}, not one of its tensors")
            if (name, value) in seen:
                raise LayoutError(f"it shards {value.name!r} twice")
            seen.add((name, value))
            shape = ctx.shapes.shape(value)
            sizes: list[int | None] = [None] * MAX_RANK
            if shape is not None:
                sizes = [size if isinstance(size, int) else None for size in shape]
            with blaming(f"{label(node)}, tensor {value.name!r}"), suppress(Irregular):
                from_spec(spec, sizes, declared[name].num_devices, {}, addends.get(value, 1))
