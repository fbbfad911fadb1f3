"""Guessing sizes for the dynamic dimensions that agree with each other and with the weights.

Each axis of an input has a fixed size or a symbol, and axes with one symbol get one size. The
symbols start from the declared names. Only running the source tells which guess is right.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import onnx

from graphmill.engine.model.protos import fixed_sizes
from graphmill.engine.settings import Settings
from graphmill.engine.verify.inputs.roles import Role, signal_sizes
from graphmill.engine.verify.network import Network

_SIGNAL_SIZES = (64, 224, 256, 512)
_SOUND_SIZES = (4000, 16000)
_LONG_SIZES = (128, 512, 4000, 16000)
_MAX_PIXELS = 1 << 21

Shapes = dict[str, tuple[int, ...]]
Symbols = Mapping[str, Sequence[int | str]]
"""For each input, the size or symbol of each axis."""


@dataclass(frozen=True)
class Scale:
    """The sizes of one sample: the batch, and the shortest of its lengths, which all differ."""

    batch: int
    length: int


SCALES = (Scale(2, 9), Scale(1, 16), Scale(3, 1))
"""With these, every dimension takes two sizes, and is 1 once. The last gets only a few guesses."""


@dataclass(frozen=True)
class Sizing:
    """One guess at the shapes of all inputs."""

    symbols: Symbols
    sizes: Mapping[str, int]
    """The size of each free symbol."""
    sums: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    """Symbols whose size is the sum of others, like a mask over a cache and new tokens."""

    def shapes(self) -> Shapes:
        sizes = dict(self.sizes)
        for total, terms in self.sums.items():
            sizes[total] = sum(sizes[t] if isinstance(t, str) else t for t in terms)
        return {
            name: tuple(sizes[s] if isinstance(s, str) else s for s in shape)
            for name, shape in self.symbols.items()
        }

    def resized(self, sizes: Mapping[str, int]) -> "Sizing":
        return replace(self, sizes={**self.sizes, **sizes})


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def tensor_type(declared: onnx.TypeProto) -> onnx.TypeProto:
    """The type of the tensors in a sequence or optional, or else `declared` itself."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


