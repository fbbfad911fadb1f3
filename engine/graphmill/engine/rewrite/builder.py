"""The builder, through which a rule reads facts about the graph and makes nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.graphs import all_graphs, interface_values, reads, subgraphs, walk
from graphmill.engine.model.internals import use_count
from graphmill.engine.model.operators import RESHAPES, OperatorFacts, check_spelling, signature
from graphmill.engine.model.tensors import derived
from graphmill.engine.rewrite.editor import Effect, Ledger, Value, discard, effect
from graphmill.engine.runtime.releases import node_needs
from graphmill.engine.runtime.target import Target, unmet_needs
from graphmill.engine.settings import MATH_LEVELS, Math, Settings
from graphmill.engine.shapes.dims import Dim
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.site import Array, Fact, Shape, Site, Unknown, proved

Ints = list[int]
"""A list of integers, such as a captured `perm`."""
FIRST_VERSION = 1
"""The version at which a model imports a domain that a rule brings in."""


class Host(Protocol):
    """What the rewriter needs of a pass's context."""

    model: ir.Model
    settings: Settings

    @property
    def target(self) -> Target: ...
    @property
    def shapes(self) -> Shapes: ...
    @property
    def operators(self) -> Mapping[str, OperatorFacts]: ...
    @property
    def _ledger(self) -> Ledger: ...
    def count(self, rule: str, times: int = 1) -> None: ...
    def warn(self, message: str) -> None: ...


