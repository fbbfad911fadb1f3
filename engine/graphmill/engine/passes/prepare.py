"""What happens to a model before the first pass and after the last.

Before: it is sorted, its inputs and outputs are edited as the user asks, and its opset is raised.
After: its declared shapes are brought up to date.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from graphmill.engine.errors import ModelError, unknown_name
from graphmill.engine.model.graphs import called_functions, reads, sort_model, subgraphs, walk
from graphmill.engine.passes.opsets import OpsetBlocked, raise_opset
from graphmill.engine.settings import Settings
from graphmill.engine.shapes.declarations import declare_proved_shapes, separate_buffers
from graphmill.engine.shapes.dims import Dim
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.substitution import by_name

_FIRST_OVERRIDABLE_IR = 4
"""Before this IR version every weight is listed as an input, though none can be fed."""
RESIZED = "graphmill.resized"
"""Set in `model.meta` once an input's size has been fixed, so that the outputs' sizes follow."""
_MOST_NAMES_LISTED = 12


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


def edit_interface(model: ir.Model, settings: Settings) -> list[str]:
    """Apply `freeze_weights`, `input_shapes`, `outputs` and `cut_inputs`. Returns warnings."""
    graph = model.graph
    if settings.freeze_weights:
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    cuts, shapes = settings.cut_inputs, settings.input_shapes
    fix_input_shapes(graph, {name: shapes[name] for name in shapes if name not in cuts})
    if not (settings.outputs or cuts):
        return []
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    outputs = [_find(name, values, "value") for name in settings.outputs] or list(graph.outputs)
    inputs = [_find(name, values, "value") for name in cuts]
    _declare(model, [*inputs, *outputs])
    called = called_functions(model)
    dropped = _cut(graph, inputs, outputs)
    for function in called - called_functions(model):
        del model.functions[function]
    fix_input_shapes(graph, {name: shapes[name] for name in shapes if name in cuts})
    for value in graph.inputs:
        if value.name in cuts and value.shape is None and isinstance(value.type, ir.TensorType):
            raise ModelError(f"the rank of {value.name!r} is unknown; give it with --input-shape")
    warnings = [
        f"the rank of output {value.name!r} is unknown, which onnx's checker does not accept"
        for value in graph.outputs
        if value.shape is None and isinstance(value.type, ir.TensorType)
    ]
    if dropped:
        warnings.append(f"inputs that are no longer needed were removed: {', '.join(dropped)}")
    return warnings


def fix_input_shapes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give inputs these sizes. A size of -1 leaves its dimension as it is."""
    inputs = {value.name or "": value for value in graph.inputs}
    for name, sizes in shapes.items():
        value = _find(name, inputs, "input")
        if not isinstance(value.type, ir.TensorType):
            raise ModelError(f"input {name!r} is not a tensor, so it has no shape to fix")
        old = ir.Shape([None] * len(sizes)) if value.shape is None else value.shape
        default = value.const_value if value.is_initializer() else None
        for limit in (old, *([] if default is None else [default.shape])):
            if not _fits(sizes, limit):
                # The graph may have its present sizes built in, and would then compute nonsense.
                raise ModelError(
                    f"input {name!r} has the shape {limit}, which cannot become {list(sizes)}: "
                    "only dynamic dimensions can be fixed"
                )
        dims = [dim if size < 0 else size for size, dim in zip(sizes, old, strict=True)]
        value.shape = ir.Shape(dims, denotations=[old.get_denotation(i) for i in range(len(dims))])


def _fits(sizes: Sequence[int], shape: ir.ShapeProtocol) -> bool:
    fixed = [dim if isinstance(dim, int) else -1 for dim in shape.dims]
    pairs = zip(sizes, fixed, strict=False)
    return len(sizes) == len(fixed) and all(min(pair) < 0 or pair[0] == pair[1] for pair in pairs)


