"""Running any part of a network in onnxruntime, a window of consecutive steps at a time.

Weights are fed like inputs, straight from their files, so only one window's are in memory.
"""

from __future__ import annotations

import re
import zlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.model.wire import LARGE_BYTES
from graphmill.engine.runtime.faults import RunError, Unverifiable
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.runtime.submodel import submodel
from graphmill.engine.runtime.values import Feeds, is_float, run_session, runtime_errors, type_of
from graphmill.engine.verify.network import Network, NetworkStep

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

WINDOW_BYTES = 192 << 20
"""The limit on the weights that one window reads, and on the values that it returns."""
MAX_STAND_INS = 200
_MAX_WINDOW_VALUES = 400  # each that is mapped holds a descriptor
_READ_BY_INFERENCE = (ir.DataType.INT32, ir.DataType.INT64)
_SIZED_BY_FLOATS = {"OneHot", "Range", "Resize", "Upsample"}
_NO_KERNEL = re.compile("registered function/op|No Op registered|find (an implementation|kernel)")
_NO_OPSET = re.compile(r"Opset \d+ is under development")


class _NoKernel(RunError):
    """onnxruntime does not implement some operator of a window."""


class Program:
    """A network that can be run.

    A result's program is given that of its `source`, so that both use the same stand-ins for the
    operators that onnxruntime lacks.
    """

    def __init__(
        self,
        network: Network,
        threads: int = 1,
        libraries: Sequence[str] = (),
        source: Program | None = None,
    ) -> None:
        self.network, self.threads, self.libraries = network, threads, libraries
        self.stood_in: set[NetworkStep] = set()
        """Steps that onnxruntime cannot run, whose outputs are made up from their inputs."""
        self.opaque: list[NetworkStep] = []
        """The stand-ins that ran and whose outputs would not show a fault in their inputs."""
        self._source = source
        self._fed_bytes = {name: t.nbytes for name, t in network.constants.items() if _is_fed(t)}
        self._sessions: dict[bytes, InferenceSession] = {}

    def run(
        self,
        given: Feeds,
        wanted: Collection[str],
        perturb: Callable[[Any], Any] | None = None,
        max_window: int | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Make each of `wanted` afresh, in order, reading `given` wherever it has a value.

        `perturb` alters each weight and value on its way into a window, which has at most
        `max_window` steps. Raises RunError.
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
        max_window = max_window or len(steps)
        start, max_steps = 0, max_window
        while start < len(steps):
            max_values = min(WINDOW_BYTES // (value_bytes + 1) + 1, _MAX_WINDOW_VALUES)
            window = self._window(steps[start : start + max_steps], wanted, max_values)
            end = start + len(window)
            made = [name for step in window for name in step.makes if name]
            needed_later = {n for n in made if last_read.get(n, 0) >= end and n not in given}
            outputs = [name for name in made if name in wanted or name in needed_later]
            try:
                values = self._run_window(window, ChainMap(live, given), outputs, perturb)  # type: ignore[arg-type]
            except _NoKernel as error:
                if len(window) == 1:
                    self._add_stand_in(window[0], error)
                max_steps = len(window) // 2 or 1
                continue
            live = {name: value for name, value in live.items() if last_read[name] >= end}
            live |= {name: values[name] for name in needed_later}
            value_bytes = sum(getattr(v, "nbytes", 0) for v in values.values()) // len(values)
            yield from ((name, values.pop(name)) for name in outputs if name in wanted)
            start, max_steps = end, min(2 * max_steps, max_window)

    def _window(
        self, steps: list[NetworkStep], wanted: Collection[str], max_values: int
    ) -> list[NetworkStep]:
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

    def _add_stand_in(self, step: NetworkStep, error: RunError) -> None:
        known = {s.recipe: s for s in self._source.stood_in} if self._source else {}
        if self._source and step.recipe not in known:
            if gone := known.keys() - {other.recipe for other in self.network.steps}:
                operator = known[min(gone, key=repr)].operator
                raise Unverifiable(f"{operator} was changed, and onnxruntime cannot run it")
            raise error
        self.stood_in.add(step)
        if step.node.domain and "registered" in str(error) and step.node.op_type in str(error):
            self.stood_in.update(s for s in self.network.steps if s.recipe == step.recipe)
        elif sum(not other.node.domain for other in self.stood_in) > MAX_STAND_INS:
            raise Unverifiable(f"onnxruntime cannot run the source: {error}")

    def _constant(self, name: str) -> Any:
        if name in self.network.sparse:
            sparse = self.network.sparse[name]
            node = onnx.helper.make_node("Constant", [], ["dense"], sparse_value=sparse)
            copy = onnx.helper.make_node("Identity", ["dense"], [name])
            steps = [NetworkStep(node, (), ("dense",)), NetworkStep(copy, ("dense",), (name,))]
            return self._run_window(steps, {}, [name], None)[name]
        tensor = self.network.constants[name]
        if tensor.dtype is ir.DataType.STRING:
            return onnx.numpy_helper.to_array(ir.serde.serialize_tensor(tensor))
        return tensor.numpy()

    def _run_window(
        self,
        window: list[NetworkStep],
        known: Feeds,
        outputs: list[str],
        perturb: Callable[[Any], Any] | None,
    ) -> dict[str, Any]:
        if window[0] in self.stood_in:
            return self._run_stand_in(window[0], known)
        network = self.network
        made = {name for step in window for name in step.makes}
        feeds, constants = {}, dict[str, Any]()
        for name in dict.fromkeys(name for step in window for name in step.reads if name):
            if name in known:
                feeds[name] = known[name]
            elif name in self._fed_bytes:
                feeds[name] = network.constants[name].numpy()
            elif name not in made:  # some kernels need their small operands when they are made
                constants[name] = network.sparse.get(name) or network.constants[name]
        if perturb:
            feeds = {name: perturb(value) for name, value in feeds.items()}
            for name in _small_weights(window, constants):
                constants[name] = ir.Tensor(perturb(constants[name].numpy()))
        # A value that is both fed and made is made under another name, which nothing reads.
        alias = {name: f"{name} (recomputed)" for name in made if name in feeds}
        # ONNX infers a size of 0 for Attention's result where that of its values is unknown.
        varying = () if any(step.operator == "Attention" for step in window) else known
        model = submodel(
            (step.node for step in window),
            inputs={
                name: self._type(name, value, name in varying) for name, value in feeds.items()
            },
            constants=constants,
            outputs=(alias.get(name, name) for name in outputs),
            opsets=network.opsets,
            functions=network.model.functions,
        )
        for node in model.graph.node if alias else ():
            node.output[:] = [alias.get(name, name) for name in node.output]
        results = run_session(self._session(model), feeds, network.has_loops)
        return dict(zip(outputs, results, strict=True))

    def _run_stand_in(self, step: NetworkStep, known: Feeds) -> dict[str, Any]:
        names = dict.fromkeys(filter(None, step.reads))
        inputs = [known[name] if name in known else self._constant(name) for name in names]
        values = stand_in(step, inputs, (self._source or self).network.declared)
        if not shows_inputs(inputs, values):
            self.opaque.append(step)
        return values

    def _type(self, name: str, value: Any, varies: bool) -> onnx.TypeProto:
        declared = self.network.inputs.get(name)
        return declared if declared and declared.WhichOneof("value") else type_of(value, not varies)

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


def _is_fed(tensor: ir.TensorProtocol) -> bool:
    """Whether a constant is fed like an input. Shape inference must see lists of integers."""
    if tensor.dtype is ir.DataType.STRING or tensor.nbytes < LARGE_BYTES:
        return False
    is_list = tensor.dtype in _READ_BY_INFERENCE and len(tensor.shape) == 1
    return not is_list or tensor.nbytes > 1 << 20


def _small_weights(window: list[NetworkStep], constants: Mapping[str, Any]) -> list[str]:
    """Those of `constants` that are float data, as opposed to scalars and other settings."""
    settings = {n for step in window if step.operator in _SIZED_BY_FLOATS for n in step.reads}
    dense = {n: t for n, t in constants.items() if not isinstance(t, onnx.SparseTensorProto)}
    floats = (name for name, t in dense.items() if t.dtype.is_floating_point() and t.size > 1)
    return [name for name in floats if name not in settings]


def stand_in(
    step: NetworkStep, inputs: Sequence[Any], types: Mapping[str, onnx.TypeProto]
) -> dict[str, Any]:
    """Noise that depends smoothly on every input, so that it differs where they do.

    An output has the type that the source declares for it, and otherwise the first input's.
    """
    rng = np.random.default_rng(zlib.crc32(repr(step.recipe).encode()))
    arrays = [value for value in inputs if isinstance(value, np.ndarray)]
    model = arrays[0] if arrays else np.zeros(2, np.float32)
    level = sum(np.arcsinh(_projection(array, rng)) for array in arrays)
    outputs = {}
    for name in filter(None, step.makes):
        declared = types.get(name, onnx.TypeProto()).tensor_type
        shape = model.shape
        if declared.HasField("shape"):
            dims = declared.shape.dim
            free = (*model.shape, *[2] * len(dims))
            shape = tuple(d.dim_value if d.dim_value > 0 else free[i] for i, d in enumerate(dims))
        dtype = declared.elem_type and onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        value = np.zeros(shape, dtype or model.dtype)
        if is_float(value):
            value[...] = 1 + np.sin(rng.uniform(0, 2 * np.pi, shape) + level) / 2
        elif value.dtype == object:
            value[...] = ""
        outputs[name] = value
    return outputs


def shows_inputs(inputs: Sequence[Any], outputs: Mapping[str, Any]) -> bool:
    """Whether made-up outputs depend on the inputs, which needs tensors in and floats out."""
    return all(map(is_float, outputs.values())) and all(isinstance(x, np.ndarray) for x in inputs)


def _projection(array: np.ndarray[Any, Any], rng: np.random.Generator) -> float:
    if array.dtype.kind in "OUS":
        return zlib.crc32(repr(array.tolist()).encode()) / 2**32
    flat = np.nan_to_num(array.real.astype(np.float32)).astype(np.float64).ravel()
    return float(flat @ rng.standard_normal(flat.size) / np.sqrt(flat.size + 1))
