"""What a model is made of, read without its weights."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphmill.engine.model.external import data_files
from graphmill.engine.model.graphs import all_graphs, bodies, count_operators
from graphmill.engine.model.load import load_model, source_files
from graphmill.engine.model.protos import type_name


def describe(path: Path) -> dict[str, Any]:
    """JSON data about the model at `path`. Raises ModelError."""
    model = load_model(path)
    graphs = [graph for body in bodies(model) for graph in all_graphs(body)]
    operators = count_operators(model)
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    tensors += [
        attribute.value
        for graph in graphs
        for node in graph
        if node.op_type == "Constant"
        for attribute in node.attributes.values()
        if attribute.type is ir.AttributeType.TENSOR
    ]
    elements, weight_bytes = 0, Counter[str]()
    for tensor in tensors:
        if tensor is not None:
            elements += tensor.size
            weight_bytes[tensor.dtype.name.lower()] += tensor.nbytes
    return {
        "path": str(path),
        "size_bytes": sum(file.size for file in source_files(model)),
        "external_data": data_files(path),
        "producer": " ".join(filter(None, (model.producer_name, model.producer_version))),
        "ir_version": model.ir_version,
        "opsets": {domain or "ai.onnx": v for domain, v in model.opset_imports.items()},
        "nodes": operators.total(),
        "subgraphs": len(graphs) - len(bodies(model)),
        "functions": len(model.functions),
        "weight_elements": elements,
        "weight_bytes": dict(weight_bytes.most_common()),
        "inputs": {value.name: _signature(value) for value in model.graph.inputs},
        "outputs": {value.name: _signature(value) for value in model.graph.outputs},
        "operators": dict(operators.most_common()),
        "metadata": dict(model.metadata_props),
    }


def _signature(value: ir.Value) -> str:
    name = "unknown" if value.type is None else type_name(ir.serde.serialize_type(value.type))
    sizes = [dim if isinstance(dim, int) else dim.value or "?" for dim in value.shape or ()]
    shape = "" if value.shape is None else f"[{', '.join(map(str, sizes))}]"
    return name + shape + " with a default" * (value.is_graph_input() and value.is_initializer())
