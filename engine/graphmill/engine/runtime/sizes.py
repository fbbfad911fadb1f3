"""Guessing sizes for the dynamic dimensions that agree with each other and with the weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import onnx

from graphmill.engine.runtime.declared import fixed_sizes
from graphmill.engine.runtime.network import Network
from graphmill.engine.runtime.roles import Role, signal_sizes

_SIGNAL_SIZES = (64, 224, 256, 512)
_SOUND_SIZES = (4000, 16000)
_MAX_PIXELS = 1 << 21

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Scale:
    """The sizes of one sample: the batch, and the first of a run of distinct lengths."""

    batch: int
    length: int


SCALES = (Scale(2, 9), Scale(1, 16), Scale(3, 1))
"""Every dimension takes two sizes, and is 1 once. The last scale is not searched for."""


def tensor_type(declared: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


class Sizer:
    """Proposes shapes for all inputs. Only running the source tells which are right."""

    def __init__(self, network: Network, roles: Mapping[str, Role], dims: Mapping[str, int]):
        self._symbols = {name: _symbols(network.inputs[name], dims) for name in roles}
        self._demanded = dict(dims)
        self._signals: dict[str, int] = {}  # with the number of dimensions that grow together
        for name, role in roles.items():
            symbols = self._symbols[name]
            for axis, size in role.sizes.items():
                if -len(symbols) <= axis < len(symbols) and isinstance(symbols[axis], str):
                    self._demanded.setdefault(str(symbols[axis]), size)
            free = [s for s in symbols[1:] if isinstance(s, str) and s not in self._demanded]
            self._signals |= dict.fromkeys(free if role.is_signal else (), len(free))
        shapes = self._symbols.values()
        every = dict.fromkeys(s for shape in shapes for s in shape if isinstance(s, str))
        self._free = [s for s in every if s not in self._demanded]
        firsts = [shape[0] for shape in shapes if shape and shape[0] in self._free]
        named = [symbol for symbol in self._free if "batch" in symbol.lower()]
        self._batch = set(named or firsts[:1])
        self._lengths = [s for s in self._free if s not in self._batch and s not in self._signals]
        self._masked = {s for name in roles if "mask" in name.lower() for s in self._symbols[name]}
        self._tables = signal_sizes(network) if self._signals else []

    @property
    def has_lengths(self) -> bool:
        return bool(self._lengths)

    def unvaried(self, used: Sequence[Shapes]) -> list[str]:
        """The dynamic dimensions that have the same size in all of `used`."""
        sizes: dict[int | str, set[int]] = {symbol: set() for symbol in self._free}
        for name, symbols in self._symbols.items():
            for axis, symbol in enumerate(symbols):
                sizes.get(symbol, set()).update(shapes[name][axis] for shapes in used)
        return [str(symbol) for symbol, seen in sizes.items() if len(seen) < 2]

    def proposals(self, scale: Scale) -> Iterator[Shapes]:
        """Distinct guesses, the likeliest and most telling first."""
        seen = []
        for batch in (scale.batch, 1):
            for sizes in self._guesses(scale):
                shapes = self._shapes(sizes | dict.fromkeys(self._batch, batch))
                if shapes not in seen:
                    seen.append(shapes)
                    yield shapes
        for size in (scale.length, 1):  # what looked like a batch may be a length too
            if (shapes := self._shapes(dict.fromkeys(self._free, size))) not in seen:
                seen.append(shapes)
                yield shapes

    def _guesses(self, scale: Scale) -> Iterator[dict[str, int]]:
        grown = 1 + scale.length // 16
        first = {symbol: 32 * (grown + index % 2) for index, symbol in enumerate(self._signals)}
        for lengths in self._length_guesses(scale):
            yield lengths | first
        rank = max(self._signals.values(), default=0)
        ladder = [*self._tables, *_SIGNAL_SIZES, *(_SOUND_SIZES if rank == 1 else ())]
        for size in ladder if rank else ():
            for side in dict.fromkeys([size * grown, size]):
                if side**rank <= _MAX_PIXELS:
                    yield next(self._length_guesses(scale)) | dict.fromkeys(self._signals, side)

    def _length_guesses(self, scale: Scale) -> Iterator[dict[str, int]]:
        distinct = {s: scale.length + 4 * (index % 8) for index, s in enumerate(self._lengths)}
        # A mask spans the cache and the new tokens together.
        totals = [s for s in self._lengths if s in self._masked or "total" in s.lower()]
        for total in totals[::-1][:2]:
            for a, b in combinations([s for s in self._lengths if s != total][:3], 2):
                yield distinct | {total: distinct[a] + distinct[b]}
        yield distinct
        for total in totals[:2]:  # one new token, whose dimension is fixed
            for other in self._lengths[:3]:
                yield distinct | {total: distinct[other] + 1}
        yield dict.fromkeys(self._lengths, scale.length)
        yield dict.fromkeys(self._lengths, 2 * scale.length + 14 & ~7)

    def _shapes(self, sizes: dict[str, int]) -> Shapes:
        sizes = sizes | self._demanded
        for symbol in self._free:
            terms = re.split(r"\s*\+\s*", symbol)
            if len(terms) > 1 and all(term in sizes for term in terms):
                sizes[symbol] = sum(sizes[term] for term in terms)
        return {
            name: tuple(sizes[s] if isinstance(s, str) else s for s in shape)
            for name, shape in self._symbols.items()
        }


def _symbols(declared: onnx.TypeProto, dims: Mapping[str, int]) -> list[int | str]:
    """Dimensions without a name are taken to agree with others at their place."""
    declared = tensor_type(declared)
    if (sizes := fixed_sizes(declared, dims)) is None:
        return ["batch", "?1"]
    names = [dim.dim_param.strip("?") for dim in declared.tensor_type.shape.dim]
    return [
        size if size is not None else names[axis] or f"?{axis}" for axis, size in enumerate(sizes)
    ]
