"""Tables of the kernels that may overwrite an input. This depends on the runtime, not on ONNX."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphmill.engine import RESHAPES, op_name, subgraphs
from graphmill.plugins.inplace.options import Inplace

Kernels = Mapping[str, tuple[int, ...]]
"""By operator, the inputs that its first output may overwrite."""


def _names(operators: str) -> frozenset[str]:
    return frozenset(operators.split())


def _at(positions: tuple[int, ...], operators: str) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(operators.split(), positions)


VIEWS = RESHAPES | {"Dropout", "Identity"}
"""Operators whose first output shares the bytes of their first input."""
SHAPE_READERS = _names("Shape Size")
"""Operators that read their input's shape, but not its bytes."""

_ELEMENTWISE = {
    **_at(
        (0,),
        """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Clip Cos Cosh Elu Erf Exp Floor
        HardSigmoid LeakyRelu Log Neg Not PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""",
    ),
    **_at((0, 1), "Add And BitwiseAnd BitwiseOr BitwiseXor Div Mul Or Pow Sub Xor"),
}
TARGETS: dict[str, Kernels] = {
    "elementwise": _ELEMENTWISE,
    # Gelu, Hardmax, LogSoftmax and CumSum read what they have already written.
    "onnxruntime": {
        **_ELEMENTWISE,
        **_at(
            (0,),
            """BatchNormalization HardSwish InstanceNormalization LayerNormalization
            Max Min RMSNormalization Softmax""",
        ),
        **_at((0, 1), "Sum"),
        **_at((1, 2), "Where"),
    },
}

SINGLE_USE_OPERATORS = _names(
    "Abs Add Ceil Clip Elu Exp LeakyRelu Log Loop Mul Relu Reshape Round Sigmoid Sub Tanh Unsqueeze"
)
"""Samsung ONE's list, where Relu6 is Clip and While is Loop."""


def kernels_of(options: Inplace) -> Kernels:
    """Return the target's table, with the user's additions and removals."""
    table = {**dict.fromkeys(options.allow, (0,)), **TARGETS[options.target]}
    return {name: inputs for name, inputs in table.items() if name not in options.deny}


class Carried(NamedTuple):
    """Where one loop-carried value stands. `input` is its position in the node and in the body."""

    input: int
    body_output: int
    output: int


def carried(node: ir.Node) -> list[Carried]:
    name, count = op_name(node), len(node.inputs)
    if name == "Loop":
        return [Carried(index + 2, index + 1, index) for index in range(count - 2)]
    if name == "Scan" and count == len(subgraphs(node)[0].inputs):  # not the batched Scan-8
        count -= node.attributes["num_scan_inputs"].as_int()
        return [Carried(index, index, index) for index in range(count)]
    return []


def loop_counters(node: ir.Node) -> list[ir.Value]:
    """Return a Loop's iteration number and conditions, which always have one element."""
    bodies = subgraphs(node) if op_name(node) == "Loop" else []
    return [value for body in bodies for value in (*body.inputs[:2], *body.outputs[:1])]
