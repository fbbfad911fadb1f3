"""Edge cases: inputs at the sizes and values where a wrong rewrite is most likely to show.

They are variations of an ordinary sample, drawn partly from the constants of the nodes that were
changed. The source may refuse any of them, and then it does not count.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import onnx

from graphmill.engine.model.operators import MOVES
from graphmill.engine.runtime import child
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.values import Array, Feeds, is_float
from graphmill.engine.settings import Settings
from graphmill.engine.verify.comparison import Comparison
from graphmill.engine.verify.inputs.generate import (
    EXTREME_RANGES,
    RANGES,
    WHOLE_RANGES,
    Range,
    generate,
)
from graphmill.engine.verify.inputs.roles import COMPARISONS
from graphmill.engine.verify.inputs.sizes import SCALES, Sizing, is_mask
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.reference import InputSearch, Sample, SampleOrigin

SMALL_WEIGHT_BYTES, SMALL_INPUT_BYTES = 4 << 20, 1 << 18
"""A model within both is cheap to run, and gets many more edge cases."""
_MAX_INPUT_BYTES = 64 << 20
_SPLIT_BUDGET_BYTES = 640 << 20
"""The weights that may be read in all, for the runs with unequal sizes under one name."""
_MAX_GROUPS = 6
_MANY_ROWS, _MANY_ROWS_BYTES = 128, 1 << 14
_THRESHOLDS = {"Clip", "Max", "Min", *COMPARISONS}
MAX_LIMIT, MAX_SMALL_LIMIT = 2048, 1 << 16
"""The largest cap that is tested, and the same for a model that is cheap to run."""
_MIN_LIMIT = 3
_BOUNDS = {"Clip", "Max", "Min", "Mod", *COMPARISONS}


@dataclass(frozen=True)
class Edge:
    label: str
    """What is special about it, to follow the word "with"."""
    make: Callable[[], Feeds]


@dataclass(frozen=True)
class Family:
    """Edge cases of one kind, of which the first `enough` that the source accepts are used."""

    edges: Sequence[Edge]
    enough: int


@dataclass(frozen=True)
class Limit:
    value: int
    seen: tuple[int, ...]
    """The size that is compared with the limit, in each sample."""


class EdgeCases:
    """The edge cases for comparing one result."""

    def __init__(self, search: InputSearch, comparison: Comparison, settings: Settings) -> None:
        self._search, self._comparison, self._settings = search, comparison, settings
        self._source, self._result = search.reference.program.network, comparison.program.network
        ordinary = [sample for sample in search.reference.samples if not sample.edge]
        self._generated = [sample for sample in ordinary if sample.origin]
        first = (self._generated or ordinary)[0]
        is_light = self._source.weight_bytes <= SMALL_WEIGHT_BYTES
        self.is_small = is_light and _size(first.feeds) <= SMALL_INPUT_BYTES
        cheapest = min(self._generated[:2] or ordinary, key=lambda sample: _size(sample.feeds))
        self._base = first if self.is_small else cheapest
        # With a newer opset or looser math, fused operators may treat such inputs differently.
        is_raised = self._result.opsets.get("", 0) > self._source.opsets.get("", 0)
        self._keeps_degenerate = not (settings.opset or is_raised or settings.math != "safe")

    def families(self) -> list[Family]:
        """Every family, with a smaller quota of each for a model that is costly to run."""
        values = max(1, min(3, SMALL_INPUT_BYTES // (_size(self._base.feeds) + 1)))
        quotas = [(self.values(), values), (list(self._degenerate_values()), values // 2)]
        splits = max(2, min(12, _SPLIT_BUDGET_BYTES // (self._source.weight_bytes + 1)))
        if origin := self._base.origin:
            quotas += [
                (list(self._past_limits(origin)), 4),
                (list(self._split_names(origin)), splits),
                (list(self._odd_sizes(origin)), 1),
                (list(self._empty(origin)), 2),
            ]
        return [Family(edges, 64 if self.is_small else quota) for edges, quota in quotas]

    def values(self) -> list[Edge]:
        """The base sample with other ranges of values. A small model also gets many more rows."""
        if not self._free_inputs(is_float) and not (
            self.is_small and self._free_inputs(_is_integer)
        ):
            return []
        constants = _constants((each[1:] for each in self._changed_steps()), self._source)
        styles = [*RANGES, *(EXTREME_RANGES if self._settings.math == "safe" else ())]
        if not self.is_small or self._only_moves_changed():
            draws = [(self._base.feeds, style) for style in RANGES]
        else:
            bases = [self._base.feeds, *self._with_many_rows()]
            draws = [(feeds, style) for style in styles for feeds in bases]
            varied = [RANGES[0], *(style for style in RANGES if style[1] in WHOLE_RANGES)]
            draws += [(bases[-1], style) for style in varied * (3 if len(bases) > 1 else 12)]
        return [
            Edge(label, partial(self._redrawn, feeds, style, constants, seed))
            for seed, (feeds, (label, style)) in enumerate(draws)
        ]

    def _only_moves_changed(self) -> bool:
        """Whether the graphs differ only in how they move data, so that few values will do."""
        balance = Counter[Any]()
        for side, network, step in self._changed_steps():
            if step.operator not in MOVES | {"ai.onnx.ml.ArrayFeatureExtractor"}:
                balance[step.recipe, repr(list(map(network.numbers, step.reads)))] += side
        return not any(balance.values())

    def _with_many_rows(self) -> Iterator[Feeds]:
        """A sample with a larger batch, if the source has run at two sizes of it."""
        origins = [sample.origin for sample in self._generated if sample.origin]
        batch = self._search.sizer.batch
        if any(len({o.sizing.sizes.get(s) for o in origins}) > 1 for s in batch):
            rows = min(_MANY_ROWS, 2 * _MANY_ROWS_BYTES // (_size(self._base.feeds) + 1))
            sizing = origins[0].sizing.resized(dict.fromkeys(batch, rows))
            yield from (edge.make() for edge in self._sized("", origins[0], sizing) if rows > 4)

    def _changed_steps(self) -> Iterator[tuple[int, Network, NetworkStep]]:
        """The steps that only the source has, marked -1, and those of the result, marked 1."""
        kept = self._comparison.segments.kept
        for side, network, same in (
            (-1, self._source, set(kept.values())),
            (1, self._result, kept),
        ):
            flat = network.flattened()
            yield from ((side, flat, step) for step in flat.steps if step not in same)

    def _free_inputs(self, is_kind: Callable[[Any], bool]) -> list[str]:
        """The inputs of one kind whose values can be changed freely."""
        return [
            name
            for name, role in self._search.roles.items()
            if is_kind(self._base.feeds[name])
            and not (is_mask(name) or role.decides_sizes or role.categories)
        ]

    def _redrawn(self, base: Feeds, style: Range, constants: Array, seed: int) -> Feeds:
        feeds, rng = dict(base), np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            for name in self._free_inputs(is_float):
                drawn = style(_moderate(constants, feeds[name]), feeds[name], rng)
                feeds[name] = np.asarray(drawn).astype(feeds[name].dtype)
            # Only some draws change the integers, which the source is more likely to refuse.
            for name in self._free_inputs(_is_integer) if style in WHOLE_RANGES else ():
                drawn, rows = style(constants, feeds[name], rng), self._search.roles[name].rows
                feeds[name] = np.asarray(drawn % rows if rows else drawn).astype(feeds[name].dtype)
        return feeds

    def _degenerate_values(self) -> Iterator[Edge]:
        if not self._keeps_degenerate:
            return
        feeds = self._base.feeds
        for name in (name for name in feeds if isinstance(feeds[name], np.ndarray)):
            if is_mask(name) or (feeds[name].dtype == bool and feeds[name].size > 1):
                yield Edge(f"all of {name!r} at 0", partial(_with, feeds, name, ..., 0))
                if self.is_small and is_float(feeds[name]):
                    lowest = np.finfo(np.float32 if feeds[name].itemsize > 2 else np.float16).min
                    yield Edge(f"all of {name!r} masked", partial(_with, feeds, name, ..., lowest))
        for name in self._free_inputs(is_float) if self.is_small else ():
            if feeds[name].size > 1:
                last = (-1,) * feeds[name].ndim
                yield Edge(f"a NaN in {name!r}", partial(_with, feeds, name, last, np.nan))

    def _empty(self, origin: SampleOrigin) -> Iterator[Edge]:
        """Set each dimension to 0. The source may then accept other sizes than it usually does."""
        # LSTM and GRU abort on an empty input, which without a fork would end this process.
        if not (self._keeps_degenerate and child.CAN_FORK):
            return
        sizings = [origin.sizing]
        distinct = next(self._search.sizer.proposals(SCALES[0], origin.sizing.symbols))
        if self.is_small and distinct != origin.sizing:
            sizings.append(distinct)
        for sizing in sizings:
            for symbol in _independent(sizing):
                yield from self._sized(f"{symbol} at 0", origin, sizing.resized({symbol: 0}))

    def _odd_sizes(self, origin: SampleOrigin) -> Iterator[Edge]:
        """Sizes that strides do not divide, and 1, at which a dimension broadcasts."""
        sizer, sizing = self._search.sizer, origin.sizing
        symbols = _independent(sizing) if self.is_small else list(sizer.signals)
        groups = [
            [s for s in symbols if s not in sizer.batch],
            [s for s in symbols if s in sizer.batch],
        ]
        for group in filter(None, groups):
            for more in (1, 2, 3, -1, 6) if self.is_small else (1,):
                sizes = {symbol: max(sizing.sizes[symbol] + more, 1) for symbol in group}
                yield from self._sized(_describe(sizes), origin, sizing.resized(sizes))
        for symbol in symbols if self.is_small else ():
            yield from self._sized(f"{symbol} at 1", origin, sizing.resized({symbol: 1}))

    def _past_limits(self, origin: SampleOrigin) -> Iterator[Edge]:
        """Sizes just beyond each constant that a changed node compares a size with."""
        samples = [s for s in self._generated if s.origin and s.origin.switches == origin.switches]
        for limit in unreached_limits(self._comparison, samples[:2], self.is_small):
            for sizing in _beyond(limit, [s.origin.sizing for s in samples[:2] if s.origin]):
                sizes = {s: n for s, n in sizing.sizes.items() if n > origin.sizing.sizes.get(s, 0)}
                yield from self._sized(_describe(sizes), origin, sizing)

    def _split_names(self, origin: SampleOrigin) -> Iterator[Edge]:
        """Different sizes for axes that share a name, which onnxruntime does not enforce."""
        if self._generated[0].origin and not self._search.sizer.signals:
            origin = self._generated[0].origin  # its batch is not 1, where that runs
        sizing, sizer = origin.sizing, self._search.sizer
        shapes = sizing.shapes()
        for symbol, groups in _axes_by_symbol(sizing).items():
            if len(groups) < 2 or self._settings.dim_group(symbol) is not None:
                continue
            name, axis = groups[0][0]
            size, groups = shapes[name][axis], groups[:_MAX_GROUPS]
            others = {n for s, n in sizing.sizes.items() if s != symbol and s not in sizer.batch}
            sizes = [size + (32 if symbol in sizer.signals else 3), *([1] * self._keeps_degenerate)]
            pairs = [[*a, *b] for a, b in combinations(groups, 2)] if len(groups) > 3 else []
            for axes in (*groups, *pairs):
                spans_cache = all(is_mask(name) for name, _ in axes) and symbol not in sizer.batch
                for other in [*(size + n for n in sorted(others) if spans_cache), *sizes]:
                    label = (
                        f"axis {axes[0][1]} of {axes[0][0]!r} at {other}, other {symbol} at {size}"
                    )
                    if other != size:
                        yield from self._sized(label, origin, _with_axes_at(sizing, axes, other))

    def _sized(self, label: str, origin: SampleOrigin, sizing: Sizing) -> Iterator[Edge]:
        shapes, roles = sizing.shapes(), self._search.roles
        if 4 * sum(map(math.prod, shapes.values())) <= _MAX_INPUT_BYTES:
            arguments = self._source, roles, shapes, origin.style, 0, origin.switches
            yield Edge(label, partial(generate, *arguments))


def _size(feeds: Feeds) -> int:
    return sum(getattr(value, "nbytes", 0) for value in feeds.values())


def _is_integer(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _with(feeds: Feeds, name: str, index: Any, value: Any) -> Feeds:
    changed = feeds[name].copy()
    changed[index] = value
    return {**feeds, name: changed}


def _constants(changed: Iterator[tuple[Network, NetworkStep]], source: Network) -> Array:
    """The moderate numbers in the changed steps and in the source's thresholds."""
    steps = [*changed, *((source, s) for s in source.steps if s.operator in _THRESHOLDS)]
    numbers = [n for network, step in steps for name in step.reads for n in network.numbers(name)]
    attributes = (a for _, step in steps for a in step.node.attribute)
    numbers += [a.f for a in attributes if a.type == onnx.AttributeProto.FLOAT]
    return np.unique([1.0, *(float(n) for n in numbers if 1e-3 <= abs(n) <= 1e6)])


