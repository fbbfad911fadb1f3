"""Computing one node on constants: in numpy where that is exact, otherwise in onnxruntime."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.model.graphs import subgraphs, walk
from graphmill.engine.model.operators import PLAIN_TYPES, refers_to_caller
from graphmill.engine.model.tensors import derived, tensor_bytes
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.runtime.submodel import submodel
from graphmill.engine.shapes.elements import MOVES, check_indices
from graphmill.engine.shapes.site import Array, Fact, Site, Unknown, static

MAX_RUNTIME_BYTES = 1 << 28
"""The most that one node may read or write in onnxruntime, which holds it all in memory."""
MAX_TRIPS = 1000
_SIZED_BY_VALUES = ("ConstantOfShape", "Expand", "Pad", "Range", "Resize", "Tile")
_T = ir.DataType
_FLOATS = {_T.FLOAT16, _T.FLOAT, _T.DOUBLE}
_FOR_FLOATS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Div": np.divide,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
}
_FOR_ANY_TYPE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Sum": lambda *terms: reduce(np.add, terms),
}


def evaluate(
    site: Site, constants: Mapping[ir.Value, ir.TensorProtocol], outputs: list[Fact]
) -> list[ir.TensorProtocol | None]:
    """The node's outputs, given all that it reads. Raises Unknown if it cannot be computed."""
    node, first = site.node, outputs[0]
    sources = [constants[value] for value in node.inputs if value is not None]
    plain = all(tensor.dtype in PLAIN_TYPES for tensor in sources) and not node.domain
    if plain and first.dtype in PLAIN_TYPES and _is_static(first) and len(outputs) == 1:
        shape = tuple(static(first.shape or ()))
        if math.prod(shape) > 1 << 33:
            raise Unknown
        if compute := _in_numpy(site, sources, first.dtype, list(shape)):
            try:
                return [derived(compute, sources, first.dtype, shape)]
            except (ValueError, IndexError):  # the node is invalid: for the runtime to report
                raise Unknown from None
    _check_bounded(site, constants, outputs)
    return _in_onnxruntime(site, constants)


def _in_numpy(
    site: Site, sources: list[ir.TensorProtocol], dtype: ir.DataType, shape: list[int]
) -> Callable[..., Array] | None:
    op = site.node.op_type
    if op == "Gather":  # a bad index must show now, not when a lazy result is saved
        check_indices(sources[1].numpy(), sources[0].shape.numpy()[site.axis()])
    if op in MOVES:
        return lambda *arrays: MOVES[op](site, arrays.__getitem__, shape)
    if op == "ConstantOfShape":
        fill = site.attr("value")
        return lambda _: np.broadcast_to(0 if fill is None else fill.numpy().reshape(()), shape)
    # Casting a float to an integer is undefined out of range, so that is left to the runtime.
    if op in ("Cast", "CastLike") and (dtype in _FLOATS or sources[0].dtype not in _FLOATS):
        return lambda array, *_: array.astype(dtype.numpy())
    return _FOR_ANY_TYPE.get(op) or (_FOR_FLOATS.get(op) if dtype in _FLOATS else None)


def _check_bounded(
    site: Site, constants: Mapping[ir.Value, ir.TensorProtocol], outputs: list[Fact]
) -> None:
    """Decline what could exhaust memory, never end, or kill the process."""
    node = site.node
    read = sum(_held_bytes(tensor.dtype, tensor.size) for tensor in constants.values())
    written = sum(
        _held_bytes(fact.dtype, math.prod(dim if isinstance(dim, int) else 1 for dim in fact.shape))
        for fact in outputs
        if fact.shape is not None
    )
    if max(read, written) > MAX_RUNTIME_BYTES:
        raise Unknown
    if node.op_type in _SIZED_BY_VALUES and not _is_static(outputs[0]):
        values = [constants[value].numpy() for value in node.inputs if value]
        if node.op_type == "Range":
            start, limit, step = (float(array.ravel()[0]) for array in values)
            most = abs((limit - start) / step) if step else math.inf
        else:  # no setting multiplies the size by more than its own value, or one more
            settings = [
                float(n) for array in values[1:] if array.dtype.kind in "if" for n in array.flat
            ]
            most = values[0].size * math.prod(abs(n) + 1 for n in settings)
        if node.op_type == "ConstantOfShape" or not most < MAX_RUNTIME_BYTES / 8:
            raise Unknown
    if node.op_type in ("Div", "Mod") and node.inputs[0] and node.inputs[1]:
        dividend, divisor = (constants[value].numpy() for value in node.inputs if value)
        if divisor.dtype.kind in "iu":  # the processor traps on these
            least = np.iinfo(divisor.dtype).min
            if not divisor.all() or (least and (dividend == least).any() and (divisor == -1).any()):
                raise Unknown
    inner = [n for graph in subgraphs(node) for n in walk(graph)]
    if any(
        n.op_type in (*_SIZED_BY_VALUES, "Div", "Loop", "Mod") or refers_to_caller(n) for n in inner
    ):
        raise Unknown
    trips = node.inputs[0] if node.inputs else None
    if node.op_type == "Loop" and (not trips or (constants[trips].numpy() > MAX_TRIPS).any()):
        raise Unknown


def _is_static(fact: Fact) -> bool:
    return fact.shape is not None and all(isinstance(dim, int) for dim in fact.shape)


def _held_bytes(dtype: ir.DataType | None, count: int) -> int:
    """Strings and unknown types count as a pointer for each element."""
    return tensor_bytes(dtype, count) or 8 * count


def _in_onnxruntime(
    site: Site, constants: Mapping[ir.Value, ir.TensorProtocol]
) -> list[ir.TensorProtocol | None]:
    node = site.node
    wanted = [value.name for value in node.outputs if value.name]
    named = {value.name or "": tensor for value, tensor in constants.items()}
    opsets = {node.domain: site.opset or 1}
    model = submodel([node], inputs={}, constants=named, outputs=wanted, opsets=opsets)
    try:
        session = open_session(model.SerializeToString())
        types = [output.type for output in session.get_outputs()]
        arrays = session.run(wanted, {})
    except Exception:  # onnxruntime's errors share no base class; what it cannot run stays
        raise Unknown from None
    results = dict(zip(wanted, map(_tensor, arrays, types), strict=True))
    return [results.get(value.name or "") for value in node.outputs]


def _tensor(array: Any, type_name: str) -> ir.TensorProtocol:
    if not isinstance(array, np.ndarray) or not type_name.startswith("tensor("):
        raise Unknown
    dtype = ir.DataType[type_name.removeprefix("tensor(").removesuffix(")").upper()]
    if dtype is _T.STRING:
        return ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(array))
    if dtype not in PLAIN_TYPES and not (dtype.bitwidth == 8 * array.itemsize):
        raise Unknown
    return ir.Tensor(array.view(dtype.numpy()), dtype)