class Builder:
    """Reads facts and makes nodes. A fact that is not proved raises Unknown, which declines.

    `b.Transpose(x, perm=[1, 0])` makes a node. Nothing changes until the rule returns.
    """

    node: ir.Node
    """The root of the match."""

    def __init__(self, ctx: Host, body: ir.Graph, options: Any) -> None:
        opsets = body.opset_imports
        self.in_function = body is not ctx.model.graph
        """Whether the root is in a local function."""
        self.options = options
        """The options of the pass that the rule belongs to."""
        self.settings = ctx.settings
        """The user's settings."""
        self.target = ctx.target
        """The runtime that the result is for."""
        self.operators = ctx.operators
        """What plugins have declared of operators, by `op_name`."""
        self.opset = opsets.get("", 0)
        """The version of the standard operators."""
        self.memo: dict[str, Any] = {}
        """Scratch space that lasts for one sweep over the graph, keyed by rule name."""
        self._ctx, self._opsets, self._shapes = ctx, opsets, ctx.shapes
        self._made: list[ir.Node] = []
        self._behind: set[ir.Node] = set()
        self._scopes: list[ir.Graph] = []
        self._fills: dict[Value, Any] = {}

    @property
    def result(self) -> Value:
        """The root's first output."""
        return self.node.outputs[0]

    def is_model_output(self, value: Value) -> bool:
        """Whether the value is an output of the model."""
        return value.is_graph_output() and value.graph is self._ctx.model.graph

    def allows(self, math: Math) -> bool:
        """Whether `--math` is at this level or above."""
        return MATH_LEVELS.index(self.settings.math) >= MATH_LEVELS.index(math)

    def site(self, of: ir.Node | Value | None = None) -> Site:
        """The root, a node or a value's producer, with its attributes and input facts."""
        node = self.node if of is None else of.producer() if isinstance(of, Value) else of
        return self._shapes.infer(proved(node), self._opsets)

    def fact(self, value: Value) -> Fact:
        """All that is proved of the value."""
        return self._shapes.fact(value)

    def dtype(self, value: Value) -> ir.DataType:
        """The value's proved element type."""
        return proved(self.fact(value).dtype)

    def shape(self, value: Value) -> Shape:
        """The value's proved shape."""
        return proved(self.fact(value).shape)

    def elements(self, value: Value) -> list[Dim]:
        """The symbolic contents of a small integer tensor, flattened."""
        return list(proved(self.fact(value).elements))

    def tensor(self, value: Value) -> ir.TensorProtocol:
        """A constant's tensor, without reading its data."""
        return proved(self.fact(value).tensor)

    def array(self, value: Value) -> Array:
        """Read a constant's data. It may be large, so check its size first."""
        return self.tensor(value).numpy()

    def fill(self, value: Value) -> Any:
        """The one number that every element of `value` is, whatever its shape."""
        if value not in self._fills:
            self._fills[value] = self._find_fill(value)
        return proved(self._fills[value])

    def _find_fill(self, value: Value) -> Any:
        while (node := value.producer()) and node.op_type in _KEEP_FILL and not node.domain:
            value = node.inputs[0] or value
        tensor = self.fact(value).tensor
        if node and node.op_type == "ConstantOfShape" and not node.domain:
            if (attr := node.attributes.get("value")) is None:
                return np.float32(0)
            tensor = attr.value
        if tensor is None or not tensor.size or tensor.dtype is ir.DataType.STRING:
            return None
        flat = tensor.numpy().reshape(-1)
        for part in (flat[:64], flat):  # weights differ early, and then stay unread
            if part[1:].tobytes() != part[:-1].tobytes():
                return None
        return flat[0]

    def is_private(self, *values: Value) -> bool:
        """Whether each value has only one reader, so that removing the reader removes its
        producer."""
        made = [value for node in self._made for value in node.inputs]
        return all(use_count(v) - made.count(v) == 1 and not v.is_graph_output() for v in values)

    def is_available(self, value: Value) -> bool:
        """Whether `value` is in scope and computed before the root."""
        node = value.producer()
        return value.graph in self._scopes and (node is None or node in self._behind)

    def is_ahead(self, node: ir.Node) -> bool:
        """Whether `node` is the root or comes after it in the same graph."""
        return node.graph is self.node.graph and node not in self._behind

    def reaches(
        self,
        start: Value,
        onward: Callable[[ir.Node, int], Sequence[Value] | None],
        memo: dict[Value, bool],
    ) -> bool:
        """Whether a search forward from `start` meets a use for which `onward` gives None.

        `onward(node, index)` gives the values to go on to. An output of a subgraph or function
        counts as such a use, since its readers are out of sight. `memo` keeps the answers.
        """
        pending = [start]
        while pending:
            value = pending[-1]
            if value not in memo:
                steps = [onward(node, index) for node, index in value.uses()]
                later = [after for values in steps for after in values or ()]
                if None in steps or (value.is_graph_output() and not self.is_model_output(value)):
                    memo[value] = True
                elif unvisited := [after for after in later if after not in memo]:
                    pending += unvisited
                    continue
                else:
                    memo[value] = any(memo[after] for after in later)
            pending.pop()
        return memo[start]

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Value:
        """A new constant from a tensor, an array or numbers. Integers default to int64."""
        if not hasattr(data, "numpy"):
            empty = isinstance(data, list | tuple) and not data
            array = np.asarray(data, dtype.numpy() if dtype else np.int64 if empty else None)
            data = ir.Tensor(array)
        return Value(const_value=data)

    def computed(
        self,
        compute: Callable[..., Array],
        *sources: ir.TensorProtocol,
        dtype: ir.DataType | None = None,
        shape: Sequence[int] | None = None,
    ) -> Value:
        """The constant `compute(*arrays)`, by default of the first source's type and shape.

        A large one costs no memory until the model is saved.
        """
        if (dtype := dtype or sources[0].dtype) is ir.DataType.STRING:
            raise Unknown
        dims = tuple(sources[0].shape.numpy() if shape is None else shape)
        return self.constant(derived(compute, sources, dtype, dims))

    def sizes(self, dims: Sequence[Dim], *sources: Value) -> Value:
        """A shape tensor holding `dims`, each a number or a dimension of one of `sources`."""

        def origin(dim: Dim) -> Value | None:
            if isinstance(dim, int):
                return None
            if not (having := [s for s in sources if dim in (self.fact(s).shape or ())]):
                raise Unknown
            return having[0]

        parts = []
        for source, run in groupby(dims, origin):
            if source is None:
                parts.append(self.constant(list(run)))
                continue
            axes, whole = [self.shape(source).index(dim) for dim in run], self.Shape(source)
            is_all = axes == list(range(len(self.shape(source))))
            parts.append(whole if is_all else self.Gather(whole, self.constant(axes)))
        return self.Concat(*parts, axis=0) if len(parts) > 1 else (parts or [self.constant([])])[0]

    def effect(self, replaced: Mapping[Value, Value]) -> Effect:
        """The bytes added and nodes saved by this replacement. Drops the nodes it does not need."""
        self._keep(replaced.values())
        return effect(self._made, replaced)

    def _keep(self, results: Iterable[Value]) -> None:
        wanted, needed = set(results), []
        for node in reversed(self._made):
            if wanted.intersection(node.outputs):
                wanted.update(reads(node))
                needed.append(node)
            else:
                discard(node, self._shapes)
        self._made = needed[::-1]

    def has(self, op_type: str, name: str | None = None) -> bool:
        """Whether the model's opset has this operator, with this attribute or input."""
        known = signature("", op_type, self.opset)
        return bool(known and (name is None or name in known.defaults or name in known.inputs))

    def make(
        self, op_type: str, *inputs: Value | None, outputs: int = 1, **settings: Any
    ) -> Sequence[Value]:
        """A node's outputs. A keyword becomes an attribute or an input, as the opset has it.

        Declines if the opset lacks the operator, a keyword or one of the inputs' types, or if the
        target's onnxruntime is too old for the node.
        `domain.Op` makes an operator of another domain, which the model then imports.
        """
        domain, _, op_type = op_type.rpartition(".")
        known = signature(domain, op_type, self._opsets.get(domain, FIRST_VERSION))
        if known is None and not domain:
            check_spelling([op_type])
            raise Unknown
        is_limited = self.settings.target or self.settings.goal != "exact"
        if is_limited and domain not in self._opsets and not self.target.allows(domain):
            raise ValueError(f"the target {self.target.name} has no domain {domain}")
        operands, attributes = list(inputs), []
        for name, setting in settings.items():
            if setting is None:
                continue
            if known and name in known.inputs:
                index = known.inputs.index(name)
                operands += [None] * (index + 1 - len(operands))
                operands[index] = setting if isinstance(setting, Value) else self.constant(setting)
            elif known and name not in known.defaults:
                check_spelling([] if domain else [op_type], [name])
                raise Unknown
            else:
                kind = known.attribute_type(name) if known else None
                attributes.append(ir.convenience.convert_attribute(name, setting, kind))
        while operands and operands[-1] is None:
            operands.pop()
        dtypes = [self.fact(value).dtype if value else None for value in operands]
        if known and not known.accepts(dtypes):
            raise Unknown
        if op_type not in _CONVERSIONS and any(map(_is_narrow, dtypes)):
            raise Unknown  # the standard allows much that runtimes have no kernel for
        node = ir.Node(domain, op_type, operands, attributes, num_outputs=outputs)
        made = self._add(node)
        if unmet_needs(self.target, node_needs(node, self._opsets, self._shapes.dtype)):
            raise Unknown
        return made

    def copy(self, of: ir.Node | Value, *inputs: Value | None, **settings: Any) -> Value:
        """The first output of a node like this one, with other inputs and some other attributes."""
        node = self.site(of).node
        kept = {name: attr for name, attr in node.attributes.items() if name not in settings}
        name = f"{node.domain}.{node.op_type}"
        return self.make(name, *inputs, outputs=len(node.outputs), **kept, **settings)[0]

    def branch(self, make: Callable[[], Value]) -> ir.Graph:
        """A branch for an If, which holds the nodes that `make` makes and gives its result."""
        start, fresh_name = len(self._made), self._ctx._ledger.fresh_name
        result = make()
        nodes, self._made[start:] = self._made[start:], []
        for value in (value for node in nodes for value in node.outputs):
            value.name = fresh_name("v")
        result.dtype = self.dtype(result)
        return ir.Graph([], [result], nodes=nodes, name=fresh_name("branch"))

    def inline(self, body: ir.Graph | ir.Function) -> list[Value]:
        """The outputs of a copy of one of the root's branches, or of the function that it calls."""
        if isinstance(body, ir.Function):
            copy = _instantiate(body, self.node, self._opsets, self._ctx._ledger)
        else:
            copy = body.clone(allow_outer_scope_values=True)
        outputs, nodes = list(copy.outputs), list(copy)
        copy.outputs.clear()
        copy.initializers.clear()
        copy.remove(nodes)
        for node in nodes:
            self._add(node)
        return outputs

    def callee(self) -> ir.Function | None:
        """The local function that the root calls, or None."""
        functions = self._ctx.model.functions
        return functions.get(self.node.op_identifier()) if functions else None

    def _add(self, node: ir.Node) -> Sequence[Value]:
        self._made.append(node)
        self.site(node)
        return node.outputs

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **settings: self.make(op_type, *inputs, **settings)[0]


