"""Finding the tensor behind a constant value, and deriving new constants lazily."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

LAZY_BYTES = 1 << 16
"""A derived tensor above this size is computed whenever it is read, and never kept."""
_MAX_LAZY_STEPS = 8  # beyond this, recomputing costs more than keeping
LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor that `value` always holds. An initializer that callers can override has none."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    if node.op_type != "Constant" or node.domain or len(node.attributes.data) != 1:
        return None
    ((name, attr),) = node.attributes.data.items()
    if attr.is_ref():
        return None
    if name in LITERALS:
        return ir.Tensor(np.array(attr.value, LITERALS[name]))
    return attr.value if name == "value" and attr.type is ir.AttributeType.TENSOR else None


def stored_bytes(tensor: ir.TensorProtocol) -> int:
    """About how much of the file a tensor takes, found without reading numeric data."""
    if tensor.dtype is ir.DataType.STRING:
        return sum(len(text) + 2 for text in tensor.numpy().flat)
    return tensor.nbytes


class _Derived(ir.LazyTensor):
    steps = 0


def derived(
    compute: Callable[..., Any],
    sources: Sequence[ir.TensorProtocol],
    dtype: ir.DataType,
    shape: tuple[int, ...],
) -> ir.TensorProtocol:
    """Return `compute(*arrays)` as a tensor. A large one is computed only when it is read."""

    def tensor(order: Literal["C", "K"] = "K") -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            result = compute(*(source.numpy() for source in sources))
            return ir.Tensor(np.asarray(result, dtype.numpy(), order=order).reshape(shape))

    lazy = _Derived(tensor, dtype, ir.Shape(shape))
    lazy.steps = 1 + sum(source.steps for source in sources if isinstance(source, _Derived))
    return lazy if lazy.nbytes > LAZY_BYTES and lazy.steps <= _MAX_LAZY_STEPS else tensor("C")
