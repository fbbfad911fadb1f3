"""Check a plan without running the model. Only the kernel tables are shared with the planner.

The planner reasons about lifetimes. This check simulates memory instead: each write destroys
whatever it overlaps, and each read must find its bytes intact.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from graphmill.engine import Shapes, is_pure, op_name, subgraphs, walk
from graphmill.plugins.inplace.kernels import (
    SHAPE_READERS,
    VIEWS,
    carried,
    kernels_of,
    loop_counters,
)
from graphmill.plugins.inplace.options import Inplace
from graphmill.plugins.inplace.plan import MemoryPlan, Sharing

Value = ir.Value


class BadPlan(Exception):
    """Following the plan would give wrong results."""


@dataclass(eq=False)
class _Contents:
    start: int
    end: int
    destroyed_by: str | None = None


def check_plan(model: ir.Model, shapes: Shapes, options: Inplace, plan: MemoryPlan) -> None:
    """Raise BadPlan unless every read finds what was written, in the plan's order and offsets."""
    _Replay(shapes, options, plan).graph(model.graph, "")


class _Replay:
    def __init__(self, shapes: Shapes, options: Inplace, plan: MemoryPlan) -> None:
        self.shapes, self.options, self.plan = shapes, options, plan
        self.kernels = kernels_of(options)
        self.places = {(tensor.graph, tensor.name): tensor for tensor in plan.tensors}
        self.unplanned = {(tensor.graph, tensor.name) for tensor in plan.unplanned}
        self.steps: dict[str, list[Sharing]] = defaultdict(list)
        for step in plan.steps:
            self.steps[step.graph].append(step)
        self.counters: set[Value] = set()
        self.memory: list[_Contents] = []
        self.contents: dict[Value, _Contents | None] = {}
        """What each value computed so far holds. None for a value outside the arena."""

    def graph(self, graph: ir.Graph, path: str) -> None:
        nodes, steps = list(graph), self.steps[path]
        listed = {step.node for step in steps}
        if len(listed) < len(steps) or not listed <= set(range(len(nodes))):
            raise BadPlan("a step is repeated, or is no node of the model")
        self.contents.update(dict.fromkeys(graph.initializers.values()))
        for index, node in enumerate(nodes):
            if index not in listed:
                self._weight(node)
        inputs = [value for value in graph.inputs if path or value.const_value is None]
        for value in inputs:
            self._write(value, path)
        self._read(inputs, "the start of the graph")
        for step in steps:
            self._step(nodes[step.node], step)
        self._read(list(graph.outputs), "the end of the graph")
        if not path and not self.options.overwrite_inputs:
            self._read(inputs, "the caller, whose inputs may not be overwritten,")

    def _weight(self, node: ir.Node) -> None:
        for value in filter(None, node.inputs):
            if value not in self.contents or self.contents[value] or value.is_graph_input():
                raise BadPlan(f"the node that makes {node.outputs[0].name!r} is never run")
        self.contents.update(dict.fromkeys(node.outputs))

    def _step(self, node: ir.Node, step: Sharing) -> None:
        reader = f"node {step.node} ({op_name(node)})"
        inputs = list(filter(None, node.inputs))
        if early := [value for value in inputs if value not in self.contents]:
            raise BadPlan(f"{reader} runs before {early[0].name!r} is made")
        needs_bytes = op_name(node) not in SHAPE_READERS
        self._read(inputs if needs_bytes else [], reader)
        outputs = [value for value in node.outputs if value.name]
        if step.view_of is not None:
            self._view(node, step.graph)
        for value in outputs[step.view_of is not None :]:
            self._write(value, step.graph)
        for output, source in step.in_place.items():
            made = [self.contents[value] for value in outputs if value.name == output]
            taken = [self.contents[value] for value in inputs if value.name == source]
            if not (made and taken and _same_bytes(made[0], taken[0])):
                raise BadPlan(f"{output!r} is said to overwrite {source!r}, but does not")
        # A loop may run again, so all that its body uses from outside must survive a whole trip.
        bodies = subgraphs(node)
        outer = [v for body in bodies for v in _used_in(body) if v in self.contents]
        self.counters.update(loop_counters(node))
        for number, body in enumerate(bodies):
            self.graph(body, f"{step.graph}/{step.node}.{number}")
        self._read([*outer, *outputs], reader)
        for position, source_value in enumerate(node.inputs if needs_bytes else ()):
            if source_value and not self._may_overwrite(node, position, source_value):
                self._read([source_value], f"{reader}, which cannot do so in place,")

    def _may_overwrite(self, node: ir.Node, position: int, value: Value) -> bool:
        takers = [state.output for state in carried(node) if state.input == position]
        if len(node.outputs) == 1 and position in self.kernels.get(op_name(node), ()):
            takers.append(0)
        return op_name(node) not in self.options.deny and any(
            _same_bytes(self.contents[value], self.contents.get(output))
            and self._extent(value) == self._extent(output)
            for output in (node.outputs[taker] for taker in takers)
        )

    def _extent(self, value: Value) -> tuple[int, int] | None:
        """Return the number of elements, and the bits of each."""
        shape, dtype = self.shapes.shape(value), self.shapes.dtype(value)
        count = 1 if value in self.counters else None if shape is None else math.prod(shape)
        return (count, dtype.bitwidth) if isinstance(count, int) and dtype else None

    def _view(self, node: ir.Node, path: str) -> None:
        source, view = node.inputs[0], node.outputs[0]
        if op_name(node) not in VIEWS or not is_pure(node) or source is None:
            raise BadPlan(f"{view.name!r} cannot be a view: {op_name(node)} moves or changes bytes")
        self.contents[view] = viewed = self.contents[source]
        place = self.places.get((path, view.name or ""))
        said = _Contents(place.offset, place.offset + place.bytes) if place else None
        if (said or viewed) and not _same_bytes(said, viewed):
            raise BadPlan(f"the view {view.name!r} is not where {source.name!r} is")

    def _write(self, value: Value, path: str) -> None:
        key = (path, value.name or "")
        if key in self.unplanned:
            self.contents[value] = None
            return
        place, extent = self.places.get(key), self._extent(value)
        if place is None or extent is None or place.bytes != -(-extent[0] * extent[1] // 8):
            raise BadPlan(f"{value.name!r} has no place, or one of the wrong size")
        self.contents[value] = new = _Contents(place.offset, place.offset + place.bytes)
        if new.start % max(self.options.alignment, extent[1] // 8):
            raise BadPlan(f"{value.name!r} is misaligned")
        if new.start < 0 or new.end > self.plan.arena_bytes:
            raise BadPlan(f"{value.name!r} is outside the arena")
        if place.bytes:
            first = bisect_left(self.memory, new.start + 1, key=lambda old: old.end)
            last = bisect_left(self.memory, new.end, key=lambda old: old.start)
            for old in self.memory[first:last]:
                old.destroyed_by = value.name
            self.memory[first:last] = [new]

    def _read(self, values: list[Value], reader: str) -> None:
        for value in values:
            if value not in self.contents:
                raise BadPlan(f"{reader} needs {value.name!r}, which is not made")
            if (found := self.contents[value]) and found.destroyed_by is not None:
                raise BadPlan(
                    f"{found.destroyed_by!r} overwrites {value.name!r} while {reader} needs it"
                )


def _same_bytes(a: _Contents | None, b: _Contents | None) -> bool:
    return a is not None and b is not None and (a.start, a.end) == (b.start, b.end)


def _used_in(body: ir.Graph) -> list[Value]:
    return [*body.outputs, *(value for node in walk(body) for value in node.inputs if value)]
