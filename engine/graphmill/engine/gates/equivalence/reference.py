"""The source's side of a comparison: inputs on which it runs, and the values that it makes."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from graphmill.engine.runtime.faults import RunError, TimedOut, Unverifiable
from graphmill.engine.runtime.generate import Style, generate, overrides
from graphmill.engine.runtime.network import Network
from graphmill.engine.runtime.program import Program
from graphmill.engine.runtime.roles import find_roles
from graphmill.engine.runtime.samples import read_sample, sample_paths
from graphmill.engine.runtime.sizes import SCALES, Scale, Shapes, Sizer
from graphmill.engine.runtime.tolerance import leaves
from graphmill.engine.runtime.values import Feeds, Store, Subset, is_float
from graphmill.engine.settings import Settings

MAX_GUESSES = 24
"""Shapes tried for one sample, in each style of values."""
MAX_INPUT_BYTES = 1 << 30


@dataclass(frozen=True)
class Sample:
    feeds: Feeds
    values: Store
    """The feeds, and the source's values as far as they were asked for."""


class Reference:
    """Finds samples for a source, keeping its outputs and the values in `taps` on the way."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        taps: Collection[str],
        cleanup: ExitStack,
        limit: int = len(SCALES),
    ) -> None:
        self.program = Program(network, settings.threads, settings.verify.libraries)
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self._network, self._cleanup = network, cleanup
        self._taps = [*taps, *network.outputs]
        self._error = ""
        self._share = len(SCALES) + len(paths := sample_paths(settings.verify.inputs))
        misfits = []
        for path in paths:
            if isinstance(feeds := read_sample(path, network, settings.dims), str):
                misfits.append(feeds)
            elif sample := self._try(feeds):
                self.samples.append(sample)
            else:
                self.notes.append(f"the source does not run on {path.name}: {self._error}")
        if misfits and len(misfits) == len(paths):
            self.notes.append(f"no given sample fits: {misfits[0]}")
        try:
            self._generate(settings, SCALES[:limit])
        except Unverifiable:
            if not self.samples:
                raise

    def fill(self, sample: Sample, names: Iterable[str]) -> None:
        """Make sure that the sample has the source's values of `names`."""
        missing = [name for name in dict.fromkeys(names) if name not in sample.values]
        for name, value in self.program.run(Subset(sample.values, sample.values), missing):
            sample.values.add(name, value, self._share)

    def doubt(self) -> str | None:
        """Why agreement on these samples would prove nothing."""
        pools = {
            name: [leaf for sample in self.samples for leaf in leaves(sample.values[name])]
            for name in self._network.outputs
        }
        for name, pool in pools.items():
            if any(leaf.size for leaf in pool) and not any(map(_has_numbers, pool)):
                return f"output {name!r} is NaN or infinite on every input tried"
        pools = {name: pool for name, pool in pools.items() if name in self._network.varying}
        if pools and not any(map(_varies, pools.values())):
            return "the outputs are constant on every input tried"
        return None

    def _generate(self, settings: Settings, scales: Sequence[Scale]) -> None:
        roles = find_roles(self._network)
        sizer = Sizer(self._network, roles, settings.dims)
        style, tried = Style.WIDE, list[Shapes]()

        def search(seed: int, scale: Scale, styles: Iterable[Style], limit: int) -> Sample | None:
            """The first sample that tells something, or else one that at least runs."""
            nonlocal style
            guesses, fallback = list(islice(sizer.proposals(scale), limit)), None
            for candidate in styles:
                for shapes in guesses:
                    if 4 * sum(map(np.prod, shapes.values())) > MAX_INPUT_BYTES:
                        self._error = self._error or "its inputs would take more than 1 GiB"
                    elif sample := self._try(
                        generate(self._network, roles, shapes, candidate, seed)
                    ):
                        tried.append(shapes)
                        if self._is_telling(sample):
                            style = candidate
                            return sample
                        guesses, fallback = [shapes], fallback or sample
                        break
            return fallback

        for seed, scale in enumerate(scales if roles else scales[:1]):
            if scale is not SCALES[-1]:
                found = search(seed, scale, dict.fromkeys([style, *Style]), MAX_GUESSES)
            else:
                found = search(seed, scale, [style], 2) if sizer.has_lengths else None
            if found:
                self.samples.append(found)
            elif not tried:
                raise Unverifiable(f"the source runs on no input that was tried: {self._error}")
        changed = overrides(self._network)
        if changed and (found := self._try({**self.samples[-1].feeds, **changed})):
            self.samples.append(found)
        if fixed := sizer.unvaried(tried):
            self.notes.append(f"the source ran at only one size of {', '.join(fixed)}")

    def _try(self, feeds: Feeds) -> Sample | None:
        sample = Sample(feeds, Store(self._cleanup))
        for name, value in feeds.items():
            sample.values.add(name, value)
        try:
            self.fill(sample, self._taps)
        except TimedOut as error:
            raise Unverifiable(f"in the source, {error}") from None
        except RunError as error:
            self._error = self._error or str(error)
            return None
        return sample

    def _is_telling(self, sample: Sample) -> bool:
        outputs = [leaf for name in self._network.outputs for leaf in leaves(sample.values[name])]
        numeric = all(_has_numbers(leaf) for leaf in outputs if leaf.size)
        return numeric and (not sample.feeds or any(x.size == 1 or _varies([x]) for x in outputs))


def _numbers(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array[np.isfinite(array)] if is_float(array) else array.reshape(-1)


def _has_numbers(array: np.ndarray[Any, Any]) -> bool:
    return bool(_numbers(array).size)


def _varies(arrays: Iterable[np.ndarray[Any, Any]]) -> bool:
    first = None
    for numbers in (numbers for numbers in map(_numbers, arrays) if numbers.size):
        first = numbers[0] if first is None else first
        if (numbers != first).any():
            return True
    return False
