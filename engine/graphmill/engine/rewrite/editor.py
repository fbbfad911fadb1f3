"""The rewriter's edits to a graph: inserting nodes, redirecting readers, removing dead nodes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphmill.engine.model.graphs import (
    all_graphs,
    all_values,
    bodies,
    interface_values,
    reads,
    subgraphs,
    walk,
)
from graphmill.engine.model.internals import (
    detach_inputs,
    has_metadata,
    remove_node,
    replace_input,
    settle,
    use_count,
)
from graphmill.engine.model.tensors import constant, stored_bytes
from graphmill.engine.shapes.inference import Shapes

Value = ir.Value
"""A value of an onnx-ir graph."""
GROWTH_FLOOR_BYTES = 16 * 1024
GROWTH_FRACTION = 0.01
_SMALL_EDIT_BYTES = 1024
_ENTRY_BYTES = 16  # a node's or tensor's framing, a short name and the like


def is_unread(value: Value) -> bool:
    return not use_count(value) and not value.is_graph_output()


class Ledger:
    """Tracks, across passes, which names are taken and how much the file has grown."""

    def __init__(self, model: ir.Model) -> None:
        self._growth_bytes = 0
        tensors = [constant(value) for body in bodies(model) for value in all_values(body)]
        weights = sum(stored_bytes(tensor) for tensor in tensors if tensor is not None)
        self._allowance = max(GROWTH_FLOOR_BYTES, weights * GROWTH_FRACTION)
        self._names: set[str | None] = set()
        self._counts: Counter[str] = Counter()
        self.shadowed: set[str] = set()
        """Names that several values share. Those in an unknown operator's subgraph cannot
        change."""
        self.adopt(model)

    def adopt(self, model: ir.Model) -> None:
        """Learn the model's names, and make those in subgraphs unique so that values can move."""
        for body in bodies(model):
            self._names.update(value.name for value in all_values(body))
            self._names.update(node.name for node in walk(body))
            seen, fixed = set[str | None](), interface_values(body)
            for value in all_values(body):
                if value.name and value.name in seen and value in fixed:
                    self.shadowed.add(value.name)
                elif value.name and value.name in seen:
                    value.name = self.fresh_name(value.name)
                seen.add(value.name)

    def fresh_name(self, stem: str) -> str:
        while True:
            self._counts[stem] += 1
            if (name := f"{stem}_{self._counts[stem]}") not in self._names:
                self._names.add(name)
                return name

    def book(self, growth_bytes: int) -> bool:
        """Record that the file grows by so much, and return False if there is no room.

        A large edit may use less of the allowance, so that some is left for small ones.
        """
        share = 0.75 if growth_bytes > _SMALL_EDIT_BYTES else 0.9
        if growth_bytes > 0 and self._growth_bytes + growth_bytes > self._allowance * share:
            return False
        self._growth_bytes += growth_bytes
        return True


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
    """Estimate what replacing these values, and adding the nodes in `made`, would do."""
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
                if lost[read] == use_count(read) and not kept:
                    gone.add(read)
                    pending.append(read)
    saved = sum(node.op_type != "Constant" for node in dead) - len(made)
    return Effect(growth, saved, frozenset(dead))


def discard(node: ir.Node, shapes: Shapes) -> None:
    """Detach a node that is in no graph from the values that it reads."""
    for inner in (node, *(n for graph in subgraphs(node) for n in walk(graph))):
        detach_inputs(inner)
        shapes.forget(inner)


