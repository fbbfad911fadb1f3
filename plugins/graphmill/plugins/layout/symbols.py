"""The names under which a plan knows the model's dynamic sizes."""

from itertools import count

import onnx_ir as ir

from graphmill.engine import Dim, Shapes, factorize
from graphmill.plugins.layout.placement import Size

_OPAQUE = "\0"


class Symbols:
    """Names each input dimension as it is declared.

    Input dimensions may share a name without being equal, so later ones become `batch#2` and so
    on. Any other dynamic size gets an opaque name, and cannot be split.
    """

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self.declared: dict[str, str] = {}
        """The declared name of each input dimension, by its name in the plan."""
        self._names: dict[Dim, str] = {}
        taken = set(declared_names(graph))
        for value in (value for value in graph.inputs if value.const_value is None):
            for stated, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
                name = None if isinstance(stated, int) else stated.value
                if name and factorize(dim) == (1, [dim]) and dim not in self._names:
                    others = (new for n in count(2) if (new := f"{name}#{n}") not in taken)
                    taken.add(own := next(others) if name in self.declared else name)
                    self._names[dim], self.declared[own] = own, name

    def size(self, dim: Dim) -> Size:
        number, dims = factorize(dim)
        names = (self._names.setdefault(own, f"{_OPAQUE}{len(self._names)}") for own in dims)
        return Size(number, tuple(sorted(names)))

    def name(self, size: Size) -> str | None:
        """The plan's name for `size`, if it is one input dimension."""
        is_one = size.count == len(size.symbols) == 1 and size.symbols[0] in self.declared
        return size.symbols[0] if is_one else None


def declared_names(graph: ir.Graph) -> list[str]:
    dims = (dim for value in graph.inputs for dim in value.shape or ())
    return [*dict.fromkeys(dim.value for dim in dims if not isinstance(dim, int) and dim.value)]
