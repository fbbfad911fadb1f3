"""Weights that are stored twice in ways that `merge-weights` cannot see."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    CONSTANT,
    Builder,
    Replacement,
    Value,
    op,
    op_name,
    require,
    rule,
    subgraphs,
    variables,
)
from graphmill.plugins.fold.repeats import first_like

table, weight, x = variables("table weight x")
_STRIP_ROWS = 64
_NODE_BYTES = 1024
_READ_ANYWHERE = {
    "DequantizeLinear",
    "Gather",
    "Gemm",
    "MatMul",
    "MatMulInteger",
    "Transpose",
    "com.microsoft.MatMulNBits",
}
"""Operators that run as fast on a weight of an enclosing graph. onnxruntime's Conv does not."""


def _is_transpose_of(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    """Compare bit for bit, a strip at a time, so that unequal matrices stay almost unread."""
    bits = f"u{int(first.dtype.itemsize)}"
    rows, columns = first.numpy().view(bits), second.numpy().view(bits).T
    strips = (slice(at, at + _STRIP_ROWS) for at in range(0, len(rows), _STRIP_ROWS))
    return all(np.array_equal(rows[strip], columns[strip]) for strip in strips)


def _only_read_by(value: Value, operator: str, index: int) -> bool:
    uses = value.uses()
    is_expected = all(op_name(node) == operator and at == index for node, at in uses)
    return is_expected and not value.is_graph_output()


def _matrices(b: Builder, graph: ir.Graph, operator: str, index: int) -> dict[Any, list[Value]]:
    """The graph's constant matrices that some such operator reads, by type and shape."""
    known = b.memo.setdefault("share-transposed", {})
    if (graph, operator) not in known:
        known[graph, operator] = found = defaultdict(list)
        for value in graph.initializers.values():
            tensor = b.fact(value).tensor
            if tensor is not None and len(tensor.shape) == 2:  # noqa: SIM102
                if any(op_name(node) == operator and at == index for node, at in value.uses()):
                    found[tensor.dtype, *tensor.shape.numpy()].append(value)
    return known[graph, operator]  # type: ignore[no-any-return]


def _from_twin(b: Builder, value: Value, operator: str, index: int) -> Value | None:
    """`value` as the Transpose of another initializer, which `operator` reads at `index`."""
    tensor = b.tensor(value)
    require(tensor.dtype.is_floating_point() and tensor.dtype.bitwidth >= 16)
    # `fold-constants` would store a smaller one twice again.
    require(len(tensor.shape) == 2 and tensor.nbytes > b.options.max_growth_bytes + _NODE_BYTES)
    if value.graph is None or not value.is_initializer():
        return None
    key = (tensor.dtype, *tensor.shape.numpy()[::-1])
    for twin in _matrices(b, value.graph, operator, index)[key]:
        if twin is not value and twin.uses() and _is_transpose_of(tensor, b.tensor(twin)):
            return b.Transpose(twin, perm=[1, 0])
    return None


@rule("share-transposed", op.Gather(table @ CONSTANT, x, ...))
def share_table(b: Builder, table: Value, x: Value) -> Value | None:
    """Store a tied embedding once where the file also has its transpose.

    Runtimes compute the Transpose as they load the model. The MatMul's copy is kept, because other
    tools quantize only such products, and the table only after their own constant folding, such as
    onnxruntime's `quant_pre_process`. For the target `onnxruntime` the table is kept instead.
    """
    require(b.target.name == "standard" and _only_read_by(table, "Gather", 0))
    shared = _from_twin(b, table, "MatMul", 1)
    return shared and b.copy(b.node, shared, x)


@rule("share-transposed", op.MatMul(x, weight @ CONSTANT))
def share_output_layer(b: Builder, x: Value, weight: Value) -> Value | None:
    """For onnxruntime the table is kept instead, so that its rows can be quantized."""
    require(b.target.name != "standard" and _only_read_by(weight, "MatMul", 1))
    shared = _from_twin(b, weight, "Gather", 0)
    return shared and b.MatMul(x, shared)


@rule("share-branch-weights", op("If", *_READ_ANYWHERE)(...))
def share_branch_weights(b: Builder) -> Replacement:
    """Store equal weights in the branches of an If once, as in a merged decoder.

    Only those of products and lookups move out, since onnxruntime runs a Conv slower on an outer
    weight.
    """
    # An If is visited before its branches. Other operators may not let theirs read outer values.
    branches: set[ir.Graph] = b.memo.setdefault("share-branch-weights", set())
    if b.node.op_type == "If" and not b.in_function:
        branches.update(subgraphs(b.node))
        return None
    require(branches)
    for value in b.node.inputs:
        if value is None or not value.is_initializer() or value.is_graph_output():
            continue
        tensor = b.fact(value).tensor
        if tensor is None or tensor.nbytes < _NODE_BYTES or isinstance(tensor, ir.LazyTensor):
            continue
        if not all(op_name(node) in _READ_ANYWHERE for node in value.consumers()):
            continue
        first = first_like(b, value, tensor, scope="model")
        if first.graph is value.graph or value.graph not in branches or not first.uses():
            continue
        if b.is_available(first):
            return {value: first}
        if first.graph in branches:
            return dict.fromkeys((first, value), b.constant(tensor))  # placed in the main graph
    return None


RULES = [share_table, share_output_layer, share_branch_weights]
