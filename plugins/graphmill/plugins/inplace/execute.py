"""Check a plan by running onnxruntime's kernels at the plan's own addresses.

Each node runs twice: on private arrays, and inside the arena. The two must agree bit for bit.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from graphmill.engine import (
    Array,
    Target,
    constant,
    is_pure,
    op_name,
    reads,
    subgraphs,
    submodel,
)
from graphmill.plugins.inplace.check import BadPlan
from graphmill.plugins.inplace.kernels import SHAPE_READERS, carried
from graphmill.plugins.inplace.plan import MemoryPlan, Sharing

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Value = ir.Value
MAX_TRIPS = 10_000


class CannotRun(Exception):
    """The model does not run here even outside the arena, which says nothing of the plan."""


def run_in_arena(
    model: ir.Model, plan: MemoryPlan, feeds: Mapping[str, Any], target: Target | None = None
) -> list[Any]:
    """Run the model inside the arena and return its outputs. Raises BadPlan or CannotRun."""
    given = [feeds.get(value.name or "") for value in model.graph.inputs]
    return _Machine(model, plan, target or Target()).graph(model.graph, "", given)


class _Machine:
    def __init__(self, model: ir.Model, plan: MemoryPlan, target: Target) -> None:
        self.model, self.target = model, target
        memory = np.full(plan.arena_bytes + plan.alignment, 0xA5, np.uint8)
        self.arena = memory[-memory.ctypes.data % plan.alignment :][: plan.arena_bytes]
        self.places = {(tensor.graph, tensor.name): tensor for tensor in plan.tensors}
        self.steps: dict[str, list[Sharing]] = defaultdict(list)
        for step in plan.steps:
            self.steps[step.graph].append(step)
        self.private: dict[Value, Any] = {}
        self.placed: dict[Value, Array] = {}
        self.sessions: dict[ir.Node, InferenceSession] = {}

    def graph(self, graph: ir.Graph, path: str, given: Sequence[Any]) -> list[Any]:
        for value, data in zip(graph.inputs, given, strict=True):
            default = value.const_value if data is None else None
            self._put(value, path, data if default is None else default.numpy().copy())
        nodes, steps = list(graph), self.steps[path]
        listed = {step.node for step in steps}
        for index, node in enumerate(nodes):
            if index not in listed and constant(node.outputs[0]) is None:
                for value, data in self._run_privately(node, self._session(node)).items():
                    self.private[value] = data
        unread = Counter(value for step in steps for value in reads(nodes[step.node]))
        for step in steps:
            self._step(node := nodes[step.node], step)
            for value in () if path else reads(node):
                unread[value] -= 1
                if not unread[value] and not value.is_graph_output():
                    self.private.pop(value, None)
        return [self._get(value) for value in graph.outputs]

    def _locate(self, value: Value, path: str, data: Any) -> None:
        self.private[value] = data
        if place := self.places.get((path, value.name or "")):
            if not _is_numeric(data):
                raise CannotRun(f"{value.name!r} is {place.dtype}, which cannot be bound")
            span = self.arena[place.offset : place.offset + place.bytes]
            if data.nbytes != len(span):
                raise BadPlan(f"{value.name!r} takes {data.nbytes} bytes, but has {len(span)}")
            self.placed[value] = span.view(data.dtype).reshape(data.shape)

    def _put(self, value: Value, path: str, data: Any) -> None:
        self._locate(value, path, data)
        if value in self.placed:
            self.placed[value][...] = data

    def _get(self, value: Value) -> Any:
        if (tensor := constant(value)) is not None:
            return tensor.numpy().copy()
        if value in self.placed:
            self._compare(value, self.placed[value])
        return self.private[value]

    def _compare(self, value: Value, found: Array) -> None:
        if found.tobytes() != self.private[value].tobytes():
            raise BadPlan(f"{value.name!r} differs when the model runs inside the arena")

    def _step(self, node: ir.Node, step: Sharing) -> None:
        path, name = step.graph, op_name(node)
        if name == "If":
            body = node.attributes["then_branch" if self._input(node, 0) else "else_branch"]
            self._results(node, path, self._body(node, step, body.as_graph(), []))
        elif name == "Loop":
            self._results(node, path, self._loop(node, step))
        elif name == "Scan" and len(node.inputs) == len(subgraphs(node)[0].inputs):
            self._results(node, path, self._scan(node, step))
        else:
            self._kernel(node, step)

    def _kernel(self, node: ir.Node, step: Sharing) -> None:
        session = self.sessions.get(node) or self._session(node)
        if step.graph:  # it may be in a loop
            self.sessions[node] = session
        results = self._run_privately(node, session)
        inputs = {value: self.private[value] for value in _variables(node)}
        is_view = step.view_of is not None
        numeric = all(map(_is_numeric, [*inputs.values(), *results.values()]))
        if is_view or not numeric or not (is_pure(node) or step.in_place):
            # There is no kernel to bind, or no second run would agree: only the bytes move.
            for value in () if op_name(node) in SHAPE_READERS else inputs:
                self._get(value)
            for value, data in results.items():
                (self._locate if is_view and not value.index() else self._put)(
                    value, step.graph, data
                )
            return
        for value, data in results.items():
            self._locate(value, step.graph, data)
        sources = {v: self.placed.get(v, np.require(data, None, "C")) for v, data in inputs.items()}
        targets = {v: self.placed.get(v, np.empty_like(data)) for v, data in results.items()}
        binding = session.io_binding()
        for bind, arrays in ((binding.bind_input, sources), (binding.bind_output, targets)):
            for value, array in arrays.items():
                bind(value.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        try:
            session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's errors have no base of their own
            raise BadPlan(f"node {step.node} fails only inside the arena: {error}") from None
        for value, array in targets.items():
            self._compare(value, array)

    def _run_privately(self, node: ir.Node, session: InferenceSession) -> dict[Value, Any]:
        try:
            results = session.run(None, {v.name: self.private[v] for v in _variables(node)})
        except Exception as error:
            raise CannotRun(f"{op_name(node)} fails on the sample inputs: {error}") from None
        return dict(zip((value for value in node.outputs if value.name), results, strict=True))

    def _session(self, node: ir.Node) -> InferenceSession:
        """Open a model of this node alone."""
        read = {value.name or "": value for value in reads(node)}
        constants = {name: t for name, value in read.items() if (t := constant(value)) is not None}
        alone = submodel(
            [node],
            inputs={n: _type_of(v, self.private[v]) for n, v in read.items() if n not in constants},
            constants=constants,
            outputs=[value.name for value in node.outputs if value.name],
            opsets=self.model.opset_imports,
            functions=self.model.functions.values() if node.domain or subgraphs(node) else (),
        )
        try:
            return self.target.open(alone.SerializeToString())
        except Exception as error:
            raise CannotRun(f"onnxruntime cannot run {op_name(node)} alone: {error}") from None

    def _input(self, node: ir.Node, position: int) -> Any:
        value = node.inputs[position]
        return None if value is None else self._get(value)

    def _body(self, node: ir.Node, step: Sharing, body: ir.Graph, given: list[Any]) -> list[Any]:
        return self.graph(body, f"{step.graph}/{step.node}.{subgraphs(node).index(body)}", given)

    def _results(self, node: ir.Node, path: str, results: list[Any]) -> None:
        for value, data in zip(node.outputs, results, strict=False):
            self._put(value, path, data)

    def _trip(self, node: ir.Node, step: Sharing, given: list[Any]) -> list[Any]:
        """Run one iteration of a loop, and leave the carried values in the node's outputs."""
        results = self._body(node, step, subgraphs(node)[0], given)
        self._results(node, step.graph, [results[state.body_output] for state in carried(node)])
        return results

    def _loop(self, node: ir.Node, step: Sharing) -> list[Any]:
        limit, going, *state = (self._input(node, index) for index in range(len(node.inputs)))
        going, rows = np.array(True) if going is None else going, []
        for trip in itertools.count():
            if not going or (limit is not None and trip >= limit):
                break
            if trip == MAX_TRIPS:
                raise CannotRun(f"a loop makes over {MAX_TRIPS} trips on the sample inputs")
            counters = [
                np.reshape(data, [1] * len(value.shape or ()))
                for data, value in zip((trip, going), subgraphs(node)[0].inputs, strict=False)
            ]
            going, *results = self._trip(node, step, counters + state)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        return state + _stacked(node, len(state), rows)

    def _scan(self, node: ir.Node, step: Sharing) -> list[Any]:
        def setting(name: str, index: int) -> int:
            return int((node.attributes.get_ints(name) or [0] * (index + 1))[index])

        inputs = [self._input(node, index) for index in range(len(node.inputs))]
        count = len(carried(node))
        state, rows = inputs[:count], []
        scanned = [
            np.moveaxis(data, setting("scan_input_axes", i), 0)[
                :: -1 if setting("scan_input_directions", i) else 1
            ]
            for i, data in enumerate(inputs[count:])
        ]
        for trip in range(len(scanned[0])):
            results = self._trip(node, step, state + [np.array(data[trip]) for data in scanned])
            state = results[:count]
            rows.append(results[count:])
        return state + [
            np.moveaxis(
                data[:: -1 if setting("scan_output_directions", i) else 1],
                0,
                setting("scan_output_axes", i),
            ).copy()
            for i, data in enumerate(_stacked(node, count, rows))
        ]


def _stacked(node: ir.Node, states: int, rows: list[list[Any]]) -> list[Array]:
    if not rows and len(node.outputs) > states:
        raise CannotRun("a loop with stacked outputs makes no trip on the sample inputs")
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _variables(node: ir.Node) -> list[Value]:
    return [value for value in reads(node) if constant(value) is None]


def _is_numeric(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and data.dtype.isbuiltin == 1


def _type_of(value: Value, data: Any) -> onnx.TypeProto:
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return ir.serde.serialize_type(value.type)
    sample = data[0] if isinstance(data, list) and data else data
    dtype = sample.dtype if isinstance(sample, np.ndarray) else np.dtype(np.float32)
    tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_sequence_type_proto(tensor) if isinstance(data, list) else tensor
