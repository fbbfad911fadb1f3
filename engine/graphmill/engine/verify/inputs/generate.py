"""Generating values for inputs: ordinary ones that a model accepts, and extreme ranges."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx

from graphmill.engine.model.protos import fixed_sizes
from graphmill.engine.runtime.faults import Unverifiable
from graphmill.engine.runtime.values import Array, is_float
from graphmill.engine.verify.inputs.roles import Role
from graphmill.engine.verify.inputs.sizes import Shapes, is_mask, tensor_type
from graphmill.engine.verify.network import Network

_WORDS = ["a", "The cat", "é", "b"]
_MAX_SWITCHES = 8
Range = Callable[[Array, Array, np.random.Generator], Array]
"""Takes the graph's constants and an ordinary input, and returns other values of that shape."""


class Style(Enum):
    """A range of values. Each is tried in turn, until the source runs and its outputs vary."""

    WIDE = auto()
    POSITIVE = auto()
    FAINT = auto()
    LOUD = auto()


_FLOATS = {Style.POSITIVE: (0.1, 0.9), Style.FAINT: (-0.1, 0.1), Style.LOUD: (1.0, 30.0)}
_INTEGERS = {Style.WIDE: (1, 9), Style.POSITIVE: (0, 1), Style.FAINT: (0, 0), Style.LOUD: (1, 1)}


