"""Replacing the symbols in a dimension by other dimensions."""

from collections.abc import Callable, Iterable
from functools import reduce

from graphmill.engine.shapes import dims
from graphmill.engine.shapes.dims import MAX_DEPTH, Dim, Symbol, alone, symbols, terms

_CONSTRUCTORS: dict[str, Callable[..., Dim]] = {
    "min": dims.minimum,
    "max": dims.maximum,
    "float32": dims.as_float32,
    "if": dims.if_positive,
    "div": lambda a, b: dims.unknown() if dims.at_least(0, b) else dims.floor_divide(a, b),
    "quotient": lambda a, b: dims.unknown() if dims.at_least(0, b) else dims.quotient(a, b),
    "broadcast": lambda *sizes: reduce(dims.broadcast, sizes),
}


class Substitution:
    """A function of dimensions, which puts `replace(symbol)` for each symbol that has one."""

    def __init__(self, replace: Callable[[Symbol], Dim | None]) -> None:
        self._replace = replace
        self._results: dict[Symbol, Dim] = {}

    def __call__(self, dim: Dim, depth: int = MAX_DEPTH) -> Dim:
        if isinstance(dim, int):
            return dim
        return sum(
            factor * dims.product(self._symbol(symbol, depth) for symbol in monomial)
            for monomial, factor in terms(dim).items()
        )

    def forget(self) -> None:
        """Drop the remembered results, after `replace` has changed."""
        self._results.clear()

    def _symbol(self, symbol: Symbol, depth: int) -> Dim:
        if not depth:
            return alone(symbol)
        if symbol not in self._results:
            self._results[symbol] = self._rebuilt(symbol, depth - 1)
        return self._results[symbol]

    def _rebuilt(self, symbol: Symbol, depth: int) -> Dim:
        if (replacement := self._replace(symbol)) is not None:
            return replacement if replacement == alone(symbol) else self(replacement, depth)
        args = [self(arg, depth) for arg in symbol.args]
        if args == list(symbol.args):
            return alone(symbol)
        return self(_CONSTRUCTORS[symbol.kind](*args), depth)


def by_name() -> Substitution:
    """Takes input dimensions of the same name for equal, as runtimes and exporters do."""
    return Substitution(lambda symbol: dims.named(symbol.name) if symbol.name else None)


def assuming_filled(shape: Iterable[Dim]) -> Substitution:
    """Simplifies dimensions for the case that a tensor of this shape has elements.

    Its results can be compared with each other, but not with other dimensions.
    """
    positive: dict[Symbol, Dim] = {}
    pending = list(shape)
    while pending:
        dim = pending.pop()
        for symbol in symbols(dim) if len(terms(dim)) == 1 else ():
            if symbol.kind in ("broadcast", "min"):  # each is 0 if any of its arguments is
                pending += symbol.args
            elif symbol.bounds[0] == 0 and symbol.kind != "if":
                positive.setdefault(symbol, dims.unknown(least=1))
    return Substitution(positive.get)
