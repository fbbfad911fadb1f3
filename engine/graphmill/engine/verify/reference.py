"""The source's side of a comparison: finding inputs that it runs on, and keeping its values.

The user's samples come first, and then generated ones.
"""

import math
import mmap
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from graphmill.engine.model.protos import fits
from graphmill.engine.runtime.faults import RunError, TimedOut, Unverifiable
from graphmill.engine.runtime.values import Array, Feeds, is_float
from graphmill.engine.samples.dataset import Dataset
from graphmill.engine.settings import Settings, asks_for_lossy
from graphmill.engine.verify.inputs.generate import Style, generate, overrides, switch_settings
from graphmill.engine.verify.inputs.roles import find_roles
from graphmill.engine.verify.inputs.sizes import SCALES, Scale, Sizer, Sizing
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.tolerance import leaves

RESIDENT_BYTES = 256 << 20
_SPILL_BYTES = 1 << 20
_STORES = 4
"""The number of samples that usually share the memory for stored values."""
MAX_GUESSES = 24
"""Sizings tried for one sample, for each reading of the names and each style of values."""
MAX_INPUT_BYTES = 1 << 30
_FEWEST_GIVEN, _MOST_GIVEN, _GIVEN_BUDGET_BYTES = 4, 64, 512 << 20
"""Verification follows every inner value, so a model with more weights gets fewer samples."""


class ValueStore(Mapping[str, Any]):
    """Named values, of which large ones go to a temporary file beyond `RESIDENT_BYTES`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._held: dict[str, Any] = {}
        self._spilled: dict[str, tuple[int, Any, tuple[int, ...], int]] = {}
        self._held_bytes = 0
        self._file: BinaryIO | None = None

    def add(self, name: str, value: Any, share: int = 1) -> None:
        """Keep `value`. `share` stores divide the memory between them."""
        size = getattr(value, "nbytes", 0)
        fits = size < _SPILL_BYTES or self._held_bytes + size <= RESIDENT_BYTES // share
        if fits or value.dtype == object:
            self._held[name] = value
            self._held_bytes += size
            return
        self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        offset = self._file.seek(
            self._file.tell() + -self._file.tell() % mmap.ALLOCATIONGRANULARITY
        )
        self._file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        self._file.flush()
        self._spilled[name] = (offset, value.dtype, value.shape, size)

    def __getitem__(self, name: str) -> Any:
        if name in self._held:
            return self._held[name]
        offset, dtype, shape, size = self._spilled[name]
        assert self._file is not None
        pages = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        return np.frombuffer(pages, dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._held or name in self._spilled

    def __iter__(self) -> Iterator[str]:
        return iter([*self._held, *self._spilled])

    def __len__(self) -> int:
        return len(self._held) + len(self._spilled)


class RenamedValues(Mapping[str, Any]):
    """Stored values under other names. None is read until it is asked for.

    `names` maps each new name to a stored one. Those that are not stored now are left out.
    """

    def __init__(self, values: Feeds, names: Mapping[str, str]) -> None:
        self._values = values
        self._names = {new: old for new, old in names.items() if old in values}

    def __getitem__(self, name: str) -> Any:
        return self._values[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def subset(values: Feeds, names: Iterable[str]) -> RenamedValues:
    """Those of `names` that are in `values` now."""
    return RenamedValues(values, {name: name for name in names})


@dataclass(frozen=True)
class SampleOrigin:
    """How a sample was generated, so that others like it can be."""

    sizing: Sizing
    style: Style
    switches: dict[str, int]


@dataclass(frozen=True, eq=False)
class Sample:
    """Inputs on which the source runs."""

    feeds: Feeds
    values: ValueStore
    """The feeds, and the source's values as far as they were asked for."""
    origin: SampleOrigin | None = None
    edge: str | None = None
    """For an edge case, what is special about it, such as `N at 0`."""


