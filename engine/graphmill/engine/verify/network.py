"""A graph as verification sees it: named values, and the steps that make them."""

import copy
import graphlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, GraphProto, NodeProto

from graphmill.engine.errors import ModelError
from graphmill.engine.model.noise import seed_for
from graphmill.engine.model.operators import RESHAPES, SHAPE_READERS, is_random
from graphmill.engine.model.protos import Outline, proto_bodies, proto_subgraphs, proto_tensors
from graphmill.engine.model.tensors import LITERALS
from graphmill.engine.model.wire import LARGE_BYTES

_KEEPS_NUMBERS = RESHAPES | {"Cast", "CastLike", "Identity"}
_MAX_SETTING_SIZE = 8


@dataclass(frozen=True, eq=False)
class NetworkStep:
    """A node, with the names of all that it reads and makes."""

    node: NodeProto
    reads: tuple[str, ...]
    """Its inputs by position, then what its subgraphs take from outside."""
    makes: tuple[str, ...]

    @classmethod
    def of(cls, node: NodeProto) -> "NetworkStep":
        outer = (name for body in proto_subgraphs(node) for name in outer_reads(body))
        return cls(node, (*node.input, *outer), tuple(node.output))

    @cached_property
    def operator(self) -> str:
        return f"{self.node.domain}.{self.node.op_type}".lstrip(".")

    @cached_property
    def recipe(self) -> tuple[str | bytes, ...]:
        """Equal for two steps that do the same to their inputs."""
        attributes = sorted(attribute.SerializeToString() for attribute in self.node.attribute)
        return (self.operator, self.node.overload, *attributes)

    @cached_property
    def bodies(self) -> list[GraphProto]:
        """The node's subgraphs."""
        return list(proto_subgraphs(self.node))

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (a for a in self.node.attribute if a.name == name)
        return next(map(onnx.helper.get_attribute_value, found), default)

    def operand(self, position: int) -> str:
        """The name of an input, or the empty name if the node has none there."""
        return self.reads[position] if position < len(self.node.input) else ""


class Network:
    """A graph as named values and the steps that make them, without dead steps.

    It edits `outline`, which the caller must not use again. Its random operators get the seeds of
    those in `like`.
    """

    def __init__(self, outline: Outline, like: "Network | None" = None) -> None:
        _inline_control_flow(outline.proto)
        self.model = outline.proto
        graph = self.model.graph
        self.opsets = {opset.domain: opset.version for opset in self.model.opset_import}
        self.seeds: dict[str, int] = seed_random(self.model, like.seeds if like else {})
        self.is_random = any(map(_is_random, _all_nodes(self.model)))
        self.operators = {node.op_type for node in _all_nodes(self.model)}
        """The operator types of every graph and function, without their domains."""
        self.has_loops = "Loop" in self.operators
        self.constants: dict[str, ir.TensorProtocol] = {}
        self.sparse: dict[str, onnx.SparseTensorProto] = {}
        _embed_nested_tensors(outline)
        steps = self._read_graph(graph, outline.tensor)
        weights = {*self.constants, *self.sparse}
        fixed = weights if self.model.ir_version < 4 else ()
        self.inputs = {value.name: value.type for value in graph.input if value.name not in fixed}
        self.defaults = weights.intersection(self.inputs)
        """Inputs that a caller may leave out."""
        self.outputs = {value.name: value.type for value in graph.output}
        self.declared = {value.name: value.type for value in graph.value_info} | self.outputs
        self._connect(steps)

    @property
    def weight_bytes(self) -> int:
        """The size of the numeric constants and the subgraphs."""
        numeric = (t for t in self.constants.values() if t.dtype is not ir.DataType.STRING)
        nested = (body for step in self.steps for body in step.bodies)
        return sum(tensor.nbytes for tensor in numeric) + sum(body.ByteSize() for body in nested)

    def needed(self, wanted: Iterable[str], given: Container[str] = ()) -> list[NetworkStep]:
        """The steps, in order, that make `wanted` afresh when they may read `given`."""
        pending, found = [self.maker[name] for name in wanted if name in self.maker], set()
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                made = (name for name in step.reads if name in self.maker and name not in given)
                pending.extend(self.maker[name] for name in made)
        return [step for step in self.steps if step in found]

    def inputs_behind(self, names: Iterable[str]) -> set[str]:
        """The inputs whose elements, and not only whose shapes, can change `names`."""
        reached = set(names)
        for step in reversed(self.steps):
            if step.operator not in SHAPE_READERS and not reached.isdisjoint(step.makes):
                reached.update(filter(None, step.reads))
        return reached & self.inputs.keys()

    def numbers(self, name: str) -> list[Any]:
        """The elements of a small numeric constant, seen through casts and reshapes."""
        while (step := self.maker.get(name)) and step.operator in _KEEPS_NUMBERS:
            name = step.reads[0]
        tensor = None if name in self.defaults else self.constants.get(name)
        if tensor is None or tensor.size > _MAX_SETTING_SIZE or tensor.dtype is ir.DataType.STRING:
            return []
        return [n for n in tensor.numpy().reshape(-1).tolist() if not isinstance(n, complex)]

    def subgraph(self, body: GraphProto) -> "Network":
        """A subgraph of one of the steps as a network, whose inputs include what it captures."""
        inner = copy.copy(self)
        captured = outer_reads(body)
        fixed = [name for name in captured if name not in self.defaults]
        inner.constants = {name: self.constants[name] for name in fixed if name in self.constants}
        inner.sparse = {name: self.sparse[name] for name in fixed if name in self.sparse}
        names = [value.name for value in body.input]
        names += [n for n in captured if n not in inner.constants and n not in inner.sparse]
        inner.inputs, inner.defaults = dict.fromkeys(names, onnx.TypeProto()), set()
        steps = inner._read_graph(body, ir.serde.deserialize_tensor)
        made, inner.outputs = {name for step in steps for name in step.makes}, {}
        for index, output in enumerate(body.output):
            name = output.name
            if name in inner.outputs or name not in made:  # each output needs a name of its own
                name = f"{name} (output {index})"
                steps.append(
                    NetworkStep.of(onnx.helper.make_node("Identity", [output.name], [name]))
                )
            inner.outputs[name] = output.type
        inner.declared = {value.name: value.type for value in body.value_info} | inner.outputs
        inner._connect(steps)
        return inner

    def flattened(self) -> "Network":
        """A view for analysis, not for running, that lists the steps of all subgraphs too."""
        flat = copy.copy(self)
        flat.constants, flat.sparse, flat.steps = dict(self.constants), dict(self.sparse), []
        pending = self.steps[::-1]
        while pending:
            flat.steps.append(step := pending.pop())
            for body in step.bodies:
                pending += flat._read_graph(body, ir.serde.deserialize_tensor)[::-1]
        flat.maker = {name: step for step in flat.steps for name in step.makes if name}
        return flat

    def _read_graph(
        self, graph: GraphProto, read: Callable[[onnx.TensorProto], ir.TensorProtocol]
    ) -> list[NetworkStep]:
        """Add the graph's weights and Constant nodes to the constants, and return its steps."""
        self.constants |= {tensor.name: read(tensor) for tensor in graph.initializer}
        self.sparse |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        steps = []
        for node in graph.node:
            if (value := _constant_attribute(node)) is None:
                steps.append(NetworkStep.of(node))
            elif value.name in LITERALS:
                literal = np.array(onnx.helper.get_attribute_value(value), LITERALS[value.name])
                self.constants[node.output[0]] = ir.Tensor(literal)
            else:
                self.constants[node.output[0]] = read(value.t)
        return steps

    def _connect(self, steps: list[NetworkStep]) -> None:
        self.maker = {name: step for step in steps for name in step.makes if name}
        self.steps = _in_order(steps, self.maker)
        self.steps = self.needed(self.outputs)
        self.maker = {name: step for step in self.steps for name in step.makes if name}
        self.varying = set(self.inputs)
        """Values that depend on an input."""
        for step in self.steps:
            if not self.varying.isdisjoint(step.reads):
                self.varying.update(filter(None, step.makes))


