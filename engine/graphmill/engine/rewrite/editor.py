"""Every edit of the rewriter: putting nodes in, redirecting readers, taking dead nodes out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphmill.engine.model.constants import constant, stored_bytes
from graphmill.engine.model.graphs import all_graphs, bodies, reads, subgraphs, walk
from graphmill.engine.shapes.inference import Shapes

Value = ir.Value
GROWTH_FLOOR_BYTES = 16 * 1024
GROWTH_FRACTION = 0.01
_SMALL_EDIT_BYTES = 1024
_ENTRY_BYTES = 16  # a node's or tensor's framing, a short name and the like


def is_unread(value: Value) -> bool:
    return not value._uses and not value.is_graph_output()


class Ledger:
    """What outlasts a pass: the names that were ever taken, and how much the file has grown."""

    def __init__(self, model: ir.Model) -> None:
        self._growth_bytes = 0
        tensors = [constant(value) for body in bodies(model) for value in _values(body)]
        weights = sum(stored_bytes(tensor) for tensor in tensors if tensor is not None)
        self._allowance = max(GROWTH_FLOOR_BYTES, weights * GROWTH_FRACTION)
        self._names: set[str | None] = set()
        self._counts: Counter[str] = Counter()
        self.adopt(model)

    def adopt(self, model: ir.Model) -> None:
        """Learn the model's names, and make those in subgraphs unique so that values can move."""
        for body in bodies(model):
            self._names.update(value.name for value in _values(body))
            self._names.update(node.name for node in walk(body))
            seen: set[str | None] = set()
            for value in _values(body):
                if value.name and value.name in seen:
                    value.name = self.fresh_name(value.name)
                seen.add(value.name)

    def fresh_name(self, stem: str) -> str:
        while True:
            self._counts[stem] += 1
            if (name := f"{stem}_{self._counts[stem]}") not in self._names:
                self._names.add(name)
                return name

    def book(self, growth_bytes: int) -> bool:
        """Record growth if there is room. Large edits stop sooner, to leave some for small ones."""
        share = 0.75 if growth_bytes > _SMALL_EDIT_BYTES else 0.9
        if growth_bytes > 0 and self._growth_bytes + growth_bytes > self._allowance * share:
            return False
        self._growth_bytes += growth_bytes
        return True


def _values(body: ir.Graph) -> Iterator[Value]:
    for graph in all_graphs(body):
        outputs = (value for node in graph for value in node.outputs)
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs])


def _node_bytes(node: ir.Node) -> int:
    tensor = constant(node.outputs[0]) if node.outputs else None
    names = sum(len(value.name or "v_1234") + 2 for value in (*node.inputs, *node.outputs) if value)
    inner = sum(
        sum(map(_node_bytes, graph)) + sum(map(_constant_bytes, graph.initializers.values()))
        for graph in subgraphs(node)
    )
    return _ENTRY_BYTES + names + inner + (0 if tensor is None else stored_bytes(tensor))


def _constant_bytes(value: Value) -> int:
    tensor = constant(value) if value.producer() is None else None
    return 0 if tensor is None else stored_bytes(tensor) + _ENTRY_BYTES


def is_new_constant(value: Value) -> bool:
    return value.graph is None and value.producer() is None and value.const_value is not None


@dataclass(frozen=True)
class Effect:
    """What an edit would do."""

    growth_bytes: int
    """About how much larger the file would be."""
    nodes_saved: int
    dead: frozenset[ir.Node]


def effect(made: Sequence[ir.Node], replaced: Mapping[Value, Value]) -> Effect:
    """Of replacing these values, with the nodes in `made` put in."""
    wanted = {*replaced.values(), *(value for node in made for value in reads(node))}
    growth = sum(map(_node_bytes, made))
    growth += sum(map(_constant_bytes, filter(is_new_constant, wanted)))
    lost: Counter[Value] = Counter()
    gone, pending = set(replaced), list(replaced)
    dead: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None:
            growth -= _constant_bytes(value)
        elif node not in dead and all(out in gone or is_unread(out) for out in node.outputs):
            dead.add(node)
            growth -= _node_bytes(node)
            for read in reads(node):
                lost[read] += 1
                kept = read in wanted or read in gone or read.is_graph_output()
                if lost[read] == len(read._uses) and not kept:
                    gone.add(read)
                    pending.append(read)
    saved = sum(node.op_type != "Constant" for node in dead) - len(made)
    return Effect(growth, saved, frozenset(dead))


def discard(node: ir.Node, shapes: Shapes) -> None:
    """Unhook a node, which is in no graph, from the values that it reads."""
    for inner in (node, *(n for graph in subgraphs(node) for n in walk(graph))):
        for index, value in enumerate(inner.inputs):  # resize_inputs takes quadratic time
            if value is not None:
                value._remove_usage(inner, index)
        inner._inputs = ()
        shapes.forget(inner)


