"""Decide which outputs overwrite their inputs.

`Dataflow` finds what each node reads and could overwrite, whatever the order of the nodes.
`analyse` then decides for one order.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphmill.engine import Dim, Shapes, is_pure, op_name, subgraphs, tensor_bytes
from graphmill.plugins.inplace.kernels import (
    SHAPE_READERS,
    SINGLE_USE_OPERATORS,
    VIEWS,
    carried,
    kernels_of,
    loop_counters,
)
from graphmill.plugins.inplace.options import Inplace

Value = ir.Value


@dataclass(eq=False)
class DataflowStep:
    """A node that computes activations."""

    node: ir.Node
    index: int
    """The node's position in its graph."""
    bodies: list[Flow]
    captured: dict[Value, None]
    """The values of enclosing graphs that its subgraphs use."""
    reads: list[Value] = field(default_factory=list)
    """The tensors of this graph whose bytes it reads, directly or through a view."""
    is_view: bool = False
    candidates: list[tuple[int, int]] = field(default_factory=list)
    """(output, input) positions that can share bytes if nothing needs the input afterwards."""
    refused: dict[int, str] = field(default_factory=dict)
    """Why an input cannot be overwritten, by its position."""

    @property
    def outputs(self) -> list[Value]:
        return [value for value in self.node.outputs if value.name]


@dataclass(eq=False)
class Flow:
    """The steps of one graph, in the file's order."""

    graph: ir.Graph
    path: str
    """Empty for the main graph; `/7.0` for the first subgraph of its node 7."""
    inputs: list[Value]
    steps: list[DataflowStep] = field(default_factory=list)
    captured: dict[Value, None] = field(default_factory=dict)


class Dataflow:
    """A model's activations. What is computed from constants alone counts as a weight.

    With `sized`, only tensors of known size can be overwritten, which is what a plan needs.
    """

    def __init__(self, model: ir.Model, shapes: Shapes, options: Inplace, sized: bool) -> None:
        self.shapes, self.options = shapes, options
        self._kernels, self._sized = kernels_of(options), sized
        self.owner: dict[Value, Value] = {}
        """The tensor that owns each activation's bytes. Only a view has another owner than
        itself."""
        self.size_bytes: dict[Value, int] = {}
        """The size of each owner, where it is known."""
        self._single: set[Value] = set()
        self.main = self._flow(model.graph, "")

    def _flow(self, graph: ir.Graph, path: str) -> Flow:
        given = [value for value in graph.inputs if path or value.const_value is None]
        flow = Flow(graph, path, given)
        for value in given:
            self._own(value)
        local = {*graph.inputs, *graph.initializers.values()}
        for index, node in enumerate(graph):
            inner = enumerate(subgraphs(node))
            self._single.update(loop_counters(node))
            bodies = [self._flow(body, f"{path}/{index}.{number}") for number, body in inner]
            step = DataflowStep(
                node, index, bodies, {v: None for body in bodies for v in body.captured}
            )
            used = [value for value in (*node.inputs, *step.captured) if value is not None]
            flow.captured.update((value, None) for value in used if value not in local)
            local.update(node.outputs)
            varies = any(value in self.owner or value.is_graph_input() for value in used)
            if not (varies or bodies) and is_pure(node):
                continue
            if op_name(node) not in SHAPE_READERS:
                owners = (self.owner.get(value) for value in used)
                step.reads = list({owner: None for owner in owners if owner and owner in local})
            self._add_outputs(step)
            if not step.is_view:
                self._find_candidates(step)
            flow.steps.append(step)
        flow.captured.update((value, None) for value in graph.outputs if value not in local)
        return flow

    def _own(self, value: Value) -> None:
        self.owner[value] = value
        count, bits = self._count(value), self._bits(value)
        if isinstance(count, int) and bits:
            self.size_bytes[value] = tensor_bytes(self.shapes.dtype(value), count) or 0

    def _count(self, value: Value) -> Dim | None:
        shape = self.shapes.shape(value)
        return 1 if value in self._single else None if shape is None else math.prod(shape)

    def _bits(self, value: Value) -> int | None:
        dtype = self.shapes.dtype(value)
        return None if dtype in (None, ir.DataType.STRING) else dtype.bitwidth

    def _add_outputs(self, step: DataflowStep) -> None:
        node, name = step.node, op_name(step.node)
        source = node.inputs[0] if name in VIEWS and name not in self.options.deny else None
        if source in self.owner and is_pure(node) and not self._against_policy(node, 0):
            # At sizes that a Reshape would refuse, its output could not lie in its input's bytes.
            before, after = self._count(source), self._count(node.outputs[0])
            step.is_view = before == after or not (
                isinstance(before, int) and isinstance(after, int)
            )
            if step.is_view:
                self.owner[node.outputs[0]] = self.owner[source]
        for value in step.outputs[step.is_view :]:
            self._own(value)

    def _find_candidates(self, step: DataflowStep) -> None:
        node, name = step.node, op_name(step.node)
        safe = dict.fromkeys(self._kernels.get(name, ()) if len(node.outputs) == 1 else (), 0)
        if name not in self.options.deny:
            safe |= {state.input: state.output for state in carried(node)}
        # A kernel that is safe on both inputs is safe on one tensor given twice. A loop is not.
        held = {self.owner.get(value) for value in step.captured}
        seen = set()
        for position, value in enumerate(node.inputs):
            owner = self.owner.get(value) if value else None
            if position not in safe or (step.bodies and owner in seen):
                held.add(owner)
            seen.add(owner)
        for position, value in enumerate(node.inputs):
            if value is None or (value not in self.owner and position not in safe):
                continue
            if position not in safe:
                reason = self._against_policy(node, 0) if name in VIEWS else None
                step.refused[position] = reason or f"{name} is not safe in place on this input"
            elif value not in self.owner:
                step.refused[position] = "it is a constant or a weight"
            elif self.owner[value] in held:
                step.refused[position] = "the node or its subgraph also reads it in another role"
            elif reason := (
                self._mismatch(value, node.outputs[safe[position]])
                or self._against_policy(node, safe[position])
            ):
                step.refused[position] = reason
            else:
                step.candidates.append((safe[position], position))

    def _mismatch(self, value: Value, output: Value) -> str | None:
        """Say why an output does not fit an input's bytes, if it does not.

        Element counts are compared, because equal counts also rule out that the input is broadcast.
        """
        count, bits = self._count(value), self._bits(value)
        wanted = self._count(output)
        placed = not self._sized or (
            self.owner[value] in self.size_bytes and output in self.size_bytes
        )
        if not output.name:
            return "the output is left out"
        if count is None or wanted is None or not bits or not placed:
            return "its size or the output's is unknown"
        if bits != self._bits(output):
            return "the output's elements have another width"
        if count != wanted:
            exact = isinstance(count, int) and isinstance(wanted, int)
            return "the output has another size" if exact else "the sizes are not proved equal"
        return None

    def _against_policy(self, node: ir.Node, output: int) -> str | None:
        if self.options.policy == "last-use":
            return None
        result = node.outputs[output]
        if op_name(node) not in SINGLE_USE_OPERATORS:
            return "single-use: the operator is not on the list"
        if any(value and value in self.owner and len(value.uses()) > 1 for value in node.inputs):
            return "single-use: an input has several uses"
        if len(result.uses()) != 1 or result.is_graph_output():
            return "single-use: the output has not exactly one use, or is a graph output"
        return None


