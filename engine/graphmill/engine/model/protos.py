"""Reading a model as protobuf, and preserving what onnx-ir would drop or refuse.

Loading serializes sparse tensors, maps and binary strings into a form that onnx-ir keeps and that
passes treat as opaque. Saving restores the original.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

HIDDEN = "graphmill.hidden"
_SPARSE_INITIALIZER = f"{HIDDEN}.initializer"
_SPARSE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)
_ELEMENTS: dict[int, str] = {n: name.lower() for name, n in onnx.TensorProto.DataType.items()}

Body = GraphProto | FunctionProto


@dataclass(frozen=True)
class Outline:
    """A model as protobuf, without the data of its large tensors."""

    proto: ModelProto
    tensor: Callable[[onnx.TensorProto], ir.TensorProtocol]
    """Gives any tensor of `proto` with its data, which is read when it is used."""


def proto_bodies(model: ModelProto) -> Iterator[tuple[Body, int]]:
    """Every graph and function, with its depth. A body may be edited when it is yielded."""
    found: list[tuple[Body, int]] = [(model.graph, 0), *((body, 0) for body in model.functions)]
    for body, depth in found:
        yield body, depth
        for node in body.node:
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
                    found.append((attribute.g, depth + 1))
                elif attribute.type == AttributeProto.GRAPHS:
                    found.extend((graph, depth + 1) for graph in attribute.graphs)


def proto_tensors(body: Body) -> Iterator[onnx.TensorProto]:
    """The dense tensors of one body, without those of its subgraphs."""
    if isinstance(body, GraphProto):
        yield from body.initializer
    for attribute in _attributes(body):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors


def type_name(declared: TypeProto) -> str:
    """A type in words, without its shape: `float`, `sequence of map from int64 to float`."""
    kind = declared.WhichOneof("value") or "unknown"
    if kind in ("tensor_type", "sparse_tensor_type"):
        return _ELEMENTS.get(getattr(declared, kind).elem_type, "unknown")
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')} of {type_name(getattr(declared, kind).elem_type)}"
    if kind == "map_type":
        key = _ELEMENTS.get(declared.map_type.key_type, "unknown")
        return f"map from {key} to {type_name(declared.map_type.value_type)}"
    if declared.opaque_type.domain == HIDDEN:
        return type_name(TypeProto.FromString(bytes.fromhex(declared.opaque_type.name)))
    return str(kind).removesuffix("_type")


def hide(body: Body) -> None:
    """Turn what onnx-ir would drop or refuse into opaque types and attributes."""
    for declared in _types(body):
        if _holds_map(declared):
            name = declared.SerializeToString().hex()
            declared.CopyFrom(TypeProto(opaque_type=TypeProto.Opaque(domain=HIDDEN, name=name)))
    for attribute in _attributes(body):
        if _is_unsupported(attribute):
            attribute.CopyFrom(_hidden(f"{HIDDEN}:{attribute.name}", attribute.SerializeToString()))
    if isinstance(body, GraphProto):
        inputs = {value.name: value.type for value in body.input}
        for output in body.output:  # onnx-ir would let its type overwrite the input's
            if output.name in inputs and inputs[output.name].WhichOneof("value"):
                output.type.CopyFrom(inputs[output.name])
        for sparse in body.sparse_initializer:
            name, data = sparse.values.name, sparse.SerializeToString()
            if name in inputs:
                body.metadata_props.add(key=f"{_SPARSE_INITIALIZER}:{name}", value=data.hex())
            else:
                attributes = [_hidden(_SPARSE_INITIALIZER, data)]
                body.node.insert(
                    0, NodeProto(op_type="Constant", output=[name], attribute=attributes)
                )
        body.ClearField("sparse_initializer")


def reveal(body: Body) -> None:
    """Undo `hide`."""
    for declared in _types(body):
        if declared.opaque_type.domain == HIDDEN:
            declared.ParseFromString(bytes.fromhex(declared.opaque_type.name))
    for attribute in _attributes(body):
        if attribute.name.startswith(f"{HIDDEN}:"):
            attribute.ParseFromString(bytes.fromhex(attribute.s.decode()))
    if not isinstance(body, GraphProto):
        return
    for index in reversed(range(len(body.node))):
        node = body.node[index]
        if node.op_type == "Constant" and [a.name for a in node.attribute] == [_SPARSE_INITIALIZER]:
            sparse = body.sparse_initializer.add()
            sparse.ParseFromString(bytes.fromhex(node.attribute[0].s.decode()))
            sparse.values.name = node.output[0]
            del body.node[index]
    for entry in list(body.metadata_props):
        if entry.key.startswith(_SPARSE_INITIALIZER):
            body.sparse_initializer.add().ParseFromString(bytes.fromhex(entry.value))
            body.metadata_props.remove(entry)


def _hidden(name: str, data: bytes) -> AttributeProto:
    return AttributeProto(name=name, type=AttributeProto.STRING, s=data.hex().encode())


def _attributes(body: Body) -> Iterator[AttributeProto]:
    if isinstance(body, FunctionProto):
        yield from body.attribute_proto
    for node in body.node:
        yield from node.attribute


def _types(body: Body) -> list[TypeProto]:
    ends = [*body.input, *body.output] if isinstance(body, GraphProto) else []
    return [value.type for value in (*ends, *body.value_info)]


def _holds_map(declared: TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _holds_map(getattr(declared, kind).elem_type)
    return bool(kind == "map_type")


def _is_unsupported(attribute: AttributeProto) -> bool:
    if attribute.type == AttributeProto.STRINGS:
        return any(text.decode(errors="replace").encode() != text for text in attribute.strings)
    if attribute.type == AttributeProto.TYPE_PROTO:
        return _holds_map(attribute.tp)
    return attribute.type in _SPARSE and not attribute.ref_attr_name


def fixed_sizes(
    declared: onnx.TypeProto, dims: Mapping[str, int] | None = None
) -> list[int | None] | None:
    """A tensor's declared shape, with None for each dimension that may vary."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else (dims or {}).get(d.dim_param)
        for d in declared.tensor_type.shape.dim
    ]


def fits(
    declared: onnx.TypeProto, shape: tuple[int, ...], dims: Mapping[str, int] | None = None
) -> bool:
    if (sizes := fixed_sizes(declared, dims)) is None:
        return True
    return len(sizes) == len(shape) and all(
        a in (None, b) for a, b in zip(sizes, shape, strict=True)
    )


def proto_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs that are attributes of `node`."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs
