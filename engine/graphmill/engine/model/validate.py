"""Refusing files that are not models, or that we would damage, with the reason."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, GraphProto, ModelProto

from graphmill.engine.errors import ModelError
from graphmill.engine.model.protos import Body

MAX_NODES = 1_000_000
MAX_NESTING = 24
"""Subgraphs within subgraphs. Protobuf itself gives up at about 32."""
_Operator = tuple[str, str, str]

_IMPOSTORS = [
    (rb"\Z", "the file is empty"),
    (rb"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|error)", "it is an HTML or XML page"),
    (rb"(?s).{4}ORTM", "it is in onnxruntime's .ort format"),
    (rb"(?s).{4}TFL3", "it is a TensorFlow Lite model"),
    (rb"PK\x03\x04", "it is a zip archive, such as a PyTorch checkpoint"),
    (rb"\x80[\x02-\x05]", "it is a Python pickle, such as a PyTorch checkpoint"),
    (rb"(?s).{3}\0{5}\{\"", "it is a safetensors file"),
    (rb"GGUF", "it is a GGUF file"),
    (rb"\x89HDF", "it is an HDF5 file"),
    (rb"\x1f\x8b", "it is compressed with gzip"),
    (rb"\0\x05\x16\x07", "it holds macOS file attributes"),
    (rb"\s*\{\s*\"", "it is JSON"),
    (rb"\s*<?\s*ir_version", "it is a model as text, not in the binary format"),
]


def impostor(head: bytes) -> str | None:
    """Name the format of a file that begins with `head`, if it is a known one other than ONNX."""
    if head.startswith(b"\x08"):  # the IR version, with which every writer begins
        return None
    return next((kind for pattern, kind in _IMPOSTORS if re.match(pattern, head)), None)


def check_model(model: ModelProto, bodies: Sequence[tuple[Body, int]]) -> None:
    """Raise ModelError unless passes can work on `model` and all of it can be saved again."""
    if not model.HasField("graph") or not model.ir_version:
        raise ModelError("not an ONNX model, or a truncated one: it has no graph or no IR version")
    if not model.opset_import:
        raise ModelError("it names no opset: the file is truncated, or older than ONNX 1.0")
    if (nodes := sum(len(body.node) for body, _ in bodies)) > MAX_NODES:
        raise ModelError(f"{nodes:,} nodes exceed the limit of {MAX_NODES:,}")
    if model.functions and _expanded_nodes(model) > MAX_NODES:
        raise ModelError(f"its local functions expand to more than {MAX_NODES:,} nodes")
    if max(depth for _, depth in bodies) > MAX_NESTING:
        raise ModelError(f"subgraphs are nested more deeply than the limit of {MAX_NESTING}")
    if model.training_info:
        raise ModelError("it holds training_info, which optimizing would invalidate")
    if model.configuration and model.ir_version < 11:
        raise ModelError("it has device configurations, which need IR version 11")
    data = model.SerializeToString()
    model.DiscardUnknownFields()
    if model.ByteSize() != len(data):
        raise ModelError("it has fields that this version of onnx does not know; upgrade onnx")
    try:
        _strict_model_type().FromString(data)
    except DecodeError:
        raise ModelError("the model is invalid: a name or a description is not UTF-8") from None
    for body in (model.graph, *model.functions):
        _check_names(body, [])  # type: ignore[arg-type]


def _expanded_nodes(model: ModelProto) -> int:
    """The nodes of the main graph once every call is inlined, as a runtime does on loading."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    operators = {key: Counter(_operators(function)) for key, function in functions.items()}
    calls = {key: [op for op in used if op in functions] for key, used in operators.items()}
    sizes: dict[_Operator, int] = {}

    def size(used: Counter[_Operator]) -> int:
        return min(sum(sizes.get(key, 1) * times for key, times in used.items()), MAX_NODES + 1)

    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = max(size(operators[key]), 1)
    except CycleError as error:
        raise ModelError(f"its local function {error.args[1][0][1]!r} calls itself") from None
    return size(Counter(_operators(model.graph)))


def _operators(body: Body) -> Iterator[_Operator]:
    for node in body.node:
        yield node.domain, node.op_type, node.overload
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _operators(graph)


@cache
def _strict_model_type() -> type[Message]:
    """ONNX's schema as proto3, whose parser checks that text is UTF-8; ONNX's own does not."""
    schema = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"
    return message_factory.GetMessages([schema])[ModelProto.DESCRIPTOR.full_name]


def _check_names(body: Body, outer: list[set[str]]) -> None:
    """Every value is defined once in its graph, and every use has a definition in scope."""
    if isinstance(body, GraphProto):
        weights = [tensor.name for tensor in body.initializer]
        weights += [sparse.values.name for sparse in body.sparse_initializer]
        if len(set(weights)) < len(weights) or "" in weights:
            raise ModelError("the model is invalid: its initializers do not have distinct names")
        defined = {*weights, *(value.name for value in body.input)}
        outputs = [value.name for value in body.output]
    else:
        defined, outputs = set(body.input), list(body.output)
    for node in body.node:
        for name in filter(None, node.output):
            if name in defined:
                raise ModelError(f"the model is invalid: {name!r} is defined twice")
            defined.add(name)
    scopes = [defined, *outer]
    used = [name for node in body.node for name in node.input if name not in defined]
    for name in filter(None, [*used, *outputs]):
        if not any(name in scope for scope in scopes):
            raise ModelError(f"the model is invalid: {name!r} is used but never defined")
    for node in body.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.UNDEFINED and not attribute.ref_attr_name:
                raise ModelError(f"the model is invalid: attribute {attribute.name!r} has no type")
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                _check_names(graph, scopes)
