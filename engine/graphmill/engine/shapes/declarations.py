"""Making the shapes that a model declares agree with those that are proved.

Runtimes believe declared shapes: onnxruntime folds `Shape` to a declared number, and shares a
buffer between values whose dimensions have the same names. A stale declaration that was harmless
in the source becomes a wrong answer as soon as a rewrite gives its value another reader.

Two inputs may both call a dimension `batch` and still differ, if one of them is 1 and broadcasts.
onnxruntime then hands the buffer of a dead value to a later value whose shape has the same names,
and fails if that one is larger. A rewrite can bring this about by making shapes visible to
onnxruntime that the source computed at run time. `separate_buffers` prevents it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, permutations

import onnx
import onnx_ir as ir

from graphmill.engine.model.graphs import (
    all_graphs,
    bodies,
    has_unknown_subgraphs,
    op_name,
    reads,
    subgraphs,
)
from graphmill.engine.model.load import ORIGIN, LoadedFrom
from graphmill.engine.model.protos import proto_bodies
from graphmill.engine.model.save import outline_model
from graphmill.engine.shapes.dims import Dim, Symbol, at_least, named, origins, symbols, unknown
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.site import Shape
from graphmill.engine.shapes.substitution import Substitution, assuming_filled, by_name

Declared = int | ir.SymbolicDim
_UNKNOWN = ir.SymbolicDim(None)
Layout = tuple[int, tuple[int | str, ...]]
"""The bits of an element and the dimensions, as onnxruntime sees them."""


def declare_proved_shapes(model: ir.Model, shapes: Shapes, refine_outputs: bool = False) -> None:
    """Replace each declared shape, except the model's inputs', by what `shapes` proves of it.

    Callers rely on the outputs' declared shapes, so those change less. A dimension of an output is
    replaced only if it is proved wrong, or if it is an unproved number and a node reads that
    output. A dynamic dimension of an output becomes a number only with `refine_outputs`.
    """
    declarer = _Declarer(model, shapes, refine_outputs)
    for body in bodies(model):
        declarer.declare(body, keeps_outputs=body is model.graph)


class _Declarer:
    def __init__(self, model: ir.Model, shapes: Shapes, refine_outputs: bool) -> None:
        self._shapes, self._refine_outputs = shapes, refine_outputs
        self._apart = _unrelated_of_one_name(model.graph, shapes)
        self._by_name = Substitution(
            lambda s: self._apart.get(s) or (named(s.name) if s.name else None)
        )
        self._described: set[str] = model.meta.get(ORIGIN, LoadedFrom()).described
        self._names: dict[Dim, str] = {}
        for value in model.graph.inputs:
            for declared, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
                if (name := _name_of(declared)) and not self._apart.keys() & symbols(dim):
                    self._names.setdefault(self._by_name(dim), name)
        self._input_names = frozenset(self._names.values())
        self._taken = set(self._input_names)
        self._clashes: Counter[str] = Counter()

    def declare(self, graph: ir.Graph, keeps_outputs: bool, is_interface: bool = False) -> None:
        for node in graph:
            for inner in subgraphs(node):
                # A Loop makes its first two inputs in the ranks that the body declares.
                first = {"Loop": 2, "Scan": 0}.get(op_name(node), len(inner.inputs))
                for value in inner.inputs[first:]:
                    if value.shape is not None and isinstance(value.type, ir.TensorType):
                        value.shape = self._shape(value, value.shape, is_output=False)
                # Loop and Scan allocate their stacked outputs by the body's declarations.
                self.declare(inner, op_name(node) != "If", has_unknown_subgraphs(node))
            reads_input = self._apart and any(v and v.is_graph_input() for v in node.inputs)
            for value in node.outputs:
                if reads_input and value.shape is None:
                    self._set_apart(value)
                if value.shape is None or (is_interface and value.is_graph_output()):
                    continue
                is_kept = keeps_outputs and value.is_graph_output()
                value.shape = self._shape(value, value.shape, is_kept)

    def _set_apart(self, value: ir.Value) -> None:
        """Declare `value` if it would inherit a name that also stands for an unrelated size.

        onnxruntime would give two such values one buffer, and fail when their sizes differ.
        """
        proved, dtype = self._shapes.shape(value) or (), self._shapes.dtype(value)
        names = [next((s.name for s in symbols(d) if s in self._apart), None) for d in proved]
        if any(names) and dtype and value.name:
            value.type, value.shape = ir.TensorType(dtype), ir.Shape(names)
            self._described.add(value.name)

    def _shape(self, value: ir.Value, declared: ir.Shape, is_output: bool) -> ir.Shape | None:
        proved = self._shapes.shape(value)
        if proved is not None and len(proved) != len(declared):
            return ir.Shape([self._inner_dim(_UNKNOWN, dim) for dim in proved])
        if proved is None and not is_output:
            return None
        pairs = zip(declared, proved or [None] * len(declared), strict=True)
        if is_output:
            dims = [self._output_dim(old, dim, bool(value.uses())) for old, dim in pairs]
        else:
            dims = [self._inner_dim(old, dim) for old, dim in pairs]
        return ir.Shape(dims, denotations=[declared.get_denotation(i) for i in range(len(dims))])

    def _output_dim(self, declared: Declared, proved: Dim | None, is_read: bool) -> Declared:
        if isinstance(declared, int) and declared < 0:
            declared = _UNKNOWN  # onnx's checker takes -1 for a size, which then clashes
        if isinstance(proved, int):
            if isinstance(declared, int) or self._refine_outputs:
                return proved
            return _UNKNOWN if is_read and _name_of(declared) in self._input_names else declared
        varies = proved is not None and origins(proved) is not None
        if isinstance(declared, int):
            return self._inner_dim(declared, proved) if is_read or varies else declared
        # Tools parse names such as `past + 1`, so a name is replaced only if it is wrong, as
        # `height` is for a size of twice the height.
        name = declared.value
        if not is_read or name is None or proved is None:
            return declared
        is_derived = any(symbol.name == name for symbol in origins(proved) or ())
        is_false = is_derived and by_name()(proved) != named(name)
        return self._inner_dim(declared, proved) if is_false else declared

    def _inner_dim(self, declared: Declared, proved: Dim | None) -> Declared:
        """The proved number, or a name that stands for this size and for no other."""
        if proved is None or isinstance(proved, int):
            return _UNKNOWN if proved is None else proved
        key = self._by_name(proved)
        if key not in self._names and (name := _name_of(declared)):
            free = name
            while free in self._taken:
                self._clashes[name] += 1
                free = f"{name}_{self._clashes[name]}"
            self._names[key] = free
            self._taken.add(free)
        return ir.SymbolicDim(self._names.get(key))


def _name_of(declared: Declared) -> str | None:
    return None if isinstance(declared, int) else declared.value


def _unrelated_of_one_name(graph: ir.Graph, shapes: Shapes) -> dict[Symbol, Dim]:
    """Find the input dimensions that share a name with an earlier one, but are unrelated to it.

    Two dimensions are related if the size of some tensor depends on both. Each one found maps to a
    new symbol, which it shares with the dimensions of that name that it is related to.
    """
    axes = (s for value in graph.inputs for dim in shapes.shape(value) or () for s in symbols(dim))
    groups = {symbol: {symbol} for symbol in axes if symbol.name}
    if len({symbol.name for symbol in groups}) == len(groups):
        return {}
    dims = {dim for node in graph for value in node.outputs for dim in shapes.shape(value) or ()}
    for dim in dims:
        firsts: dict[str | None, Symbol] = {}
        for symbol in (origins(dim) or set()) & groups.keys():
            if symbol not in (group := groups[firsts.setdefault(symbol.name, symbol)]):
                group |= groups[symbol]
                groups.update(dict.fromkeys(group, group))
    apart: dict[Symbol, Dim] = {}
    owners: dict[str | None, Symbol] = {}
    for symbol, group in groups.items():
        if owners.setdefault(symbol.name, symbol) not in group and symbol not in apart:
            apart.update(dict.fromkeys(group, unknown()))
    return apart


def separate_buffers(model: ir.Model, shapes: Shapes) -> None:
    """Rename the dimensions of each value whose buffer could be reused for a larger one.

    All other values keep their dimensions' names, which onnxruntime's fusions need.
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
    """The layout of each value whose dimensions onnxruntime knows, as numbers or by name."""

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
    """The values whose buffer onnxruntime may reuse for a larger one, in some order of the
    nodes."""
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
