"""Applying rules until none matches.

A sweep visits nodes in order, so facts are fresh and a pattern's operands are already simplified;
the nodes that a rule makes are visited next. Edits can free earlier nodes to match, so sweeps
repeat until one changes nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import onnx_ir as ir

from graphmill.engine.model.graphs import (
    all_graphs,
    called_functions,
    has_unknown_subgraphs,
    op_name,
    reads,
    subgraphs,
    walk,
)
from graphmill.engine.model.operators import NEWEST_OPSET, OLDEST_OPSET
from graphmill.engine.rewrite.builder import FIRST_VERSION, Builder, Host
from graphmill.engine.rewrite.editor import (
    Editor,
    can_take_over,
    has_constant_node,
    is_new_constant,
    is_unread,
)
from graphmill.engine.rewrite.pattern import Bindings
from graphmill.engine.rewrite.quantizers import joins_quantizers
from graphmill.engine.rewrite.rule import Replacing, Rule
from graphmill.engine.settings import Options
from graphmill.engine.shapes.site import Unknown

MAX_SWEEPS = 20
MAX_EDITS_PER_NODE = 50


def rewrite(ctx: Host, rules: Sequence[Rule], options: Options) -> None:
    def rewrite_body(body: ir.Graph) -> None:
        opset = body.opset_imports.get("", NEWEST_OPSET)
        if OLDEST_OPSET <= opset <= NEWEST_OPSET:
            _Rewriter(ctx, body, index, options, callable_nodes if body is model.graph else 0).run()
        else:
            ctx.warn(f"rules know opsets {OLDEST_OPSET} to {NEWEST_OPSET}, so left {opset} alone")

    model, called = ctx.model, called_functions(ctx.model)
    index, callable_nodes = _index_of(tuple(rules)), sum(map(len, model.functions.values()))
    rewrite_body(model.graph)
    for key in called - called_functions(model):  # one that was never called may be a library's
        del model.functions[key]
    for function in model.functions.values():
        rewrite_body(function.graph)


class _RuleIndex:
    """The rules to try on each operator, each with the side of its pattern that is the root."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        sides = [(rule, side) for rule in rules for side in range(len(rule.patterns))]
        roots = [rule.patterns[side].roots() for rule, side in sides]
        entries = list(zip(sides, roots, strict=True))
        self._for_any = [side for side, ops in entries if not ops]
        self._by_op = {
            name: [side for side, ops in entries if name in ops or not ops]
            for name in frozenset().union(*roots)
        }

    def rooted_at(self, name: str) -> list[tuple[Rule, int]]:
        return self._by_op.get(name, self._for_any)


_index_of = lru_cache(maxsize=16)(_RuleIndex)  # indexing costs as much as sweeping a tiny model


class _Rewriter:
    def __init__(
        self, ctx: Host, body: ir.Graph, rules: _RuleIndex, options: Options, callable_nodes: int
    ) -> None:
        self._ctx, self._body, self._rules, self._options = ctx, body, rules, options
        self._editor = Editor(ctx.model, body, ctx.shapes, ctx._ledger)
        self._edits = 0
        # Calls can unfold into many more nodes, until the size limit stops them.
        nodes = sum(map(len, all_graphs(body))) + 20 * callable_nodes
        self._max_edits = MAX_EDITS_PER_NODE * (nodes + 20)

    def run(self) -> None:
        nodes = [node for graph in all_graphs(self._body) for node in graph]
        dead = self._editor.remove_dead(nodes) + self._editor.remove_unread_initializers()
        self._ctx.count("dead-code", dead)
        for _ in range(MAX_SWEEPS):
            before = self._edits
            self._sweep(Builder(self._ctx, self._body, self._options), self._body)
            self._editor.settle()
            if self._edits == before:
                break
            self._editor.remove_unread_initializers()
        else:
            self._ctx.warn(f"rules still matched after {MAX_SWEEPS} sweeps")

    def _sweep(self, b: Builder, graph: ir.Graph) -> None:
        b._scopes.append(graph)
        pending = list(graph)[::-1]
        while pending:
            node = pending.pop()
            if node.graph is None or node in b._behind:
                continue
            self._editor.settle(node)
            b.site(node)
            if (added := self._try_rules(b, node)) is not None:
                pending += [node, *added[::-1]]
                continue
            if inner := subgraphs(node):
                self._sweep_subgraphs(b, node, inner)
            b._behind.add(node)
        b._scopes.pop()

    def _sweep_subgraphs(self, b: Builder, node: ir.Node, graphs: list[ir.Graph]) -> None:
        """Sweep a node's subgraphs.

        Those of an unknown operator may not gain references to outer values, because the operator
        may not pass such values in.
        """
        outer = b._scopes
        for graph in graphs:
            b._scopes = [] if has_unknown_subgraphs(node) else outer
            self._sweep(b, graph)
        b._scopes = outer

    def _try_rules(self, b: Builder, node: ir.Node) -> list[ir.Node] | None:
        """Apply the first rule that takes `node`, and give the nodes to visit before it."""
        b.node, name = node, op_name(node)
        for rule, side in self._rules.rooted_at(name) if node.outputs else ():
            try:
                for roots, found in rule.matches(b, side):
                    if (added := self._apply(b, rule, roots, found)) is not None:
                        return added
            except Exception as error:
                error.add_note(f"(rule {rule.name}, node {node.name or name})")
                raise
        return None

    def _apply(
        self, b: Builder, rule: Rule, roots: list[ir.Node], found: Bindings
    ) -> list[ir.Node] | None:
        try:
            replacement = rule.apply(b, found)
            added = None if replacement is None else self._commit(b, by_value(replacement, roots))
        except Unknown:
            added = None
        if added is not None:
            self._ctx.count(rule.name)
            self._edits += 1
            if self._edits > self._max_edits:
                raise RuntimeError("rules keep undoing each other")
        elif b._made:
            b._keep([])
        return added

    def _commit(self, b: Builder, replaced: dict[ir.Value, ir.Value]) -> list[ir.Node]:
        root, ledger = b.node, self._ctx._ledger
        replaced = {old: new for old, new in replaced.items() if _is_progress(old, new, root)}
        if not replaced or (self._ctx.model.device_configurations and _is_annotated(replaced)):
            raise Unknown
        change, made = b.effect(replaced), b._made
        hoisted = _hoisted(b, made, replaced)
        for old, new in replaced.items():
            if old.is_graph_output() and not _can_stand_as_output(b, new, old):
                raise Unknown
            if (maker := old.producer()) is not None and not b.is_ahead(maker):
                readers = (node for node in old.consumers() if node not in change.dead)
                if not (b.is_available(new) or all(map(b.is_ahead, readers))):
                    raise Unknown  # something reads the old value before the new one exists
            if joins_quantizers(old, new) or _would_be_shadowed(old, new, ledger.shadowed):
                raise Unknown
        outer = (value for node in made for value in node.inputs if value and value.graph)
        if any(v.name in ledger.shadowed and v.graph is not root.graph for v in outer):
            raise Unknown
        if not ledger.book(change.growth_bytes):
            raise Unknown
        b._made = []
        inner = (n for node in made for graph in subgraphs(node) for n in walk(graph))
        for domain in dict.fromkeys(node.domain for node in (*made, *inner)):
            for imports in (self._body.opset_imports, self._ctx.model.opset_imports):
                imports.setdefault(domain, FIRST_VERSION)
        assert root.graph is not None
        root.graph.insert_before(root, hoisted)
        return hoisted + self._editor.commit(root, made, replaced, b._scopes[0])


