"""Inferring the type, shape and small contents of every value. What is not proved is unknown.

Only the declared inputs are trusted. Declared shapes inside the graph are often stale.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from operator import is_

import onnx_ir as ir

from graphmill.engine.model.graphs import bodies, op_name, subgraphs
from graphmill.engine.model.operators import refers_to_caller
from graphmill.engine.model.tensors import constant
from graphmill.engine.settings import dim_group
from graphmill.engine.shapes import contrib, rules
from graphmill.engine.shapes.dims import Dim, Symbol, alone, input_dim, named, symbols, unknown
from graphmill.engine.shapes.elements import (
    RANGES,
    opaque_elements,
    output_elements,
    split_elements,
)
from graphmill.engine.shapes.equalities import Demands, concatenated_values, live_nodes, solve
from graphmill.engine.shapes.site import (
    MAX_ELEMENTS,
    Fact,
    Shape,
    ShapeRule,
    Site,
    Unknown,
    normalize,
    static,
)
from graphmill.engine.shapes.standard import StandardInference
from graphmill.engine.shapes.substitution import Substitution

PLACEHOLDER_NAMES = {None, "", "?", "-1", "*", "None"}
"""Names that exporters give to any dynamic dimension. They count as no name at all."""
_MAX_RETRY_DEPTH = 3
_MALFORMED = (Unknown, IndexError, ValueError, TypeError, ZeroDivisionError)
"""What a shape rule raises on a node that lacks a fact, or that could not run."""
InferBody = Callable[[ir.Graph, Sequence[Fact]], list[Fact]]
"""Infers a subgraph from the facts of its inputs, and gives those of its outputs."""


class Shapes:
    """Proved types, shapes and small values, at the given sizes of named input dimensions.

    Two input dimensions are equal only if the graph forces it, or `equal_dims` names them.
    """

    def __init__(
        self,
        model: ir.Model,
        dims: Mapping[str, int] | None = None,
        extra_rules: Mapping[str, ShapeRule] | None = None,
        equal_dims: Sequence[str] = (),
    ) -> None:
        def input_size(name: str | None) -> Dim:
            if name is not None and dims and name in dims:
                return dims[name]
            return (
                named(group) if name and (group := dim_group(name, equal_dims)) else input_dim(name)
            )

        self._model = model
        self._rules = {**rules.RULES, **contrib.RULES, **(extra_rules or {})}
        self._standard = StandardInference()
        self._facts = {value: _declared(value, input_size) for value in model.graph.inputs}
        self._sites: dict[ir.Node, Site] = {}
        self._depth = 0
        self._is_complete = False
        self._forced: Substitution | None = None
        if forced := self._find_forced_sizes():
            self._forced = Substitution(forced.get)
            self._facts = {value: self._settled(fact) for value, fact in self._facts.items()}

    def _find_forced_sizes(self) -> dict[Symbol, Dim]:
        """Infer the graph once, assuming that no input is empty, to find sizes that must agree."""
        graph, declared = self._model.graph, self._facts
        axes = {s: v for v, fact in declared.items() for d in fact.shape or () for s in symbols(d)}
        names = [symbol.name for symbol in axes if symbol.name]
        if len(set(names)) == len(names):
            return {}
        nodes, demands = live_nodes(graph), Demands()
        may_be_empty = concatenated_values(nodes)
        filled = {s: input_dim(s.name, least=int(v not in may_be_empty)) for s, v in axes.items()}
        trial, fill = copy(self), Substitution(filled.get)
        trial._facts = {value: _mapped(fact, fill) for value, fact in declared.items()}
        trial._sites = {}
        for node in nodes:
            demands.note(
                trial.infer(node, graph.opset_imports), trial._known(node.outputs[0]).shape
            )
        return solve(demands, {next(symbols(dim)): alone(s) for s, dim in filled.items()})

    def _settled(self, fact: Fact) -> Fact:
        return (
            fact if self._forced is None or fact.tensor is not None else _mapped(fact, self._forced)
        )

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """The element type; None where unknown, or not a tensor."""
        return self.fact(value).dtype

    def shape(self, value: ir.Value) -> Shape | None:
        """None where not even the rank is known."""
        return self.fact(value).shape

    def elements(self, value: ir.Value) -> tuple[Dim, ...] | None:
        """The flattened contents of a small integer or boolean tensor."""
        return self.fact(value).elements

    def fact(self, value: ir.Value) -> Fact:
        """All that is proved of the value."""
        if value not in self._facts and value.const_value is None and not self._is_complete:
            self._is_complete = True
            for body in bodies(self._model):
                for node in body:
                    self.infer(node, body.opset_imports)
        return self._known(value)

    def _known(self, value: ir.Value) -> Fact:
        if (fact := self._facts.get(value)) is None:
            tensor = constant(value)
            fact = self._facts[value] = Fact(_dtype(value)) if tensor is None else fact_of(tensor)
        return fact

    def infer(self, node: ir.Node, opsets: Mapping[str, int]) -> Site:
        """Bring the facts of `node`'s outputs up to date with those of its inputs."""
        facts = [None if value is None else self._known(value) for value in node.inputs]
        site = self._sites.get(node)
        if site is not None and all(map(is_, facts, site.facts)):
            return site
        site = Site(node, facts, opsets)
        if inner := subgraphs(node):
            outputs = self._through_subgraphs(site, inner, opsets)
        else:
            self._sites[node] = site
            outputs = [] if refers_to_caller(node) else self._outputs(site)
        for index, value in enumerate(node.outputs):
            fact = self._settled(outputs[index]) if index < len(outputs) else Fact()
            if fact.dtype is None:
                fact = Fact(_dtype(value), fact.shape)
            if fact != self._facts.get(value):  # an unchanged fact saves inferring its readers
                self._facts[value] = fact
        return site

    def forget(self, node: ir.Node) -> None:
        """Release what is held for a node that left the graph."""
        self._sites.pop(node, None)
        for value in node.outputs:
            self._facts.pop(value, None)

    def _outputs(self, site: Site) -> list[Fact]:
        node = site.node
        if node.op_type == "Constant" and (tensor := constant(node.outputs[0])) is not None:
            return [fact_of(tensor)]
        outputs = self._by_rule(site) or self._standard.infer(site, types_only=False)
        if op_name(node) == "Split" and site.has(0) and site.fact().elements is not None:
            with suppress(*_MALFORMED):
                sizes = static([(fact.shape or ())[site.axis()] for fact in outputs])
                return [
                    Fact(fact.dtype, fact.shape, split_elements(site, index, sizes))
                    for index, fact in enumerate(outputs)
                ]
        if len(outputs) == 1 and (size := _small(first := outputs[0])) is not None and first.dtype:
            return [Fact(first.dtype, first.shape, output_elements(site, size, first.dtype))]
        return outputs

    def _by_rule(self, site: Site) -> list[Fact] | None:
        name = op_name(site.node)
        rule = self._rules.get(name)
        if rule is None or (site.signature is None and name in rules.RULES):
            return None
        try:
            answer = rule(site)
        except _MALFORMED:
            return None
        if answer is None:
            return None
        outputs = self._standard.infer(site, types_only=True)
        given = answer if isinstance(answer, list) else [answer]
        for index, (typed, found) in enumerate(zip(outputs, given, strict=False)):
            fact = found if isinstance(found, Fact) else Fact(shape=found)
            valid = not any(isinstance(dim, int) and dim < 0 for dim in fact.shape or ())
            outputs[index] = Fact(fact.dtype or typed.dtype, fact.shape if valid else None)
        return outputs

    def _through_subgraphs(
        self, site: Site, inner: list[ir.Graph], opsets: Mapping[str, int]
    ) -> list[Fact]:
        def infer_body(graph: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
            for value, fact in zip(graph.inputs, inputs, strict=True):
                self._facts[value] = Fact(fact.dtype or _dtype(value), fact.shape)
            for node in graph:
                self.infer(node, opsets)
            return [self._known(value) for value in graph.outputs]

        self._depth += 1
        try:
            if (rule := CONTROL_FLOW.get(op_name(site.node))) is None or not site.signature:
                raise Unknown
            return rule(site, infer_body, self._depth <= _MAX_RETRY_DEPTH)
        except _MALFORMED:
            for graph in inner:
                infer_body(graph, [Fact()] * len(graph.inputs))
            return []
        finally:
            self._depth -= 1


def fact_of(tensor: ir.TensorProtocol) -> Fact:
    followed = tensor.dtype in RANGES and tensor.size <= MAX_ELEMENTS
    elements = tuple(map(int, tensor.numpy().flat)) if followed else None
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), elements, tensor)


