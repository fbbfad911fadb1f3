"""Dimensions as polynomials over symbols. `==` means "proved equal".

Symbols are ordered by memory address, so their order must never affect a saved model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

MAX_TERMS = 32
MAX_DEGREE = 8
MAX_DEPTH = 64
"""How deeply symbols are followed into their arguments, which takes recursion."""
_SHOWN_DEPTH = 6
Bounds = tuple[float, float]


class Symbol:
    """An integer known only at run time: a named size, an unknown, or `kind(*args)`."""

    __slots__ = ("__weakref__", "args", "bounds", "depth", "is_size", "kind")

    def __init__(self, kind: str, args: frozenset[Dim] | tuple[Dim, ...], bounds: Bounds) -> None:
        self.kind, self.args, self.bounds = kind, args, bounds
        self.is_size: bool = kind != "data" and all(map(is_size, args))
        self.depth: int = 1 + max((s.depth for arg in args for s in symbols(arg)), default=0)

    @property
    def name(self) -> str | None:
        """The declared name, if this is an input dimension that has one."""
        return self.kind[1:] if self.kind.startswith("$") else None

    def __repr__(self) -> str:
        if self.depth > _SHOWN_DEPTH:  # arguments repeat, so the text would double at each level
            return f"{self.kind}(...)"
        args = map(str, self.args) if isinstance(self.args, tuple) else sorted(map(str, self.args))
        return f"{self.kind}({', '.join(args)})" if self.args else self.kind.removeprefix("$")


Monomial = tuple[Symbol, ...]


class Poly:
    """A polynomial with integer coefficients that is not a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Poly) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for monomial, factor in terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return _dim(total)

    def __mul__(self, other: Dim) -> Dim:
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right, key=id))
                total[monomial] = total.get(monomial, 0) + a * b
        return _dim(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        def text(monomial: Monomial, factor: int) -> str:
            names = sorted(map(repr, monomial))
            return "*".join(names if factor == 1 and names else [str(factor), *names])

        return " + ".join(sorted((text(*term) for term in self.terms.items()), reverse=True))


Dim: TypeAlias = int | Poly
"""An `int`, or a polynomial in dynamic dimensions, for which `+`, `-` and `*` work. `==` means
proved equal, so two unknown dimensions never are."""
_INTERNED: WeakValueDictionary[object, Symbol] = WeakValueDictionary()


def terms(dim: Dim) -> dict[Monomial, int]:
    """The coefficient of each product of symbols."""
    return dim.terms if isinstance(dim, Poly) else {(): int(dim)}


def symbols(dim: Dim) -> Iterator[Symbol]:
    """The symbols of `dim`, once for each time that they occur, without their arguments'."""
    return (symbol for monomial in terms(dim) for symbol in monomial)


def alone(symbol: Symbol) -> Poly:
    """The dimension that is just this symbol."""
    return Poly({(symbol,): 1})


def _dim(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    if len(terms) > MAX_TERMS or max(map(len, terms)) > MAX_DEGREE:
        return unknown_value(-math.inf, math.inf)
    return Poly(terms)


def _symbol(kind: str, args: frozenset[Dim] | tuple[Dim, ...], limits: Bounds) -> Poly:
    return Poly({(_INTERNED.setdefault((kind, args), Symbol(kind, args, limits)),): 1})


def _lone(dim: Dim, kind: str) -> Symbol | None:
    """The symbol that `dim` is, if it is one of this kind."""
    match list(terms(dim).items()):
        case [((symbol,), 1)] if symbol.kind == kind:
            return symbol
    return None


def named(name: str) -> Poly:
    """The symbol that all input dimensions of this name share, when they are taken to be equal."""
    return _symbol(f"${name}", (), (0, math.inf))


def input_dim(name: str | None, least: int = 0) -> Poly:
    """A new symbol for one axis of one input. It differs from all others, even of its name."""
    return alone(Symbol(f"${name}" if name else "unnamed", (), (least, math.inf)))


def unknown(least: int = 0) -> Poly:
    """A new unknown size, which is not proved equal to any other."""
    return alone(Symbol("?", (), (least, math.inf)))


def unknown_value(low: float, high: float) -> Poly:
    """An integer that comes from data, and may be anything in this range."""
    return Poly({(Symbol("data", (), (low, high)),): 1})


def origins(dim: Dim, conditions: bool = True) -> set[Symbol] | None:
    """The input dimensions that decide `dim`; None if anything else might.

    Without `conditions`, those that only choose between two sizes are left out.
    """
    found: set[Symbol] = set()
    seen, pending = set[Dim](), [dim]
    while pending:
        for symbol in symbols(pending.pop()):
            if symbol.name or symbol.kind == "unnamed":
                found.add(symbol)
            elif not symbol.args:
                return None
            args = set(list(symbol.args)[symbol.kind == "if" and not conditions :])
            pending += args - seen
            seen |= args
    return found


def are_independent(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b` depend on no common input dimension, nor on two of one name."""
    first, second = origins(a, conditions=False), origins(b, conditions=False)
    if first == set() or second == set():
        return True
    if first is None or second is None:
        return False
    return {s.name or s for s in first}.isdisjoint(s.name or s for s in second)


def is_size(dim: Dim) -> bool:
    """Whether `dim` is made of tensor sizes and modest factors, and so taken not to overflow."""
    return all(abs(f) < 2**31 and all(s.is_size for s in m) for m, f in terms(dim).items())


def bounds(dim: Dim) -> Bounds:
    """The least and the greatest value that `dim` could have."""
    low: float = 0
    high: float = 0
    for monomial, factor in terms(dim).items():
        ends: list[float] = [factor]
        for symbol in monomial:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in symbol.bounds]
        low, high = low + min(ends), high + max(ends)
    return low, high


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` is proved."""
    if bounds(a - b)[0] >= 0:
        return True
    larger, smaller = _lone(a, "max"), _lone(b, "min")
    gaps = [x - b for x in larger.args] if larger else []
    gaps += [a - x for x in smaller.args] if smaller else []
    return any(bounds(gap)[0] >= 0 for gap in gaps)


def _extreme(kind: str, pick: Callable[..., float], a: Dim, b: Dim) -> Dim:
    (low_a, high_a), (low_b, high_b) = bounds(a), bounds(b)
    return _symbol(kind, frozenset((a, b)), (pick(low_a, low_b), pick(high_a, high_b)))


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else _extreme("min", min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else _extreme("max", max, a, b)


def is_never_one(dim: Dim) -> bool:
    return at_least(dim, 2) or math.gcd(*terms(dim).values()) != 1


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that `a` and `b` broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    if is_never_one(a) and is_never_one(b):  # then they are equal, so take the simpler
        return min(a, b, key=lambda dim: max(symbol.depth for symbol in symbols(dim)))
    parts: set[Dim] = set()
    for dim in (a, b):
        parts.update(nested.args if (nested := _lone(dim, "broadcast")) else [dim])
    parts -= {part for part in parts if _is_absorbed(part, parts)}
    if len(parts) == 1:
        return parts.pop()
    least = int(all(at_least(part, 1) for part in parts))
    return _symbol("broadcast", frozenset(parts), (least, math.inf))


def _is_absorbed(dim: Dim, others: set[Dim]) -> bool:
    """Whether broadcasting `dim` against `others` changes nothing.

    min(n, c) and max(n, 1) are 1 wherever n is, so broadcasting them against n gives n.
    """
    least, most = _lone(dim, "min"), _lone(dim, "max")
    if least:
        return any(n in others and at_least(c, 1) for n in least.args for c in least.args if c != n)
    return bool(most and 1 in most.args and others.intersection(most.args))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial `q` with `q * b == a`, if there is one."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms(dim).items(), key=lambda t: (len(t[0]), [id(s) for s in t[0][::-1]]))

    if b == 0:
        return None
    divisor, factor = leading(b)
    found: Dim = 0
    for _ in range(MAX_TERMS):
        if a == 0:
            return found
        monomial, lead = leading(a)
        rest = list(monomial)
        for symbol in divisor:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        if lead % factor:
            return None
        term = _dim({tuple(rest): lead // factor})
        found, a = found + term, a - term * b
    return None


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b`, for a positive `b`."""
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, Poly):
        return _symbol("div", (a, b), (min(bounds(a)[0], 0), max(bounds(a)[1], 0)))
    whole = _dim({monomial: factor // b for monomial, factor in terms(a).items()})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    low, high = (end if math.isinf(end) else end // b for end in bounds(rest))
    return whole + _symbol("div", (rest, b), (low, high))


def quotient(a: Dim, b: Dim) -> Dim:
    """`a / b` for sizes, given that `b` is positive and divides `a`."""
    if isinstance(b, int) or exact_quotient(a, b) is not None:
        return floor_divide(a, b)
    return _symbol("quotient", (a, b), (int(at_least(a, 1)), math.inf))


def as_float32(size: Dim) -> Dim:
    """`size` rounded to a float32, which changes it only above 2**24."""
    if isinstance(size, int):
        return int(np.float32(size))
    return _symbol("float32", (size,), (int(at_least(size, 1)), math.inf))


def is_zero_with(a: Dim, b: Dim) -> bool:
    """Whether `a` is proved to be 0 wherever `b` is."""
    return exact_quotient(a * math.gcd(*terms(b).values()), b) is not None


def unless_zero(a: Dim, otherwise: Dim) -> Dim:
    """The size `a`, or `otherwise` where that is 0."""
    return if_positive(a, a, otherwise)


def if_positive(count: Dim, size: Dim, otherwise: Dim) -> Dim:
    """`size` where `count` is above 0, and `otherwise` where it is 0."""
    if size == otherwise or at_least(count, 1):
        return size
    if count == 0:
        return otherwise
    is_too_deep = any(s.depth > MAX_DEPTH for dim in (count, size, otherwise) for s in symbols(dim))
    return unknown() if is_too_deep else _symbol("if", (count, size, otherwise), (0, math.inf))


def product(dims: Iterable[Dim]) -> Dim:
    """The product of the dimensions."""
    return math.prod(dims)


_FUNCTIONS: dict[str, Callable[[list[int]], int | None]] = {
    "min": min,
    "max": max,
    "if": lambda args: args[1] if args[0] else args[2],
    "div": lambda args: args[0] // args[1] if args[1] else None,
    "quotient": lambda args: args[0] // args[1] if args[1] else None,
    "float32": lambda args: int(np.float32(args[0])),
    "broadcast": lambda args: next((size for size in args if size != 1), 1),
}


def factorize(dim: Dim) -> tuple[int, list[Dim]]:
    """`dim` as a number times dynamic factors. A sum counts as one factor."""
    if isinstance(dim, int):
        return dim, []
    (monomial, factor), *others = dim.terms.items()
    if not others and factor > 0:
        return factor, [*map(alone, monomial)]
    count = math.gcd(*dim.terms.values())
    return count, [Poly({monomial: factor // count for monomial, factor in dim.terms.items()})]


def size_at(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """The value of `dim` when the named dimensions have these sizes, if that decides it."""

    @cache  # a decoder's layers nest their symbols, each using the last one several times
    def value(symbol: Symbol) -> int | None:
        if symbol.kind not in _FUNCTIONS:
            return sizes.get(symbol.name) if symbol.name else None
        args = [size for arg in symbol.args if (size := total(arg)) is not None]
        return _FUNCTIONS[symbol.kind](args) if len(args) == len(symbol.args) else None

    def total(dim: Dim) -> int | None:
        result = 0
        for monomial, factor in terms(dim).items():
            for symbol in monomial:
                if (size := value(symbol)) is None:
                    return None
                factor *= size
            result += factor
        return result

    return total(dim)