def _moderate(constants: Array, like: Array) -> Array:
    """Those constants whose squares fit the type."""
    return constants[np.abs(constants) <= 100] if like.itemsize <= 2 else constants


def _independent(sizing: Sizing) -> list[str]:
    return [symbol for symbol in sizing.sizes if symbol not in sizing.sums]


def _describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{symbol} at {size}" for symbol, size in sizes.items())


def _beyond(limit: Limit, sizings: Sequence[Sizing]) -> Iterator[Sizing]:
    """Grow the dimensions that the limited size depends on, until it is at and past the limit."""
    low, high = sorted(zip(limit.seen, sizings, strict=True), key=lambda pair: pair[0])
    grown = [s for s in _independent(high[1]) if high[1].sizes[s] > low[1].sizes.get(s, 0)]
    for target in (limit.value + 1, limit.value * 5 // 4 + 3, limit.value) if grown else ():
        sizes = {symbol: -(-high[1].sizes[symbol] * target // high[0]) for symbol in grown}
        yield high[1].resized(sizes)


def _axes_by_symbol(sizing: Sizing) -> dict[str, list[list[tuple[str, int]]]]:
    """The axes of each symbol, in groups that stay together, like the layers of a cache."""
    groups: dict[str, dict[Any, list[tuple[str, int]]]] = defaultdict(lambda: defaultdict(list))
    is_layered = len(sizing.symbols) > _MAX_GROUPS
    for name, symbols in sizing.symbols.items():
        stem = re.sub(r"\d+|keys?|values?", "", name) if is_layered else name
        for axis, symbol in enumerate(symbols):
            if isinstance(symbol, str):
                groups[symbol][stem, axis].append((name, axis))
    return {symbol: list(by_stem.values()) for symbol, by_stem in groups.items()}


def _with_axes_at(sizing: Sizing, axes: Sequence[tuple[str, int]], size: int) -> Sizing:
    symbols = {
        name: [size if (name, axis) in axes else symbol for axis, symbol in enumerate(shape)]
        for name, shape in sizing.symbols.items()
    }
    return replace(sizing, symbols=symbols)


def unreached_limits(
    comparison: Comparison, samples: Sequence[Sample], is_small: bool
) -> list[Limit]:
    """The constants in changed nodes that cap a dynamic size, where no sample exceeds the cap."""
    reference, kept = comparison.reference, comparison.segments.kept
    sides: list[tuple[Network, Any, Callable[[Sample, list[str]], Feeds]]] = [
        (reference.program.network, set(kept.values()), reference.values),
        (comparison.program.network, kept, comparison.result_values),
    ]
    limits, most = [], MAX_SMALL_LIMIT if is_small else MAX_LIMIT
    for network, same, values_in in sides:
        steps = (step for step in network.steps if step not in same)
        bounds = [bound for step in steps for bound in _bounds(network, step) if bound[1] <= most]
        with suppress(RunError):
            values = [values_in(sample, [name for name, *_ in bounds]) for sample in samples]
            for name, limit, measure in bounds:
                seen = tuple(measure(each[name]) for each in values)
                if len(set(seen)) > 1 and 0 < max(seen) <= limit:
                    limits.append(Limit(limit, seen))
    return sorted(set(limits), key=lambda limit: (limit.value, limit.seen))


def limited_values(network: Network, steps: Sequence[NetworkStep]) -> list[str]:
    """The values that `unreached_limits` will read for these steps."""
    return [name for step in steps for name, *_ in _bounds(network, step)]


def _bounds(network: Network, step: NetworkStep) -> Iterator[tuple[str, int, Callable[[Any], int]]]:
    """Each value that `step` compares with a constant, the constant, and how to measure it."""
    found: list[tuple[str, Any, Callable[[Any], int]]] = []
    if step.operator == "Slice":
        starts, ends, axes = (
            step.attribute(name) or network.numbers(step.operand(position))
            for position, name in enumerate(("starts", "ends", "axes"), start=1)
        )
        for bounds in (starts, ends):
            for bound, axis in zip(bounds, axes or range(len(bounds)), strict=False):
                found.append((step.reads[0], abs(bound), partial(_length, axis)))
    elif step.operator in _BOUNDS:
        numbers = [number for name in step.reads for number in network.numbers(name)]
        found += [(name, n, _largest) for name in step.reads for n in numbers if type(n) is int]
    for name, limit, measure in found:
        if name in network.varying and _MIN_LIMIT <= limit <= MAX_SMALL_LIMIT:
            yield name, limit, measure


def _length(axis: int, value: Any) -> int:
    return int(value.shape[axis]) if -value.ndim <= axis < value.ndim else 0


def _largest(value: Any) -> int:
    return int(np.max(value, initial=0))
