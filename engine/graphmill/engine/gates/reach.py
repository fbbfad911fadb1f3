"""Find the nodes whose results the held-out samples never bring to an output.

A node is unreached if it is in a branch that no sample takes, if it only ever gets empty tensors,
or if only such nodes read it. Exporters also write a branch without an If: they compute every
expert or head, and then choose with a Where, multiply by zero, or pick from a stack.
"""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphmill.engine.model.graphs import bodies, op_name, subgraphs, walk
from graphmill.engine.model.operators import RESHAPES
from graphmill.engine.model.tensors import constant
from graphmill.engine.rewrite.graph_editor import GraphEditor, expose
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.samples.dataset import Dataset

_FEWEST_SAMPLES, _BUDGET_S = 12, 30.0
"""Half of the accuracy gate's time, so that every sample that counts here is judged there."""
_SELECTIONS = {"NonZero", "Compress"}
_PICKS = {"Einsum", "Gather", "GatherElements", "GatherND", "MatMul", "Mul", "Slice", "Where"}
"""With a computed operand, these can read only some pieces of a stack."""
_LEAST_WEIGHTS = 64
_OPEN_TO_PROBES = {"If", "Loop", "Scan"}
_FIRST_WHERE_OPSET = 9

_Operand = tuple[ir.Node, int]
_Place = ir.Graph | ir.Node | _Operand
"""What a probe watches: a subgraph, a node that may get no rows, or an optional operand."""


def unreached_nodes(model: ir.Model, samples: Dataset, target: Target) -> set[ir.Node]:
    """The nodes that a lossy pass must leave as they are, with the weights that they read."""
    copy = model.clone()
    originals = dict(zip(walk(copy.graph), walk(model.graph), strict=True))
    return {originals[node] for node in find_unreached(copy, samples, target) if node in originals}


def find_unreached(
    model: ir.Model, samples: Dataset, target: Target, *, with_products: bool = True
) -> list[ir.Node]:
    """The unreached nodes in order. It edits `model` to find them, but not those nodes.

    Without `with_products` it does not look for factors of zero, which spares most models a run.
    """
    if not model.functions and not any(_places(body, with_products) for body in bodies(model)):
        return []
    InlinePass()(model)
    nodes, outputs = [*walk(model.graph)], [*model.graph.outputs]
    ends = {graph: [*graph.outputs] for node in nodes for graph in subgraphs(node)}
    operands = {node: node.inputs for node in nodes}  # as they are before the probes
    idle = _idle_places(model, _places(model.graph, with_products), samples, target)
    reached, pending = set[ir.Node](), outputs
    while pending:
        if (node := pending.pop().producer()) is None or node in reached or node in idle:
            continue
        reached.add(node)
        pending += [v for at, v in enumerate(operands[node]) if v and (node, at) not in idle]
        pending += [v for graph in subgraphs(node) if graph not in idle for v in ends[graph]]
    return [node for node in nodes if node not in reached and node.op_type != "Constant"]


def _places(graph: ir.Graph, with_products: bool) -> list[_Place]:
    """The places that a run may pass by."""
    nodes, places = [*walk(graph)], list[_Place]()
    selects = any(node.op_type in _SELECTIONS for node in nodes)
    for node in nodes:
        # An operator such as BeamSearch always runs its own subgraphs.
        places += subgraphs(node) if op_name(node) in (*_OPEN_TO_PROBES, "SequenceMap") else []
        if with_products or node.op_type != "Mul":
            places += [(node, at) for at in _optional_operands(node)]
        if selects and _has_weight(node) and any(constant(v) is None for v in node.inputs):
            places.append(node)
    return places


def _optional_operands(node: ir.Node) -> list[int]:
    """The operands of `node` whose values may have no part in the outputs."""
    if (operator := op_name(node)) not in ("Where", "Mul", "Concat"):
        return []
    computed = [at for at, value in enumerate(node.inputs) if constant(value) is None]
    if (dtype := node.outputs[0].dtype) and not dtype.is_floating_point():
        return []
    if operator == "Where" and computed[-2:] == [1, 2]:
        return [1, 2]
    if len(computed) < 2 or (operator == "Concat" and not _is_picked_from(node.outputs[0])):
        return []
    sides = [at for at in computed if (operator, at) != ("Where", 0) and _owns_weight(node, at)]
    return sides if operator != "Concat" or len(sides) > 1 else []


def _has_weight(node: ir.Node) -> bool:
    return any(w is not None and w.size >= _LEAST_WEIGHTS for w in map(constant, node.inputs))