class Sizer:
    """Proposes sizings for the inputs of a network."""

    def __init__(
        self,
        network: Network,
        roles: Mapping[str, Role],
        settings: Settings,
        dims: Mapping[str, int],
    ):
        named = {name: _symbols(network.inputs[name], settings, dims) for name in roles}
        demanded: dict[int | str, int] = {}
        for name, role in roles.items():
            for axis, size in role.sizes.items():
                if -len(named[name]) <= axis < len(named[name]):
                    demanded.setdefault(named[name][axis], size)
        self._symbols = {
            name: [demanded.get(s, s) if isinstance(s, str) else s for s in shape]
            for name, shape in named.items()
        }
        self.signals: dict[str, int] = {}
        """The symbols of images and sounds, each with the number of dynamic axes of its input."""
        for name in (name for name, role in roles.items() if role.is_signal):
            free = [s for s in self._symbols[name][1:] if isinstance(s, str)]
            self.signals |= dict.fromkeys(free, len(free))
        others = _free({n: s for n, s in self._symbols.items() if not roles[n].is_signal})
        self._shares_unnamed_signal = any(s.startswith("?") and s in self.signals for s in others)
        every = _free(self._symbols)
        firsts = [shape[0] for shape in self._symbols.values() if shape and shape[0] in every]
        self.batch = {s for s in every if "batch" in s.lower()} or set(map(str, firsts[:1]))
        self._tables = signal_sizes(network) if self.signals else []
        self._settings = settings

    @property
    def has_lengths(self) -> bool:
        return bool(self._lengths(self._symbols))

    def unvaried(self, used: Sequence[Sizing]) -> list[str]:
        """The dynamic dimensions that have the same size in all of `used`."""
        sizes: dict[int | str, set[int]] = {symbol: set() for symbol in _free(self._symbols)}
        for shapes in (sizing.shapes() for sizing in used):
            for name, symbols in self._symbols.items():
                for symbol, size in zip(symbols, shapes[name], strict=True):
                    sizes.get(symbol, set()).add(size)
        return [str(symbol) for symbol, seen in sizes.items() if len(seen) < 2]

    def readings(self) -> list[Symbols]:
        """Guesses at which axes have the same size.

        The first follows the declared names. The others allow for exporters' usual mistakes, such
        as one name for the lengths of the new tokens and of the mask.
        """
        first = next(iter(self._symbols), None)
        batch = min(self.batch, default=None)

        def reading(symbol_for: Callable[[str, str], str]) -> Symbols:
            return {
                name: [
                    s if isinstance(s, int) or self._is_tied(s) else symbol_for(name, s)
                    for s in shape
                ]
                for name, shape in self._symbols.items()
            }

        def own_mask(name: str, symbol: str) -> str:
            return f"{symbol} of the mask" if is_mask(name) else symbol

        def own_cache(name: str, symbol: str) -> str:
            is_cache = len(self._symbols[name]) > 3 and not is_mask(name)
            return f"{symbol} of the cache" if is_cache else own_mask(name, symbol)

        def batched_state(name: str, symbol: str) -> str:
            return batch if batch and name != first and symbol.startswith("?") else symbol

        found = [self._symbols, *map(reading, (own_mask, own_cache, batched_state))]
        if self._shares_unnamed_signal:  # a recurrent state is not as long as the sound
            found.insert(0, found.pop())
        return [symbols for index, symbols in enumerate(found) if symbols not in found[:index]]

    def proposals(self, scale: Scale, symbols: Symbols) -> Iterator[Sizing]:
        """Distinct guesses for one reading, the likeliest and most informative first."""
        free, seen = _free(symbols), []
        guesses = [
            guess.resized(dict.fromkeys(self.batch, batch))
            for batch in (scale.batch, 1)
            for guess in self._guesses(scale, symbols)
        ]
        # What looked like a batch may be a length too.
        guesses += [Sizing(symbols, dict.fromkeys(free, size)) for size in (scale.length, 1)]
        guesses += self._long_guesses(scale, symbols)
        for guess in map(_with_named_sums, guesses):
            if (shapes := guess.shapes()) not in seen:
                seen.append(shapes)
                yield guess

    def _is_tied(self, symbol: str) -> bool:
        return symbol in self.batch or self._settings.dim_group(symbol) is not None

    def _lengths(self, symbols: Symbols) -> list[str]:
        return [s for s in _free(symbols) if s not in self.batch and s not in self.signals]

    def _guesses(self, scale: Scale, symbols: Symbols) -> Iterator[Sizing]:
        grown = 1 + scale.length // 16
        first = {symbol: 32 * (grown + index % 2) for index, symbol in enumerate(self.signals)}
        lengths = list(self._length_guesses(scale, symbols))
        yield from (guess.resized(first) for guess in lengths)
        rank = max(self.signals.values(), default=0)
        ladder = [*self._tables, *_SIGNAL_SIZES, *(_SOUND_SIZES if rank == 1 else ())]
        for size in ladder if rank else ():
            for side in dict.fromkeys([size * grown, size]):
                if side**rank <= _MAX_PIXELS:
                    yield lengths[0].resized(dict.fromkeys(self.signals, side))

    def _long_guesses(self, scale: Scale, symbols: Symbols) -> Iterator[Sizing]:
        """Guesses with long axes, which a reflecting Pad, a wide pool or a TopK may need."""
        free = _free(symbols)
        for size in (size * (1 + scale.length // 16) for size in _LONG_SIZES):
            sizes = {symbol: scale.batch if symbol in self.batch else size for symbol in free}
            for guess in (Sizing(symbols, sizes), Sizing(symbols, dict.fromkeys(free, size))):
                if all(math.prod(shape) <= _MAX_PIXELS for shape in guess.shapes().values()):
                    yield guess

    def _length_guesses(self, scale: Scale, symbols: Symbols) -> Iterator[Sizing]:
        lengths = self._lengths(symbols)
        distinct = {s: scale.length + 4 * (index % 8) for index, s in enumerate(lengths)}
        masked = {s for name, shape in symbols.items() if is_mask(name) for s in shape}
        # A mask spans the cache and the new tokens together.
        totals = [s for s in lengths if s in masked or "total" in s.lower()]
        for total in totals[::-1][:2]:
            for terms in combinations([s for s in lengths if s != total][:3], 2):
                yield Sizing(symbols, distinct, {total: terms})
        yield Sizing(symbols, distinct)
        for total in totals[:2]:  # one new token, whose dimension is fixed
            for other in (s for s in lengths[:3] if s != total):
                yield Sizing(symbols, distinct, {total: (other, 1)})
        yield Sizing(symbols, dict.fromkeys(lengths, scale.length))
        yield Sizing(symbols, dict.fromkeys(lengths, 2 * scale.length + 14 & ~7))


def _free(symbols: Symbols) -> list[str]:
    every = (s for shape in symbols.values() for s in shape if isinstance(s, str))
    return list(dict.fromkeys(every))


def _with_named_sums(guess: Sizing) -> Sizing:
    """Honour names such as `past + sequence`."""
    named = {symbol: re.split(r"\s*\+\s*", symbol) for symbol in guess.sizes if "+" in symbol}
    sums = {s: terms for s, terms in named.items() if all(term in guess.sizes for term in terms)}
    return replace(guess, sums={**guess.sums, **sums})


def _symbols(
    declared: onnx.TypeProto, settings: Settings, dims: Mapping[str, int]
) -> list[int | str]:
    """An input's sizes and symbols. Unnamed axes at the same position get the same symbol."""
    declared = tensor_type(declared)
    if (sizes := fixed_sizes(declared, dims)) is None:
        return ["batch", "?1"]
    names = [dim.dim_param.strip("?") for dim in declared.tensor_type.shape.dim]
    names = [name and (settings.dim_group(name) or name) for name in names]
    return [
        size if size is not None else names[axis] or f"?{axis}" for axis, size in enumerate(sizes)
    ]
