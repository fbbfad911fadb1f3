"""Factor rules: how an operator's dimensions correspond, as an equation like einsum's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from math import prod
from operator import mul

from graphmill.engine import Dim, Site
from graphmill.plugins.layout.placement import ONE, Size

Shape = tuple[Size, ...]
_TERM = re.compile(r"(\.\.\.)?((?:\(\w+\)|\w)*)")


@dataclass(frozen=True)
class Factors:
    """One operator's rule, such as `factors("...mk,...kn->...mn", summed="k")`.

    There is a term for each input and output. A letter is a factor along which the operator can
    be split, `_` a dimension that stays whole, `(ab)` a dimension made of several factors, and a
    leading `...` any number of factors. Inputs broadcast as in numpy. An input with an empty
    term, or none, stays whole.
    """

    equation: str | None
    """None for an operator that only regroups its first input's elements, as Reshape does."""
    _: KW_ONLY
    summed: str = ""
    """The letters whose split leaves partial sums."""
    whole: str = ""
    """Letters that are never split."""
    sizes: Mapping[str, Dim] | None = None
    """The sizes of letters in parentheses, where the shapes do not give them."""
    added: Sequence[int] = ()
    """Inputs such as a bias, which only one of the partial sums may include."""
    scaled: Mapping[str | int, str] | None = None
    """Attributes (by name) and constant inputs (by index) that count some letters."""
    shape_input: int | None = None
    """The input that states the output's shape."""
    work: Dim | None = None
    """Multiply-adds for each output element; by default the product of `summed`."""
    repacked: Sequence[int] = ()
    """Inputs that the runtime repacks if they are constant, and is slow without."""

    def __post_init__(self) -> None:
        if (text := self.equation) is None:
            return
        sides = text.replace(" ", "").split("->")
        if len(sides) != 2 or not all(map(_TERM.fullmatch, ",".join(sides).split(","))):
            raise ValueError(f"cannot read the factor rule {text!r}; write '...mk,...kn->...mn'")
        if wrong := [name for name in self.summed if name not in sides[0] or name in sides[1]]:
            raise ValueError(f"in {text!r}, summed {wrong[0]} must be in inputs and no output")


factors = Factors
Rule = Factors | Callable[[Site], Factors | None]


@dataclass(frozen=True)
class Place:
    """Where a factor lies in a tensor: dimension `dim` is seen as [outer, the factor, inner]."""

    dim: int
    outer: Size = ONE
    inner: Size = ONE


@dataclass(frozen=True, eq=False)
class Factor:
    """A way to split one node."""

    letter: str
    size: Size
    places: Mapping[int, Place]
    """By operand: the inputs, and then the outputs."""
    summed: bool = False


def bind(
    rule: Factors, shapes: Mapping[int, Shape | None], inputs: int, as_size: Callable[[Dim], Size]
) -> list[Factor] | None:
    """The factors that a node's shapes, by operand, prove; None if they do not fit the rule."""
    if rule.equation is None:
        before, after = shapes.get(0), shapes.get(inputs)
        return None if before is None or after is None else _regrouped(before, after, inputs)
    if (spelt := _spell(rule.equation, shapes, inputs)) is None:
        return None
    given = {letter: as_size(size) for letter, size in (rule.sizes or {}).items()}
    sizes = _letter_sizes(spelt, given)
    places: dict[str, dict[int, Place]] = {}
    unproved = {"_", *rule.whole}
    for operand, dim, letters, size in spelt:
        if size == ONE and operand < inputs:
            continue  # it broadcasts
        parts = [sizes.get(letter, Size(0)) for letter in letters]
        if prod(parts, start=ONE) != size or not size.count:
            unproved.update(letters)
        for index, letter in enumerate(letters):
            if operand in places.setdefault(letter, {}):  # a diagonal
                unproved.add(letter)
            outer, inner = prod(parts[:index], start=ONE), prod(parts[index + 1 :], start=ONE)
            places[letter][operand] = Place(dim, outer, inner)
    outputs = {operand for operand in shapes if operand >= inputs}
    return [
        Factor(letter, sizes[letter], where, letter in rule.summed)
        for letter, where in places.items()
        if letter not in unproved and (letter in rule.summed or outputs <= where.keys())
    ]


_Spelling = list[tuple[int, int, Sequence[str], Size]]
"""Operand, dimension, letters and size."""


def _spell(equation: str, shapes: Mapping[int, Shape | None], inputs: int) -> _Spelling | None:
    left, right = (side.split(",") for side in equation.replace(" ", "").split("->"))
    terms = dict(enumerate(left[:inputs])) | dict(enumerate(right, inputs))
    spelt: _Spelling = []
    leading = 0
    for operand, term in terms.items():
        if not term or operand not in shapes:
            continue
        if (shape := shapes[operand]) is None:
            return None
        groups: list[Sequence[str]] = [g.strip("()") for g in re.findall(r"\(\w+\)|\w", term)]
        extra = len(shape) - len(groups)
        if term.startswith("..."):
            if operand >= inputs and extra < leading:
                return None
            leading = max(leading, extra)
            groups[:0] = [[f".{back}"] for back in range(extra, 0, -1)]
        elif extra > 0 or (extra and operand >= inputs):
            return None
        groups = groups[len(groups) - len(shape) :]
        spelt += [(operand, dim, groups[dim], size) for dim, size in enumerate(shape)]
    return spelt


def _letter_sizes(spelt: _Spelling, given: Mapping[str, Size]) -> dict[str, Size]:
    sizes = dict(given)
    for _, _, letters, size in sorted(spelt, key=lambda entry: (len(entry[2]), entry[3] == ONE)):
        missing = [letter for letter in letters if letter not in sizes]
        known = prod((sizes[letter] for letter in letters if letter in sizes), start=ONE)
        if len(missing) == 1 and (rest := size.over(known)):
            sizes[missing[0]] = rest
    return sizes


def _regrouped(before: Shape, after: Shape, output: int) -> list[Factor]:
    """A factor for each stretch of the flat index that lies within one dimension on both sides.

    Both sides have as many elements, so a stretch can be measured from either end. That finds
    the heads of a reshape whose leading sizes are not known to be equal.
    """
    found = {}
    for backwards in (False, True):
        shapes = (before[::-1], after[::-1]) if backwards else (before, after)
        for size, *places in _stretches(*shapes):
            if backwards:
                ends = zip(places, (len(before) - 1, len(after) - 1), strict=True)
                places = [Place(last - p.dim, p.inner, p.outer) for p, last in ends]
            found[places[0].dim, places[1].dim] = Factor(
                "", size, {0: places[0], output: places[1]}
            )
    return [*found.values()]


def _stretches(before: Shape, after: Shape) -> Iterator[tuple[Size, Place, Place]]:
    left, right = ([*accumulate(shape, mul, initial=ONE)] for shape in (before, after))
    for i in range(len(before)):
        for j in range(len(after)):
            start = (left[i] * right[j]).over(left[i].common(right[j]))
            end = left[i + 1].common(right[j + 1])
            if start and (size := end.over(start)) and size != ONE:
                places = [
                    Place(dim, outer, inner)
                    for dim, ends in ((i, left), (j, right))
                    if (outer := start.over(ends[dim])) and (inner := ends[dim + 1].over(end))
                ]
                if len(places) == 2:
                    yield size, places[0], places[1]
