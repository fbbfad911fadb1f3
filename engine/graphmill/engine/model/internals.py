"""The private parts of onnx-ir that Graphmill uses. No other module may touch any.

Each function replaces a public one that copies or scans a whole list, which would make rewriting
quadratic. `test_internals.py` fails when a new onnx-ir changes these parts.
"""

from typing import Any

import onnx_ir as ir
from onnx_ir._core import TensorBase

__all__ = ["TensorBase"]

_WIDE_INPUTS = 64


def use_count(value: ir.Value) -> int:
    """`len(value.uses())`, without copying the uses."""
    return len(value._uses)


def has_metadata(value: ir.Value) -> bool:
    """Whether `value` has `meta` or `metadata_props`. Reading those would create them."""
    return bool(value._metadata or value._metadata_props)


def remove_node(node: ir.Node) -> None:
    """`node.graph.remove(node)`, without making a set of the graph's outputs."""
    assert node.graph is not None
    node.graph._nodes.remove(node)
    node.graph = None


def detach_inputs(node: ir.Node) -> None:
    """`node.resize_inputs(0)`, without copying the inputs once for each of them."""
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = ()


def replace_input(node: ir.Node, index: int, value: ir.Value) -> None:
    """`node.replace_input_with`. A node with many inputs keeps them in a list until `settle`."""
    inputs: Any = node._inputs
    if len(inputs) <= _WIDE_INPUTS or node.device_configurations:
        node.replace_input_with(index, value)
        return
    if not isinstance(inputs, list):
        inputs = node._inputs = list(inputs)  # type: ignore[assignment]
    inputs[index]._remove_usage(node, index)
    inputs[index] = value
    value._add_usage(node, index)


def settle(node: ir.Node) -> None:
    """Make the node's inputs a tuple again, as onnx-ir expects."""
    node._inputs = tuple(node._inputs)
