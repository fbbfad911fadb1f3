"""A model as the planners see it: operations with their factors, and tensors with their sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import prod

import onnx_ir as ir

from graphmill.engine import (
    PLAIN_TYPES,
    RANDOM,
    Context,
    Dim,
    Shape,
    Shapes,
    Site,
    Unknown,
    constant,
    factorize,
    is_pure,
    op_name,
    reads,
    size_at,
    subgraphs,
    tensor_bytes,
)
from graphmill.plugins.layout.equations import Factor, Factors, Rule, bind, factors
from graphmill.plugins.layout.placement import Dims, Size
from graphmill.plugins.layout.rules import CONTRIB_FACTORS, FACTORS, WHOLE_ONLY

_OPAQUE = "\0"
DEFAULT_LENGTH = 128
_AGAINST_TRANSPOSED = factors("...mk,nk->...mn", summed="k")


class Symbols:
    """Names each input dimension as it is declared.

    Input dimensions may share a name without being equal, so later ones become `batch#2` and so
    on. Any other dynamic size gets an opaque name, and cannot be split.
    """

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self.declared: dict[str, str] = {}
        """The declared name of each input dimension, by its name in the plan."""
        self._names: dict[Dim, str] = {}
        taken = set(declared_names(graph))
        for value in (value for value in graph.inputs if value.const_value is None):
            for stated, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
                name = None if isinstance(stated, int) else stated.value
                if name and factorize(dim) == (1, [dim]) and dim not in self._names:
                    others = (new for n in count(2) if (new := f"{name}#{n}") not in taken)
                    taken.add(own := next(others) if name in self.declared else name)
                    self._names[dim], self.declared[own] = own, name

    def size(self, dim: Dim) -> Size:
        number, dims = factorize(dim)
        names = (self._names.setdefault(own, f"{_OPAQUE}{len(self._names)}") for own in dims)
        return Size(number, tuple(sorted(names)))

    def name(self, size: Size) -> str | None:
        """The plan's name for `size`, if it is one input dimension."""
        is_one = size.count == len(size.symbols) == 1 and size.symbols[0] in self.declared
        return size.symbols[0] if is_one else None


def declared_names(graph: ir.Graph) -> list[str]:
    dims = (dim for value in graph.inputs for dim in value.shape or ())
    return [*dict.fromkeys(dim.value for dim in dims if not isinstance(dim, int) and dim.value)]


@dataclass(eq=False)
class Op:
    node: ir.Node
    inputs: list[ir.Value | None]
    """The node's inputs, and then what its subgraphs read from outside."""
    rule: Factors = WHOLE_ONLY
    factors: list[Factor] = field(default_factory=list)
    work: Dim = 0
    """The multiply-adds for each element of the output."""
    random: bool = False
    folded: bool = False
    """It depends on constants alone, so the runtime computes it when it loads the model."""
    transposed: ir.Node | None = None
    """The Transpose of a weight that this MatMul absorbs, which saves a copy of the weight."""

    @cached_property
    def operands(self) -> dict[int, ir.Value]:
        """The inputs and then the outputs, by position, without the omitted ones."""
        values = [*self.inputs, *self.node.outputs]
        return {index: value for index, value in enumerate(values) if value and value.name}

    @cached_property
    def reads(self) -> list[ir.Value]:
        return list(dict.fromkeys(value for value in self.inputs if value))

    @property
    def captured(self) -> list[ir.Value]:
        return [value for value in self.inputs[len(self.node.inputs) :] if value]

    @cached_property
    def writes(self) -> list[ir.Value]:
        return [value for value in self.node.outputs if value.name]

    @property
    def repacked(self) -> list[ir.Value]:
        """The constants that its stage must hold itself, for the runtime to repack."""
        inputs = (self.inputs[i] for i in self.rule.repacked if i < len(self.inputs))
        return [value for value in inputs if value and constant(value) is not None]

    @property
    def measures(self) -> bool:
        """Whether it reads only a shape, for which any tile will do."""
        return op_name(self.node) == "Shape"