@dataclass
class Reference:
    """Runs the source, and keeps its outputs and the inner values named in `taps`."""

    program: Program
    cleanup: ExitStack
    taps: Collection[str] = ()
    samples: list[Sample] = field(default_factory=list)
    stores: int = _STORES
    latest: Sample | None = None
    """The sample that was compared last. After a failure it is the one that shows the fault."""
    _has_run: bool = False

    def run(
        self, feeds: Feeds, origin: SampleOrigin | None = None, edge: str | None = None
    ) -> Sample:
        """Run the source on `feeds`, without adding the sample to `samples`. Raises RunError."""
        sample = Sample(feeds, ValueStore(self.cleanup), origin, edge)
        for name, value in feeds.items():
            sample.values.add(name, value)
        try:
            self.fill(sample, [*self.taps, *self.program.network.outputs])
        except MemoryError as error:
            # If the source has run before, this generated input is too large, and can be skipped.
            if not (self._has_run and (origin or edge)):
                raise
            raise RunError(f"the source asks for too much memory: {error}") from None
        self._has_run = True
        return sample

    def fill(self, sample: Sample, names: Iterable[str]) -> None:
        """Make sure that the sample has the source's values of `names`."""
        missing = [name for name in dict.fromkeys(names) if name not in sample.values]
        if missing:
            for name, value in self.program.run(subset(sample.values, sample.values), missing):
                sample.values.add(name, value, self.stores)

    def values(self, sample: Sample, names: Collection[str]) -> Feeds:
        """The source's values of `names`."""
        self.fill(sample, names)
        return subset(sample.values, names)

    def is_informative(self, sample: Sample) -> bool:
        """Whether every output holds numbers, and some output is not one number repeated."""
        outputs = self._pool(self.program.network.outputs, [sample])
        numeric = all(_numbers(leaf).size for leaf in outputs if leaf.size)
        return numeric and (not sample.feeds or any(x.size == 1 or _varies([x]) for x in outputs))

    def why_uninformative(self) -> str | None:
        """Say why agreeing outputs on these samples would prove nothing, if that is so."""
        network = self.program.network
        for name in network.outputs:
            pool = self._pool([name], self.samples)
            if any(leaf.size for leaf in pool) and not any(_numbers(leaf).size for leaf in pool):
                return f"output {name!r} is NaN or infinite on every input tried"
        varying = [name for name in network.outputs if name in network.varying]
        if varying and not any(map(self.varies, varying)):
            return "the outputs are constant on every input tried"
        return None

    def varies(self, name: str) -> bool:
        """Whether the samples hold at least two different numbers for this value."""
        return _varies(self._pool([name], self.samples))

    def _pool(self, names: Collection[str], samples: list[Sample]) -> list[Array]:
        return [leaf for s in samples for name in names for leaf in leaves(s.values[name])]


def _numbers(array: Array) -> Array:
    return array[np.isfinite(array)] if is_float(array) else array.reshape(-1)


def _varies(arrays: Iterable[Array]) -> bool:
    first = None
    for numbers in (numbers for numbers in map(_numbers, arrays) if numbers.size):
        first = numbers[0] if first is None else first
        if (numbers != first).any():
            return True
    return False


