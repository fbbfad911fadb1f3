"""Decide which outputs overwrite their inputs, when the steps run in a given order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphmill.engine import op_name
from graphmill.plugins.inplace.dataflow import Dataflow, DataflowStep, Flow
from graphmill.plugins.inplace.kernels import carried

Value = ir.Value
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