class Editor:
    """Edits one body: the main graph or a function, with its subgraphs."""

    def __init__(self, model: ir.Model, body: ir.Graph, shapes: Shapes, ledger: Ledger) -> None:
        self._shapes, self._ledger = shapes, ledger
        self._body = body
        self._main = model.graph
        self._opset = body.opset_imports.get("", 0)
        self._output_positions: dict[ir.Graph, dict[Value, list[int]]] = {}
        self._edited: set[ir.Node] = set()

    def settle(self, node: ir.Node | None = None) -> None:
        """Finish the edits to the inputs of `node`, or of all nodes, before others see them."""
        for edited in list(self._edited) if node is None else self._edited & {node}:
            self._edited.remove(edited)
            settle(edited)

    def remove_dead(self, nodes: Iterable[ir.Node | None]) -> int:
        """Remove those of `nodes` that nothing reads, then what only they read. Gives the count."""
        pending, removed = list(nodes), 0
        while pending:
            node = pending.pop()
            if node is not None and node.graph is not None and all(map(is_unread, node.outputs)):
                pending += [value.producer() for value in reads(node)]
                remove_node(node)
                discard(node, self._shapes)
                removed += 1
        return removed

    def remove_unread_initializers(self) -> int:
        annotated = {
            name
            for value in all_values(self._body)
            if has_metadata(value)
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
        self, root: ir.Node, made: list[ir.Node], replaced: Mapping[Value, Value], home: ir.Graph
    ) -> list[ir.Node]:
        """Put `made` before `root` and redirect the readers. Returns all new nodes, in order.

        New constants become initializers of `home`.
        """
        assert root.graph is not None
        wanted = [*(value for node in made for value in reads(node)), *replaced.values()]
        constants = [value for value in dict.fromkeys(wanted) if is_new_constant(value)]
        unnamed = {*constants, *(value for node in made for value in node.outputs)}
        added = list(made)
        for old, new in replaced.items():
            if old.is_graph_output() and (carrier := self._output_carrier(old, new, unnamed)):
                added.append(carrier)
                new = carrier.outputs[0]
            if new in unnamed or old.is_graph_output():
                unnamed.discard(new)
                inherit(new, old)
            self._redirect(old, new, root.graph)
        placed = [
            n for value in constants if not is_unread(value) for n in self._place(value, home)
        ]
        added = [*placed[::-1], *added]
        self._name(added, root)
        root.graph.insert_before(root, added)
        self._retire(replaced, added)
        return added

    def _output_carrier(self, output: Value, new: Value, unnamed: set[Value]) -> ir.Node | None:
        """The Identity or Constant node that `new` needs to stand as `output`, if any."""
        if new not in unnamed and not can_take_over(new, output):
            return ir.Node("", "Identity", [new])
        if is_new_constant(new) and has_constant_node(self._opset, new):
            return _constant_node(new)
        return None

    def _redirect(self, old: Value, new: Value, graph: ir.Graph) -> None:
        """Make the readers of `old`, and the outputs of `graph` that it is, use `new`."""
        for node, index in old.uses():
            replace_input(node, index, new)
            self._edited.add(node)
        if not old.is_graph_output():
            return
        if graph not in self._output_positions:
            self._output_positions[graph] = {}
            for index, output in enumerate(graph.outputs):
                self._output_positions[graph].setdefault(output, []).append(index)
        positions = self._output_positions[graph]
        positions[new] = positions.pop(old)
        for index in positions[new]:
            graph.outputs[index] = new

    def _place(self, value: Value, home: ir.Graph) -> list[ir.Node]:
        """Make a new constant an initializer. Functions have none, so there it becomes a node."""
        value.name = value.name or self._ledger.fresh_name("c")
        if home is self._main or home is not self._body:
            home.register_initializer(value)
            return []
        node = _constant_node(value)
        node.outputs[0].name = value.name
        self._redirect(value, node.outputs[0], home)
        return [node]

    def _name(self, added: list[ir.Node], root: ir.Node) -> None:
        """Name the new values and nodes.

        onnxruntime names a fused node after its parts, and 1.20 refuses two with the same name.
        """
        is_inlining = bool(subgraphs(root))
        for node in added:
            for value in node.outputs:
                if value.name is None:
                    value.name = self._ledger.fresh_name("v")
            if node.name is None or (node.name and is_inlining):  # branches may share names
                node.name = self._ledger.fresh_name(node.name or node.op_type)

    def _retire(self, replaced: Iterable[Value], added: list[ir.Node]) -> None:
        """Remove the nodes that are now dead. An old value whose node stays gets a new name."""
        self.remove_dead([*(old.producer() for old in replaced), *added])
        for old in replaced:
            if (maker := old.producer()) and maker.graph is not None:
                old.name, old.shape, old.type = self._ledger.fresh_name("v"), None, None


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


def inherit(new: Value, old: Value) -> None:
    """Give `new` and its node the names and annotations of `old` and its node."""
    if old.producer() is None:
        return
    new.name, new.doc_string = old.name, old.doc_string
    if new.const_value is None or old.is_graph_output():
        new.type, new.shape = old.type, old.shape
    if has_metadata(old):
        new.metadata_props.update(old.metadata_props)
        new.meta.update(old.meta)
    node, before = new.producer(), old.producer()
    if node and before and node.name is None and len(before.outputs) == 1:
        node.name, node.doc_string = before.name, before.doc_string
        node.metadata_props.update(before.metadata_props)
