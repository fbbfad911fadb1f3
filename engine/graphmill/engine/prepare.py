"""What happens to a model before the first pass and after the last."""

import onnx_ir as ir

from graphmill.engine.errors import ModelError, unknown_name
from graphmill.engine.graphs import all_graphs, sort_model
from graphmill.engine.opsets import raise_opset
from graphmill.engine.settings import Settings

_FIRST_OVERRIDABLE_IR = 4
"""Before this IR version every weight is listed as an input, though none can be fed."""


def prepare(model: ir.Model, settings: Settings) -> ir.Model:
    """Sort the model, fix the dimensions and raise the opset that `settings` ask for."""
    try:
        sort_model(model)
    except ValueError:
        raise ModelError("the graph has a cycle") from None
    graph = model.graph
    if model.ir_version < _FIRST_OVERRIDABLE_IR:
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    if settings.dims:
        _fix_dims(graph, settings.dims)
    if settings.opset:
        raise_opset(model, settings.opset)
    return model


def finish(model: ir.Model) -> None:
    if model.ir_version < _FIRST_OVERRIDABLE_IR:
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None and not value.is_graph_input():
                value.type, value.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
                model.graph.inputs.append(value)


def input_dims(graph: ir.Graph) -> set[str]:
    """The names of the inputs' dynamic dimensions."""
    dims = (dim for value in graph.inputs for dim in value.shape or ())
    return {dim.value for dim in dims if not isinstance(dim, int) and dim.value}


def unused_dims(graph: ir.Graph, sizes: dict[str, int]) -> list[str]:
    """Why each name in `sizes` that no input has is passed over. Fleets differ, so it is no error."""
    names = input_dims(graph)
    return [str(unknown_name("dimension", name, names)) for name in sizes if name not in names]


def _fix_dims(graph: ir.Graph, sizes: dict[str, int]) -> None:
    fixed = {name: sizes[name] for name in input_dims(graph) & sizes.keys()}
    inner = (value for g in all_graphs(graph) for node in g for value in node.outputs)
    for value in (*graph.inputs, *inner):
        if value.shape is not None and any(dim in fixed for dim in map(str, value.shape)):
            dims = [fixed.get(str(dim), dim) for dim in value.shape]
            denotations = [value.shape.get_denotation(axis) for axis in range(len(dims))]
            value.shape = ir.Shape(dims, denotations=denotations)