def outer_reads(graph: GraphProto) -> list[str]:
    """The values that a subgraph takes from the graphs around it."""
    own = {value.name for value in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for inner in graph.node for name in inner.output)
    used = [name for inner in graph.node for name in NetworkStep.of(inner).reads]
    used += [value.name for value in graph.output]
    return list(dict.fromkeys(name for name in used if name and name not in own))


def _constant_attribute(node: NodeProto) -> AttributeProto | None:
    """The value of a Constant node, if it is a dense tensor or numbers."""
    if node.op_type != "Constant" or node.domain or len(node.output) != 1:
        return None
    value = node.attribute[0] if len(node.attribute) == 1 else None
    return value if value and (value.HasField("t") or value.name in LITERALS) else None


def _inline_control_flow(model: onnx.ModelProto) -> None:
    """Inline the local functions if they hold subgraphs, so that each branch can be reached."""
    if any(any(proto_subgraphs(node)) for function in model.functions for node in function.node):
        from onnx.inliner import inline_local_functions

        with suppress(RuntimeError):  # such as for another opset; a call then counts as one node
            model.CopyFrom(inline_local_functions(model))


def _in_order(steps: list[NetworkStep], maker: Mapping[str, NetworkStep]) -> list[NetworkStep]:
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
    return not node.domain and is_random(node.op_type, node.input)


def seed_random(model: onnx.ModelProto, known: Mapping[str, int]) -> dict[str, int]:
    """Seed each random operator, and return the seeds by the name of its output.

    An operator gets the `known` seed of its name. If it was renamed, it gets the next unused one.
    """
    nodes = [node for node in _all_nodes(model) if _is_random(node) and node.output]
    nodes = [node for node in nodes if all(a.name != "seed" for a in node.attribute)]
    names = {node.output[0] for node in nodes}
    spare = cycle([seed for name, seed in known.items() if name not in names])
    seeds = {}
    for node in nodes:
        name = node.output[0]
        seeds[name] = known.get(name) or next(spare, seed_for(name))
        seed = seeds[name] if node.op_type == "Dropout" else float(seeds[name])
        node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return seeds


def _embed_nested_tensors(outline: Outline) -> None:
    """Load the tensors of subgraphs and attributes. Only the main graph's can be fed later."""
    main = outline.proto.graph
    for body, _ in proto_bodies(outline.proto):
        if body is main:
            nodes = (node for node in main.node if not _constant_attribute(node))
            tensors = [t for n in nodes for a in n.attribute for t in (a.t, *a.tensors)]
        else:
            tensors = list(proto_tensors(body))
        for tensor in tensors:
            if tensor.external_data or len(tensor.raw_data) == LARGE_BYTES:
                tensor.raw_data = outline.tensor(tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