def _owns_weight(node: ir.Node, at: int) -> bool:
    """Whether a layer with weights is computed for this operand and for nothing else."""
    own_uses, pending = Counter[ir.Node](), [node.inputs[at]]
    while pending:
        if (value := pending.pop()) and (producer := value.producer()):
            own_uses[producer] += 1
            uses = sum(len(v.uses()) + v.is_graph_output() for v in producer.outputs)
            # Reading a value's shape does not show an error in its elements.
            uses -= sum(n.op_type == "Shape" for v in producer.outputs for n in v.consumers())
            if own_uses[producer] == uses:
                if _has_weight(producer):
                    return True
                pending += producer.inputs if producer.op_type != "Shape" else ()
    return False


def _is_picked_from(stack: ir.Value) -> bool:
    def readers(value: ir.Value) -> Iterator[ir.Node]:
        for node in value.consumers():
            is_view = node.op_type in (*RESHAPES, "Transpose")
            yield from readers(node.outputs[0]) if is_view else [node]

    return any(
        node.op_type in _PICKS and sum(bool(v) and constant(v) is None for v in node.inputs) > 1
        for node in readers(stack)
    )


def _idle_places(
    model: ir.Model, places: list[_Place], samples: Dataset, target: Target
) -> set[_Place]:
    """Add a probe to each place, and play the samples until each has been passed, if ever.

    A place that cannot be watched counts as idle.
    """
    editor, outputs = GraphEditor(model, "coverage"), [str(v.name) for v in model.graph.outputs]
    owners = {graph: node for node in walk(model.graph) for graph in subgraphs(node)}
    idle, probes, switches = set(places), {}, {}
    for place in places:
        node = place[0] if isinstance(place, tuple) else place
        graph = node if isinstance(node, ir.Graph) else node.graph
        if isinstance(place, tuple) and place[0].op_type == "Concat":
            if model.opset_imports.get("", 0) >= _FIRST_WHERE_OPSET:
                switches[place] = _add_negation(editor, place)
        elif isinstance(graph, ir.Graph) and _can_probe(graph, owners):
            probe = editor.node("Identity", 1, _signal(editor, place))
            graph.extend(editor.take())
            probes[place] = probe, probe.outputs[0]
    signals = dict(zip(probes, expose(model, [*probes.values()], peaks=True), strict=True))
    if not (watchable := {*signals, *switches}):
        return idle
    run, off = target.load(model), dict.fromkeys(switches.values(), np.array(False))

    def watched(feeds: Feeds) -> dict[str, Any]:
        found = dict(run({**feeds, **off}))
        idle.difference_update(place for place, name in signals.items() if found[name] > 0)
        for place in [place for place in switches if place in idle]:
            negated = run({**feeds, **off, switches[place]: np.array(True)})
            if not all(_is_same(found[name], negated[name]) for name in outputs):
                idle.remove(place)
        return found

    deadline = time.process_time() + _BUDGET_S
    for index, script in enumerate(samples.held_out.scripts):
        if index >= _FEWEST_SAMPLES and time.process_time() > deadline:
            break
        if any(idle.isdisjoint(watchable) for _ in script.play(watched)):
            break
    return idle


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    return repr(first) == repr(second)  # a sequence or a map


def _can_probe(graph: ir.Graph, owners: dict[ir.Graph, ir.Node]) -> bool:
    while owner := owners.get(graph):
        if op_name(owner) not in _OPEN_TO_PROBES or not isinstance(owner.graph, ir.Graph):
            return False
        graph = owner.graph
    return True


def _signal(editor: GraphEditor, place: _Place) -> ir.Value | None:
    """A value that is not all zeros when the place is passed."""
    if isinstance(place, ir.Graph):
        return editor.constant(np.float32(1), "one")
    if isinstance(place, ir.Node):
        return editor.op("Size", place.outputs[0])
    node, side = place
    if node.op_type == "Mul":
        return node.inputs[1 - side]
    return node.inputs[0] if side == 1 else editor.op("Not", node.inputs[0])


def _add_negation(editor: GraphEditor, place: _Operand) -> str:
    """Add an input that negates the operand, to see whether any output notices. Return its name."""
    node, at = place
    switch = ir.val(name := editor.name("negate"), ir.DataType.BOOL, ir.Shape([]))
    editor.model.graph.inputs.append(switch)
    value = node.inputs[at]
    node.replace_input_with(at, editor.op("Where", switch, editor.op("Neg", value), value))
    editor.insert_before(node)
    return name
