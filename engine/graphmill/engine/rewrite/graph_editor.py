"""Edits that a transform makes by hand: adding nodes, replacing values, exposing inner values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.graphs import all_values, op_name, subgraphs, walk
from graphmill.engine.rewrite.editor import inherit, is_unread
from graphmill.engine.shapes.site import Array

_FLOAT = ir.DataType.FLOAT


class GraphEditor:
    """Makes nodes and constants under unused names, and puts them in the place of old ones.

    New nodes wait until one of the `insert` methods or `take` gives them a place.
    """

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model = model
        """The model that is edited."""
        self.prefix = prefix
        """Begins each new name."""
        self._waiting: list[ir.Node] = []
        self._constants: dict[object, tuple[object, ir.Value]] = {}
        self._names = {value.name for value in all_values(model.graph)}
        self._names |= {node.name for node in walk(model.graph)}
        self._count = 0

    def name(self, role: str) -> str:
        """A name that no value or node of the model has."""
        name = f"{self.prefix}/{role}"
        while name in self._names:
            self._count += 1
            name = f"{self.prefix}/{role}_{self._count}"
        self._names.add(name)
        return name

    def node(
        self, operator: str, outputs: int, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Node:
        """A new node. `domain.Op` is an operator of another domain, which the model imports."""
        domain, _, op_type = operator.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [ir.Value(name=self.name(op_type)) for _ in range(outputs)]
        name = values[0].name
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        self._waiting.append(node)
        return node

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """The output of a new node that has only one."""
        return self.node(operator, 1, *inputs, **attributes).outputs[0]

    def constant(self, data: ir.TensorProtocol | Array | np.generic, role: str) -> ir.Value:
        """An initializer of the main graph, made once for each tensor and each array's value."""
        if isinstance(data, np.ndarray | np.generic):
            key: object = (data.dtype, data.shape, data.tobytes())
            tensor: ir.TensorProtocol = ir.Tensor(np.asarray(data))
        else:
            key, tensor = id(data), data
        # `remove_unread` may have removed the one that was made before.
        if key not in self._constants or self._constants[key][1].graph is None:
            value = ir.Value(name=self.name(role), const_value=tensor)
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            self.model.graph.register_initializer(value)
            self._constants[key] = data, value  # holding `data` keeps its id from being reused
        return self._constants[key][1]

    def take(self) -> list[ir.Node]:
        """The waiting nodes, for the caller to put into a graph."""
        taken, self._waiting = self._waiting, []
        return taken

    def insert_before(self, node: ir.Node) -> None:
        """Put the waiting nodes right before `node`."""
        _graph_of(node).insert_before(node, self.take())

    def insert_after(self, value: ir.Value) -> None:
        """Put the waiting nodes right after the place where `value` is defined."""
        if producer := value.producer():
            _graph_of(producer).insert_after(producer, self.take())
        else:
            self.insert_before(_graph_of(value)[0])

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the readers, name, type and metadata of `old`, and its node's name too."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        node, before = new.producer(), old.producer()
        if before is None:  # an input or an initializer keeps its name
            return
        spare_name, spare_node_name = new.name, node.name if node else None
        if node and len(before.outputs) == 1:
            node.name = None  # so that it inherits one
        inherit(new, old)
        old.name = spare_name
        if node and node.name == before.name:  # the old node may stay for another reader
            before.name = spare_node_name

    def remove_unread(self, values: Iterable[ir.Value | None]) -> None:
        """Remove the nodes and initializers behind `values` that nothing reads any more."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or value.graph is None or value.is_graph_input():
                continue
            node = value.producer()
            if node is None and is_unread(value):
                del _graph_of(value).initializers[str(value.name)]
            elif node and all(map(is_unread, node.outputs)) and not subgraphs(node):
                pending += node.inputs
                _graph_of(node).remove(node, safe=True)


def expose(
    model: ir.Model, wanted: Sequence[tuple[ir.Node, ir.Value]], *, peaks: bool = False
) -> list[str]:
    """Add a float output for each value as that node sees it, and return the outputs' names.

    An output is empty if its node is in a branch of an If that was not taken. With `peaks`, it is
    one number: the value's largest magnitude, or minus infinity if the node did not run. Only
    peaks can be taken from the body of a Loop or Scan.
    """
    out = GraphEditor(model, "exposed")
    owners = {graph: node for node in walk(model.graph) for graph in subgraphs(node)}
    absent = np.float32(-np.inf) if peaks else np.zeros(0, np.float32)

    def add_output(graph: ir.Graph, value: ir.Value) -> ir.Value:
        output = out.op("Identity", value)
        output.dtype, output.shape = _FLOAT, ir.Shape([]) if peaks else None
        graph.extend(out.take())
        graph.outputs.append(output)
        return output

    def pass_out(graph: ir.Graph, value: ir.Value, owner: ir.Node) -> ir.Value:
        is_loop = op_name(owner) in ("Loop", "Scan")
        if op_name(owner) != "If" and not (is_loop and peaks):
            raise ValueError(f"a value inside {op_name(owner)} cannot be exposed")
        add_output(graph, value)
        for other in (branch for branch in subgraphs(owner) if branch is not graph):
            add_output(other, out.constant(absent, "absent"))
        for name in {"scan_output_axes", "scan_output_directions"} & owner.attributes.keys():
            owner.attributes[name] = ir.AttrInt64s(name, [*owner.attributes[name].value, 0])
        owner.resize_outputs(len(owner.outputs) + 1)
        passed = owner.outputs[-1]
        passed.name = out.name("inner")
        return out.op("ReduceMax", passed, keepdims=0) if is_loop else passed

    def output_name(graph: ir.Graph, value: ir.Value) -> str:
        value = out.op("Cast", value, to=int(_FLOAT))
        if peaks:  # Relu, because the maximum of an empty tensor is minus infinity
            value = out.op("Relu", out.op("ReduceMax", out.op("Abs", value), keepdims=0))
        while owner := owners.get(graph):
            graph, value = _graph_of(owner), pass_out(graph, value, owner)
        return str(add_output(graph, value).name)

    places = [(_graph_of(node), value) for node, value in wanted]
    names = {place: output_name(*place) for place in dict.fromkeys(places)}
    return [names[place] for place in places]


def _graph_of(member: ir.Node | ir.Value) -> ir.Graph:
    assert isinstance(member.graph, ir.Graph)
    return member.graph