class InputSearch:
    """Finds inputs that the source runs on, and adds them to a reference. Caveats go to `notes`."""

    def __init__(
        self,
        reference: Reference,
        settings: Settings,
        given: Dataset | None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        self._given, self._dims = given, {**settings.dims, **(dims or {})}
        self.reference, self.notes = reference, list[str]()
        self._network, self._settings = reference.program.network, settings
        self.roles = find_roles(self._network)
        self.sizer = Sizer(self._network, self.roles, settings, self._dims)
        self._styles, self._readings = list(Style), self.sizer.readings()
        self._first_error = ""

    def find_all(self) -> None:
        """Add every ordinary sample. Raises Unverifiable if there is none."""
        self.read_given()
        try:
            self._generate()
        except Unverifiable:
            if not self.reference.samples:
                raise

    def find_one(self) -> Sample | None:
        """The user's first sample that runs, or else a generated one."""
        try:
            self.read_given()
            switches = switch_settings(self._network, self.roles)
            found = (self._search(0, SCALES[0], each, self._styles) for each in switches)
            return next(iter(self.reference.samples), None) or next(filter(None, found), None)
        except Unverifiable:
            return next(iter(self.reference.samples), None)

    def read_given(self) -> None:
        if self._given is None:
            return
        network, dims = self._network, self._dims
        count = min(_GIVEN_BUDGET_BYTES // (network.weight_bytes or 1), _MOST_GIVEN)
        is_data_set = asks_for_lossy(self._settings)  # the samples are then meant for the gates
        requests = self._given.spread(max(0 if is_data_set else count, _FEWEST_GIVEN))
        self.reference.stores += len(requests)
        for request in requests:
            feeds = {name: v for name, v in request.feeds.items() if name in network.inputs}
            if not all(fits(network.inputs[name], v.shape, dims) for name, v in feeds.items()):
                continue  # a pass asks for other sizes than the build's
            if sample := self._try(feeds):
                self.reference.samples.append(sample)
            else:
                name = request.path.name
                self.notes.append(f"the source does not run on {name}: {self._first_error}")
                self._first_error = ""
        if self._given.misfits and not requests:
            self.notes.append(f"no given sample fits: {self._given.misfits[0]}")

    def _generate(self) -> None:
        found: list[Sample] = []
        for switches in switch_settings(self._network, self.roles):
            found += self._at_each_scale(switches, len(found))
        if not found:
            raise Unverifiable(f"the source runs on no input that was tried: {self._first_error}")
        sizings = [sample.origin.sizing for sample in found if sample.origin]
        if fixed := self.sizer.unvaried(sizings):
            self.notes.append(f"the source ran at only one size of {', '.join(fixed)}")
        changed = overrides(self._network)
        if changed and (overridden := self._try({**found[-1].feeds, **changed})):
            found.append(overridden)
        self.reference.samples += found

    def _at_each_scale(self, switches: dict[str, int], seed: int) -> list[Sample]:
        first, second, last = SCALES
        if not (sample := self._search(seed, first, switches, self._styles)):
            return []
        found: list[Sample | None] = [sample]
        if self.roles:
            found.append(self._search(seed + 1, second, switches, self._styles))
        if self.sizer.has_lengths:
            found.append(self._search(seed + 2, last, switches, self._styles[:1], max_guesses=2))
        return list(filter(None, found))

    def _search(
        self,
        seed: int,
        scale: Scale,
        switches: dict[str, int],
        styles: Sequence[Style],
        max_guesses: int = MAX_GUESSES,
    ) -> Sample | None:
        """The first informative sample, or else one that at least runs."""
        guesses = [
            guess
            for symbols in self._readings
            for guess in islice(self.sizer.proposals(scale, symbols), max_guesses)
        ]
        fallback = None
        for style in styles:
            if not (sample := self._first_that_runs(guesses, style, switches, seed)):
                continue
            assert sample.origin
            guesses, fallback = [sample.origin.sizing], fallback or sample
            self._readings.sort(key=lambda symbols: symbols != guesses[0].symbols)
            if self.reference.is_informative(sample):
                self._styles = sorted(self._styles, key=lambda other: other is not style)
                return sample
        return fallback

    def _first_that_runs(
        self, guesses: Iterable[Sizing], style: Style, switches: dict[str, int], seed: int
    ) -> Sample | None:
        for sizing in guesses:
            shapes = sizing.shapes()
            if 4 * sum(map(math.prod, shapes.values())) > MAX_INPUT_BYTES:
                self._first_error = self._first_error or "its inputs would take more than 1 GiB"
                continue
            feeds = generate(self._network, self.roles, shapes, style, seed, switches)
            if sample := self._try(feeds, SampleOrigin(sizing, style, switches)):
                return sample
        return None

    def _try(self, feeds: Feeds, origin: SampleOrigin | None = None) -> Sample | None:
        try:
            return self.reference.run(feeds, origin)
        except TimedOut as error:
            raise Unverifiable(f"in the source, {error}") from None
        except RunError as error:
            self._first_error = self._first_error or str(error)
            return None