class LayoutProgram:
    def __init__(self, ctx: Context, dims: Dims, equal_dims: Sequence[str] = ()) -> None:
        self.model, graph = ctx.model, ctx.model.graph
        self.shapes = ctx.shapes_at({}, equal_dims)
        self.symbols = Symbols(graph, self.shapes)
        self.opset = graph.opset_imports.get("", 0)
        self.dims = self._planned_dims(dims)
        self.without_rule = Counter[str]()
        self.unsized: set[ir.Value] = set()
        """Tensors whose size depends on data. Their last such dimension is taken for a length."""
        self._sizes: dict[ir.Value, tuple[int, ...]] = {}
        rules: dict[str, Rule] = FACTORS | CONTRIB_FACTORS | ctx.registry.sharding_rules()
        nodes = [node for node in graph if not any(map(self.is_weight, node.outputs))]
        skipped = {before for node in nodes if (before := self._transposed_weight(node))}
        self.ops = [self._op(node, rules) for node in nodes if node not in skipped]
        self.readers: dict[ir.Value, list[Op]] = {value: [] for value in graph.outputs}
        folded: set[ir.Value] = set()
        for op in self.ops:
            is_fixed = all(value in folded or constant(value) is not None for value in op.reads)
            if is_fixed and is_pure(op.node, ctx.operators):
                op.folded = True
                folded.update(op.writes)
            for value in op.reads:
                self.readers.setdefault(value, []).append(op)

    def weight(self, value: ir.Value) -> ir.TensorProtocol | None:
        """What the model stores for `value`, be it a constant or an input's default."""
        return value.const_value if value.is_graph_input() else constant(value)

    def is_weight(self, value: ir.Value) -> bool:
        return self.weight(value) is not None

    def is_given(self, value: ir.Value) -> bool:
        """Whether it is a weight or an input. Ranks are given those, so none is transferred."""
        return value.is_graph_input() or self.is_weight(value)

    def sizes(self, value: ir.Value) -> tuple[int, ...]:
        """The shape at the planned sizes."""
        if value not in self._sizes:
            shape = self.shapes.shape(value)
            sizes = [size_at(dim, self.dims) for dim in shape or ()]
            if shape is None or None in sizes:
                self.unsized.add(value)
            if unknown := [axis for axis, size in enumerate(sizes) if size is None and axis]:
                sizes[unknown[-1]] = DEFAULT_LENGTH
            self._sizes[value] = tuple(1 if size is None else max(size, 0) for size in sizes)
        return self._sizes[value]

    def resize(self, dims: Dims) -> None:
        """Plan for other sizes of some dimensions, by their declared names."""
        self.dims.update(self._planned_dims(self.declared_dims | {**dims}))
        self._sizes.clear()

    def bytes_of(self, value: ir.Value, elements: int | None = None) -> int:
        count = prod(self.sizes(value)) if elements is None else elements
        return tensor_bytes(self.shapes.dtype(value), count) or 0

    @property
    def weight_bytes(self) -> int:
        return sum(self.bytes_of(value) for value in self.readers if self.is_weight(value))

    @property
    def declared_dims(self) -> dict[str, int]:
        """The planned sizes, by the names that the model declares."""
        return {
            name: self.dims[name] for name in declared_names(self.model.graph) if name in self.dims
        }

    def _planned_dims(self, given: Dims) -> dict[str, int]:
        """By default an input's first dimension is taken for a batch, and others for lengths."""
        graph = self.model.graph
        firsts = (value.shape[0] for value in graph.inputs if value.shape)
        batches = {dim.value for dim in firsts if not isinstance(dim, int)}
        names = {name: name for name in declared_names(graph)} | self.symbols.declared
        return {
            own: given.get(name, 1 if name in batches else DEFAULT_LENGTH)
            for own, name in names.items()
        }

    def _op(self, node: ir.Node, rules: Mapping[str, Rule]) -> Op:
        op = Op(
            node,
            [*node.inputs, *reads(node)[sum(map(bool, node.inputs)) :]],
            random=self._is_random(node),
        )
        rule = (
            rules.get(op_name(node)) if self.opset >= 7 else None
        )  # before, it broadcast otherwise
        if before := self._transposed_weight(node):
            op.inputs[1], op.transposed, rule = before.inputs[0], before, _AGAINST_TRANSPOSED
        if all(self.shapes.elements(value) is not None for value in op.writes):
            return op  # arithmetic on shapes
        site = self.shapes.infer(node, self.model.graph.opset_imports)
        shapes = {
            operand: None
            if (shape := self.shapes.shape(value)) is None
            else (*map(self.symbols.size, shape),)
            for operand, value in op.operands.items()
        }
        try:
            chosen = rule(site) if callable(rule) else rule
        except (Unknown, IndexError):
            chosen = None
        found = bind(chosen, shapes, len(op.inputs), self.symbols.size) if chosen else None
        if chosen is None or found is None:
            self.without_rule[op_name(node)] += 1
            return op
        op.rule = chosen
        if not op.random and all(map(self._can_split, op.operands.values())):
            result = self.shapes.shape(node.outputs[0]) or ()
            op.factors = [factor for factor in found if _is_sound(op, site, factor, result)]
        summed = [factor.size.count for factor in found if factor.summed]
        op.work = chosen.work if chosen.work is not None else prod(summed) if summed else 0
        return op

    def _can_split(self, value: ir.Value) -> bool:
        dtype, stored = self.shapes.dtype(value), self.weight(value)
        if stored is not None and tuple(stored.shape) != self.shapes.shape(value):
            return False  # a default for an input of any size
        return dtype in PLAIN_TYPES or (
            constant(value) is not None and dtype is not ir.DataType.STRING
        )

    def _transposed_weight(self, node: ir.Node) -> ir.Node | None:
        """Find the Transpose in MatMul(x, Transpose(weight)), as in a tied embedding."""
        if op_name(node) != "MatMul" or self.opset < 14:
            return None
        left, right = node.inputs
        if not (left and right and (before := right.producer()) and op_name(before) == "Transpose"):
            return None
        weight, perm = constant(before.inputs[0]), before.attributes.get_ints("perm", [1, 0])
        if weight is None or weight.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            return None
        alone = len(right.uses()) == 1 and not right.is_graph_output()
        matrices = len(weight.shape) == 2 and len(self.shapes.shape(left) or ()) > 1
        return before if alone and matrices and list(perm) == [1, 0] else None

    def _is_random(self, node: ir.Node) -> bool:
        if op_name(node) in RANDOM:
            return True
        if op_name(node) == "Dropout" and len(node.inputs) > 2 and node.inputs[2]:
            return (training := constant(node.inputs[2])) is None or bool(training.numpy().any())
        function = self.model.functions.get(node.op_identifier())
        graphs = [*subgraphs(node), *([function.graph] if function else [])]
        return any(self._is_random(inner) for graph in graphs for inner in graph)


def _is_sound(op: Op, site: Site, factor: Factor, result: Shape) -> bool:
    """Whether a rank can run the node on its share of `factor`."""
    first: dict[ir.Value, object] = {}
    for operand, value in op.operands.items():
        if first.setdefault(value, place := factor.places.get(operand)) != place:
            return False  # one tensor would be read in two placements
    if (index := op.rule.shape_input) is not None:
        stated = site.fact(index).shape
        if stated is None or not isinstance(stated[0], int):
            return False
    if op.rule.equation is None and op.rule.shape_input is not None:
        before, after = factor.places[0].dim, factor.places[len(op.inputs)].dim
        target = site.fact(op.rule.shape_input).elements
        if before == after or (target is not None and before >= len(target)):
            return True
        # A 0 there, even at run time only, would copy the rank's share into a whole dimension.
        return target is not None and target[before] in (-1, result[before])
    return True
