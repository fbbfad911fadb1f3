"""Comparing a result's values with the source's, one changed segment at a time.

Values of the two models are paired, and the result is cut at those pairs. Each segment between cuts
is fed the source's own values, so a sensitive layer further on can neither hide a fault nor cause a
false alarm.

A paired value that differs may be a fault, or may only have been paired wrongly. The result then
keeps its own value there, and the comparison moves on to the next cuts. The difference is harmless
only if the values there agree, and if a deliberate error of the same size makes them disagree.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from graphmill.engine.model.operators import SHAPE_READERS
from graphmill.engine.runtime.faults import Mismatch, RunError
from graphmill.engine.runtime.isolation import Isolated
from graphmill.engine.runtime.values import Feeds, is_float
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.noise import Diagnosis, classify
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.reference import Reference, RenamedValues, Sample, subset
from graphmill.engine.verify.segments import Pairs, Segmenter, pair_values
from graphmill.engine.verify.tolerance import Distance, Tolerance, incomparable

MAX_ROUNDS = 6
"""How often the comparison moves on by one cut, before it goes straight to the outputs."""
_MANY_DIFFERENCES = 8
_EXPOSURE_TRIALS = 2


def tolerance_for(sample: Sample | None, tolerance: Tolerance) -> Tolerance:
    """The tolerance for a sample. None stands for an edge case.

    An edge case is compared only where the source gives finite numbers.
    """
    if sample and not sample.edge:
        return tolerance
    return replace(tolerance, assumes_finite=True, ignores_empty=True)


class Comparison:
    """One result against one source, whose inputs and outputs are paired in `ends`.

    Its checks raise Mismatch. Changes that they cannot judge are listed in `unchecked`.
    """

    def __init__(
        self, reference: Reference, result: Network, ends: Pairs, tolerance: Tolerance
    ) -> None:
        source = reference.program
        self.reference, self.tolerance = reference, tolerance
        self.program = Program(result, source.threads, source.libraries, source)
        self.unchecked: list[str] = []
        self._ends, self._segmenter = ends, Segmenter(source.network, result)
        self._by_name = True
        self._differing: dict[str, Mismatch] = {}  # paired values that turned out to differ
        self._smaller: set[str] = set()  # those of them that have fewer elements
        self._more_samples: Callable[[], list[Sample]] = list
        self.pairs = pair_values(source.network, result, ends)
        self.segments = self._segmenter.find(self.pairs)

    @property
    def taps(self) -> list[str]:
        """The source's values that the comparison will ask for."""
        return self._segmenter.taps(self.segments.cuts, self.segments.changed)

    def check(self, samples: Sequence[Sample], more: Callable[[], Iterable[Sample]] = list) -> None:
        """Compare the changed values and weights. `more` samples are tried in case of doubt."""
        self._more_samples = cache(lambda: list(more()))
        for sample in samples:
            self.check_sample(sample)
        self._check_exposure(samples, more)
        edited = self._segmenter.edited_weight(self.pairs, self.segments, self.tolerance)
        if not edited and self.tolerance.relative is None:  # a wider one allows approximations
            edited = self._segmenter.edited_number(self.pairs, self.segments)
        if edited:
            raise edited

    def check_sample(self, sample: Sample) -> None:
        """Compare the changed values on one sample."""
        outputs, self.reference.latest = self.program.network.outputs, sample
        earlier, wrong = dict(self._differing), self._find_wrong(sample, self.segments.changed)
        if self._unpair_parts(wrong):
            self.check_sample(sample)
            return
        if self._names_mislead(wrong):
            self._by_name, self._differing = False, {}
            self.pairs = pair_values(self._source, self.program.network, self._ends, by_name=False)
            self._uncut({})
            self.check_sample(sample)
            return
        for _ in range(MAX_ROUNDS):
            inner = earlier | {name: wrong[name] for name in wrong if name not in outputs}
            if inner.keys() == self._differing.keys():
                break
            affected = self._uncut(inner)
            wrong = {name: wrong[name] for name in wrong if name not in affected}
            wrong |= self._find_wrong(sample, affected)
        else:
            wrong = self._compare_to_the_end(sample, wrong)
            self._uncut(earlier | {name: wrong[name] for name in wrong if name not in outputs})
        if failed := [name for name in wrong if name in outputs]:
            behind = self.program.network.needed(failed[:1])
            made = [name for step in behind for name in step.makes]
            raise next(wrong[name] for name in (*made, *failed) if name in wrong)

    def agrees_if_forced(self, step: NetworkStep, condition: bool) -> bool:
        """Whether the result's If `step` gives the source's values with this `condition` too.

        The chosen branch is then as well checked as a rewrite that has no If around it.
        """
        cuts, made = self.segments.cuts, set(step.makes)
        ends = self._ends_among(made | self._downstream(made.difference(cuts), cuts))
        samples = [*self.reference.samples, *self._more_samples()]
        for sample in samples:
            self.reference.fill(sample, self._segmenter.taps(cuts, ends))

        def agrees() -> bool:
            doubts, forced = len(self.unchecked), {step.reads[0]: np.array(condition)}
            is_wrong = any(self._find_wrong(sample, ends, forced) for sample in samples)
            return not is_wrong and len(self.unchecked) == doubts

        if not ends or not all(map(self.reference.varies, ends.values())):
            return False
        with closing(Isolated(agrees)) as isolated:  # the If may be there to prevent a crash
            return bool(isolated())

    def _ends_among(self, names: Collection[str]) -> Pairs:
        """Those changed values of `names` at which a segment ends."""
        ends = {*self.segments.cuts, *self.program.network.outputs}.intersection(names)
        return {new: old for new, old in self.segments.changed.items() if new in ends}

    def is_informative(self) -> bool:
        """Whether something was changed, and the samples vary every changed value."""
        changed = self.segments.changed.values()
        for sample in self.reference.samples:
            self.reference.fill(sample, changed)
        return bool(changed) and all(map(self.reference.varies, changed))

    def result_values(self, sample: Sample, names: Collection[str]) -> dict[str, Any]:
        """The result's values of `names`, computed from the source's values at the cuts."""
        cuts, network = self.segments.cuts, self.program.network
        own = [name for name in names if name not in cuts]
        reads = [name for step in network.needed(own, cuts) for name in step.reads]
        self.reference.fill(sample, (cuts[name] for name in (*names, *reads) if name in cuts))
        given = RenamedValues(sample.values, cuts)
        return {name: given[name] for name in names if name in cuts} | dict(
            self.program.run(given, own)
        )

    @property
    def _source(self) -> Network:
        return self.reference.program.network

    def _names_mislead(self, wrong: Collection[str]) -> bool:
        """Whether so many values differ that the two graphs' names must be unrelated."""
        many = max(_MANY_DIFFERENCES, len(self.segments.changed) // 2)
        return self._by_name and len(wrong) > many

    def _unpair_parts(self, wrong: Collection[str]) -> bool:
        """Give up the guessed pairs where the result computes only a part of the source's value.

        The steps after such a value look like the source's, but work on that part alone. They
        become one segment, up to the next value that has kept its name.
        """
        sure = {new for new, old in self.pairs.items() if new == old or new in self._ends}
        if not (parts := self._smaller.intersection(wrong) - sure):
            return False
        lost = (parts | self._downstream(parts, sure)) - sure
        self.pairs = {new: old for new, old in self.pairs.items() if new not in lost}
        self._uncut({name: why for name, why in self._differing.items() if name not in lost})
        return True

    def _uncut(self, differing: dict[str, Mismatch]) -> Pairs:
        """Stop cutting at `differing`, and return the values whose segments that changes."""
        moved = differing.keys() ^ self._differing.keys()
        self._differing = differing
        self.segments = self._segmenter.find(self.pairs, differing)
        reached = self._downstream(moved, self.segments.cuts)
        return {new: old for new, old in self.segments.changed.items() if new in reached}

    def _downstream(
        self, names: Collection[str], stops: Collection[str] = (), through_shapes: bool = True
    ) -> set[str]:
        """The result's values that depend on `names`, up to and including `stops`."""
        passing, reached = set(names), set[str]()
        for step in self.program.network.steps:
            is_read = through_shapes or step.operator not in SHAPE_READERS
            if is_read and not passing.isdisjoint(step.reads):
                reached.update(made := list(filter(None, step.makes)))
                passing.update(name for name in made if name not in stops)
        return reached

    def _compare_to_the_end(
        self, sample: Sample, wrong: dict[str, Mismatch]
    ) -> dict[str, Mismatch]:
        """Let the result run on by itself from the wrong values to its outputs."""
        after = self._downstream(wrong)
        inner = [n for n in self.segments.cuts if n in after or n in wrong]
        outputs, first = self.program.network.outputs, next(iter(wrong.values()), None)
        if first is None:
            return wrong
        self._uncut(self._differing | {name: first for name in inner if name not in outputs})
        names = {new: old for new, old in self.segments.changed.items() if new in after}
        ends = {new: old for new, old in names.items() if new in outputs}
        wrong = {name: wrong[name] for name in wrong if name not in names or name not in outputs}
        return wrong | (self._find_wrong(sample, ends) or self._find_wrong(sample, names))

    def _find_wrong(
        self, sample: Sample, names: Pairs, forced: dict[str, Any] | None = None
    ) -> dict[str, Mismatch]:
        """Those of the result's values that differ from the source's by more than its noise."""
        self.reference.fill(sample, self._segmenter.taps(self.segments.cuts, names))
        tolerance = tolerance_for(sample, self.tolerance)
        self.program.opaque.clear()
        at_cuts = ChainMap(forced or {}, RenamedValues(sample.values, self.segments.cuts))  # type: ignore[arg-type]
        distances = dict(self._distances(at_cuts, names, sample))
        for step in self.program.opaque:
            self.unchecked.append(f"onnxruntime cannot run {step.operator}, whose inputs changed")
        # After a value that differs, noise excuses nothing: a real fault can shrink to that size.
        strict = self._downstream(self._differing, self.segments.cuts)
        noisy = {names[name]: distances[name] for name in distances if name not in strict}
        given = subset(sample.values, self.segments.cuts.values())
        diagnoses = classify(self.reference.program, sample, given, noisy, tolerance)
        wrong = {}
        for name in (name for name in names if name in distances):
            diagnosis = Diagnosis.FAULT if name in strict else diagnoses[names[name]]
            if diagnosis is Diagnosis.FAULT:
                wrong[name] = mismatch(f"value {name!r}", name, distances[name].text, sample.edge)
            elif diagnosis is Diagnosis.TOO_SENSITIVE and not sample.edge:
                self.unchecked.append(
                    f"the source's own {names[name]!r} is too sensitive to compare"
                )
        return wrong

    def _distances(
        self, given: Feeds, names: Mapping[str, str], sample: Sample
    ) -> Iterator[tuple[str, Distance]]:
        """The values that are beyond the tolerance.

        If the run fails, each half of the values is tried alone, to find those that cannot be
        computed.
        """
        pending, tolerance = dict(names), tolerance_for(sample, self.tolerance)
        try:
            for name, value in self.program.run(given, names):
                expected = sample.values[pending.pop(name)]
                if (distance := tolerance.distance(expected, value)).text:
                    if getattr(value, "size", 0) < getattr(expected, "size", 0):
                        self._smaller.add(name)
                    yield name, distance
        except RunError as error:
            if len(left := list(pending.items())) == 1:
                yield left[0][0], incomparable(f"cannot be computed: {error}")
                return
            yield from self._distances(given, dict(left[: len(left) // 2]), sample)
            yield from self._distances(given, dict(left[len(left) // 2 :]), sample)

    def _check_exposure(
        self, samples: Sequence[Sample], more: Callable[[], Iterable[Sample]]
    ) -> None:
        """Raise Mismatch for a differing value whose errors reach no later value on any sample.

        A threshold or a Where can hide a wrong value in that way.
        """
        hidden = [(name, trial) for name in self._differing for trial in range(_EXPOSURE_TRIALS)]
        if not hidden:
            return
        for index, sample in enumerate(chain(samples, more())):
            if index >= len(samples):
                self.check_sample(sample)
            if not (hidden := [each for each in hidden if not self._shows(sample, index, *each)]):
                return
        first = self._differing[hidden[0][0]]
        raise Mismatch(first.value, f"{first.reason}, and no sample shows that this is harmless")

    def _shows(self, sample: Sample, index: int, name: str, trial: int) -> bool:
        """Whether an error in `name`, as large as its difference, would reach the next cuts."""
        if name not in self._differing:
            return True
        cuts = self.segments.cuts
        after = self._ends_among(self._downstream([name], cuts, through_shapes=False))
        self.reference.fill(sample, [self.pairs[name], *self._segmenter.taps(cuts, after)])
        got = self.result_values(sample, [name])[name]
        is_numeric = isinstance(got, np.ndarray) and (is_float(got) or got.dtype.kind in "iub")
        if not after or not is_numeric:
            return True
        rng = np.random.default_rng([trial, index])
        altered = {
            name: _with_errors(got, sample.values[self.pairs[name]], rng, in_place=not trial)
        }
        given = ChainMap(altered, RenamedValues(sample.values, cuts))  # type: ignore[arg-type]
        self.program.opaque.clear()
        # An operator that cannot run hides the value too, and is already reported as unchecked.
        return any(self._distances(given, after, sample)) or bool(self.program.opaque)


def mismatch(subject: str, name: str, text: str, edge: str | None) -> Mismatch:
    """Describe a difference, with the edge case on which it was seen."""
    return Mismatch(name, f"{subject} {text}" + (f" (with {edge})" if edge else ""))


def _with_errors(got: Any, want: Any, rng: np.random.Generator, in_place: bool) -> Any:
    """Add to `got` its own differences from `want`, with random signs.

    With `in_place`, each error stays at its element. That shows whether the samples use the very
    elements that differ: a Relu may keep their channel at zero. Otherwise the errors go to random
    elements.
    """
    is_alike = isinstance(want, np.ndarray) and (want.shape, want.dtype) == (got.shape, got.dtype)
    with np.errstate(all="ignore"):
        wide = got.astype(np.float64)
        errors = np.nan_to_num(wide - want.astype(np.float64) if is_alike else np.abs(wide) + 1)
        errors = errors if in_place else rng.permutation(errors.reshape(-1)).reshape(got.shape)
        errors = errors * rng.choice([-1, 1], got.shape)
        return np.asarray(got ^ (errors != 0) if got.dtype == bool else wide + errors, got.dtype)
