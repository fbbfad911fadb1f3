"""Defining a rule: its patterns, its function, and helpers for reading the graph around a match."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, overload

import onnx_ir as ir

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.model.graphs import op_name
from graphmill.engine.model.operators import refers_to_caller
from graphmill.engine.rewrite.builder import Builder
from graphmill.engine.rewrite.editor import Value
from graphmill.engine.rewrite.pattern import Bindings, Call, Pattern, Var, captures
from graphmill.engine.settings import MATH_LEVELS, Math
from graphmill.engine.shapes.site import Unknown, proved

Replacing = ir.Value | Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value]
Replacement = Replacing | None
"""What a rule returns: a value for the root's output, a list with one for each output (or for each
root), or a mapping from old values to new ones. None declines."""
Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Rule:
    """Made by `rule`."""

    name: str
    patterns: tuple[Pattern, ...]
    to: Var | Function
    when: Function | None
    math: Math
    summary: str

    @cached_property
    def _takes_any_node(self) -> bool:
        (first, *more) = self.patterns
        return (
            isinstance(first, Call)
            and first.is_open
            and not (more or first.inputs or first.attributes)
        )

    def matches(self, b: Builder, side: int) -> Iterator[tuple[list[ir.Node], Bindings]]:
        """The roots and captures of each match in which `b.node` is the root of pattern `side`."""
        if self._takes_any_node:  # tried on every node, so worth a short cut
            if not (b.in_function and refers_to_caller(b.node)):
                yield [b.node], {}
            return
        for found in self.patterns[side].match(b, b.node.outputs[0], {}):
            if len(self.patterns) == 1:
                yield [b.node], found
                continue
            other = self.patterns[1 - side]
            for node in _candidates(other, found):
                if node is not b.node and b.is_ahead(node):
                    roots = [node, b.node] if side else [b.node, node]
                    yield from ((roots, both) for both in other.match(b, node.outputs[0], found))

    def apply(self, b: Builder, found: Bindings) -> Replacement:
        if self.when and not _call(self.when, b, found):
            return None
        return found[self.to.name] if isinstance(self.to, Var) else _call(self.to, b, found)  # type: ignore[no-any-return]


def _candidates(pattern: Pattern, found: Bindings) -> Iterator[ir.Node]:
    """The nodes that could be a rule's second root.

    They are found by following readers from a captured value, for as many steps as the pattern has.
    """
    paths = [(name, depth) for name, depth in pattern.paths() if name in found and depth]
    for name, depth in paths:
        if name == paths[0][0]:
            nodes = list(found[name].consumers())
            for _ in range(depth - 1):
                nodes = list(dict.fromkeys(after for node in nodes for after in node.successors()))
            yield from nodes


@cache
def _parameters(function: Function) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _call(function: Function, b: Builder, found: Bindings) -> Any:
    return function(b, *map(found.get, _parameters(function)))


def _check_captures(name: str, patterns: Sequence[Pattern], *users: Var | Function | None) -> None:
    captured = set[str]().union(*map(captures, patterns))
    for user in filter(None, users):
        wanted = [user.name] if isinstance(user, Var) else _parameters(user)
        if missing := [parameter for parameter in wanted if parameter not in captured]:
            raise ConfigError(
                f"rule {name} uses {missing[0]!r}, which its pattern does not capture; "
                f"it captures {', '.join(sorted(captured)) or 'nothing'}"
            )


@overload
def rule(
    name: str,
    *patterns: Pattern,
    when: Function | None = None,
    math: Math = "safe",
    summary: str = "",
) -> Callable[[Function], Rule]: ...
@overload
def rule(
    name: str,
    *patterns: Pattern,
    to: Var | Function,
    when: Function | None = None,
    math: Math = "safe",
    summary: str = "",
) -> Rule: ...
def rule(
    name: str,
    *patterns: Pattern,
    to: Var | Function | None = None,
    when: Function | None = None,
    math: Math = "safe",
    summary: str = "",
) -> Rule | Callable[[Function], Rule]:
    """Define a rule, with `to=` or as a decorator.

    `to` is a capture, or like `when` a function of a Builder and of captures by their names.
    A second pattern is a second root, which shares a captured value with the first.
    `math` is the lowest `--math` level at which the rule holds. `summary` is what
    `graphmill plugins` shows; by default it is the first line of a decorated function's docstring.
    """
    if len(patterns) not in (1, 2) or not all(isinstance(one, Pattern) for one in patterns):
        raise ConfigError(f"rule {name} needs one pattern or two, such as op.Relu(x)")
    if math not in MATH_LEVELS:
        raise unknown_name("math level", math, MATH_LEVELS)
    if len(patterns) == 2 and not dict(patterns[0].paths()).keys() & dict(patterns[1].paths()):
        raise ConfigError(f"the two patterns of rule {name} share no captured value")

    def define(target: Var | Function) -> Rule:
        _check_captures(name, patterns, target, when)
        about = target.__doc__ if to is None else None  # a shared function describes no one rule
        first_line = (about or "").partition("\n")[0]
        return Rule(name, patterns, target, when, math, summary or first_line)

    return define if to is None else define(to)


def made_by(value: Value | None, *ops: str) -> ir.Node | None:
    """The node that gives `value` as its first output, if it is one of these operators."""
    node = value and value.producer()
    if value and node and not value.index() and op_name(node) in ops:
        return None if any(attr.is_ref() for attr in node.attributes.data.values()) else node
    return None


def operand(node: ir.Node, index: int = 0) -> Value:
    """One input of a node. The rule declines if it is missing."""
    return proved(optional_operand(node, index))


def optional_operand(node: ir.Node, index: int) -> Value | None:
    """One input of a node, or None if it is missing."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[Value]:
    """All the inputs of a node. The rule declines if one is missing."""
    return [operand(node, index) for index in range(len(node.inputs))]


def scalar(b: Builder, value: Value) -> float | None:
    """The number in a floating-point constant of one element. Mind that its rank can broadcast."""
    tensor = b.fact(value).tensor
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(tensor.numpy().item())


def scaling(b: Builder, value: Value) -> tuple[Value, float] | None:
    """`x` and `k`, where `value` is `x` multiplied or divided by a number, in the shape of `x`."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    for side in (0, 1) if node.op_type == "Mul" else (0,):
        x, by = operand(node, side), operand(node, 1 - side)
        if (number := scalar(b, by)) and len(b.shape(by)) <= len(b.fact(x).shape or ()):
            return x, number if node.op_type == "Mul" else 1 / number
    return None


def require(condition: object) -> None:
    """Decline unless `condition` holds."""
    if not condition:
        raise Unknown