def by_value(replacement: Replacing, roots: list[ir.Node]) -> dict[ir.Value, ir.Value]:
    """The new value for each old one, whichever form of `Replacement` the rule returned."""
    if isinstance(replacement, Mapping):
        return dict(replacement)
    olds = roots[0].outputs if len(roots) == 1 else [root.outputs[0] for root in roots]
    news = [replacement] if isinstance(replacement, ir.Value) else replacement
    replaced = {old: new for old, new in zip(olds, news, strict=False) if new is not None}
    if any(out not in replaced and not is_unread(out) for root in roots for out in root.outputs):
        raise Unknown  # the root would have to stay for its other outputs
    return replaced


def _is_progress(old: ir.Value, new: ir.Value, root: ir.Node) -> bool:
    """Whether replacing `old` gains anything. An output's Identity or Constant may have to stay."""
    if new is old or is_unread(old):
        return False
    if not old.is_graph_output():
        return True
    if old.graph is not root.graph or old.producer() is None:
        return False
    if root.op_type == "Identity":
        return new.graph is None or can_take_over(new, old)
    return root.op_type != "Constant"


def _can_stand_as_output(b: Builder, new: ir.Value, old: ir.Value) -> bool:
    """Whether `new` can become the output `old`, if need be through a Constant or an Identity."""
    dtype = b.fact(new).dtype
    if is_new_constant(new):
        return has_constant_node(b.opset, new) or b.is_model_output(old)
    if new.graph is None or can_take_over(new, old):
        return True
    return b.opset >= 16 or bool(b.opset and dtype)  # without a type it may be no tensor


def _would_be_shadowed(old: ir.Value, new: ir.Value, shadowed: set[str]) -> bool:
    """Whether a subgraph would read `new` by a name that means another value inside it."""
    takes_name = old.is_graph_output() and old.name in shadowed
    if new.name not in shadowed and not takes_name:
        return False
    readers = (*old.consumers(), *(new.consumers() if takes_name else ()))
    return any(node.graph not in (new.graph or old.graph, None) for node in readers)


def _is_annotated(replaced: Mapping[ir.Value, ir.Value]) -> bool:
    """Whether a nearby node has device annotations, which the edit would lose."""
    makers = [node for old in replaced if (node := old.producer())]
    near = [*makers, *(n for node in makers for n in node.predecessors())]
    near += [node for old in replaced for node in old.consumers()]
    return any(node.device_configurations for node in near)


def _hoisted(
    b: Builder, made: list[ir.Node], replaced: Mapping[ir.Value, ir.Value]
) -> list[ir.Node]:
    """Later nodes that the replacement reads, in order, which must move ahead of the root."""
    order: dict[ir.Node, None] = {}
    pending = [(v, False) for v in (*replaced.values(), *(v for n in made for v in reads(n)))]
    while pending:
        value, is_ready = pending.pop()
        node = value.producer()
        if value in replaced or node is b.node:
            raise Unknown  # the replacement would depend on itself
        if node is None or node in order or not b.is_ahead(node):
            continue
        if is_ready:
            order[node] = None
        else:
            pending += [(value, True), *((read, False) for read in reads(node))]
    return list(order)