def _small(fact: Fact) -> list[int] | None:
    """The shape of a tensor whose elements are followed."""
    if fact.dtype not in RANGES or fact.shape is None:
        return None
    sizes = [dim for dim in fact.shape if isinstance(dim, int)]
    return sizes if len(sizes) == len(fact.shape) and math.prod(sizes) <= MAX_ELEMENTS else None


def _dtype(value: ir.Value) -> ir.DataType | None:
    return (value.type.dtype or None) if isinstance(value.type, ir.TensorType) else None


def _mapped(fact: Fact, substitution: Substitution) -> Fact:
    shape, elements = (
        None if dims is None else tuple(map(substitution, dims))
        for dims in (fact.shape, fact.elements)
    )
    return Fact(fact.dtype, shape, elements)


def _declared(value: ir.Value, input_size: Callable[[str | None], Dim]) -> Fact:
    def dim(declared: int | ir.SymbolicDim) -> Dim:
        if isinstance(declared, int):
            return declared if declared >= 0 else input_size(None)
        return input_size(None if declared.value in PLACEHOLDER_NAMES else declared.value)

    dtype = _dtype(value)
    if dtype is None or value.shape is None:
        return Fact(dtype)
    fact = Fact(dtype, tuple(map(dim, value.shape)))
    return (
        fact
        if (size := _small(fact)) is None
        else Fact(dtype, fact.shape, opaque_elements(size, dtype))
    )


