"""What happens to a model before the first pass and after the last."""

from collections.abc import Callable

import onnx_ir as ir

from graphmill.engine.errors import ModelError, unknown_name
from graphmill.engine.model.graphs import all_graphs, sort_model
from graphmill.engine.passes.opsets import OpsetBlocked, raise_opset
from graphmill.engine.settings import Settings

_FIRST_OVERRIDABLE_IR = 4
"""Before this IR version every weight is listed as an input, though none can be fed."""


def prepare(load: Callable[[], ir.Model], settings: Settings) -> tuple[ir.Model, list[str]]:
    """The model sorted, with the dimensions and opset asked for; and what could not be done."""
    opset, notes = settings.opset, list[str]()
    while True:
        model = load()
        try:
            sort_model(model)
        except ValueError:
            raise ModelError("the graph has a cycle") from None
        graph = model.graph
        if model.ir_version < _FIRST_OVERRIDABLE_IR:
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        passed_over = _fix_dims(graph, settings.dims) if settings.dims else []
        try:
            if opset:
                raise_opset(model, opset)
        except OpsetBlocked as blocked:
            reason = f"cannot raise the opset to {settings.opset}: {blocked}"
            if settings.strict:
                raise ModelError(reason) from None
            opset, notes = blocked.limit, [f"{reason}; stopped at {blocked.limit}"]
        else:
            return model, notes + passed_over


def finish(model: ir.Model) -> None:
    if model.ir_version < _FIRST_OVERRIDABLE_IR:
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None and not value.is_graph_input():
                value.type, value.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
                model.graph.inputs.append(value)


def _fix_dims(graph: ir.Graph, sizes: dict[str, int]) -> list[str]:
    """Says which names no input has. The models of a fleet differ, so that is no error."""
    declared = (dim for value in graph.inputs for dim in value.shape or ())
    names = {dim.value for dim in declared if not isinstance(dim, int) and dim.value}
    fixed = {name: sizes[name] for name in names & sizes.keys()}
    inner = (value for g in all_graphs(graph) for node in g for value in node.outputs)
    for value in (*graph.inputs, *inner):
        if value.shape is not None and any(dim in fixed for dim in map(str, value.shape)):
            dims = [fixed.get(str(dim), dim) for dim in value.shape]
            denotations = [value.shape.get_denotation(axis) for axis in range(len(dims))]
            value.shape = ir.Shape(dims, denotations=denotations)
    return [str(unknown_name("dimension", name, names)) for name in sizes if name not in names]
