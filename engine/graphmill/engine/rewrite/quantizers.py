"""Keeping two pairs of QuantizeLinear and DequantizeLinear apart.

onnxruntime merges two adjacent pairs into one with another scale, which changes the values. So a
node between them matters, even if it does nothing.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.operators import names
from graphmill.engine.model.tensors import constant

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_DOUBLE_PAIR = [_Q, _DQ, _Q, _DQ]
_REMOVABLE = names("Add Cast Clip Div Dropout Expand Identity Mul Relu Slice Sub Transpose")
"""onnxruntime may remove these itself before it looks for pairs, so they keep nothing apart."""
_MAX_HOPS = 8


def joins_quantizers(old: ir.Value, new: ir.Value) -> bool:
    """Whether putting `new` for `old` would make two pairs with different scales adjacent."""
    if not (before := _upstream(new)) or _ends_alike(old, new):
        return False
    for after in _downstream(old, len(_DOUBLE_PAIR) - 1, _MAX_HOPS):
        chain = [*before, *after]
        for start in range(len(before)):
            window = chain[start : start + len(_DOUBLE_PAIR)]
            if _kinds(window) == _DOUBLE_PAIR and not _share_parameters(window):
                return True
    return False


def _kinds(nodes: list[ir.Node]) -> list[str]:
    return [node.op_type for node in nodes]


def _ends_alike(old: ir.Value, new: ir.Value) -> bool:
    """Whether both values come from the same kind of quantizer, as when repeats are merged."""
    first, second = old.producer(), new.producer()
    return bool(first and second and first.op_type == second.op_type in (_Q, _DQ))


def _upstream(value: ir.Value | None) -> list[ir.Node]:
    """Up to three quantizers that lead straight to `value`, in the order in which they run."""
    found: list[ir.Node] = []
    for _ in range(_MAX_HOPS):
        if value is None or (node := value.producer()) is None or len(found) == 3:
            break
        if node.op_type in (_Q, _DQ):
            found.insert(0, node)
        elif node.op_type not in _REMOVABLE:
            break
        computed = (v for v in node.inputs[:2] if v is not None and constant(v) is None)
        value = next(computed, None)
    return found


def _downstream(value: ir.Value, count: int, hops: int) -> Iterator[list[ir.Node]]:
    """Each run of up to `count` quantizers that reads straight from `value`."""
    for node, index in value.uses() if count and hops else ():
        if node.op_type in (_Q, _DQ) and index == 0:
            yield [node]
            yield from ([node, *run] for run in _downstream(node.outputs[0], count - 1, hops - 1))
        elif node.op_type in _REMOVABLE and _has_one_operand(node):
            yield from _downstream(node.outputs[0], count, hops - 1)


def _has_one_operand(node: ir.Node) -> bool:
    if node.op_type not in ("Add", "Div", "Mul", "Sub"):
        return True
    return any(constant(value) is not None for value in node.inputs)


def _share_parameters(nodes: list[ir.Node]) -> bool:
    """Whether all have the same scale and zero point, so that merging them changes nothing."""

    def are_equal(a: ir.Value | None, b: ir.Value | None) -> bool:
        first, second = constant(a), constant(b)
        if first is None or second is None:
            return a is b
        return first.dtype == second.dtype and np.array_equal(first.numpy(), second.numpy())

    first, *rest = (node.inputs[1:] for node in nodes)
    return all(len(other) == len(first) and all(map(are_equal, first, other)) for other in rest)
