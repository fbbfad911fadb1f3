"""Put forms into a model: for good, or behind switches that let each be tried alone."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from graphmill.engine import Target, op_name, subgraphs, walk
from graphmill.plugins.quantize.emitter import Emitter
from graphmill.plugins.quantize.layers import Form, Layer, Tensors

JOINS = ("Add", "Concat", "MaxPool")
"""Operators that onnxruntime runs on uint8 when they stand between quantized values."""
_FEEDERS = ("Constant", "DequantizeLinear", "Transpose")

Change = tuple[Layer, Form, Tensors]


def apply_forms(model: ir.Model, target: Target, changes: Iterable[Change]) -> None:
    """Replace each layer's nodes, in graph order, and drop the weights that nothing reads."""
    out, graph = Emitter(model, target), None
    for layer, form, tensors in changes:
        out.prefix = layer.name
        for site in layer.sites:
            if graph is not (graph := site.nodes[0].graph):
                out.quantized.clear()  # one graph cannot read another's values
            assert isinstance(graph, ir.Graph)
            results = layer.emit(out, site.input, form, tensors)
            graph.insert_before(site.nodes[0], out.take())
            for old, new in zip(site.outputs, results, strict=True):
                _take_over(old, new)
                _inherit(old, new)
            operands = [value for node in site.nodes for value in node.inputs]
            graph.remove(site.nodes, safe=True)
            _drop_unread(operands)
    _keep_joins_in_uint8(out)
    model.graph.sort()


def add_switches(model: ir.Model, target: Target, changes: Iterable[Change]) -> list[str]:
    """Add a boolean input for each change, which puts it in the float layer's place."""
    out, switches = Emitter(model, target), []
    for layer, form, tensors in changes:
        switch = ir.val(out.name("switch"), ir.DataType.BOOL, ir.Shape([]))
        model.graph.inputs.append(switch)
        switches.append(str(switch.name))
        for site in layer.sites:
            out.quantized.clear()
            on = _branch(out, layer.emit(out, site.input, form, tensors), layer.dtype)
            node = out.node("If", len(site.outputs), switch, then_branch=on)
            _graph_of(site.nodes[0]).extend(out.take())
            for old, new in zip(site.outputs, node.outputs, strict=True):
                _take_over(old, new)
            off = _branch(out, [out.op("Identity", old) for old in site.outputs], layer.dtype)
            node.attributes["else_branch"] = ir.AttrGraph("else_branch", off)
    model.graph.sort()
    return switches


def expose(
    model: ir.Model, target: Target, wanted: Sequence[tuple[ir.Node, ir.Value]]
) -> list[str]:
    """Add a float output for each value that a node sees. It is empty if the node did not run."""
    out, names = Emitter(model, target), dict[tuple[ir.Graph, ir.Value], str]()
    owners = {graph: node for node in walk(model.graph) for graph in subgraphs(node)}
    keys = [(_graph_of(node), value) for node, value in wanted]

    def add_output(graph: ir.Graph, value: ir.Value) -> ir.Value:
        output = out.op("Cast", value, to=int(ir.DataType.FLOAT))
        output.dtype = ir.DataType.FLOAT
        graph.extend(out.take())
        graph.outputs.append(output)
        return output

    for key in dict.fromkeys(keys):
        graph, value = key
        while owner := owners.get(graph):
            nothing = out.constant(np.zeros(0, np.float32), "nothing")
            for branch in subgraphs(owner):
                add_output(branch, value if branch is graph else nothing)
            owner.resize_outputs(len(owner.outputs) + 1)
            graph, value = _graph_of(owner), owner.outputs[-1]
            value.name = out.name("seen")
        names[key] = str(add_output(graph, value).name)
    return [names[key] for key in keys]


def _graph_of(node: ir.Node) -> ir.Graph:
    assert isinstance(node.graph, ir.Graph)
    return node.graph


def _branch(out: Emitter, results: Sequence[ir.Value], dtype: ir.DataType) -> ir.Graph:
    for result in results:
        result.dtype = dtype
    return ir.Graph([], results, nodes=out.take(), name=out.name("branch"))


def _take_over(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the readers, the name and the type of `old`."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)


def _inherit(old: ir.Value, new: ir.Value) -> None:
    """The node that now makes a value takes the name and metadata of the one that made it."""
    before, after = old.producer(), new.producer()
    if before and after:
        after.name, after.doc_string = before.name, before.doc_string
        after.metadata_props.update(before.metadata_props)


def _drop_unread(values: Iterable[ir.Value | None]) -> None:
    for value in values:
        if value is None or value.uses() or value.is_graph_output() or value.is_graph_input():
            continue
        if value.is_initializer() and isinstance(value.graph, ir.Graph):
            del value.graph.initializers[str(value.name)]
        elif (node := value.producer()) and node.graph is not None and op_name(node) in _FEEDERS:
            operands = list(node.inputs)
            node.graph.remove(node, safe=True)
            _drop_unread(operands)


def _keep_joins_in_uint8(out: Emitter) -> None:
    """Where a join's result is quantized for one reader, give the others that value too.

    Only then can onnxruntime fuse the join, such as a residual Add, with its neighbours.
    """
    out.prefix = "quantize"
    for node in list(walk(out.model.graph)):
        if op_name(node) == "DequantizeLinear" and node.outputs[0] in out.quantized:
            _drop_unread(node.outputs)
        if op_name(node) not in JOINS or not any(map(_is_dequantized, node.inputs)):
            continue
        value = node.outputs[0]
        if [op_name(use.node) for use in value.uses()] == ["Relu"]:
            value = value.consumers()[0].outputs[0]
        if value not in out.quantized:
            continue
        quantizer = out.quantized[value][0].producer()
        if others := [use for use in value.uses() if use.node is not quantizer]:
            restored = out.op("DequantizeLinear", *out.quantized[value])
            _graph_of(node).extend(out.take())
            for reader, index in others:
                reader.replace_input_with(index, restored)


def _is_dequantized(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    return node is not None and op_name(node) == "DequantizeLinear"
