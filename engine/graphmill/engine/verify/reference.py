"""The source's side of a comparison: its samples, and the values that it computes from them."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.values import Array, Feeds, Store, is_float, subset
from graphmill.engine.verify.inputs.generate import Style
from graphmill.engine.verify.inputs.sizes import Sizing
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.tolerance import leaves

_STORES = 4
"""The number of samples that usually share the memory for stored values."""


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
    values: Store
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
        sample = Sample(feeds, Store(self.cleanup), origin, edge)
        for name, value in feeds.items():
            sample.values.add(name, value)
        try:
            self.fill(sample, [*self.taps, *self.program.network.outputs])
        except MemoryError as error:
            # Once the source has run, it is the made-up input that is at fault, not the machine.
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