def generate(
    network: Network,
    roles: Mapping[str, Role],
    shapes: Shapes,
    style: Style,
    seed: int,
    switches: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Seeded values of these shapes. An input named in `switches` is filled with that number."""
    rng = np.random.default_rng(seed)
    sequences = [shape for shape in shapes.values() if len(shape) > 1]
    feeds: dict[str, Any] = {}
    for name, shape in shapes.items():
        declared, role = network.inputs[name], roles[name]
        if declared.HasField("map_type") and role.words:
            feeds[name] = {word: float(rng.uniform(0.1, 2)) for word in role.words}
            continue
        element = tensor_type(declared).tensor_type.elem_type
        if element not in onnx.helper.get_all_tensor_dtypes():
            raise Unverifiable(f"input {name!r} is of a type that cannot be generated")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
        is_list = any(
            t.HasField("sequence_type") for t in (declared, declared.optional_type.elem_type)
        )
        count = 2 + seed % 2 if is_list else 1
        items = [
            _tensor(name, role, dtype, shape, sequences, style, rng, seed) for _ in range(count)
        ]
        if switches and name in switches:
            items = [np.full(shape, switches[name]).astype(dtype)] * count
        feeds[name] = items if is_list else items[0]
    return feeds


def switch_settings(network: Network, roles: Mapping[str, Role]) -> list[dict[str, int]]:
    """Values for the single numbers that choose between branches, such as a sample rate.

    Each is set to the constants that the graph compares it with, and to a value on either side.
    """
    choices = {}
    for name, role in roles.items():
        sizes = fixed_sizes(network.inputs[name])
        if role.compared_with and sizes is not None and all(size == 1 for size in sizes):
            low, high = min(role.compared_with), max(role.compared_with)
            others = [high + 1, *([low - 1] if low > 0 else [])]
            choices[name] = list(dict.fromkeys([*role.compared_with, *others]))[:_MAX_SWITCHES]
    if not choices or "If" not in network.operators:
        return [{}]
    first = {name: values[0] for name, values in choices.items()}
    changes = [{name: value} for name, values in choices.items() for value in values[1:]]
    return [first, *(first | change for change in changes)][:_MAX_SWITCHES]


def overrides(network: Network) -> dict[str, Any]:
    """Other values for the small float inputs that have a default."""
    small = {n: network.constants[n] for n in network.inputs if n in network.constants}
    arrays = {name: tensor.numpy() for name, tensor in small.items() if tensor.size <= 1 << 16}
    return {n: np.asarray(a * 1.25 + 0.125, a.dtype) for n, a in arrays.items() if is_float(a)}


def _tensor(
    name: str,
    role: Role,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    sequences: list[tuple[int, ...]],
    style: Style,
    rng: np.random.Generator,
    seed: int,
) -> Array:
    data: Any
    if dtype.kind == "O":
        data = rng.choice(role.words or _WORDS, shape)
    elif role.setting is not None:
        data = np.full(shape, role.setting)
    elif is_mask(name) and len(shape) > 1 and not role.is_signal:
        data = _mask(shape)
    elif dtype.kind == "b":
        data = rng.random(shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, seed % 2)
    elif "float" in dtype.name or dtype.kind == "c":
        if style is not Style.WIDE:
            data = rng.uniform(*_FLOATS[style], shape)
        elif sequences and len(shape) < 2 and np.prod(shape) <= 4:  # a speed, a temperature
            data = rng.uniform(0.7, 1.2, shape)
        else:
            data = rng.standard_normal(shape, np.float32)
    elif role.rows and style is not Style.FAINT:
        data = rng.integers(0, role.rows if style is Style.WIDE else min(role.rows, 2), shape)
    elif sequences and len(shape) < 2 and "len" in name.lower() and style is not Style.FAINT:
        longest = min(sequences[0][1:])
        data = np.maximum(longest - 2 * np.arange(np.prod(shape)), 1).reshape(shape)
    elif dtype.itemsize == 1 and style is Style.WIDE:
        data = rng.integers(0, 256, shape)
    else:
        data = rng.integers(*_INTEGERS[style], shape, endpoint=True)
        if style is Style.WIDE and dtype.kind == "i" and np.prod(shape) > 4:
            data *= rng.choice([-1, 1], shape)
    return _with_categories(np.asarray(data).astype(dtype), role, rng)


def _with_categories(array: Array, role: Role, rng: np.random.Generator) -> Array:
    """Draw each column that an encoder reads from the categories that the encoder knows."""
    for column, known in role.categories.items():
        if isinstance(known[0], str) != (array.dtype.kind == "O"):
            continue
        if column is None or not array.ndim:
            array[...] = rng.choice(known, array.shape)
        elif -array.shape[-1] <= column < array.shape[-1]:
            array[..., column] = rng.choice(known, array.shape[:-1])
    return array


def _mask(shape: tuple[int, ...]) -> Array:
    """Ones, with the last row padded at its end."""
    mask = np.ones(shape)
    if mask.size and shape[-1] > 2:
        mask[-1, ..., -(shape[-1] // 3) :] = 0
    return mask


def _near(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    """Values on both sides of the constants, among ordinary ones."""
    factors = rng.choice([0.97, 1.03, 1.3, 2.3, -1.03], like.shape) * rng.uniform(0.99, 1.01)
    near = rng.choice(constants, like.shape) * factors
    return np.where(rng.random(like.shape) < 0.7, near, like)


def _multiples(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    """The rounded constants, their multiples, and their neighbours."""
    factors = rng.choice([0, 0, 1, 1, 1, 2, 3, 5, 7], like.shape)
    multiples = rng.choice(np.rint(constants), like.shape) * factors
    return np.asarray(multiples + rng.choice([0] * 8 + [-1, 1], like.shape))


def _counts(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    """Counts, whose sums tie with each other or land exactly on a threshold."""
    return rng.integers(0, rng.choice([4, 12, 40]), like.shape)


def _halves(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    return rng.integers(-5, 6, like.shape) / 2


def _bits(constants: Array, like: Array, rng: np.random.Generator) -> Array:
    return rng.integers(0, 2, like.shape)


def _scaled(factor: float, half_factor: float) -> Range:
    """Scale the ordinary values, by `half_factor` in 16 bits, where squares soon overflow."""
    return lambda constants, like, rng: like * (factor if like.itemsize > 2 else half_factor)


RANGES: list[tuple[str, Range]] = [
    ("values near the graph's constants", _near),
    ("whole numbers", _multiples),
    ("very small values", _scaled(1e-3, 0.05)),
    ("counts", _counts),
    ("large values", _scaled(30, 8)),
    ("ties", _bits),
    ("halves", _halves),
]
"""Each range with its description."""
EXTREME_RANGES: list[tuple[str, Range]] = [
    ("tiny values", _scaled(1e-5, 0.02)),
    ("very large values", _scaled(2000, 20)),
]
WHOLE_RANGES = (_multiples, _counts)