class Editor:
    """Edits one body: the main graph or a function, with its subgraphs."""

    def __init__(self, model: ir.Model, body: ir.Graph, shapes: Shapes, ledger: Ledger) -> None:
        self._shapes, self._ledger = shapes, ledger
        self._body = body
        self._has_initializers = body is model.graph

    def remove_dead(self, nodes: Iterable[ir.Node | None]) -> int:
        """Remove those of `nodes` that nothing reads, then what only they read. Gives the count."""
        pending, removed = list(nodes), 0
        while pending:
            node = pending.pop()
            if node is not None and node.graph is not None and all(map(is_unread, node.outputs)):
                pending += [value.producer() for value in reads(node)]
                node.graph.remove(node)
                discard(node, self._shapes)
                removed += 1
        return removed

    def remove_unread_initializers(self) -> int:
        annotated = {
            name
            for value in _values(self._body)
            if value._metadata
            for name in value.meta.get("quant_parameter_tensor_names", {}).values()
        }
        removed = 0
        for graph in all_graphs(self._body):
            for name, value in list(graph.initializers.items()):
                if is_unread(value) and not value.is_graph_input() and name not in annotated:
                    del graph.initializers[name]
                    removed += 1
        return removed

    def commit(
        self, root: ir.Node, made: list[ir.Node], replaced: Mapping[Value, Value]
    ) -> list[ir.Node]:
        """Put `made` before `root` and redirect the readers. Gives all new nodes, in order."""
        assert root.graph is not None
        graph, added, is_inlining = root.graph, list(made), bool(subgraphs(root))
        fresh = {value for node in made for value in node.outputs}
        wanted = [*(value for node in made for value in reads(node)), *replaced.values()]
        constants = [value for value in dict.fromkeys(wanted) if is_new_constant(value)]
        fresh.update(constants)
        producers = [old.producer() for old in replaced]
        opset = self._body.opset_imports.get("", 0)
        for old, new in replaced.items():
            if old.is_graph_output() and not (new in fresh or can_take_over(new, old)):
                added.append(ir.Node("", "Identity", [new]))
                new = added[-1].outputs[0]
                fresh.add(new)
            elif old.is_graph_output() and new in constants and has_constant_node(opset, new):
                added.append(_constant_node(new))
                new = added[-1].outputs[0]
                fresh.add(new)
            if new in fresh or old.is_graph_output():
                fresh.discard(new)
                _inherit(new, old)
            for node, index in old.uses():
                node.replace_input_with(index, new)
            if old.is_graph_output():
                for index in [i for i, output in enumerate(graph.outputs) if output is old]:
                    graph.outputs[index] = new
        for value in constants:
            if not is_unread(value):
                added[:0] = self._place(value)
        for node in added:
            for value in node.outputs:
                if value.name is None:
                    value.name = self._ledger.fresh_name("v")
            if node.name is None or (node.name and is_inlining):  # branches may share names
                node.name = root.name and self._ledger.fresh_name(node.name or node.op_type)
        graph.insert_before(root, added)
        self.remove_dead([*producers, *added])
        for old in replaced:
            if (maker := old.producer()) and maker.graph is not None:  # kept for another output
                old.name, old.shape, old.type = self._ledger.fresh_name("v"), None, None
        return added

    def _place(self, value: Value) -> list[ir.Node]:
        """Give a new constant a home: functions have no initializers, so there it is a node."""
        value.name = value.name or self._ledger.fresh_name("c")
        if self._has_initializers:
            self._body.register_initializer(value)
            return []
        node = _constant_node(value)
        node.outputs[0].name = value.name
        value.replace_all_uses_with(node.outputs[0])
        return [node]


def can_take_over(new: Value, output: Value) -> bool:
    """Whether an existing value can be renamed to stand as a graph's output."""
    return new.producer() is not None and new.graph is output.graph and not new.is_graph_output()


def has_constant_node(opset: int, value: Value) -> bool:
    """Before opset 9, Constant gives only floats. An initializer must then be the output itself."""
    tensor = value.const_value
    return opset >= 9 or bool(opset and tensor is not None and tensor.dtype.is_floating_point())


def _constant_node(value: Value) -> ir.Node:
    assert value.const_value is not None
    return ir.Node("", "Constant", [], [ir.AttrTensor("value", value.const_value)])


def _inherit(new: Value, old: Value) -> None:
    """A replacement goes by the names and annotations of what it replaces."""
    if old.producer() is None:
        return
    new.name, new.doc_string = old.name, old.doc_string
    if new.const_value is None or old.is_graph_output():
        new.type, new.shape = old.type, old.shape
    if old._metadata_props:
        new.metadata_props.update(old.metadata_props)
    if old._metadata:
        new.meta.update(old.meta)
    node, before = new.producer(), old.producer()
    if node and before and node.name is None and len(before.outputs) == 1:
        node.name, node.doc_string = before.name, before.doc_string
        node.metadata_props.update(before.metadata_props)
