"""Calls of local functions."""

import onnx_ir as ir

from graphmill.engine.model.graphs import all_graphs, interface_values, subgraphs, walk
from graphmill.engine.rewrite.editor import Ledger
from graphmill.engine.shapes.site import Unknown


def instantiate(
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


def called_functions(model: ir.Model) -> set[ir.OperatorIdentifier]:
    """The functions that the main graph calls, directly or not."""
    called: set[ir.OperatorIdentifier] = set()
    pending = [model.graph] if model.functions else []
    while pending:
        for node in walk(pending.pop()):
            if (key := node.op_identifier()) in model.functions and key not in called:
                called.add(key)
                pending.append(model.functions[key].graph)
    return called
