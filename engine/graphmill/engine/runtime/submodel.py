"""Building a model from some nodes of another, so that they can be run by themselves."""

from collections.abc import Iterable, Mapping

import onnx
import onnx_ir as ir

_IR_VERSION = 10  # enough for every feature of a node, and no runtime finds it too new


def submodel(
    nodes: Iterable[ir.Node | onnx.NodeProto],
    *,
    inputs: Mapping[str, onnx.TypeProto],
    constants: Mapping[str, ir.TensorProtocol | onnx.SparseTensorProto],
    outputs: Iterable[str],
    opsets: Mapping[str, int],
    functions: Iterable[ir.Function | onnx.FunctionProto] = (),
) -> onnx.ModelProto:
    """Copy `nodes` into a model of their own, which reads `inputs` and `constants` by name.

    The outputs declare no type, which onnxruntime infers.
    """
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in opsets.items())
    model.functions.extend(
        ir.serde.serialize_function(f) if isinstance(f, ir.Function) else f for f in functions
    )
    graph = model.graph
    graph.name = "submodel"
    graph.node.extend(ir.serde.serialize_node(n) if isinstance(n, ir.Node) else n for n in nodes)
    for name, declared in inputs.items():
        graph.input.add(name=name, type=declared)
    for name, tensor in constants.items():
        if isinstance(tensor, onnx.SparseTensorProto):
            graph.sparse_initializer.append(tensor)
        else:
            ir.serde.serialize_tensor_into(graph.initializer.add(), tensor)
            graph.initializer[-1].name = name
    for name in outputs:
        graph.output.add(name=name)
    return model
