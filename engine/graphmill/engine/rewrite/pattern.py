"""Patterns, and matching them against a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx_ir as ir

from graphmill.engine.model.graphs import op_name
from graphmill.engine.model.operators import check_spelling, is_commutative, refers_to_caller
from graphmill.engine.shapes.site import Site, Unknown

if TYPE_CHECKING:
    from graphmill.engine.rewrite.builder import Builder

Bindings = dict[str, Any]


class Pattern:
    """Describes a value. `a | b` matches either; `name @ a` also captures what `a` matched."""

    def match(self, b: Builder, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        """Each way to extend `found` so that this pattern describes `value`."""
        raise NotImplementedError

    def roots(self) -> frozenset[str]:
        """The operators that can produce a match; empty for any."""
        return frozenset()

    def paths(self) -> Iterator[tuple[str, int]]:
        """Each captured value's name, with how many nodes lie between it and the root."""
        return iter(())

    def __or__(self, other: Pattern) -> Pattern:
        return Either((self, other))


def _bind(found: Bindings, name: str, captured: Any) -> Bindings | None:
    if name not in found:
        return {**found, name: captured}
    return found if found[name] is captured or found[name] == captured else None


@dataclass(frozen=True)
class Var(Pattern):
    """Captures a value or an attribute as the argument `name`. Two uses must match the same one."""

    name: str
    inner: Pattern | None = None

    def match(self, b: Builder, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        if (bound := _bind(found, self.name, value)) is not None:
            yield from self.inner.match(b, value, bound) if self.inner else (bound,)

    def roots(self) -> frozenset[str]:
        return self.inner.roots() if self.inner else frozenset()

    def paths(self) -> Iterator[tuple[str, int]]:
        yield self.name, 0
        yield from self.inner.paths() if self.inner else ()

    def __matmul__(self, inner: Pattern) -> Var:
        return Var(self.name, inner)


@dataclass(frozen=True)
class Where(Pattern):
    """Matches any value that passes a test: `Where(lambda b, value: ...)`."""

    test: Callable[[Builder, ir.Value], object]
    wanted: str = ""
    """What passes the test, in words, for `graphmill explain`."""

    def match(self, b: Builder, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        try:
            passes = self.test(b, value)
        except Unknown:
            return
        if passes:
            yield found


@dataclass(frozen=True)
class Either(Pattern):
    options: tuple[Pattern, ...]

    def match(self, b: Builder, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        for option in self.options:
            yield from option.match(b, value, found)

    def roots(self) -> frozenset[str]:
        each = [option.roots() for option in self.options]
        return frozenset().union(*each) if all(each) else frozenset()

    def paths(self) -> Iterator[tuple[str, int]]:
        return (path for option in self.options for path in option.paths())


@dataclass(frozen=True)
class Call(Pattern):
    """The first output of a node. Unless `is_open`, what it does not mention is at its default."""

    ops: frozenset[str]
    inputs: tuple[Pattern, ...]
    is_open: bool
    attributes: dict[str, Any] = field(default_factory=dict)

    def match(self, b: Builder, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        node = value.producer()
        if node is None or value.index() or (self.ops and op_name(node) not in self.ops):
            return
        if len(node.inputs) < len(self.inputs) or (b.in_function and refers_to_caller(node)):
            return
        if self.attributes or not self.is_open:
            try:
                found = self.match_attributes(b.site(node), found)
            except Unknown:
                return
        yield from _match_all(b, self.inputs, node.inputs, found)
        if self.inputs and is_commutative(node, b.operators):
            yield from _match_all(b, self.inputs, node.inputs[::-1], found)

    def match_attributes(self, site: Site, found: Bindings) -> Bindings:
        """Extend `found` by the captured attributes, or raise Unknown with what differs."""
        if not self.is_open:
            defaults = site.signature.defaults if site.signature else {}
            stated = (name for name in site.node.attributes if name not in self.attributes)
            mentioned = {site.position(name) for name in self.attributes}
            rest = (i for i in range(len(self.inputs), len(site.facts)) if i not in mentioned)
            if unmentioned := [name for name in stated if site.attr(name) != defaults.get(name)]:
                raise Unknown(f"sets {unmentioned[0]}, which the pattern does not mention")
            if any(map(site.has, rest)):
                raise Unknown("has an input that the pattern does not mention")
        for name, wanted in self.attributes.items():
            actual = _setting(site, name)
            if isinstance(wanted, Var) and (bound := _bind(found, wanted.name, actual)) is not None:
                found = bound
            elif isinstance(wanted, Var) or actual != wanted:
                expected = found[wanted.name] if isinstance(wanted, Var) else wanted
                raise Unknown(f"has {name}={actual}, where the pattern has {expected}")
        return found

    def roots(self) -> frozenset[str]:
        return self.ops

    def paths(self) -> Iterator[tuple[str, int]]:
        return ((name, depth + 1) for inner in self.inputs for name, depth in inner.paths())


def captures(pattern: object) -> set[str]:
    """The names of the values and attributes that a match can capture."""
    if isinstance(pattern, Var):
        return {pattern.name} | captures(pattern.inner)
    if isinstance(pattern, Call):
        return set().union(*map(captures, [*pattern.inputs, *pattern.attributes.values()]))
    return set().union(*map(captures, pattern.options if isinstance(pattern, Either) else ()))


def _setting(site: Site, name: str) -> Any:
    """An attribute, or the constant input that later opsets have in its place."""
    if name == "perm" and site.node.op_type == "Transpose":
        return site.perm()
    if (index := site.position(name)) is None:
        return site.attr(name)
    is_list = site.fact(index).elements is not None and site.shape(index) != ()
    return site.ints(name) if is_list else site.array(index).tolist()


def _match_all(
    b: Builder, patterns: Sequence[Pattern], values: Sequence[ir.Value | None], found: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield found
    elif values[0] is not None:
        for bound in patterns[0].match(b, values[0], found):
            yield from _match_all(b, patterns[1:], values[1:], bound)


def filled_with(number: float) -> Pattern:
    """A tensor all of whose elements are exactly `number`."""
    return Where(lambda b, value: b.fill(value) == number, f"filled with {number}")


Operand: TypeAlias = Pattern | float | EllipsisType


class Operators:
    """`op.Mul(x, 1)` is a pattern; so is `op("Add", "Sub")(x, y)`, and `op()(...)` for any node.

    A last operand of `...` admits further inputs and any attributes.
    """

    def __call__(self, *names: str) -> Callable[..., Pattern]:
        def call(*operands: Operand, **attributes: Any) -> Pattern:
            check_spelling(names, attributes)
            inputs = tuple(
                operand if isinstance(operand, Pattern) else filled_with(operand)
                for operand in operands
                if operand is not ...
            )
            return Call(frozenset(names), inputs, len(inputs) < len(operands), attributes)

        return call

    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        if name.startswith("_"):
            raise AttributeError(name)
        return self(name)


def variables(names: str) -> list[Var]:
    """One capture for each word."""
    return [Var(name) for name in names.split()]


op = Operators()
"""Makes patterns of nodes, such as `op.Mul(x, y)`."""
ONES = filled_with(1)
"""Matches a tensor of ones. It may have any shape, and so may broadcast."""
ZEROS = filled_with(0)
"""Matches a tensor of zeros. It may have any shape, and so may broadcast."""
CONSTANT = Where(lambda b, value: b.fact(value).tensor is not None, "a constant")
"""Matches a constant. An initializer that callers can override is not one."""
