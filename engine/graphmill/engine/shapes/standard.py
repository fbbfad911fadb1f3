"""ONNX's own inference for one node, with our symbols passed through as opaque names."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.model.operators import attribute_key
from graphmill.engine.shapes.dims import Dim, unknown
from graphmill.engine.shapes.site import MAX_ELEMENTS, Fact, Site

_Output = tuple[ir.DataType | None, list[Dim | None] | None]
_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    RuntimeError,
    IndexError,
)


class StandardInference:
    """Calls ONNX's inference and caches it, since layers repeat and each call serializes."""

    def __init__(self) -> None:
        self._answers: dict[Any, list[_Output]] = {}

    def infer(self, site: Site, types_only: bool) -> list[Fact]:
        node = site.node
        facts = [Fact(f.dtype) if f and types_only else f for f in site.facts]
        data = {index: a for index, f in enumerate(facts) if f and (a := _data(f)) is not None}
        key = (
            site.signature and site.signature.schema,
            attribute_key(node, site.signature),
            tuple(fact and (fact.dtype, fact.shape) for fact in facts),
            tuple((index, array.tobytes()) for index, array in data.items()),
            tuple(output.name == "" for output in node.outputs),
        )
        if key not in self._answers:
            self._answers[key] = _ask(site, facts, data)
        return [
            Fact(dtype, None if dims is None or types_only else _filled(dims))
            for dtype, dims in self._answers[key]
        ]


def _filled(dims: list[Dim | None]) -> tuple[Dim, ...]:
    return tuple(unknown() if dim is None else dim for dim in dims)


def _data(fact: Fact) -> np.ndarray | None:
    """The value's contents, if they are known and small enough to determine a shape."""
    tensor = fact.tensor
    if tensor is not None and tensor.size <= MAX_ELEMENTS and tensor.dtype is ir.DataType.FLOAT:
        return tensor.numpy()
    known = fact.elements is not None and all(isinstance(e, int) for e in fact.elements)
    if known and fact.dtype:
        return np.array(fact.elements, fact.dtype.numpy()).reshape(fact.shape)  # type: ignore[arg-type]
    return None


def _ask(site: Site, facts: list[Fact | None], data: dict[int, np.ndarray]) -> list[_Output]:
    node = site.node
    nothing: list[_Output] = [(None, None)] * len(node.outputs)
    if site.signature is None or any(fact and fact.dtype is None for fact in facts):
        return nothing
    symbols: dict[Dim, str] = {}
    types = {}
    for index, fact in enumerate(facts):
        if fact and fact.dtype:
            dims = (
                None
                if fact.shape is None
                else [
                    dim if isinstance(dim, int) else symbols.setdefault(dim, f"d{len(symbols)}")
                    for dim in fact.shape
                ]
            )
            types[f"i{index}"] = onnx.helper.make_tensor_type_proto(fact.dtype, dims)
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"i{index}" if fact else "" for index, fact in enumerate(facts)],
        output=["" if out.name == "" else f"o{index}" for index, out in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(attr) for attr in node.attributes.values()],
    )
    tensors = {f"i{i}": onnx.numpy_helper.from_array(array, f"i{i}") for i, array in data.items()}
    opsets = [onnx.helper.make_opsetid(node.domain, site.opset or 1)]
    try:
        answer = onnx.shape_inference.infer_node_outputs(
            site.signature.schema, proto, types, tensors, opset_imports=opsets
        )
    except _REFUSALS:
        return nothing
    by_name = {name: dim for dim, name in symbols.items()}
    return [_parsed(answer.get(name), by_name) for name in proto.output]


def _parsed(proto: onnx.TypeProto | None, symbols: dict[str, Dim]) -> _Output:
    if proto is None or not (tensor := proto.tensor_type).elem_type:
        return None, None
    dims = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols.get(dim.dim_param)
        for dim in tensor.shape.dim
    ]
    return ir.DataType(tensor.elem_type), dims if tensor.HasField("shape") else None
