"""Merging duplicate initializers and common subexpressions."""

import hashlib
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    COMMUTATIVE,
    Builder,
    Replacement,
    Value,
    attribute_key,
    chunks,
    is_pure,
    op,
    op_name,
    rule,
)

_GLIMPSE = 64


def _glimpse(tensor: ir.TensorProtocol) -> Any:
    """A tensor's first and last elements, which tell most tensors apart without reading them."""
    flat = tensor.numpy().reshape(-1)
    if tensor.dtype is ir.DataType.STRING:
        return tuple(flat)
    return np.concatenate([flat[:_GLIMPSE], flat[-_GLIMPSE:]]).tobytes()


def _digest(tensor: ir.TensorProtocol) -> bytes:
    digest = hashlib.sha256()
    if tensor.size > 2 * _GLIMPSE and tensor.dtype is not ir.DataType.STRING:
        for chunk in chunks(tensor):
            digest.update(chunk)
    return digest.digest()


def first_like(b: Builder, value: Value, tensor: ir.TensorProtocol, scope: object) -> Value:
    """The first initializer met in `scope` with the same contents. Compares the ends first."""
    firsts: dict[Any, Value] = b.memo.setdefault("merge-weights", {})
    digested: dict[Any, dict[bytes, Value]] = b.memo.setdefault("merge-weights-digests", {})
    key: Any = (scope, tensor.dtype, b.shape(value), _glimpse(tensor))
    if (first := firsts.setdefault(key, value)) is value:
        return value
    if key not in digested:
        digested[key] = {_digest(b.tensor(first)): first}
    return digested[key].setdefault(_digest(tensor), value)


def is_own_bias(b: Builder, value: Value) -> bool:
    """Whether `value` is a layer's bias, which a result for any tool shares with no other node.

    A static quantizer stores each bias once, at the scale of the first layer that reads it.
    """
    return b.target.name == "standard" and any(
        index == 2 and op_name(node) in ("Conv", "ConvTranspose", "Gemm")
        for node, index in value.uses()
    )


@rule("merge-weights", op()(...))
def merge_weights(b: Builder) -> Replacement:
    """Keep one of several initializers with the same type, shape and bytes.

    For the target `standard` biases stay separate, because other tools need them so.
    """
    seen: set[Value] = b.memo.setdefault("merge-weights-seen", set())
    replaced = {}
    for value in b.node.inputs:
        if value is None or not value.is_initializer() or value in seen:
            continue
        seen.add(value)
        tensor = b.fact(value).tensor
        if (
            tensor is not None
            and not isinstance(tensor, ir.LazyTensor)
            and not is_own_bias(b, value)
        ):
            replaced[value] = first_like(b, value, tensor, value.graph)
    return {old: new for old, new in replaced.items() if new is not old} or None


def _earlier(b: Builder, table: str, key: Any) -> ir.Node | None:
    """Return an earlier node with this key that is in scope, or else record the root under it."""
    met: dict[Any, ir.Node] = b.memo.setdefault(table, {})
    if (first := met.get(key)) is not None and b.is_available(first.outputs[0]):
        return first
    met[key] = b.node
    return None


@rule("merge-repeats", op()(...))
def merge_repeats(b: Builder) -> Replacement:
    """Keep one of several nodes with the same operator, inputs and attributes.

    That includes the `com.microsoft` operators that have no state and draw no random numbers.
    """
    node = b.node
    if not is_pure(node, b.operators):
        return None
    key = (
        op_name(node),
        frozenset(node.inputs) if node.op_type in COMMUTATIVE else node.inputs,
        attribute_key(node, b.site().signature),
        tuple(bool(value.name) for value in node.outputs),
    )
    first = _earlier(b, "merge-repeats", key)
    return first.outputs if first else None


@rule("merge-shapes", op()(...))
def merge_shapes(b: Builder) -> Value | None:
    """Reuse an earlier shape computation that is proved to give the same sizes."""
    fact = b.fact(b.result)
    if fact.elements is None or fact.tensor is not None:
        return None
    first = _earlier(b, "merge-shapes", fact)
    return first.outputs[0] if first else None


RULES = [merge_weights, merge_repeats, merge_shapes]
