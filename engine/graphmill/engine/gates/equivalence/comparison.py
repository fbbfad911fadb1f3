"""One result against the reference, and telling a fault from the source's own sensitivity."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graphmill.engine.errors import ConfigError
from graphmill.engine.gates.equivalence.noise import perturb
from graphmill.engine.gates.equivalence.reference import Reference, Sample
from graphmill.engine.gates.equivalence.segments import Segments
from graphmill.engine.runtime.faults import Mismatch, RunError
from graphmill.engine.runtime.program import Program
from graphmill.engine.runtime.tolerance import Distance, Tolerance, incomparable, leaves
from graphmill.engine.runtime.values import Feeds, Subset, is_float

BLUR_TRIALS = 3
MARGIN = 4
"""A difference is the source's own if blurring moves the source a quarter as far."""
MAX_SENSITIVITY = 0.5
"""Where blurring alone allows a larger error, a comparison says nothing."""

Run = Callable[[Feeds], Mapping[str, Any]]


def differences(tolerance: Tolerance, sample: Sample, got: Feeds) -> dict[str, Distance]:
    """Those of `got` that are not the source's values, within the tolerance."""
    distances = {name: tolerance.distance(sample.values[name], got[name]) for name in got}
    return {name: distance for name, distance in distances.items() if distance.text}


@dataclass
class Comparison:
    """Its methods raise Mismatch, and leave doubts and notes for the report."""

    reference: Reference
    program: Program
    cut: Segments
    tolerance: Tolerance
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    renamed: Mismatch | None = None
    """A value that differs throughout: its name may have been given to something else."""

    def segments(self, sample: Sample) -> None:
        given = Subset(sample.values, self.cut.cuts)
        self.program.blind.clear()
        found = dict(self._wrong_segments(given, self.cut.changed, sample))
        for step in self.program.blind:
            self.doubts.append(f"onnxruntime cannot run {step.operator}, whose inputs were changed")
        suspects = {name: found[name] for name in self.cut.changed if name in found}
        for name, is_wrong in self._unexplained(suspects, given, sample):
            mismatch = Mismatch(name, f"value {name!r} {suspects[name].text}")
            if not is_wrong:
                self.doubts.append(f"the source's own {name!r} is too sensitive to compare")
            elif suspects[name].share > 0.5 and self._reaches_floats(name, sample):
                self.renamed = self.renamed or mismatch
            else:
                raise self.renamed or mismatch

    def outputs(self, sample: Sample, saved: Run | None) -> None:
        network = self.program.network
        try:
            got = saved(sample.feeds) if saved else None
            if got is None or network.is_random:  # the saved file has no seeds
                got = dict(self.program.run(sample.feeds, network.outputs))
        except RunError as error:
            first = next(iter(network.outputs))
            raise self.renamed or Mismatch(first, f"the result does not run: {error}") from None
        distances = differences(self.tolerance, sample, got)
        if distances and self.renamed:
            raise self.renamed
        for name, is_wrong in self._unexplained(distances, sample.feeds, sample):
            if is_wrong:
                raise Mismatch(name, f"output {name!r} {distances[name].text}")
            self.notes.append(f"compared by segments: the source's own {name!r} is too sensitive")

    def emitted(self, label: str, run: Run, samples: Sequence[Sample]) -> None:
        source = self.reference.program
        for sample in (s for s in samples if source.network.defaults.isdisjoint(s.feeds)):
            try:
                got = run(sample.feeds)
                got = {name: got[name] for name in source.network.outputs}
            except (ConfigError, MemoryError, OSError):
                raise
            except Exception as error:
                raise Mismatch(label, f"{label} does not run: {error!r:.300}") from None
            distances = differences(self.tolerance, sample, got)
            for name, is_wrong in self._unexplained(distances, sample.feeds, sample):
                if is_wrong:
                    raise Mismatch(label, f"{label}: output {name!r} {distances[name].text}")
                self.doubts.append(
                    f"{label}: the source's own {name!r} is too sensitive to compare"
                )

    def _wrong_segments(
        self, given: Feeds, names: Sequence[str], sample: Sample
    ) -> Iterator[tuple[str, Distance]]:
        """The result's values that are not the source's. Halving finds the first that fails."""
        pending = dict.fromkeys(names)
        try:
            for name, value in self.program.run(given, names):
                del pending[name]
                if (distance := self.tolerance.distance(sample.values[name], value)).text:
                    yield name, distance
        except RunError as error:
            if len(left := list(pending)) == 1:
                yield left[0], incomparable(f"cannot be computed: {error}")
                return
            yield from self._wrong_segments(given, left[: len(left) // 2], sample)
            yield from self._wrong_segments(given, left[len(left) // 2 :], sample)

    def _unexplained(
        self, distances: Mapping[str, Distance], given: Feeds, sample: Sample
    ) -> Iterator[tuple[str, bool]]:
        """With True, each value that differs by more than the source does when it is blurred.

        With False, each that does not, but is so far off that its agreeing means nothing.
        """
        allowed = dict.fromkeys(distances, 0.0)
        for trial in range(BLUR_TRIALS):
            blur = partial(perturb, rng=np.random.default_rng(trial))
            left = [name for name in distances if distances[name].error > allowed[name]]
            with suppress(RunError):
                for name, value in self.reference.program.run(given, left, blur):
                    moved = self.tolerance.distance(sample.values[name], value).error
                    allowed[name] = max(allowed[name], MARGIN * moved)
        for name, distance in distances.items():
            if distance.error > min(allowed[name], MAX_SENSITIVITY):
                yield name, distance.error > allowed[name]

    def _reaches_floats(self, name: str, sample: Sample) -> bool:
        """Whether the outputs would show a fault in `name`. A label can agree by chance."""
        network = self.program.network
        floats = [out for out in network.outputs if any(map(is_float, leaves(sample.values[out])))]
        return any(name in step.makes for step in network.needed(floats))
