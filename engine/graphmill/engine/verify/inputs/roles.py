"""Reading from the graph what each input is for, so that valid values can be made for it."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from graphmill.engine.model.operators import MOVES
from graphmill.engine.verify.network import Network, NetworkStep

_KEEPS_NUMBERS = MOVES | {"Cast", "CastLike", "Pad", "ai.onnx.ml.ArrayFeatureExtractor"}
_KEEPS_SHAPE = {"Add", "Cast", "Div", "Identity", "Mul", "Relu", "Sub", "QuantizeLinear"}
_KEEPS_SHAPE |= {"DequantizeLinear", "DynamicQuantizeLinear"}
_CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv", "STFT"}
_LOOKUPS = {"Gather", "GatherElements", "com.microsoft.GatherBlockQuantized"}
COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_CATEGORY_LISTS = ("cats_int64s", "cats_strings", "keys_int64s", "keys_strings")
_CACHE_POSITIONS = {
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
}
# By position: max_length, min_length, and for BeamSearch num_beams and num_return_sequences.
_GENERATION_SETTINGS = {
    "com.microsoft.BeamSearch": {1: 32, 2: 1, 3: 2, 4: 1},
    "com.microsoft.WhisperBeamSearch": {1: 32, 2: 1, 3: 2, 4: 1},
    "com.microsoft.GreedySearch": {1: 32, 2: 1},
    "com.microsoft.Sampling": {1: 32, 2: 1},
}
# The positions of the operands whose elements decide how much an operator computes.
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
    "Loop": (0,),
    **{operator: tuple(values) for operator, values in _GENERATION_SETTINGS.items()},
}
_MAX_STEPS = 200


@dataclass
class Role:
    """What the graph does with one input."""

    rows: int | None = None
    """The length of the shortest table that the input indexes."""
    sizes: dict[int, int] = field(default_factory=dict)
    """Sizes that a weight demands of it, by axis."""
    is_signal: bool = False
    """Whether it is convolved, like an image or a sound."""
    words: list[str] = field(default_factory=list)
    """Strings that the operators which read it mention."""
    categories: dict[int | None, list[Any]] = field(default_factory=dict)
    """The values that an encoder knows, by column, or under None for the whole input."""
    compared_with: list[int] = field(default_factory=list)
    """Whole numbers that it is compared with, such as a sample rate."""
    setting: int | None = None
    """A valid value, if it is a setting of a text generation operator."""
    decides_sizes: bool = False
    """Whether its elements decide the size of a tensor, so that extreme ones could fill memory."""


def find_roles(network: Network) -> dict[str, Role]:
    """The role of each input that has no default."""
    graph = _Uses(network.flattened())
    sizes = [
        step.operand(position)
        for step in graph.network.steps
        for position in _SIZE_OPERANDS.get(step.operator, ())
    ]
    deciding = graph.network.inputs_behind(filter(None, sizes))
    roles = {}
    for name in (name for name in network.inputs if name not in network.defaults):
        role = roles[name] = Role(decides_sizes=name in deciding)
        _read_values(graph, name, role)
        _read_sizes(graph, name, role)
    return roles


def signal_sizes(network: Network) -> list[int]:
    """Input sizes for which the convolutions give as many positions as the model has embeddings."""
    stride, found = 1, []
    for step in network.steps:
        stride *= (step.attribute("strides") or [1])[-1]
        shapes = [_weight_shape(network, name) for name in step.reads if step.operator == "Add"]
        for positions in (shape[-2] for shape in shapes if len(shape) > 1 and shape[-2] > 1):
            found += [math.isqrt(positions) * stride, positions * stride]
    return list(dict.fromkeys(found))[:4]


class _Uses:
    """Follows a value to the steps that use it."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._readers = defaultdict(list)
        for step in network.steps:
            for position, name in enumerate(step.node.input):
                self._readers[name].append((step, position))

    def of(
        self, name: str, through: Container[str]
    ) -> Iterator[tuple[NetworkStep, int, list[int]]]:
        """Each reader of `name`, or of what the operators in `through` make of it.

        With it come the position at which it reads, and the columns of `name` that reach it,
        where only some do.
        """
        pending, seen = deque([(name, list[int]())]), set[NetworkStep]()
        for _ in range(max(_MAX_STEPS, 4 * len(self._readers[name]))):
            if not pending:
                return
            value, columns = pending.popleft()
            for step, position in self._readers[value]:
                yield step, position, columns
                is_data = position == 0 or step.operator in {"Concat", "Where", *_KEEPS_SHAPE}
                if step.operator in through and is_data and step not in seen:
                    seen.add(step)
                    pending += [(made, self._columns(step, columns)) for made in step.makes if made]

    def _columns(self, step: NetworkStep, columns: list[int]) -> list[int]:
        """The columns that are left after `step` has picked some of `columns`."""
        numbers, picked = self.network.numbers, []
        is_gather = step.operator == "Gather" and step.attribute("axis") in (1, -1)
        if (
            is_gather
            or step.operator == "ai.onnx.ml.ArrayFeatureExtractor"
            or (step.operator == "Slice" and numbers(step.operand(3)) in ([1], [-1]))
        ):
            picked = numbers(step.operand(1))
        if picked and columns:
            return [columns[index] for index in picked if -len(columns) <= index < len(columns)]
        return picked or columns


