"""Prove that an output may be written into an input's buffer, in any order of running."""

from collections.abc import Iterator

import onnx_ir as ir

from graphmill.engine import op_name, reads, subgraphs
from graphmill.plugins.inplace.kernels import SHAPE_READERS, VIEWS, Kernels

_NEVER_FUSED = frozenset(
    [
        "Concat",
        "GRU",
        "Gather",
        "If",
        "LSTM",
        "Loop",
        "RNN",
        "Scan",
        "ScatterElements",
        "ScatterND",
        "Slice",
        "Split",
    ]
)
"""Operators whose result onnxruntime stores before a later node runs."""


def why_unsafe(state: ir.Value, output: ir.Value, kernels: Kernels) -> str | None:
    """Why `output` cannot be written over `state`. None if all readers are done by then."""
    views, pending = {state}, [state]
    while pending:
        made = [use.node.outputs[0] for use in pending.pop().uses() if _is_view(*use)]
        views.update(made)
        pending += made
    if state.graph and views.intersection(state.graph.outputs) - {output}:
        return "the input is also another output"
    return _why_unsafe(views, output, kernels)


def _why_unsafe(views: set[ir.Value], output: ir.Value, kernels: Kernels) -> str | None:
    graph = output.graph
    while (writer := output.producer()) and _is_view(writer, 0) and writer.inputs[0]:
        output = writer.inputs[0]  # the runtime may drop a view, and write the output directly
    if writer is None or writer.graph is not graph or graph is None:
        return "no node of its own writes the output"
    earlier = _ancestors(writer)
    readers = [
        node
        for node in graph
        if views.intersection(reads(node))
        and op_name(node) not in SHAPE_READERS
        and not (_is_view(node, 0) and node.inputs[0] in views)
    ]
    fusable = set(_fusable_with(writer, graph))
    for node in (node for node in readers if node is not writer):
        if node not in earlier:
            return f"{_named(node)} may read the input after {_named(writer)} has written it"
        if node in fusable:
            return f"{_named(node)} reads the input, and may be fused with {_named(writer)}"
    if writer not in readers:
        return None
    if op_name(writer) == "If":
        ends = (branch.outputs[output.index() or 0] for branch in subgraphs(writer))
        return next(filter(None, (_why_unsafe(views, end, kernels) for end in ends)), None)
    positions = {at for at, value in enumerate(writer.inputs) if value in views}
    if subgraphs(writer) or not positions <= set(kernels.get(op_name(writer), ())):
        return f"{_named(writer)} reads the input while it writes the output"
    return None


def _ancestors(node: ir.Node) -> set[ir.Node]:
    found, pending = set[ir.Node](), [node]
    while pending:
        producers = {made for value in reads(pending.pop()) if (made := value.producer())}
        pending += producers - found
        found |= producers
    return found


def _fusable_with(writer: ir.Node, graph: ir.Graph | ir.Function) -> Iterator[ir.Node]:
    """The nodes whose results only serve `writer`, so that a runtime need never store them.

    onnxruntime makes one Gemm of a MatMul and an Add, which reads and writes at the same time.
    """
    group = {writer} if op_name(writer) not in _NEVER_FUSED else set()
    for node in reversed(graph):
        users = {use.node for value in node.outputs for use in value.uses()}
        is_stored = op_name(node) in _NEVER_FUSED or any(v.is_graph_output() for v in node.outputs)
        if users and users <= group and not is_stored:
            group.add(node)
            yield node


def _is_view(node: ir.Node, position: int) -> bool:
    return op_name(node) in VIEWS and position == 0


def _named(node: ir.Node) -> str:
    return f"the {op_name(node)} that gives {node.outputs[0].name!r}"
