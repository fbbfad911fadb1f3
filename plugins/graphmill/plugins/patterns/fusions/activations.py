"""Gelu, HardSwish and HardSigmoid."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from graphmill.engine import Builder, Unknown, Value, made_by, op, operand, require, rule, scaling
from graphmill.plugins.patterns.fusions.algebra import (
    FUSED_TYPES,
    as_product,
    core,
    is_close,
    polynomial,
)
from graphmill.plugins.patterns.steps import reaches_step

_TANH = math.sqrt(2 / math.pi)
Gate = Callable[[Builder, Value, Value], tuple[float, Callable[[], Value]]]
"""Takes a factor and `x`. Returns the factor's ratio to the gate, and a maker of the fusion."""


def _gated(b: Builder, gate: Gate) -> Value | None:
    """Fuses a product that has the factors `x` and `gate(x)`."""
    require(b.dtype(b.result) in FUSED_TYPES)
    product = as_product(b, b.result)
    plain = [value for value, power in product.factors if power == 1]
    for factor, x in ((f, x) for f in plain for x in plain if f is not x):
        with suppress(Unknown):
            multiple, make = gate(b, factor, x)
            if is_close(b, product.coefficient * multiple, 1.0):
                product.take(factor)
                product.take(x)
                product.coefficient = 1
                return product.times(b, make())
    return None


def _gelu_gate(
    make: Callable[[Value, bool], Value], b: Builder, factor: Value, x: Value
) -> tuple[float, Callable[[], Value]]:
    curve = core(b, factor, "Erf", "Tanh")
    node, outer = b.site(curve).node, polynomial(b, factor, curve)
    is_exact = node.op_type == "Erf"
    wanted = [0, math.sqrt(0.5)] if is_exact else [0, _TANH, 0, _TANH * 0.044715]
    require(
        is_close(b, polynomial(b, operand(node), x), wanted) and is_close(b, outer, [outer[0]] * 2)
    )
    return 2 * outer[0], lambda: make(x, is_exact)


def fused_gelu(b: Builder, make: Callable[[Value, bool], Value]) -> Value | None:
    """The root, with `make(x, is_exact)` for the GELU among its factors."""
    return _gated(b, partial(_gelu_gate, make))


def _ramp(b: Builder, value: Value) -> tuple[Value, float, float, float]:
    """`x`, slope, offset and height, where `value` is `height * clip(slope * x + offset, 0, 1)`."""
    site = b.site(core(b, value, "Clip", "HardSigmoid"))
    require(site.node.outputs[0] is value)
    x = operand(site.node)
    if site.node.op_type == "HardSigmoid":
        return x, site.attr("alpha"), site.attr("beta"), 1
    bounds = [
        site.attr(n) if b.opset < 11 else site.array(i).item() for i, n in ((1, "min"), (2, "max"))
    ]
    require(bounds[0] == 0 < bounds[1] < 1e4)
    return x, 1 / bounds[1], 0, bounds[1]


def _hard_swish_gate(b: Builder, factor: Value, x: Value) -> tuple[float, Callable[[], Value]]:
    argument, slope, offset, height = _ramp(b, factor)
    line = polynomial(b, argument, x) * slope
    line[0] += offset
    require(is_close(b, line, [0.5, 1 / 6]))
    if b.has("HardSwish"):
        return height, lambda: b.HardSwish(x)
    require(made_by(factor, "Clip"))  # with a HardSigmoid it is as short as it can be
    return height, lambda: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6))


@rule("fuse-gelu", op("Mul", "Div")(...), when=lambda b: b.has("Gelu"))
def fuse_gelu(b: Builder) -> Value | None:
    """Fuse Gelu (from opset 20), in its Erf or its Tanh form, however the terms are grouped."""
    return fused_gelu(b, lambda x, is_exact: b.Gelu(x, approximate=None if is_exact else "tanh"))


@rule("fuse-hard-swish", op("Mul", "Div")(...))
def fuse_hard_swish(b: Builder) -> Value | None:
    """Fuse `x * clip(x/6 + 1/2, 0, 1)` into HardSwish, or before opset 14 into HardSigmoid and
    Mul."""
    fused = _gated(b, _hard_swish_gate)
    return None if fused is None or reaches_step(b, b.result) else fused


@rule("fuse-hard-sigmoid", op("Mul", "Div")(op.Clip(op.Add(...), ...), ...))
def fuse_hard_sigmoid(b: Builder) -> Value | None:
    """Fuse `clip(x + c, 0, h) / h` into HardSigmoid."""
    if (found := scaling(b, b.result)) is None or b.dtype(b.result) not in FUSED_TYPES:
        return None
    argument, slope, _, height = _ramp(b, found[0])
    require(is_close(b, found[1] * height, 1.0) and b.is_private(found[0]))
    require(not reaches_step(b, b.result))  # the fused form multiplies by a rounded 1 / h
    for x in (operand(b.site(argument).node, side) for side in (0, 1)):
        with suppress(Unknown):
            line = polynomial(b, argument, x, depth=1) * slope
            require(len(line) == 2 and b.fact(x).shape == b.fact(b.result).shape)
            return b.HardSigmoid(x, alpha=float(line[1]), beta=float(line[0]))
    return None


RULES = [fuse_gelu, fuse_hard_swish, fuse_hard_sigmoid]
