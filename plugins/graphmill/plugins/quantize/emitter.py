"""Make nodes and initializers with names that the model does not use yet."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, Target, subgraphs, walk

MICROSOFT = "com.microsoft"


class Emitter:
    """Nodes collect in `nodes` until they are taken. Initializers go to the main graph."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self.model, self.opset = model, model.opset_imports[""]
        self.may_fuse = target.allows(MICROSOFT)
        self.prefix = "quantize"
        self.nodes: list[ir.Node] = []
        self.quantized: dict[ir.Value, tuple[ir.Value, ir.Value, ir.Value]] = {}
        """Float values that exist as uint8 too: that value, its scale and its zero point."""
        self._constants: dict[object, tuple[object, ir.Value]] = {}
        nodes = list(walk(model.graph))
        graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
        self._names = {value.name for node in nodes for value in node.outputs}
        self._names.update(v.name for g in graphs for v in (*g.inputs, *g.initializers.values()))
        self._names.update(node.name for node in nodes)
        self._count = 0

    def name(self, role: str) -> str:
        name = f"{self.prefix}/{role}"
        while name in self._names:
            self._count += 1
            name = f"{self.prefix}/{role}_{self._count}"
        self._names.add(name)
        return name

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(operator, 1, *inputs, **attributes).outputs[0]

    def node(
        self, operator: str, outputs: int, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Node:
        domain, _, op_type = operator.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [ir.Value(name=self.name(op_type)) for _ in range(outputs)]
        name = values[0].name
        self.nodes.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        )
        return self.nodes[-1]

    def constant(self, data: ir.TensorProtocol | Array | np.generic, role: str) -> ir.Value:
        """An initializer, which is made once for each tensor and for each small array's value."""
        if isinstance(data, np.ndarray | np.generic):
            key: object = (data.dtype, data.shape, data.tobytes())
            tensor: ir.TensorProtocol = ir.Tensor(np.asarray(data))
        else:
            key, tensor = id(data), data
        if key not in self._constants:
            value = ir.Value(name=self.name(role), const_value=tensor)
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            self.model.graph.register_initializer(value)
            self._constants[key] = data, value  # holding `data` keeps its id from being reused
        return self._constants[key][1]

    def cast(self, value: ir.Value, old: ir.DataType, new: ir.DataType) -> ir.Value:
        return value if old is new else self.op("Cast", value, to=int(new))

    def expanded(self, weights: ir.TensorProtocol, steps: ir.TensorProtocol) -> ir.Value:
        """Integer weights as floats. onnxruntime folds this on load, but not DequantizeLinear."""
        floats = self.op("Cast", self.constant(weights, "weights"), to=int(ir.DataType.FLOAT))
        return self.op("Mul", floats, self.constant(steps, "steps"))

    def take(self) -> list[ir.Node]:
        taken, self.nodes = self.nodes, []
        return taken
