"""Running any part of a network in onnxruntime, a window of steps at a time.

Weights are fed like inputs, straight from their files, so memory holds one window's worth.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from graphmill.engine.model.wire import LARGE_BYTES
from graphmill.engine.runtime.faults import RunError, Unverifiable
from graphmill.engine.runtime.network import Network, Step
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.runtime.standin import shows_inputs, stand_in
from graphmill.engine.runtime.values import Feeds, run_session, runtime_errors, type_of

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

WINDOW_BYTES = 192 << 20
"""The weights that one window reads, and likewise the values that it hands back."""
MAX_STAND_INS = 200
_MAX_WINDOW_VALUES = 400  # each that is mapped holds a descriptor
_IR_VERSION = 10  # enough for every feature of a node, and no runtime finds it too new
_NO_KERNEL = re.compile("registered function/op|No Op registered|find (an implementation|kernel)")
_NO_OPSET = re.compile(r"Opset \d+ is under development")


class _NoKernel(RunError):
    """onnxruntime does not implement some operator of a window."""


class Program:
    """A network that can be run. A result is given the program of its `source`."""

    def __init__(
        self,
        network: Network,
        threads: int = 1,
        libraries: Sequence[str] = (),
        source: Program | None = None,
    ) -> None:
        self.network, self.threads, self.libraries = network, threads, libraries
        self.stood_in: set[Step] = set()
        """Steps that onnxruntime cannot run, whose outputs are made up from their inputs."""
        self.blind: list[Step] = []
        """Those that were run, and whose outputs would not show a fault in their inputs."""
        self._source = source
        sizes = {
            n: t.nbytes for n, t in network.constants.items() if t.dtype is not ir.DataType.STRING
        }
        self._fed_bytes = {name: size for name, size in sizes.items() if size >= LARGE_BYTES}
        self._sessions: dict[bytes, InferenceSession] = {}

    def run(
        self, given: Feeds, wanted: Collection[str], blur: Callable[[Any], Any] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Make each of `wanted` afresh, in order, reading `given` wherever it has a value.

        `blur` alters each weight and given value on its way in. Raises RunError.
        """
        network, wanted = self.network, dict.fromkeys(wanted)
        for name in wanted:
            if name not in network.maker:
                yield name, given[name] if name in given else self._constant(name)
        steps = network.needed(wanted, given)
        last_read = {name: index for index, step in enumerate(steps) for name in step.reads}
        live: dict[str, Any] = {}
        inputs = (given[name] for name in network.inputs if name in given)
        value_bytes = 16 * max((getattr(value, "nbytes", 0) for value in inputs), default=0)
        start, max_steps = 0, len(steps)
        while start < len(steps):
            max_values = min(WINDOW_BYTES // (value_bytes + 1) + 1, _MAX_WINDOW_VALUES)
            window = self._window(steps[start : start + max_steps], wanted, max_values)
            end = start + len(window)
            made = [name for step in window for name in step.makes if name]
            needed_later = {n for n in made if last_read.get(n, 0) >= end and n not in given}
            outputs = [name for name in made if name in wanted or name in needed_later]
            try:
                values = self._run_window(window, ChainMap(live, given), outputs, blur)  # type: ignore[arg-type]
            except _NoKernel as error:
                if len(window) == 1:
                    self._give_up_on(window[0], error)
                max_steps = len(window) // 2 or 1
                continue
            live = {name: value for name, value in live.items() if last_read[name] >= end}
            live |= {name: values[name] for name in needed_later}
            value_bytes = sum(getattr(v, "nbytes", 0) for v in values.values()) // len(values)
            yield from ((name, values.pop(name)) for name in outputs if name in wanted)
            start, max_steps = end, min(2 * max_steps, len(steps))

    def _window(self, steps: list[Step], wanted: Collection[str], max_values: int) -> list[Step]:
        weight_bytes = weights = values = 0
        for index, step in enumerate(steps):
            sizes = [self._fed_bytes.get(name, 0) for name in step.reads]
            weight_bytes += sum(sizes)
            weights += sum(size > 1 << 20 for size in sizes)
            full = weight_bytes > WINDOW_BYTES or weights > _MAX_WINDOW_VALUES
            if step in self.stood_in or (index and (full or values >= max_values)):
                return steps[: index or 1]
            values += sum(name in wanted for name in step.makes)
        return steps

    def _give_up_on(self, step: Step, error: RunError) -> None:
        known = {s.recipe(): s for s in self._source.stood_in} if self._source else {}
        if self._source and step.recipe() not in known:
            if gone := known.keys() - {other.recipe() for other in self.network.steps}:
                operator = known[min(gone, key=repr)].operator
                raise Unverifiable(f"{operator} was changed, and onnxruntime cannot run it")
            raise error
        self.stood_in.add(step)
        if step.node.domain and "registered" in str(error) and step.node.op_type in str(error):
            self.stood_in.update(s for s in self.network.steps if s.recipe() == step.recipe())
        elif sum(not other.node.domain for other in self.stood_in) > MAX_STAND_INS:
            raise Unverifiable(f"onnxruntime cannot run the source: {error}")

    def _constant(self, name: str) -> Any:
        if name in self.network.sparse:
            sparse = self.network.sparse[name]
            node = onnx.helper.make_node("Constant", [], ["dense"], sparse_value=sparse)
            copy = onnx.helper.make_node("Identity", ["dense"], [name])
            steps = [Step(node, (), ("dense",)), Step(copy, ("dense",), (name,))]
            return self._run_window(steps, {}, [name], None)[name]
        tensor = self.network.constants[name]
        if tensor.dtype is ir.DataType.STRING:
            return onnx.numpy_helper.to_array(ir.serde.serialize_tensor(tensor))
        return tensor.numpy()

    def _run_window(
        self,
        window: list[Step],
        known: Feeds,
        outputs: list[str],
        blur: Callable[[Any], Any] | None,
    ) -> dict[str, Any]:
        network, blur = self.network, blur or (lambda value: value)
        made = {name for step in window for name in step.makes}
        reads = dict.fromkeys(name for step in window for name in step.reads if name)
        if window[0] in self.stood_in:
            read = [known[name] if name in known else self._constant(name) for name in reads]
            types = (self._source or self).network.declared
            values = stand_in(window[0], read, types)
            if not shows_inputs(read, values):
                self.blind.append(window[0])
            return values
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=network.model.opset_import)
        model.functions.extend(network.model.functions)
        graph, feeds = model.graph, {}
        graph.name = "window"
        for name in reads:
            if name in known:
                feeds[name] = blur(known[name])
            elif name in made:
                continue
            elif name in network.sparse:
                graph.sparse_initializer.append(network.sparse[name])
            elif name in self._fed_bytes:
                feeds[name] = blur(network.constants[name].numpy())
            else:  # some kernels need their small operands when they are made
                ir.serde.serialize_tensor_into(graph.initializer.add(), network.constants[name])
                graph.initializer[-1].name = name
        for name, value in feeds.items():
            declared = network.inputs.get(name) or type_of(value, fixed=name not in known)
            graph.input.add(name=name, type=declared)
        # A value that is both fed and made is made under another name, which nothing reads.
        alias = {name: f"{name} (recomputed)" for name in made if name in feeds}
        for step in window:
            graph.node.append(step.node)
            graph.node[-1].output[:] = [alias.get(name, name) for name in step.makes]
        for name in outputs:
            graph.output.add(name=alias.get(name, name))
        results = run_session(self._session(model), feeds, network.has_loops)
        return dict(zip(outputs, results, strict=True))

    def _session(self, model: onnx.ModelProto) -> InferenceSession:
        data = model.SerializeToString()
        if (session := self._sessions.get(data)) is None:
            try:
                with runtime_errors():
                    session = open_session(data, self.threads, self.libraries)
            except RunError as error:
                if (opset := _NO_OPSET.search(str(error))) and not self._source:
                    raise Unverifiable(f"onnxruntime says: {opset[0]}") from None
                raise (_NoKernel(*error.args) if _NO_KERNEL.search(str(error)) else error) from None
            # A random operator's next run would go on from where this one stops.
            if not self.network.is_random and len(data) < 1 << 22:
                self._sessions[data] = session
        return session
