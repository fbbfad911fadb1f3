"""Rewrite an operation for one rank's tiles, in standard operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import constant
from graphmill.plugins.layout.dimensions import Way
from graphmill.plugins.layout.placement import Cut, Placement, Split
from graphmill.plugins.layout.plan import Compute, LayoutPlan
from graphmill.plugins.layout.rules import LOOKUP

Inputs = list[ir.Value | None]


@dataclass
class Draft:
    """The nodes of one rank's stage, as they are being written."""

    plan: LayoutPlan
    rank: int
    prefix: str
    """A prefix for new names, which no name in the model contains."""
    extent: Callable[[Cut, str | None], ir.Value]
    """Makes the stage input through which a dynamic size is passed."""
    nodes: list[ir.Node] = field(default_factory=list)
    constants: list[ir.Value] = field(default_factory=list)
    _numbers: "count[int]" = field(default_factory=count)

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, outputs=[self.fresh()])
        self.nodes.append(node)
        return node.outputs[0]

    def literal(self, data: Any, dtype: Any = np.int64) -> ir.Value:
        value = self.fresh()
        value.const_value = ir.Tensor(np.asarray(data, dtype))
        self.constants.append(value)
        return value

    def size(self, cut: Cut, axis: str | None) -> int | ir.Value:
        """A dimension's whole size, or this rank's share along `axis`."""
        if cut.whole.symbols:
            return self.extent(cut, axis)
        return cut.share(self.plan.mesh, axis, self.rank, {}) if axis else cut.whole.count

    def replaced(
        self, vector: ir.Value | None, length: int, at: int, size: int | ir.Value
    ) -> ir.Value:
        """`vector` with one entry changed."""
        chosen = np.arange(length) == at
        if isinstance(size, int) and vector and (known := vector.const_value):
            return self.literal(np.where(chosen, size, known.numpy()))
        if isinstance(size, int):
            entry = self.literal(chosen * size)
        else:
            entry = self.add("Mul", self.literal(chosen), size)
        return self.add("Add", self.add("Mul", vector, self.literal(~chosen)), entry)

    def fresh(self) -> ir.Value:
        return ir.Value(name=f"{self.prefix}{next(self._numbers)}")


def localize(draft: Draft, run: Compute, inputs: Inputs) -> Sequence[ir.Value]:
    """Add the nodes that compute this rank's tiles, and return those, one for each node output."""
    node, rule, ways = run.op.node, run.op.rule, run.strategy.ways
    attributes = dict(node.attributes)
    for axis, way in ways.items():
        if way.factor.summed and draft.plan.mesh.coordinates[draft.rank][axis]:
            inputs = [None if index in rule.added else v for index, v in enumerate(inputs)]
        for key, letters in (rule.scaled or {}).items():
            if way.factor.letter in letters:
                _scale(draft, axis, way, key, inputs, attributes)
        if rule.shape_input is not None:
            inputs[rule.shape_input] = _local_shape(draft, run, axis, inputs[rule.shape_input])
    if run.op.transposed:
        return [_product_with_transposed(draft, run, inputs)]
    lookups = [(axis, way) for axis, way in ways.items() if way.factor.letter == LOOKUP]
    if lookups:
        return [_lookup(draft, run, *lookups[0], inputs)]
    while inputs and inputs[-1] is None:
        inputs.pop()
    results = [draft.fresh() if value.name else ir.Value(name="") for value in node.outputs]
    draft.nodes.append(
        ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes.values(),
            overload=node.overload,
            outputs=results,
            name=node.name,
        )
    )
    return [_whole_shape(draft, run, results[0])] if run.op.measures else results


def _scale(
    draft: Draft,
    axis: str,
    way: Way,
    key: str | int,
    inputs: Inputs,
    attributes: dict[str, ir.Attr],
) -> None:
    """Shrink an attribute or input that counts heads, groups or elements to this rank's share."""
    share, whole = way.cut.share(draft.plan.mesh, axis, draft.rank, {}), way.cut.whole.count
    if isinstance(key, str):
        if old := attributes.get(key):
            scaled = (np.array(old.value) * share // whole).tolist()
            attributes[key] = ir.Attr(key, old.type, scaled)
    elif key < len(inputs) and (tensor := constant(way.op.inputs[key])) is not None:
        inputs[key] = draft.literal(tensor.numpy() * share // whole)


def _local_shape(draft: Draft, run: Compute, axis: str, target: ir.Value | None) -> ir.Value | None:
    """Change only the split entry of a Reshape's or Expand's target: the others stay dynamic."""
    op, shapes = run.op, draft.plan.program.shapes
    (result,), stated = op.writes, op.inputs[op.rule.shape_input or 0]
    (split,) = (split for split in run.strategy.placements[result].splits if split.axis == axis)
    assert stated is not None
    (length,) = draft.plan.program.sizes(stated)
    at = split.dim - (len(shapes.shape(result) or ()) - length)
    entry = (shapes.elements(stated) or [None] * length)[at] if at >= 0 else -1
    source = run.strategy.ways[axis].factor.places.get(0)
    if entry == -1 or (entry == 0 and source and source.dim == split.dim):
        return target
    return draft.replaced(target, length, at, draft.size(split.cut, axis))


def _whole_shape(draft: Draft, run: Compute, shape: ir.Value) -> ir.Value:
    """Correct the Shape of a tile to that of the whole tensor."""
    ((value, placement),), attributes = run.reads, run.op.node.attributes
    rank = len(draft.plan.program.sizes(value))
    dims = range(rank)[attributes.get_int("start") : attributes.get_int("end")]
    for split in (split for split in placement.splits if split.dim in dims):
        shape = draft.replaced(shape, len(dims), dims.index(split.dim), draft.size(split.cut, None))
    return shape


def _lookup(draft: Draft, run: Compute, axis: str, way: Way, inputs: Inputs) -> ir.Value:
    """Look up rows in a split table, with zeros for the rows of other ranks.

    Indices are mapped through a table of row numbers, which keeps Gather's check on their range.
    """
    table, indices = inputs
    numbers = np.arange(way.factor.size.count)
    own = Placement((Split(axis, 0, way.cut),)).tile(draft.plan.mesh, numbers, {}, draft.rank)
    local = np.full(len(numbers), -1)
    local[own] = np.arange(len(own))
    rows = draft.add("Gather", draft.literal(local, np.int32), indices)
    program, source = draft.plan.program, run.op.operands[0]
    axes = [len(program.sizes(run.op.writes[0])) - i for i in range(1, len(program.sizes(source)))]
    mine = draft.add("Greater", rows, draft.literal(-1, np.int32))
    if program.opset >= 13:
        mine = draft.add("Unsqueeze", mine, draft.literal(axes))
    else:
        mine = draft.add("Unsqueeze", mine, axes=sorted(axes))
    zero = draft.literal(0, (program.shapes.dtype(source) or ir.DataType.FLOAT).numpy())
    return draft.add("Where", mine, draft.add("Gather", table, rows), zero)


def _product_with_transposed(draft: Draft, run: Compute, inputs: Inputs) -> ir.Value:
    """MatMul(x, Transpose(w)) as a Gemm, which reads w as it is stored."""
    x, weight = inputs
    rank = len(draft.plan.program.sizes(run.op.writes[0]))
    product = draft.add("Gemm", draft.add("Flatten", x, axis=rank - 1), weight, transB=1)
    leading = draft.add("Gather", draft.add("Shape", x), draft.literal(range(rank - 1)))
    last = draft.add("Gather", draft.add("Shape", product), draft.literal([1]))
    return draft.add("Reshape", product, draft.add("Concat", leading, last, axis=0), allowzero=1)
