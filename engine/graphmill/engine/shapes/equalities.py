"""Finding which input dimensions of the same name the graph forces to be equal.

A shared name proves nothing: CLIP calls both its text and its image batch `batch`. But if a node
fails unless two sizes agree, they can be taken as equal, because a result need only be right where
its source runs. What the nodes require is collected as equations, assuming that no input is empty,
and then solved.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

import onnx_ir as ir

from graphmill.engine.model.graphs import op_name, reads
from graphmill.engine.model.operators import BROADCASTING, names
from graphmill.engine.shapes.dims import (
    Dim,
    Poly,
    Symbol,
    alone,
    at_least,
    exact_quotient,
    is_never_one,
    origins,
    product,
    symbols,
    terms,
)
from graphmill.engine.shapes.site import Shape, Site
from graphmill.engine.shapes.substitution import Substitution, by_name

MAX_SWEEPS = 4
_CARRIERS = names("""
    Cast DequantizeLinear Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze""")


def live_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes of `graph` that an output depends on, in order. They run on every input."""
    needed, live = set(graph.outputs), []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed.update(reads(node))
            live.append(node)
    return live[::-1]


def concatenated_values(nodes: list[ir.Node]) -> set[ir.Value | None]:
    """The values that flow into a Concat, such as a key-value cache.

    These may be empty, and onnxruntime then accepts any sizes on their other axes.
    """
    found: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if op_name(node) == "Concat":
            found.update(node.inputs)
        elif op_name(node) in _CARRIERS and found.intersection(node.outputs):
            found.update(node.inputs[:1])
    return found


class Demands:
    """The conditions on sizes under which the nodes that always run succeed."""

    def __init__(self) -> None:
        self._zeros: dict[Dim, None] = {}
        self._broadcasts: dict[tuple[Dim, Dim], None] = {}
        self._quotients: dict[tuple[Dim, Dim], tuple[Dim, Fraction]] = {}

    def note(self, site: Site, result: Shape | None) -> None:
        """Record the demands of one node, whose first output has the shape `result`."""
        name, shapes = op_name(site.node), [fact.shape if fact else None for fact in site.facts]
        if result is None or not shapes or (first := shapes[0]) is None:
            return
        second = shapes[1] if len(shapes) > 1 else None
        if name == "Reshape":
            self._zeros[product(first) - product(result)] = None
            for symbol in (s for dim in result for s in symbols(dim) if s.kind == "quotient"):
                self._note_quotient(symbol)
        elif name == "MatMul" and first and second:
            self._zeros[first[-1] - second[-2:][0]] = None
            self._note_broadcast(first[:-2], second[:-2])
        elif name in BROADCASTING and second:
            self._note_broadcast(first, second)

    def _note_broadcast(self, first: Shape, second: Shape) -> None:
        pairs = zip(first[::-1], second[::-1], strict=False)
        self._broadcasts.update(dict.fromkeys((a, b) for a, b in pairs if a != b))

    def _note_quotient(self, symbol: Symbol) -> None:
        """Relate the quotients that Reshapes compute for a -1, which leave no remainder.

        For example, 9a/b is exactly three times 3a/b.
        """
        (dividend, top), (divisor, bottom) = map(_split_content, symbol.args)
        mine, ratio = alone(symbol), Fraction(top, bottom)
        other, other_ratio = self._quotients.setdefault((dividend, divisor), (mine, ratio))
        times = ratio / other_ratio
        self._zeros[mine * times.denominator - other * times.numerator] = None

    def equations(self, simplified: Substitution) -> Iterator[Dim]:
        """Dimensions that must be 0. Sizes that broadcast are equal if neither can be 1."""
        yield from self._zeros
        for pair in self._broadcasts:
            a, b = map(simplified, pair)
            if is_never_one(a) and is_never_one(b):
                yield a - b


def solve(demands: Demands, inputs: Mapping[Symbol, Dim]) -> dict[Symbol, Dim]:
    """Find the value that each symbol is forced to have, if the declared names agree with it.

    `inputs` lists the input symbols of `demands` in order, and maps each to the dimension that
    stands for it in the answer.
    """
    order = {symbol: index for index, symbol in enumerate(inputs)}
    solved: dict[Symbol, Dim] = {}
    simplified, named = Substitution(solved.get), by_name()
    for _ in range(MAX_SWEEPS):
        known = len(solved)
        for equation in demands.equations(simplified):
            zero = _without_common_factors(simplified(equation))
            if isinstance(zero, int) or origins(zero) is None or named(zero) != 0:
                continue
            if found := _isolated(zero, order):
                solved[found[0]] = found[1]
                simplified.forget()
        if len(solved) == known:
            break
    answer, renamed = {}, Substitution(inputs.get)
    for symbol, value in solved.items():
        key, value = renamed(alone(symbol)), renamed(simplified(value))
        # The equations assumed inputs with elements. For empty ones, only the names are trusted.
        if key != value and named(key) == named(value):
            answer.update({found: value for found in symbols(key) if key == alone(found)})
    return answer


def _split_content(dim: Dim) -> tuple[Dim, int]:
    """`dim` without the greatest common divisor of its coefficients, and that divisor."""
    content = math.gcd(*terms(dim).values()) or 1
    return exact_quotient(dim, content) or 0, content


def _without_common_factors(zero: Dim) -> Dim:
    zero, _ = _split_content(zero)
    for symbol in list(symbols(zero)):
        if symbol.bounds[0] >= 1 and all(symbol in monomial for monomial in terms(zero)):
            zero = exact_quotient(zero, alone(symbol)) or 0
    return zero


def _isolated(zero: Poly, order: Mapping[Symbol, int]) -> tuple[Symbol, Dim] | None:
    """The equation solved for its most complex symbol, or for that of the latest input."""

    def rank(symbol: Symbol) -> tuple[int, list[int], str]:
        indices = sorted((order[origin] for origin in origins(alone(symbol)) or ()), reverse=True)
        return symbol.depth, indices, repr(symbol) if symbol.depth < 4 else symbol.kind

    for symbol in sorted(set(symbols(zero)), key=rank, reverse=True):
        if (sign := zero.terms.get((symbol,))) in (1, -1):
            value = alone(symbol) - zero * sign
            if at_least(value, 0) and not _mentions([value], symbol):
                return symbol, value
    return None


def _mentions(dims: Iterable[Dim], wanted: Symbol) -> bool:
    seen, pending = set[Symbol](), list(dims)
    while pending:
        fresh = set(symbols(pending.pop())) - seen
        seen |= fresh
        pending += [arg for symbol in fresh for arg in symbol.args]
    return wanted in seen
