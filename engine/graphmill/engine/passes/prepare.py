"""What happens to a model before the first pass and after the last."""

from collections.abc import Callable

import onnx_ir as ir

from graphmill.engine.errors import ModelError, unknown_name
from graphmill.engine.model.graphs import sort_model
from graphmill.engine.passes.interface import edit_interface
from graphmill.engine.passes.opsets import OpsetBlocked, raise_opset
from graphmill.engine.settings import Settings
from graphmill.engine.shapes.buffers import separate_buffers
from graphmill.engine.shapes.declarations import declare_proved_shapes
from graphmill.engine.shapes.inference import Shapes

_FIRST_OVERRIDABLE_IR = 4
"""Before this IR version every weight is listed as an input, though none can be fed."""
RESIZED = "graphmill.resized"
"""Set in `model.meta` once an input's size has been fixed, so that the outputs' sizes follow."""


def prepare(load: Callable[[], ir.Model], settings: Settings) -> tuple[ir.Model, list[str]]:
    """Load and sort the model, edit its interface and raise its opset. Also returns warnings."""
    opset, notes = settings.opset, list[str]()
    while True:
        model = load()
        try:
            sort_model(model)
        except ValueError:
            raise ModelError("the graph has a cycle") from None
        unlist_weights(model)
        passed_over = _unknown_names(model, settings.equal_dims)
        passed_over += _fix_dims(model, settings.dims) if settings.dims else []
        passed_over += edit_interface(model, settings)
        if settings.input_shapes:
            model.meta[RESIZED] = True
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


def finish(model: ir.Model, shapes: Shapes) -> None:
    """Make the model ready to be saved."""
    declare_proved_shapes(model, shapes, refine_outputs=RESIZED in model.meta)
    separate_buffers(model, shapes)
    list_weights_as_inputs(model)


def unlist_weights(model: ir.Model) -> None:
    """Undo `list_weights_as_inputs`, so that passes take the weights for constants."""
    if model.ir_version < _FIRST_OVERRIDABLE_IR:
        model.graph.inputs[:] = [v for v in model.graph.inputs if not v.is_initializer()]


def list_weights_as_inputs(model: ir.Model) -> None:
    """Old IR versions require every initializer to be an input too."""
    if model.ir_version < _FIRST_OVERRIDABLE_IR:
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None and not value.is_graph_input():
                value.type, value.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
                model.graph.inputs.append(value)


def _dimension_names(model: ir.Model) -> set[str]:
    declared = (dim for value in model.graph.inputs for dim in value.shape or ())
    return {dim.value for dim in declared if not isinstance(dim, int) and dim.value}


def _unknown_names(model: ir.Model, equal_dims: tuple[str, ...]) -> list[str]:
    """A warning for each name in `equal_dims` that no dynamic input dimension has."""
    names = _dimension_names(model)
    wanted = dict.fromkeys(name.strip() for entry in equal_dims for name in entry.split("="))
    return [str(unknown_name("dimension", n, names)) for n in wanted if n not in (*names, "*")]


def _fix_dims(model: ir.Model, sizes: dict[str, int]) -> list[str]:
    """Fix the named input dimensions. Returns a warning for each name that no input has.

    Other axes of the same name are left to `finish`: an upscaler's output is often called
    `height` too. A missing name is no error, because the models of a fleet differ.
    """
    names = _dimension_names(model)
    fixed = {name: sizes[name] for name in names & sizes.keys()}
    for value in model.graph.inputs:
        if value.shape is not None and any(dim in fixed for dim in map(str, value.shape)):
            dims = [fixed.get(str(dim), dim) for dim in value.shape]
            denotations = [value.shape.get_denotation(axis) for axis in range(len(dims))]
            value.shape = ir.Shape(dims, denotations=denotations)
            model.meta[RESIZED] = True
    return [str(unknown_name("dimension", name, names)) for name in sizes if name not in names]