def _find(name: str, values: Mapping[str, ir.Value], kind: str) -> ir.Value:
    """The value called `name`, or a ModelError that says what may have been meant."""
    if name in values:
        return values[name]
    producers = {value.producer() for value in values.values()} if kind == "value" else set()
    for node in filter(None, producers):
        if node.name == name:
            raise ModelError(f"{name!r} is a node; name its output, {node.outputs[0].name!r}")
        inner = (n for graph in subgraphs(node) for n in walk(graph))
        if any(value.name == name for n in inner for value in n.outputs):
            raise ModelError(f"{name!r} is inside a branch or loop, where the graph cannot be cut")
    message = str(unknown_name(kind, name, values))
    if len(values) > _MOST_NAMES_LISTED:
        message = message.partition("; choose from")[0]
    raise ModelError(message)


def _declare(model: ir.Model, values: Iterable[ir.Value]) -> None:
    """Give inner values the type and shape that an input or output must state."""
    inlined = _with_functions_inlined(model)
    shapes = Shapes(inlined)
    copies = ir.convenience.create_value_mapping(inlined.graph, include_subgraphs=False)
    named, names = by_name(), dict[Dim, str | None]()
    for value in inlined.graph.inputs:
        for declared, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
            if not isinstance(declared, int):
                names[named(dim)] = declared.value
    for value in values:
        if value.is_graph_input():
            continue
        fact = shapes.fact(copies.get(value.name or "", value))
        if fact.dtype is not None:
            value.type = ir.TensorType(fact.dtype)
        elif value.type is None:
            raise ModelError(f"the type of {value.name!r} is unknown; cut the graph elsewhere")
        if value.is_graph_output():
            continue
        if fact.shape is not None:
            dims = [dim if isinstance(dim, int) else names.get(named(dim)) for dim in fact.shape]
            value.shape = ir.Shape(dims)
        elif value.shape is not None:  # declared sizes may be stale, but a rank seldom is
            value.shape = ir.Shape([None] * len(value.shape))


def _with_functions_inlined(model: ir.Model) -> ir.Model:
    """A copy in which shape inference can follow values through the calls of local functions."""
    if not model.functions:
        return model
    from onnx_ir.passes.common import InlinePass

    try:
        return InlinePass()(model.clone()).model
    except (ValueError, ir.passes.PassError):  # such as for a function of another opset
        return model


def _cut(graph: ir.Graph, inputs: list[ir.Value], outputs: list[ir.Value]) -> list[str]:
    """Keep what computes `outputs` from `inputs` and the old inputs. Returns the inputs removed."""
    was_used = {value for value in graph.inputs if value.uses() or value.is_graph_output()}
    graph.outputs[:] = outputs
    inputs = [_as_input(graph, value) for value in inputs]
    needed = set(graph.outputs)
    for node in reversed(list(graph)):
        if needed.intersection(node.outputs):
            needed.update(reads(node))
            continue
        for dead in (node, *(n for inner in subgraphs(node) for n in walk(inner))):
            dead.resize_inputs(0)
        graph.remove(node)
    if unused := [value.name for value in inputs if value not in needed]:
        raise ModelError(f"no output depends on {unused[0]!r}, so it cannot be an input")
    dropped = [value for value in graph.inputs if value in was_used and value not in needed]
    graph.inputs[:] = [value for value in graph.inputs if value not in dropped]
    for name, value in list(graph.initializers.items()):
        if value not in needed and not value.is_graph_input():
            del graph.initializers[name]
    return [value.name or "" for value in dropped if value.const_value is None]


def _as_input(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Put a new graph input in the place of an inner value or a weight."""
    name = value.name or ""
    if value.is_graph_input():  # it loses any default, so that callers must feed it
        graph.initializers.pop(name, None)
        value.const_value = None
        return value
    fed = ir.Value(name=name, type=value.type, shape=value.shape, doc_string=value.doc_string)
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    if value.is_initializer():
        del graph.initializers[name]
    else:
        value.name = f"{name}.unused"  # its node stays if another of its outputs is needed
    graph.inputs.append(fed)
    return fed
