"""Constant folding, and inlining of functions and of branches with a known condition."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np
import onnx_ir as ir
from pydantic import NonNegativeInt

from graphmill.engine import (
    BROADCASTING,
    CONSTANT,
    REDUCTIONS,
    UNARY,
    Builder,
    Fact,
    Options,
    Replacement,
    Value,
    evaluate,
    is_pure,
    op,
    operand,
    reads,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.fold.repeats import is_own_bias

x, like = variables("x like")
MAX_HELD_BYTES = 1 << 24
MAX_HALF_ELEMENTS = 1 << 13
_FEW_ELEMENTS = 64
_FLOAT16_OVERFLOW = 65520  # from here on, numbers round to infinity
_ARITHMETIC = UNARY | BROADCASTING | REDUCTIONS | {"MatMul", "Reshape", "Softmax", "Transpose"}


class FoldOptions(Options):
    max_growth_bytes: NonNegativeInt = 65536
    """The most that folding one node may add to the file."""
    inline: Literal["exported", "all", "none"] = "exported"
    """Which local functions to inline: `exported` (PyTorch's, in the domains `pkg.*`), `all` or
    `none`. Others stay by default, since a runtime may have its own kernel for one."""


@rule("lift-constant", op.Constant(...))
def lift_constant(b: Builder) -> Value | None:
    """Turn a Constant node into an initializer, except in a function, which can have none."""
    return None if b.in_function else b.constant(b.tensor(b.result))


@rule("fold-shape", op()(...))
def fold_shape(b: Builder) -> Value | None:
    """Compute shape arithmetic whose result does not depend on a dynamic dimension."""
    fact = b.fact(b.result)
    if fact.elements is None or fact.tensor is not None:
        return None
    numbers = np.array(static(fact.elements), b.dtype(b.result).numpy())
    return b.constant(numbers.reshape(static(b.shape(b.result))))


def _is_half_arithmetic(b: Builder, inputs: Collection[ir.TensorProtocol]) -> bool:
    shape = b.fact(b.result).shape
    return (
        b.node.op_type in _ARITHMETIC
        and (b.node.op_type != "Cast" or all(t.dtype is ir.DataType.FLOAT16 for t in inputs))
        and b.fact(b.result).dtype is ir.DataType.FLOAT16
        and shape is not None
        and all(isinstance(dim, int) for dim in shape)
        and max(math.prod(static(shape)), *(tensor.size for tensor in inputs)) <= MAX_HALF_ELEMENTS
    )


def _fits_float16(tensor: ir.TensorProtocol) -> bool:
    """Whether float16 holds these numbers but for rounding.

    On a CPU onnxruntime skips most casts to float16 and computes in float32. A mask of -3.4e38
    then stays finite and an epsilon of 1e-12 stays above 0, where a stored float16 would not.
    """
    if tensor.dtype is ir.DataType.STRING or not tensor.size:
        return True
    sizes = np.abs(tensor.numpy().astype(np.float32))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return True
    # Among many weights some always underflow, which is only rounding beside the largest.
    least = sizes.min() if tensor.size <= _FEW_ELEMENTS else sizes.max()
    limits = np.finfo(np.float16)
    is_kept = least >= limits.tiny or np.float16(least) == least
    return bool(is_kept and sizes.max() < _FLOAT16_OVERFLOW)


def _fold_in_float32(b: Builder, inputs: dict[Value, ir.TensorProtocol]) -> Value:
    """A chain of float16 arithmetic is rounded once, at its end, as CPU runtimes do it."""
    unrounded: dict[Value, ir.TensorProtocol] = b.memo.setdefault("fold-float16", {})
    for value, tensor in inputs.items():
        if tensor.dtype is ir.DataType.FLOAT16:
            inputs[value] = unrounded.get(value, ir.Tensor(tensor.numpy().astype(np.float32)))
    (precise,) = evaluate(b.site(), inputs, [Fact(ir.DataType.FLOAT, b.shape(b.result))])
    assert precise is not None
    rounded = b.computed(lambda array: array, precise, dtype=ir.DataType.FLOAT16)
    require(_fits_float16(precise))
    unrounded[rounded] = precise
    return rounded


@rule("fold-constants", op()(...))
def fold_constants(b: Builder) -> Replacement:
    """Compute a node that reads only constants. Random operators and quantized weights stay."""
    node = b.node
    # A result too large to store may still lead to a small one further on.
    held: dict[Value, ir.TensorProtocol] = b.memo.setdefault("fold-constants", {})
    inputs = {}
    for value in reads(node):
        if (tensor := held.get(value, b.fact(value).tensor)) is None:
            return None
        inputs[value] = tensor
    if node.op_type in ("Constant", "DequantizeLinear", "If") or not is_pure(node):
        return None
    facts = [b.fact(value) for value in node.outputs]
    if _is_half_arithmetic(b, inputs.values()):
        return _fold_in_float32(b, inputs)
    if node.op_type in ("Cast", "CastLike") and facts[0].dtype is ir.DataType.FLOAT16:
        require(_fits_float16(inputs[operand(node)]))
    results = evaluate(b.site(), inputs, facts)
    tensors = {old: t for old, t in zip(node.outputs, results, strict=True) if t is not None}
    held.update({old: t for old, t in tensors.items() if t.size * 8 <= MAX_HELD_BYTES})
    replaced = {old: b.constant(tensor) for old, tensor in tensors.items()}
    return replaced if b.effect(replaced).growth_bytes <= b.options.max_growth_bytes else None


@rule("cast-like", op.CastLike(x, like, ...))
def cast_like(b: Builder, x: Value, like: Value) -> Value:
    """Turn CastLike into Cast, since only its second input's type matters."""
    attributes, tensor = b.node.attributes, b.fact(x).tensor
    if tensor is not None and b.dtype(like) is ir.DataType.FLOAT16:
        require(_fits_float16(tensor))  # onnxruntime folds a Cast, though not a CastLike
    return b.Cast(x, to=b.dtype(like).value, **attributes)


@rule("constant-if", op.If(x @ CONSTANT, ...))
def constant_if(b: Builder, x: Value) -> Replacement:
    """Replace an If whose condition is known by its branch."""
    if b.tensor(x).size != 1:
        return None
    return b.inline(b.site().attr("then_branch" if b.array(x).item() else "else_branch"))


@rule("inline-function", op()(...))
def inline_function(b: Builder) -> Replacement:
    """Replace a call of a local function by its body, where the option `inline` allows it."""
    if b.in_function or (function := b.callee()) is None:
        return None
    is_exported = function.domain.startswith("pkg.")  # as PyTorch's exporter names its domains
    wanted = {"all": True, "exported": is_exported, "none": False}[b.options.inline]
    return b.inline(function) if wanted else None


@rule("remove-identity", op.Identity(x))
def remove_identity(b: Builder, x: Value) -> Value | None:
    """Remove an Identity. A copy of a shared bias is left for `fold-constants` to make."""
    is_shared = b.fact(x).tensor is not None and not b.is_private(x)
    return None if is_shared and is_own_bias(b, b.result) else x


@rule("remove-dropout", op.Dropout(x, ...))
def remove_dropout(b: Builder, x: Value) -> Replacement:
    """Remove a Dropout outside training."""
    if b.site().has(2) and b.site().elements(2) != [0]:
        return None
    mask = b.node.outputs[1] if len(b.node.outputs) > 1 else None
    if mask is None or not (mask.uses() or mask.is_graph_output()):
        return x
    if b.opset < 12:
        return None  # the mask was not defined yet, and runtimes differ
    return x, b.Expand(b.constant(True), b.Shape(x))


RULES = [
    lift_constant,
    remove_identity,
    fold_shape,
    fold_constants,
    cast_like,
    constant_if,
    inline_function,
    remove_dropout,
]