def join(a: Fact, b: Fact) -> Fact:
    """What is known of a value that is described by either `a` or `b`."""
    dtype = a.dtype if a.dtype == b.dtype else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(dtype)
    return Fact(
        dtype, tuple(x if x == y else unknown() for x, y in zip(a.shape, b.shape, strict=True))
    )


def _if(site: Site, infer: InferBody, may_retry: bool) -> list[Fact]:
    then, otherwise = (infer(site.attr(name), ()) for name in ("then_branch", "else_branch"))
    return [join(a, b) for a, b in zip(then, otherwise, strict=True)]


def _carried(
    initial: list[Fact], step: Callable[[list[Fact]], list[Fact]], may_retry: bool
) -> tuple[list[Fact], list[Fact]]:
    """Infer the carried values after any number of iterations, and the body's outputs.

    It first assumes that no size changes between iterations, and then drops each assumption that
    fails and tries again. Without `may_retry` it assumes nothing, because in deeply nested loops
    the retries would multiply.
    """
    supposed = [Fact(fact.dtype, fact.shape if may_retry else None) for fact in initial]
    freed: set[tuple[int, int]] = set()
    while True:
        outputs, holds = step(supposed), True
        for index, (before, after) in enumerate(zip(supposed, outputs, strict=False)):
            if before.shape is None:
                continue
            if after.shape is None or len(after.shape) != len(before.shape):
                supposed[index], holds = Fact(before.dtype), False
                continue
            pairs = enumerate(zip(before.shape, after.shape, strict=True))
            if changed := {(index, axis) for axis, (a, b) in pairs if a != b} - freed:
                freed |= changed
                supposed[index], holds = join(before, Fact(before.dtype, after.shape)), False
        if holds:
            return [join(a, b) for a, b in zip(initial, supposed, strict=True)], outputs


def _loop(site: Site, infer: InferBody, may_retry: bool) -> list[Fact]:
    initial = [site.fact(index) for index in range(2, len(site.facts))]
    # The runtime makes the trip number in the rank that the body declares.
    declared = site.attr("body").inputs[0].shape
    shape = (1,) * len(declared) if declared is not None and len(declared) < 2 else None
    counters = [Fact(ir.DataType.INT64, shape), Fact(ir.DataType.BOOL)]
    final, outputs = _carried(
        initial, lambda state: infer(site.attr("body"), counters + state)[1:], may_retry
    )
    # After no trips, the shapes of the stacked outputs are the runtime's guess.
    return final + [Fact(fact.dtype) for fact in outputs[len(final) :]]


def _scan(site: Site, infer: InferBody, may_retry: bool) -> list[Fact]:
    if (site.opset or 0) < 9:
        raise Unknown
    count = len(site.facts) - site.attr("num_scan_inputs")
    rows = []
    for index in range(count, len(site.facts)):
        shape = site.shape(index)
        axes = site.attr("scan_input_axes")
        (axis,) = normalize([axes[index - count] if axes else 0], len(shape))
        trips = shape[axis]
        rows.append(Fact(site.fact(index).dtype, shape[:axis] + shape[axis + 1 :]))
    initial = [site.fact(index) for index in range(count)]
    final, outputs = _carried(
        initial, lambda state: infer(site.attr("body"), state + rows), may_retry
    )
    for index, row in enumerate(outputs[count:]):
        stacked = None
        if row.shape is not None:  # every trip gives the same shape, or the Scan fails
            axes = site.attr("scan_output_axes")
            (axis,) = normalize([axes[index] if axes else 0], len(row.shape) + 1)
            dims = tuple(dim if isinstance(dim, int) else unknown() for dim in row.shape)
            stacked = (*dims[:axis], trips, *dims[axis:])
        final.append(Fact(row.dtype, stacked))
    return final


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan}
