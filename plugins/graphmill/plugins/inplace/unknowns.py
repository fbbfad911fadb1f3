"""Explain why a tensor's size is unknown, by tracing it back to the first such tensor."""

from collections.abc import Mapping

import onnx_ir as ir

from graphmill.engine import Shapes, op_name, size_at, subgraphs


class Unknowns:
    """Gives the reasons. Ask in running order, so that readers can inherit an input's reason."""

    def __init__(self, model: ir.Model, shapes: Shapes, dims: Mapping[str, int]) -> None:
        self._shapes = shapes
        self._reasons: dict[ir.Value, str] = {}
        self.given: dict[str, int] = {}
        self.missing: list[str] = []
        """The model's named dimensions that have no size."""
        for value in model.graph.inputs:
            for declared, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
                name = None if isinstance(declared, int) else declared.value
                if name and name in dims and isinstance(dim, int):
                    self.given[name] = dim
                elif name and name not in self.missing and size_at(dim, {name: 1}) == 1:
                    self.missing.append(name)

    def reason(self, value: ir.Value) -> str:
        if value not in self._reasons:
            self._reasons[value] = self._find(value)
        return self._reasons[value]

    def _find(self, value: ir.Value) -> str:
        node, shape = value.producer(), self._shapes.shape(value)
        if self._shapes.dtype(value) is ir.DataType.STRING:
            return "it holds strings"
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return "it is not a tensor"
        supposed = dict.fromkeys(self.missing, 1024)
        if shape and self.missing and all(size_at(dim, supposed) is not None for dim in shape):
            return f"no size was given for {', '.join(self.missing)}"
        if node is None:
            return f"the shape of the input {value.name!r} is not fixed or named"
        inherited = [self._reasons[v] for v in node.inputs if v and v in self._reasons]
        # A missing size alone would have been recognized above.
        if causes := [reason for reason in inherited if not reason.startswith("no size")]:
            return causes[0]
        origin = f"{value.name!r} ({op_name(node)})"
        if subgraphs(node):
            return f"the size of {origin} depends on the path taken through its subgraphs"
        if self.missing:
            return f"the size of {origin} depends on data, or on {', '.join(self.missing)}"
        if shape is None:
            return f"the shape of {origin} could not be inferred"
        return f"the size of {origin} depends on data"
