"""Attention's heads, read by the products where they lie instead of being copied first."""

from functools import partial

import onnx_ir as ir

from graphmill.engine import (
    Builder,
    Ints,
    Value,
    op,
    op_name,
    operand,
    operands,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.forms.products import PRODUCTS, linear
from graphmill.plugins.patterns.forms.shared import shared
from graphmill.plugins.patterns.fusions.attention import SPLIT_KEYS, SWAP_HEADS
from graphmill.plugins.patterns.views import reshaped

x, split, perm = variables("x split perm")
_SWAP_FIRST = [1, 0, 2]
_MOST_STEPS = 5


def _is_split_for_product(b: Builder, value: Value) -> bool:
    """Whether `value` is only split into heads and multiplied."""
    readers = []
    for op_type in ("Reshape", "Transpose", "MatMul"):
        if not b.is_private(value) or op_name(node := value.consumers()[0]) != op_type:
            return False
        readers.append(b.site(node))
        value = node.outputs[0]
    whole, heads = readers[0].shape(), readers[1].shape()
    return readers[1].perm() in (SWAP_HEADS, SPLIT_KEYS) and whole[:2] == heads[:2]


def _transposed(b: Builder, value: Value) -> Value:
    batch, length, width = b.shape(value)
    if batch == 1:
        return reshaped(b, value, (length, batch, width))
    return b.Transpose(value, perm=_SWAP_FIRST)


def _swapped(b: Builder, value: Value, steps: int = _MOST_STEPS, is_part: bool = False) -> Value:
    """`value` with its first two axes swapped. `is_part` says that a Split reads it.

    The swap goes ahead of the product that makes `value`, so queries, keys and values share it.
    """
    require(len(b.shape(value)) == 3)
    node = value.producer()
    if node and steps and node.graph is b.node.graph and b.is_private(value):
        further = partial(_swapped, b, steps=steps - 1, is_part=is_part)
        if op_name(node) == "Split" and b.site(node).axis() == 2:
            # A part that stayed would keep the whole product, which would then run twice.
            require(all(_is_split_for_product(b, v) or not v.uses() for v in node.outputs))
            whole, *sizes = operands(node)
            parts = shared(b, node, lambda: b.copy(node, further(whole, is_part=True), *sizes))
            return b.site(parts).node.outputs[node.outputs.index(value)]
        if op_name(node) in PRODUCTS and len(b.shape(operand(node))) == 3:
            product = b.copy(linear(b, node).node, _swapped(b, operand(node), 0), *node.inputs[1:])
            if not is_part:  # otherwise the old product stays until its last part has moved
                b.site(product).node.name = node.name
            return product
        if op_name(node) in ("Add", "Mul"):
            return b.copy(node, *(v if len(b.shape(v)) < 2 else further(v) for v in operands(node)))
    return shared(b, ("swapped", value), lambda: _transposed(b, value))


@rule("sequence-first", op.Transpose(split @ op.Reshape(x, ...), perm=perm))
def sequence_first(b: Builder, x: Value, split: Value, perm: Ints) -> Value:
    """With the sequence ahead of the batch, onnxruntime's product reads each head in place."""
    require(b.dtype(x) is ir.DataType.FLOAT and _is_split_for_product(b, x))
    heads = b.Reshape(_swapped(b, x), b.constant([0, 0, *static(b.shape(split)[2:])]))
    return b.Transpose(heads, perm=[{0: 1, 1: 0}.get(axis, axis) for axis in perm])


RULES = [sequence_first]
