"""Guessing which value of the source each value of the result stands for.

A pair is only a guess, which the comparison then tests. Shared names give most pairs. Where a pass
has renamed values, the pairs come from the structure of the two graphs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache

import onnx_ir as ir

from graphmill.engine.model.tensors import chunks
from graphmill.engine.verify.network import Network, Step

Pairs = dict[str, str]
"""The source's name for each paired value of the result."""
_FINGERPRINT_BYTES = 256
_LAYERS = ("Conv", "ConvTranspose", "Gemm")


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
            # A layer with other weights may have taken in the normalization after it.
            twins = olds.get(self._key(self.result, step, self.pairs.get))
            if twins := twins or olds.get(_layer_key(self.result, step, self.pairs.get)):
                self.add(zip(step.makes, twins.pop(0).makes, strict=False))

    def by_weights(self) -> None:
        """Pair the outputs of steps that, alone in each graph, do one thing with one weight."""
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
                self.add(zip(step.reads, old.reads, strict=True))
                self.add(zip(step.makes, old.makes, strict=False))

    def _open_steps(self, network: Network, paired: Iterable[str]) -> list[Step]:
        paired = set(paired)
        return [step for step in network.steps if paired.isdisjoint(step.makes)]

    def _distinctive(self, network: Network, steps: list[Step]) -> dict[Hashable, Step]:
        groups = defaultdict(list)
        for step in steps:
            if step.node.domain or step.bodies or any(n in network.constants for n in step.reads):
                groups[self._key(network, step)].append(step)
        return {key: group[0] for key, group in groups.items() if len(group) == 1}

    def _key(
        self, network: Network, step: Step, identify: Callable[[str], Hashable] = lambda _: None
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


def partner(source: Network, step: Step, pairs: Mapping[str, str]) -> Step | None:
    """The source's step that makes what a step of the result is taken to make."""
    olds = (source.maker.get(pairs[name]) for name in step.makes if name in pairs)
    return next(filter(None, olds), None)


def _layer_key(network: Network, step: Step, identify: Callable[[str], Hashable]) -> Hashable:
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
