"""Pairing the result's values with the source's, and finding the segments that have to be run.

A pair is only a guess, which the comparison then tests. Shared names give most pairs. Where a pass
has renamed values, the pairs come from the structure of the two graphs.

A segment is the part of the result that makes one paired value from earlier ones. It needs no run
if it is the same, node for node and weight for weight, as the source's.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.tensors import chunks
from graphmill.engine.model.wire import LARGE_BYTES
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.tolerance import Tolerance

Pairs = dict[str, str]
"""The source's name for each paired value of the result."""
_FINGERPRINT_BYTES = 256
_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_STRAY_SHARE = 0.1
"""A weight that differs in at most this share of its elements was damaged, and not rescaled."""
_ARITHMETIC = {"Add", "Div", "Mul", "Pow", "Sub"}
_EPSILON = 1e-5  # the default of every standard normalization
_MAX_EPSILON = 0.01
_NUMBER_TOLERANCE = 0.01


def pair_values(
    source: Network, result: Network, ends: Mapping[str, str], by_name: bool = True
) -> Pairs:
    """Pair the inner values of two networks, whose inputs and outputs are paired in `ends`."""
    pairing = _Pairing(source, result, dict(ends))
    if by_name:
        pairing.add((name, name) for name in result.maker if name in source.maker)
    pairing.forward()
    pairing.by_weights()
    pairing.backward()
    pairing.forward()
    return pairing.pairs


