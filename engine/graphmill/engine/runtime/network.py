"""A model's main graph as verification sees it: named values, and the steps that make them."""

import graphlib
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

import onnx
import onnx_ir as ir
from onnx import AttributeProto, NodeProto

from graphmill.engine.errors import ModelError
from graphmill.engine.model.protos import Outline, proto_bodies, proto_tensors
from graphmill.engine.model.wire import LARGE_BYTES

_RANDOM = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike"),
}


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the main graph."""

    node: NodeProto
    reads: tuple[str, ...]
    """Its inputs by position, then what its subgraphs take from outside."""
    makes: tuple[str, ...]

    @property
    def operator(self) -> str:
        return f"{self.node.domain}.{self.node.op_type}".lstrip(".")

    def recipe(self) -> tuple[str | bytes, ...]:
        """Equal for two steps that do the same to their inputs."""
        attributes = sorted(attribute.SerializeToString() for attribute in self.node.attribute)
        return (self.operator, self.node.overload, *attributes)


class Network:
    """Takes over `outline`, and seeds its random operators as those of `like` are."""

    def __init__(self, outline: Outline, like: "Network | None" = None) -> None:
        self.model = outline.proto
        graph = self.model.graph
        self.constants: dict[str, ir.TensorProtocol] = {
            tensor.name: outline.tensor(tensor) for tensor in graph.initializer
        }
        self.sparse = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        weights = {*self.constants, *self.sparse}
        fixed = weights if self.model.ir_version < 4 else ()
        self.inputs = {value.name: value.type for value in graph.input if value.name not in fixed}
        self.defaults = weights.intersection(self.inputs)
        """Inputs that a caller may leave out."""
        self.outputs = {value.name: value.type for value in graph.output}
        self.declared = {value.name: value.type for value in graph.value_info} | self.outputs
        self.opsets = {opset.domain: opset.version for opset in self.model.opset_import}
        self.seeds: dict[str, int] = seed_random(self.model, like.seeds if like else {})
        self.is_random = any(map(_is_random, _all_nodes(self.model)))
        self.has_loops = any(node.op_type == "Loop" for node in _all_nodes(self.model))
        steps = []
        for node in graph.node:
            if _is_tensor_constant(node):
                self.constants[node.output[0]] = outline.tensor(node.attribute[0].t)
            else:
                steps.append(Step(node, tuple(_reads(node)), tuple(node.output)))
        self.maker = {name: step for step in steps for name in step.makes if name}
        self.steps = _in_order(steps, self.maker)
        self.steps = self.needed(self.outputs)
        self.maker = {name: step for step in self.steps for name in step.makes if name}
        self.varying = set(self.inputs)
        """Values that depend on an input."""
        for step in self.steps:
            if not self.varying.isdisjoint(step.reads):
                self.varying.update(filter(None, step.makes))
        _embed_nested_tensors(outline)

    def needed(self, wanted: Iterable[str], given: Container[str] = ()) -> list[Step]:
        """The steps, in order, that make `wanted` afresh when they may read `given`."""
        pending, found = [self.maker[name] for name in wanted if name in self.maker], set()
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                made = (name for name in step.reads if name in self.maker and name not in given)
                pending.extend(self.maker[name] for name in made)
        return [step for step in self.steps if step in found]


def _is_tensor_constant(node: NodeProto) -> bool:
    is_constant = node.op_type == "Constant" and not node.domain and len(node.output) == 1
    return is_constant and len(node.attribute) == 1 and bool(node.attribute[0].HasField("t"))


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs:
            own = {value.name for value in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
            own.update(sparse.values.name for sparse in graph.sparse_initializer)
            own.update(name for inner in graph.node for name in inner.output)
            used = [name for inner in graph.node for name in _reads(inner)]
            used += [value.name for value in graph.output]
            yield from dict.fromkeys(name for name in used if name and name not in own)


def _in_order(steps: list[Step], maker: Mapping[str, Step]) -> list[Step]:
    earlier = {step: [maker[name] for name in step.reads if name in maker] for step in steps}
    place = {step: index for index, step in enumerate(steps)}
    if all(place[other] < place[step] for step in steps for other in earlier[step]):
        return steps
    try:
        return list(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError:
        raise ModelError("the graph has a cycle") from None


def _all_nodes(model: onnx.ModelProto) -> Iterator[NodeProto]:
    return (node for body, _ in proto_bodies(model) for node in body.node)


def _is_random(node: NodeProto) -> bool:
    trains = node.op_type == "Dropout" and len(node.input) > 2 and bool(node.input[2])
    return not node.domain and (trains or node.op_type in _RANDOM)


def seed_random(model: onnx.ModelProto, known: Mapping[str, int]) -> dict[str, int]:
    """Seed each random operator by its output's name; renamed ones pair off in order."""
    nodes = [node for node in _all_nodes(model) if _is_random(node) and node.output]
    nodes = [node for node in nodes if all(a.name != "seed" for a in node.attribute)]
    names = {node.output[0] for node in nodes}
    spare = cycle([seed for name, seed in known.items() if name not in names])
    seeds = {}
    for node in nodes:
        name = node.output[0]
        seeds[name] = known.get(name) or next(spare, zlib.crc32(name.encode()) % 2**23 + 1)
        seed = seeds[name] if node.op_type == "Dropout" else float(seeds[name])
        node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return seeds


def _embed_nested_tensors(outline: Outline) -> None:
    """Only the main graph's weights can be fed from outside; the rest travel with their node."""
    main = outline.proto.graph
    for body, _ in proto_bodies(outline.proto):
        if body is main:
            nodes = (node for node in main.node if not _is_tensor_constant(node))
            tensors = [t for n in nodes for a in n.attribute for t in (a.t, *a.tensors)]
        else:
            tensors = list(proto_tensors(body))
        for tensor in tensors:
            if tensor.external_data or len(tensor.raw_data) == LARGE_BYTES:
                tensor.raw_data = outline.tensor(tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
