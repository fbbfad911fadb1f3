"""Put forms into a model: for good, or behind switches that let each be tried alone."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphmill.engine import Target, op_name, walk
from graphmill.plugins.quantize.layers import Emitter, Form, Layer, Tensors

JOINS = ("Add", "Concat", "MaxPool")
"""Operators that onnxruntime runs on uint8 when they stand between quantized values."""

Change = tuple[Layer, Form, Tensors]


def apply_forms(model: ir.Model, target: Target, changes: Iterable[Change]) -> None:
    """Replace each layer's nodes, in graph order, and drop the weights that nothing reads."""
    out, graph = Emitter(model, target), None
    for layer, form, tensors in changes:
        out.prefix = layer.name
        for site in layer.sites:
            if graph is not (graph := site.nodes[0].graph):
                out.quantized.clear()  # one graph cannot read another's values
            results = layer.emit(out, site.nodes[0].inputs, form, tensors)
            out.insert_before(site.nodes[0])
            for old, new in zip(site.outputs, results, strict=True):
                out.replace(old, new)
            out.remove_unread(site.outputs)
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
            on = _branch(out, layer.emit(out, site.nodes[0].inputs, form, tensors), layer.dtype)
            node = out.node("If", len(site.outputs), switch, then_branch=on)
            out.insert_before(site.nodes[0])
            for old, new in zip(site.outputs, node.outputs, strict=True):
                out.replace(old, new)
            node.name = out.name("If")  # the float node stays, and keeps its name
            off = _branch(out, [out.op("Identity", old) for old in site.outputs], layer.dtype)
            node.attributes["else_branch"] = ir.AttrGraph("else_branch", off)
    model.graph.sort()
    return switches


def _branch(out: Emitter, results: Sequence[ir.Value], dtype: ir.DataType) -> ir.Graph:
    for result in results:
        result.dtype = dtype
    return ir.Graph([], results, nodes=out.take(), name=out.name("branch"))


def _keep_joins_in_uint8(out: Emitter) -> None:
    """Where a join's result is quantized for one reader, give the others that value too.

    Only then can onnxruntime fuse the join, such as a residual Add, with its neighbours.
    """
    out.prefix = "quantize"
    for node in list(walk(out.model.graph)):
        if op_name(node) == "DequantizeLinear" and node.outputs[0] in out.quantized:
            out.remove_unread(node.outputs)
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
            out.insert_after(out.quantized[value][0])
            for reader, index in others:
                reader.replace_input_with(index, restored)


def _is_dequantized(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    return node is not None and op_name(node) == "DequantizeLinear"