class _Pairing:
    def __init__(self, source: Network, result: Network, pairs: Pairs) -> None:
        self.source, self.result, self.pairs = source, result, pairs
        self._taken = set(pairs.values())
        self._fingerprint = cache(_fingerprint)

    def add(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Add each pair of result and source values of which neither is paired yet."""
        for new, old in pairs:
            is_made = new in self.result.maker and old in self.source.maker
            if is_made and new not in self.pairs and old not in self._taken:
                self.pairs[new] = old
                self._taken.add(old)

    def forward(self) -> None:
        """Pair the outputs of steps that do the same to paired inputs."""
        olds = defaultdict(list)
        for step in self._open_steps(self.source, self._taken):
            olds[self._key(self.source, step, lambda name: name)].append(step)
            if step.operator == "BatchNormalization" and step.reads[0] in self.source.maker:
                olds[_layer_key(self.source, self.source.maker[step.reads[0]], str)].append(step)
        for step in self._open_steps(self.result, self.pairs) if olds else ():
            # A layer with other weights may have the next BatchNormalization folded into it.
            twins = olds.get(self._key(self.result, step, self.pairs.get))
            if twins := twins or olds.get(_layer_key(self.result, step, self.pairs.get)):
                self.add(zip(step.makes, twins.pop(0).makes, strict=False))

    def by_weights(self) -> None:
        """Pair the outputs of steps with the same operator and weights, if each graph has one
        such."""
        olds = self._distinctive(self.source, self._open_steps(self.source, self._taken))
        news = self._distinctive(self.result, self._open_steps(self.result, self.pairs))
        for key in (key for key in news if key in olds):
            self.add(zip(news[key].makes, olds[key].makes, strict=False))

    def backward(self) -> None:
        """Pair the inputs of steps that make paired outputs in the same way."""
        for step in reversed(self.result.steps):
            unpaired = [n for n in step.reads if n in self.result.maker and n not in self.pairs]
            # Scales move freely between the two operands of a product.
            if not unpaired or (step.operator == "MatMul" and len(unpaired) > 1):
                continue
            old = partner(self.source, step, self.pairs)
            if old and self._key(self.source, old) == self._key(self.result, step):
                # A size may come from the shape of any tensor that has it.
                shapes = {n for n in unpaired if self.result.maker[n].operator == "Shape"}
                reads = zip(step.reads, old.reads, strict=True)
                self.add(pair for pair in reads if pair[0] not in shapes)
                self.add(zip(step.makes, old.makes, strict=False))

    def _open_steps(self, network: Network, paired: Iterable[str]) -> list[NetworkStep]:
        paired = set(paired)
        return [step for step in network.steps if paired.isdisjoint(step.makes)]

    def _distinctive(
        self, network: Network, steps: list[NetworkStep]
    ) -> dict[Hashable, NetworkStep]:
        groups = defaultdict(list)
        for step in steps:
            if step.node.domain or step.bodies or any(n in network.constants for n in step.reads):
                groups[self._key(network, step)].append(step)
        return {key: group[0] for key, group in groups.items() if len(group) == 1}

    def _key(
        self,
        network: Network,
        step: NetworkStep,
        identify: Callable[[str], Hashable] = lambda _: None,
    ) -> Hashable:
        """What a step does, with its constants, and with its other inputs as `identify` says."""
        operands = (
            self._fingerprint(network, name)
            if name in network.constants and name not in network.defaults
            else name and identify(name)
            for name in step.reads
        )
        # Renaming values changes the text of a subgraph, but not what the step does.
        return (step.operator if step.bodies else step.recipe, *operands)


def partner(source: Network, step: NetworkStep, pairs: Mapping[str, str]) -> NetworkStep | None:
    """The source's step that makes what a step of the result is taken to make."""
    olds = (source.maker.get(pairs[name]) for name in step.makes if name in pairs)
    return next(filter(None, olds), None)


def _layer_key(
    network: Network, step: NetworkStep, identify: Callable[[str], Hashable]
) -> Hashable:
    """What a layer does to which input, whatever its weights hold. Other steps match nothing."""
    if step.operator not in _LAYERS or step.reads[1] not in network.constants:
        return step
    return step.recipe, identify(step.reads[0]), network.constants[step.reads[1]].shape.numpy()


def _fingerprint(network: Network, name: str) -> Hashable:
    """A cheap stand-in for a constant's contents, which most small edits leave the same."""
    tensor = network.constants[name]
    data = b"" if tensor.dtype is ir.DataType.STRING else next(chunks(tensor), b"")
    start = max(len(data) // 2 - _FINGERPRINT_BYTES, 0)
    return tensor.dtype, tuple(tensor.shape.numpy()), data[start : start + _FINGERPRINT_BYTES]


@dataclass(frozen=True)
class Segments:
    cuts: Pairs
    """The values at which the result is fed the source's value in place of its own."""
    changed: Pairs
    """The paired values that the result makes in another way than the source, in order."""
    kept: dict[NetworkStep, NetworkStep]
    """The source's step for each step of the result that does the same to the same values."""
    alike: Pairs
    """The cuts, and the outputs of the kept steps."""


class Segmenter:
    """Finds the segments of one result, for any pairing of its values."""

    def __init__(self, source: Network, result: Network) -> None:
        self.source, self.result = source, result
        shared = source.opsets.items() & result.opsets.items()
        self._same_domains = {domain for domain, _ in shared}
        self._same_functions = list(source.model.functions) == list(result.model.functions)
        self._is_same_constant = cache(self._compare_constants)

    def find(self, pairs: Pairs, uncut: Collection[str] = ()) -> Segments:
        """Cut at every paired value that depends on an input, except those in `uncut`."""
        source, result = self.source, self.result
        compared = {
            new: old
            for new, old in pairs.items()
            if new in result.inputs or (new in result.varying and old in source.varying)
        }
        cuts = {new: old for new, old in compared.items() if new not in uncut}
        kept, alike = {}, {"": "", **cuts}
        for step in result.steps:
            old = self._same_operation(step, pairs)
            if old and not self._differing_reads(old, step, alike):
                kept[step] = old
                alike.update(filter(all, zip(step.makes, old.makes, strict=True)))
        made = (name for step in result.steps if step not in kept for name in step.makes)
        changed = {n: pairs[n] for n in made if n in compared or n in result.outputs}
        unmade = (name for name in result.outputs if name not in result.maker)
        changed |= {n: pairs[n] for n in unmade if not self._is_same(pairs[n], n, alike)}
        return Segments(cuts, changed, kept, alike)

    def edited_weight(
        self, pairs: Pairs, segments: Segments, tolerance: Tolerance
    ) -> Mismatch | None:
        """Find a weight that changed though its node did not. The samples may never read that
        part."""
        for old, new, max_share in self._suspect_weights(pairs, segments):
            before, after = self.source.constants.get(old), self.result.constants.get(new)
            if before is None or after is None or self._is_same_constant(old, new):
                continue
            is_comparable = (before.dtype, before.shape) == (after.dtype, after.shape)
            if is_comparable and before.dtype.name != "STRING" and before.nbytes >= LARGE_BYTES:
                distance = tolerance.distance(before.numpy(), after.numpy())
                if distance.text and distance.share <= max_share:
                    return Mismatch(new, f"weight {new!r} {distance.text}")
        return None

    def edited_number(self, pairs: Pairs, segments: Segments) -> Mismatch | None:
        """Find a step that does the same to the same values, but with another small number.

        Another epsilon, say, may stay within the tolerance on every sample and still be a fault.
        """
        for step in (step for step in self.result.steps if step not in segments.kept):
            # A step whose value differs anyway may change any constant except an epsilon.
            is_cut = any(name in segments.cuts for name in step.makes)
            for old, new in self._paired_numbers(step, pairs, segments):
                is_epsilon = max(abs(old), abs(new)) <= _MAX_EPSILON
                if (is_cut or is_epsilon) and abs(old - new) > _NUMBER_TOLERANCE * abs(old):
                    made = step.makes[0]
                    return Mismatch(made, f"value {made!r} is made with {new:.6g}, not {old:.6g}")
        return None

    def _paired_numbers(
        self, step: NetworkStep, pairs: Pairs, segments: Segments
    ) -> list[tuple[float, float]]:
        """The source's and the result's small floats, where nothing else differs in a step."""
        old = partner(self.source, step, pairs)
        if not old or (old.operator, len(old.reads)) != (step.operator, len(step.reads)):
            return []
        if step.node.domain or step.makes[0] not in self.result.varying:
            return []
        if not (differing := self._differing_reads(old, step, segments.alike)):
            return [(old.attribute("epsilon", _EPSILON), step.attribute("epsilon", _EPSILON))]
        before, after = self.source.numbers(differing[0][0]), self.result.numbers(differing[0][1])
        # If the step's value differs anyway, a changed factor may have moved to another step.
        kinds = _ARITHMETIC if step.makes[0] in segments.cuts else {"Add"}
        if len(differing) > 1 or step.operator not in kinds or len(before) != len(after):
            return []
        return [(a, b) for a, b in zip(before, after, strict=True) if isinstance(a, float)]

    def _suspect_weights(
        self, pairs: Pairs, segments: Segments
    ) -> Iterator[tuple[str, str, float]]:
        """Pairs of weights, each with the largest share of differences that counts as an edit."""
        alike = segments.alike
        for step in (step for step in self.result.steps if step not in segments.kept):
            if any(n in pairs and n in self.result.varying and n not in alike for n in step.makes):
                continue  # it makes another value than the source's step, so may need other weights
            twin = self._same_operation(step, pairs)
            differing = self._differing_reads(twin, step, alike) if twin else []
            if len(differing) == 1:
                is_cut = any(name in segments.cuts for name in step.makes)
                yield *differing[0], 1.0 if is_cut else _STRAY_SHARE
            yield from ((name, name, _STRAY_SHARE) for name in step.reads)

    def _same_operation(self, step: NetworkStep, pairs: Pairs) -> NetworkStep | None:
        """The paired step of the source, if it does the same, perhaps to other inputs."""
        old = partner(self.source, step, pairs)
        if old is None or old.recipe != step.recipe or len(old.reads) != len(step.reads):
            return None
        if len(old.makes) != len(step.makes) or step.node.domain not in self._same_domains:
            return None
        if any(pairs.get(n, o) != o for n, o in zip(step.makes, old.makes, strict=True)):
            return None
        may_call = step.node.domain or step.bodies
        return old if self._same_functions or not may_call else None

    def _differing_reads(
        self, old: NetworkStep, new: NetworkStep, alike: Pairs
    ) -> list[tuple[str, str]]:
        reads = zip(old.reads, new.reads, strict=True)
        return [(a, b) for a, b in reads if not self._is_same(a, b, alike)]

    def _is_same(self, old: str, new: str, alike: Pairs) -> bool:
        return alike[new] == old if new in alike else self._is_same_constant(old, new)

    def _compare_constants(self, old: str, new: str) -> bool:
        source, result = self.source, self.result
        if old in source.defaults or new in result.defaults:
            return False
        if old in source.constants and new in result.constants:
            return same_tensor(source.constants[old], result.constants[new])
        return old in source.sparse and bool(source.sparse[old] == result.sparse.get(new))

    def taps(self, cuts: Pairs, changed: Pairs) -> list[str]:
        """The source's values that are needed to compare those in `changed`."""
        source_cuts = set(cuts.values())
        olds = self.source.needed(changed.values(), source_cuts)
        taps = [name for step in olds for name in step.reads if name in source_cuts]
        news = self.result.needed(changed, cuts)
        taps += [cuts[name] for step in news for name in step.reads if name in cuts]
        return list(dict.fromkeys([*taps, *changed.values()]))


def same_tensor(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype is ir.DataType.STRING:
        return bool(np.array_equal(a.numpy(), b.numpy()))
    if a.nbytes < LARGE_BYTES:
        return a.tobytes() == b.tobytes()
    return all(x == y for x, y in zip(chunks(a), chunks(b), strict=True))
