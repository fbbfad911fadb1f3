"""Making the shapes that a model declares agree with those that are proved.

Runtimes believe declared shapes: onnxruntime folds `Shape` to a declared number, and shares a
buffer between values whose dimensions have the same names. A stale declaration that was harmless
in the source becomes a wrong answer as soon as a rewrite gives its value another reader.
"""

from collections import Counter

import onnx_ir as ir

from graphmill.engine.model.graphs import bodies, has_unknown_subgraphs, op_name, subgraphs
from graphmill.engine.shapes.dims import Dim, origins
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.substitution import by_name

Declared = int | ir.SymbolicDim
_UNKNOWN = ir.SymbolicDim(None)


def declare_proved_shapes(model: ir.Model, shapes: Shapes, refine_outputs: bool = False) -> None:
    """Replace each declared shape, except the model's inputs', by what `shapes` proves of it.

    Callers rely on the outputs' declarations, so an output that no node reads loses only what is
    shown to be wrong. Its dynamic dimensions become numbers only with `refine_outputs`.
    """
    declarer = _Declarer(model, shapes, refine_outputs)
    for body in bodies(model):
        declarer.declare(body, keeps_outputs=body is model.graph)


class _Declarer:
    def __init__(self, model: ir.Model, shapes: Shapes, refine_outputs: bool) -> None:
        self._shapes, self._refine_outputs = shapes, refine_outputs
        self._by_name = by_name()
        self._names: dict[Dim, str] = {}
        for value in model.graph.inputs:
            for declared, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
                if name := _name_of(declared):
                    self._names.setdefault(self._by_name(dim), name)
        self._taken = set(self._names.values())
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
            for value in node.outputs:
                if value.shape is None or (is_interface and value.is_graph_output()):
                    continue
                is_kept = keeps_outputs and value.is_graph_output()
                value.shape = self._shape(value, value.shape, is_kept)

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
            return _UNKNOWN if is_read and _name_of(declared) in self._taken else declared
        varies = proved is not None and origins(proved) is not None
        if is_read or (varies and isinstance(declared, int)):
            return self._inner_dim(declared, proved)
        return declared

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