def _read_values(graph: _Uses, name: str, role: Role) -> None:
    network = graph.network
    for step, position, columns in graph.of(name, {*_KEEPS_NUMBERS, "Where"}):
        if step.operator in _LOOKUPS and position == 1:
            if table := _weight_shape(network, step.reads[0]):
                rows = table[step.attribute("axis", 0) % len(table)]
                role.rows = min(rows, role.rows or rows)
        elif step.operator in COMPARISONS:
            numbers = network.numbers(step.reads[1 - position])
            role.compared_with += [int(n) for n in numbers if abs(n) < 2**31 and n == int(n)]
        elif step.operator in _GENERATION_SETTINGS:
            role.setting = _GENERATION_SETTINGS[step.operator].get(position)
        role.words += [w.decode(errors="replace") for a in step.node.attribute for w in a.strings]
        if known := next(filter(None, map(step.attribute, _CATEGORY_LISTS)), None):
            known = [c.decode(errors="replace") if isinstance(c, bytes) else c for c in known]
            for column in columns or [None]:  # type: ignore[list-item]
                role.categories.setdefault(column, known)


def _read_sizes(graph: _Uses, name: str, role: Role) -> None:
    convolved = graph.of(name, _KEEPS_NUMBERS | _KEEPS_SHAPE)
    role.is_signal = any(step.operator in _CONVOLUTIONS for step, *_ in convolved)
    for step, position, _ in graph.of(name, _KEEPS_SHAPE):
        if position == 0:
            role.sizes |= _demanded_sizes(graph.network, step)
        elif position in _CACHE_POSITIONS.get(step.operator, ()):
            role.sizes |= _cache_sizes(graph, step)


def _demanded_sizes(network: Network, step: NetworkStep) -> dict[int, int]:
    """The sizes, by axis, that a layer's weight demands of its first input."""
    if step.operator == "com.microsoft.MatMulNBits":
        return {-1: step.attribute("K")}
    if len(weight := _weight_shape(network, step.operand(1))) < 2:
        return {}
    if step.operator in ("Conv", "ConvInteger"):
        return {1: weight[1] * step.attribute("group", 1)}
    if step.operator in ("MatMul", "MatMulInteger"):
        return {-1: weight[-2]}
    if step.operator == "Gemm":
        return {1 - step.attribute("transA", 0): weight[step.attribute("transB", 0)]}
    return {-1: weight[-1]} if step.operator in ("GRU", "LSTM", "RNN") else {}


def _cache_sizes(graph: _Uses, attention: NetworkStep) -> dict[int, int]:
    """The heads and head size of a key-value cache, from the layer that follows the attention."""
    heads = attention.attribute("num_heads") or 1
    sizes = {1: attention.attribute("kv_num_heads", heads)}
    for step, position, _ in graph.of(attention.makes[0], _KEEPS_SHAPE):
        if position == 0 and (width := _demanded_sizes(graph.network, step).get(-1)):
            return sizes | {-1: width // heads}
    scale = attention.attribute("scale")
    return sizes | {-1: round(scale**-2)} if scale else sizes


def _weight_shape(network: Network, name: str) -> tuple[int, ...]:
    """The shape of a constant, seen through casts and dequantization."""
    while (step := network.maker.get(name)) and step.operator in _KEEPS_SHAPE - {"Add", "Sub"}:
        name = step.reads[0]
    return tuple(network.constants[name].shape.numpy()) if name in network.constants else ()
