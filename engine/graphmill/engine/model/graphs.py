"""Walking and ordering a model's graphs."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}


def op_name(node: ir.Node) -> str:
    """`Op` for a standard operator, otherwise `domain.Op`."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs that are attributes of `node`."""
    found = []
    for attribute in node.attributes.data.values():  # the wrapper is slow, and this is hot
        if attribute.type is _GRAPH and not attribute.is_ref():
            found.append(attribute.as_graph())
        elif attribute.type is _GRAPHS and not attribute.is_ref():
            found.extend(attribute.as_graphs())
    return found


def has_unknown_subgraphs(node: ir.Node) -> bool:
    """Whether `node` has subgraphs and is not one of the standard's control flow operators.

    Such an operator may find its subgraphs' inputs and outputs by name, as BeamSearch does.
    """
    return op_name(node) not in _CONTROL_FLOW and bool(subgraphs(node))


def interface_values(graph: ir.Graph) -> set[ir.Value]:
    """The inputs and outputs of unknown operators' subgraphs, which keep their names."""
    inner = (g for node in walk(graph) if has_unknown_subgraphs(node) for g in subgraphs(node))
    return {value for body in inner for value in (*body.inputs, *body.outputs)}


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node of `graph` and of its subgraphs."""
    for node in graph:
        yield node
        for inner in subgraphs(node):
            yield from walk(inner)


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph`, then its subgraphs at every depth."""
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_values(body: ir.Graph) -> Iterator[ir.Value]:
    """Every input, initializer and node output of `body` and of its subgraphs."""
    for graph in all_graphs(body):
        outputs = (value for node in graph for value in node.outputs)
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs])


def reads(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node`, and the values from outside that its subgraphs use, once per use."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        found += [value for inner in graph for value in reads(inner) if value.graph is not graph]
    return found


def bodies(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def count_operators(model: ir.Model) -> Counter[str]:
    """Nodes by operator, everywhere in the model. Constant nodes are data and do not count."""
    counts = Counter(op_name(node) for body in bodies(model) for node in walk(body))
    del counts["Constant"]
    return counts


def _is_sorted(graph: ir.Graph, seen: set[ir.Node]) -> bool:
    for node in graph:
        producers = (value.producer() for value in node.inputs if value is not None)
        if any(producer is not None and producer not in seen for producer in producers):
            return False
        if not all(_is_sorted(inner, seen) for inner in subgraphs(node)):
            return False
        seen.add(node)
    return True


def sort_model(model: ir.Model) -> None:
    """Put every graph in topological order. Raises ValueError on a cycle."""
    for body in bodies(model):
        if not _is_sorted(body, set()):
            body.sort()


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
