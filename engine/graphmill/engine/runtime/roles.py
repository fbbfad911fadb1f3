"""Reading from the graph what each input is for."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from graphmill.engine.runtime.network import Network, Step

# Operators whose output holds the numbers of their first input, perhaps moved.
_MOVES = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_KEEPS_SHAPE = {"Add", "Cast", "Div", "Identity", "Mul", "Relu", "Sub", "QuantizeLinear"}
_KEEPS_SHAPE |= {"DequantizeLinear", "DynamicQuantizeLinear"}
_CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv", "STFT"}
_LOOKUPS = {"Gather", "GatherElements", "com.microsoft.GatherBlockQuantized"}
_MAX_STEPS = 200


@dataclass
class Role:
    rows: int | None = None
    """The length of the shortest table that the input indexes."""
    sizes: dict[int, int] = field(default_factory=dict)
    """Sizes that a weight demands of it, by axis."""
    is_signal: bool = False
    """Whether it is convolved, like an image or a sound."""
    words: list[str] = field(default_factory=list)
    """Strings that the graph knows."""


def find_roles(network: Network) -> dict[str, Role]:
    readers = defaultdict(list)
    for step in network.steps:
        for position, name in enumerate(step.reads):
            readers[name].append((step, position))

    def uses(name: str, through: set[str]) -> Iterator[tuple[Step, int]]:
        pending, seen = deque([name]), set[Step]()
        while pending and len(seen) < _MAX_STEPS:
            for step, position in readers[pending.popleft()]:
                yield step, position
                is_data = position == 0 or step.operator in {"Concat", "Where", *_KEEPS_SHAPE}
                if step.operator in through and is_data and step not in seen:
                    seen.add(step)
                    pending.extend(step.makes)

    roles = {name: Role() for name in network.inputs if name not in network.defaults}
    for name, role in roles.items():
        for step, position in uses(name, {*_MOVES, "Where"}):
            table = _weight_shape(network, step.reads[0])
            if step.operator in _LOOKUPS and position == 1 and table:
                rows = table[_integer(step, "axis", 0) % len(table)]
                role.rows = min(rows, role.rows or rows)
            role.words += [
                w.decode(errors="replace") for a in step.node.attribute for w in a.strings
            ]
        convolved = uses(name, _MOVES | _KEEPS_SHAPE)
        role.is_signal = any(step.operator in _CONVOLUTIONS for step, _ in convolved)
        for step, position in uses(name, _KEEPS_SHAPE):
            weight = _weight_shape(network, step.reads[1]) if len(step.reads) > 1 else ()
            if position == 0 and len(weight) > 1:
                role.sizes |= _demands(step, weight)
    return roles


def signal_sizes(network: Network) -> list[int]:
    """Lengths and sides at which the convolutions would fill a table of positions."""
    stride, found = 1, []
    for step in network.steps:
        strides = [a.ints for a in step.node.attribute if a.name == "strides" and a.ints]
        stride *= strides[0][-1] if strides else 1
        shapes = [_weight_shape(network, name) for name in step.reads if step.operator == "Add"]
        for positions in (shape[-2] for shape in shapes if len(shape) > 1 and shape[-2] > 1):
            found += [math.isqrt(positions) * stride, positions * stride]
    return list(dict.fromkeys(found))[:4]


def _demands(step: Step, weight: tuple[int, ...]) -> dict[int, int]:
    if step.operator in ("Conv", "ConvInteger"):
        return {1: weight[1] * _integer(step, "group", 1)}
    if step.operator in ("MatMul", "MatMulInteger"):
        return {-1: weight[-2]}
    if step.operator == "Gemm":
        return {1 - _integer(step, "transA", 0): weight[_integer(step, "transB", 0)]}
    return {-1: weight[-1]} if step.operator in ("GRU", "LSTM", "RNN") else {}


def _weight_shape(network: Network, name: str) -> tuple[int, ...]:
    """The shape of a constant, seen through casts and dequantization."""
    while (step := network.maker.get(name)) and step.operator in _KEEPS_SHAPE - {"Add", "Sub"}:
        name = step.reads[0]
    return tuple(network.constants[name].shape.numpy()) if name in network.constants else ()


def _integer(step: Step, name: str, default: int) -> int:
    found: list[onnx.AttributeProto] = [a for a in step.node.attribute if a.name == name]
    return found[0].i if found else default