def _is_narrow(dtype: ir.DataType | None) -> bool:
    if dtype is None or dtype is ir.DataType.STRING:
        return False
    return dtype.bitwidth < (16 if dtype.is_floating_point() else 8)


_CONVERSIONS = {"Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}
_KEEP_FILL = RESHAPES | {"Expand", "Tile", "Transpose"}


def _instantiate(
    function: ir.Function, call: ir.Node, opsets: dict[str, int], ledger: Ledger
) -> ir.Graph:
    """A copy of the function's body, with the inputs and attributes of `call` and new names."""
    clashes = any(opsets.get(domain, n) != n for domain, n in function.opset_imports.items())
    if clashes or subgraphs(call) or any(value.producer() is None for value in function.outputs):
        raise Unknown
    opsets.update(function.opset_imports)
    copy = function.graph.clone()
    for index, formal in enumerate(copy.inputs):
        for node, position in formal.uses():
            node.replace_input_with(
                position, call.inputs[index] if index < len(call.inputs) else None
            )
    given = {**function.attributes, **call.attributes}
    fixed = interface_values(copy)
    for graph in all_graphs(copy):
        named = [*graph.inputs, *graph.initializers.values()]
        for value in (*named, *(output for node in graph for output in node.outputs)):
            value.type, value.shape = (None, None) if graph is copy else (value.type, value.shape)
            if value.name and value in fixed:
                ledger.shadowed.add(value.name)
            elif value.name:
                value.name = None if graph is copy else ledger.fresh_name("v")
    for node in walk(copy):
        node.name = None if node.graph is copy else node.name
        for name, attr in list(node.attributes.items()):
            if attr.ref_attr_name is None:
                continue
            del node.attributes[name]
            if (actual := given.get(attr.ref_attr_name)) is not None and actual.value is not None:
                node.attributes[name] = ir.Attr(name, actual.type, actual.value)
    return copy
