"""Whether anything downstream of a value can tell -0 from +0."""

from functools import partial

import onnx_ir as ir

from graphmill.engine import REDUCTIONS, Builder, Value, op_name

_BLIND = {
    "Abs", "ArgMax", "ArgMin", "Cos", "Cosh", "Equal", "Exp", "Greater", "GreaterOrEqual",
    "IsInf", "IsNaN", "Less", "LessOrEqual", "Log", "LogSoftmax", "NonZero", "Shape", "Sigmoid",
    "Size", "Softmax", "Softplus",
}  # fmt: skip
"""Operators whose results are the same for +0 and -0."""
_CARRYING = REDUCTIONS | {
    "Add", "Atan", "Attention", "AveragePool", "BatchNormalization", "Ceil", "Clip", "Concat",
    "Conv", "ConvTranspose", "CumSum", "DepthToSpace", "Dropout", "DynamicQuantizeLinear",
    "Einsum", "Elu", "Erf", "Expand", "Flatten", "Floor", "Gather", "GatherElements",
    "GatherND", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization",
    "GRU", "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization",
    "LayerNormalization", "LeakyRelu", "LSTM", "MatMul", "Max", "MaxPool", "Mean", "Min", "Mul",
    "Neg", "Pad", "PRelu", "Relu", "Reshape", "Resize", "RMSNormalization", "RotaryEmbedding",
    "Round", "ScatterElements", "ScatterND", "Sin", "Slice", "SpaceToDepth", "Split", "Sqrt",
    "Squeeze", "Sub", "Sum", "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip
"""Operators whose results for +0 and -0 differ at most in the sign of a zero."""


def _carried_to(b: Builder, node: ir.Node, index: int) -> tuple[Value, ...] | None:
    """The values that inherit a zero's sign through this use; None if it changes more."""
    name = op_name(node)
    if name in _BLIND:
        return ()
    if name in ("Cast", "CastLike"):
        to = b.fact(node.outputs[0]).dtype or node.attributes.get_int("to")
        carries = to not in (None, ir.DataType.STRING)
    elif name == "Pow" and index == 0 and (exponent := node.inputs[1]):
        tensor = b.fact(exponent).tensor
        carries = tensor is not None and tensor.size == 1 and tensor.numpy().item() >= 0
    else:
        carries = name in _CARRYING or (name == "Div" and index == 0)
    return tuple(node.outputs) if carries else None


def zero_sign_is_free(b: Builder, start: Value) -> bool:
    """Whether the sign of a zero in `start` cannot matter. In the model's outputs, -0 == +0."""
    memo: dict[Value, bool] = b.memo.setdefault("zero-sign", {})
    return not b.reaches(start, partial(_carried_to, b), memo)
