"""When a rewrite may not change rounding.

Rounding is usually free. But counts times whole-number weights are exact, and `Floor(sum / 10)`
relies on it: with the tenth in the weights, 30 gives 2. So a rule that rounds differently declines
where the source's arithmetic may be exact and a step function reads the result.
"""

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, Builder, Value, op_name

_STEPS = {
    "Ceil", "Floor", "Hardmax", "Mod", "Range", "Round", "Shrink", "Sign", "ThresholdedRelu",
    "TopK", "Unique",
}  # fmt: skip
"""Step functions with float results. Any operator that turns floats into other types is one too."""
_BLIND = {"IsInf", "IsNaN", "Shape", "Size"}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_GRID = 256
_SAMPLE = 256


def is_round(numbers: Array) -> Array:
    """Which numbers are multiples of 1/256, so that sums of their products are usually exact."""
    with np.errstate(all="ignore"):
        return np.asarray(numbers.astype(np.promote_types(numbers.dtype, "f4")) * _GRID % 1 == 0)


def has_round_channel(weights: Array, others: tuple[int, ...]) -> bool:
    """Whether some channel's weights are all round and not all 0. `others` are its axes."""
    return bool((is_round(weights).all(others) & weights.any(others)).any())


def _has_trained_weights(b: Builder, node: ir.Node) -> bool:
    """Whether `node` is a product that rounds anyway, so that nothing after it is exact."""
    weight = node.inputs[1] if op_name(node) in _PRODUCTS else None
    tensor = b.fact(weight).tensor if weight else None
    if tensor is None or tensor.dtype not in _FLOATS or not tensor.size:
        return False
    return bool(is_round(tensor.numpy().flat[:_SAMPLE]).mean() < 0.25)


def _carried_to(b: Builder, node: ir.Node) -> tuple[Value, ...] | None:
    """The values that inherit a rounding error through `node`; None if it may be a step."""
    name = op_name(node)
    if name in _BLIND or _has_trained_weights(b, node):
        return ()
    dtypes = [b.fact(value).dtype for value in node.outputs if value.name]
    are_floats = all(dtype is not None and dtype.is_floating_point() for dtype in dtypes)
    is_opaque = node.domain == "ai.onnx.ml" or name in ("Loop", "Scan")
    return tuple(node.outputs) if are_floats and name not in _STEPS and not is_opaque else None


def reaches_step(b: Builder, start: Value) -> bool:
    """Whether a step function may read what is computed from `start`."""
    memo: dict[Value, bool] = b.memo.setdefault("reaches-step", {})
    return b.reaches(start, lambda node, _: _carried_to(b, node), memo)
