"""Keeping onnxruntime from giving one buffer to values of different sizes.

Two inputs may both call a dimension `batch` and still differ, if one of them is 1 and broadcasts.
onnxruntime believes the names. It hands the buffer of a dead value to a later value whose shape
has the same names, and fails if that one is larger. A rewrite can bring this about by making
shapes visible to onnxruntime that the source computed at run time.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, permutations

import onnx
import onnx_ir as ir

from graphmill.engine.model.graphs import all_graphs, reads
from graphmill.engine.model.load import ORIGIN, LoadedFrom
from graphmill.engine.model.protos import proto_bodies
from graphmill.engine.model.save import outline_model
from graphmill.engine.shapes.dims import Dim, at_least, origins, symbols
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.site import Shape
from graphmill.engine.shapes.substitution import Substitution, assuming_filled

Layout = tuple[int, tuple[int | str, ...]]
"""The bits of an element and the dimensions, as onnxruntime sees them."""


def separate_buffers(model: ir.Model, shapes: Shapes) -> None:
    """Declare names of their own for the values whose buffers could be too small to pass on.

    All other values keep their names, which onnxruntime's fusions need.
    """
    sizes = [dim for value in model.graph.inputs for dim in shapes.shape(value) or ()]
    names = Counter(s.name for dim in set(sizes) for s in symbols(dim) if s.name)
    if max(names.values(), default=0) < 2:
        return
    layouts, filled = _visible_layouts(model), assuming_filled(sizes)
    taken = {dim for _, dims in layouts.values() for dim in dims}
    free = (name for number in count() if (name := f"size_{number}") not in taken)
    new_names: dict[Dim, str] = defaultdict(lambda: next(free))
    for graph in all_graphs(model.graph):
        for value in _at_risk(graph, shapes, layouts, filled):
            dims = zip(layouts[value.name][1], shapes.shape(value) or (), strict=True)
            value.shape = ir.Shape([d if isinstance(d, int) else new_names[n] for d, n in dims])
            value.dtype = shapes.dtype(value) or ir.DataType.UNDEFINED
            model.meta.get(ORIGIN, LoadedFrom()).described.add(value.name)


def _visible_layouts(model: ir.Model) -> dict[str | None, Layout]:
    """By name, the inner values whose every dimension is a number or a declared name."""

    def declarations(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
        for body, _ in proto_bodies(proto):
            if isinstance(body, onnx.GraphProto):
                yield from (*body.input, *body.value_info, *body.output)

    proto, layouts = outline_model(model).proto, dict[str | None, Layout]()
    names = {d.dim_param for v in declarations(proto) for d in v.type.tensor_type.shape.dim} - {""}
    for value in declarations(onnx.shape_inference.infer_shapes(proto, data_prop=True)):
        tensor = value.type.tensor_type
        dims = tensor.shape.dim
        if dims and all(d.HasField("dim_value") or d.dim_param in names for d in dims):
            kind = ir.DataType(tensor.elem_type)
            if kind not in (ir.DataType.STRING, ir.DataType.UNDEFINED):
                layouts[value.name] = kind.bitwidth, tuple(d.dim_param or d.dim_value for d in dims)
    return layouts


def _at_risk(
    graph: ir.Graph, shapes: Shapes, layouts: dict[str | None, Layout], filled: Substitution
) -> list[ir.Value]:
    """The values whose buffer, in some order of the nodes, may go to a larger value."""
    # Sets of nodes are integers with a bit for each node.
    ancestors: dict[ir.Node | None, int] = defaultdict(int)
    run_before_death: dict[ir.Value, int] = defaultdict(int)
    makers: dict[Layout, dict[Shape, int]] = defaultdict(lambda: defaultdict(int))
    inner: dict[ir.Value, tuple[Layout, Shape]] = {}
    for index, node in enumerate(graph):
        ancestors[node] = 1 << index
        for value in reads(node):
            ancestors[node] |= ancestors[value.producer()]
        for value in (*reads(node), *node.outputs):
            run_before_death[value] |= ancestors[node]
        for value in node.outputs:
            layout, proved = layouts.get(value.name), shapes.shape(value) or ()
            is_known = shapes.dtype(value) and all(origins(dim) is not None for dim in proved)
            if (
                layout
                and is_known
                and len(proved) == len(layout[1])
                and not value.is_graph_output()
            ):
                inner[value] = layout, tuple(map(filled, proved))
                makers[layout][inner[value][1]] |= 1 << index
    larger: dict[tuple[Layout, Shape], int] = defaultdict(int)
    for layout, by_shape in makers.items():
        for mine, other in permutations(by_shape, 2):
            if any(map(_may_be_broadcast, mine, other)):
                larger[layout, mine] |= by_shape[other]
    return [value for value, key in inner.items() if larger[key] & ~run_before_death[value]]


def _may_be_broadcast(size: Dim, other: Dim) -> bool:
    """Whether `size` may be 1 where `other` is more."""
    return not at_least(size, other) and not at_least(size, 2)