Ordering = Callable[[Flow, Mapping[Value, str]], list[DataflowStep]]
"""Orders a graph's steps, given the tensors that must stay intact to the graph's end."""


@dataclass
class Decision:
    step: DataflowStep
    takes: dict[int, int] = field(default_factory=dict)
    """By output position, the position of the input that it overwrites."""
    refused: dict[int, str] = field(default_factory=dict)
    bodies: list[Analysis] = field(default_factory=list)


@dataclass
class Analysis:
    """One graph's decisions, in the order of running."""

    flow: Flow
    kept: dict[Value, str]
    """The tensors that must stay intact to the graph's end, each with the reason."""
    decisions: list[Decision] = field(default_factory=list)

    def walk(self) -> Iterator[tuple[Flow, Decision]]:
        """Yield every decision. Those in a node's subgraphs follow the node's own."""
        for decision in self.decisions:
            yield self.flow, decision
            for body in decision.bodies:
                yield from body.walk()


def file_order(flow: Flow, _: Mapping[Value, str]) -> list[DataflowStep]:
    return flow.steps


def analyse(data: Dataflow, ordering: Ordering = file_order) -> Analysis:
    """Let the last reader of a tensor, or of any view of it, overwrite it. Takes linear time."""
    inputs = [] if data.options.overwrite_inputs else data.main.inputs
    return _analyse(data, data.main, dict.fromkeys(inputs, "it is a graph input"), ordering)


def _analyse(data: Dataflow, flow: Flow, kept: dict[Value, str], ordering: Ordering) -> Analysis:
    for value in flow.graph.outputs:
        if value in data.owner:
            kept[data.owner[value]] = "it is a graph output, or shares its bytes with one"
    order = ordering(flow, kept)
    last_reader = {owner: step for step in order for owner in step.reads}

    def still_needed(step: DataflowStep, position: int) -> str | None:
        value = step.node.inputs[position]
        if value is None or value not in data.owner:
            return "it is a constant or a weight"
        owner = data.owner[value]
        if owner not in last_reader:
            return "it belongs to an enclosing graph"
        if owner not in kept and (later := last_reader[owner]) is not step:
            return f"node {later.index} ({op_name(later.node)}) reads it later"
        return kept.get(owner)

    analysis = Analysis(flow, kept)
    for step in order:
        decision = Decision(step, refused=dict(step.refused))
        for output, position in step.candidates:
            if reason := still_needed(step, position):
                decision.refused[position] = reason
            else:
                decision.takes.setdefault(output, position)
        for body in step.bodies:
            spent = {p for p in range(len(step.node.inputs)) if not still_needed(step, p)}
            decision.bodies.append(
                _analyse(data, body, _kept_in(data, step, body, spent), ordering)
            )
        analysis.decisions.append(decision)
    return analysis


def _kept_in(data: Dataflow, step: DataflowStep, body: Flow, spent: set[int]) -> dict[Value, str]:
    """Find the inputs that a loop's body may not overwrite, even if they are passed by reference.

    On the first iteration a carried value is the node's input, and later the body's own output.
    """
    kept = dict.fromkeys(body.inputs, "it is a subgraph's input")
    used = Counter(data.owner.get(value) for value in (*step.node.inputs, *step.captured) if value)
    results = [data.owner.get(value) for value in body.graph.outputs]
    returned = Counter(results)
    made = {value for inner in body.steps for value in inner.outputs}
    for state in carried(step.node):
        initial, result = step.node.inputs[state.input], results[state.body_output]
        value = body.inputs[state.input]
        if initial is None or state.input not in spent or used[data.owner[initial]] > 1:
            kept[value] = "it is loop-carried, and its initial value is needed elsewhere"
        elif result not in made or returned[result] > 1:
            kept[value] = "it is loop-carried, and its next value shares bytes with another"
        else:
            del kept[value]
    return kept
