"""Cutting two networks at the values that they share, to find what has to be run."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.tensors import chunks
from graphmill.engine.model.wire import LARGE_BYTES
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.runtime.network import Network, Step
from graphmill.engine.runtime.tolerance import Tolerance

_STRAY_SHARE = 0.1


@dataclass(frozen=True)
class Segments:
    cuts: set[str]
    """Values that have one name in both networks and depend on an input."""
    changed: list[str]
    """Cuts and outputs that the result makes in another way than the source, in order."""
    feeds: list[str]
    """The cuts from which either network makes those."""
    edited_weight: Mismatch | None
    """A weight that differs with no visible reason. Samples may never reach the difference."""


def find_segments(source: Network, result: Network, tolerance: Tolerance) -> Segments:
    cuts = (source.varying & result.varying) - {""}
    alike = set(cuts)  # names that mean the same in both, if every changed cut checks out
    same_meaning = source.opsets.items() & result.opsets.items()
    same_functions = list(source.model.functions) == list(result.model.functions)

    @cache
    def matches(old: str, new: str) -> bool:
        if old == new and (not old or old in cuts):
            return True
        if old in source.defaults or new in result.defaults:
            return False
        if old in source.constants and new in result.constants:
            return same_tensor(source.constants[old], result.constants[new])
        if old in source.sparse:
            return bool(source.sparse[old] == result.sparse.get(new))
        return old == new and old in alike

    def twin(step: Step) -> Step | None:
        """The source's step that does the same, perhaps to other inputs."""
        old = source.maker.get(next(filter(None, step.makes)))
        domain = step.node.domain
        if old is None or old.makes != step.makes or len(old.reads) != len(step.reads):
            return None
        calls = domain or len(step.reads) > len(step.node.input) or _has_subgraph(step)
        if (domain, source.opsets.get(domain)) not in same_meaning or (
            calls and not same_functions
        ):
            return None
        return old if old.recipe() == step.recipe() else None

    changed, edited = [], None
    for step in result.steps:
        old = twin(step)
        pairs = zip(old.reads, step.reads, strict=True) if old else ()
        differing = [(a, b) for a, b in pairs if not matches(a, b)]
        if old and not differing:
            alike.update(step.makes)
            continue
        changed += [name for name in step.makes if name in cuts or name in result.outputs]
        suspects = [(*differing[0], 1.0)] if len(differing) == 1 else []
        suspects += [(name, name, _STRAY_SHARE) for name in step.reads]
        for a, b, max_share in suspects:
            if not edited and a in source.constants and b in result.constants and not matches(a, b):
                edited = _edit(b, source.constants[a], result.constants[b], max_share, tolerance)
    changed += [n for n in result.outputs if n not in result.maker and not matches(n, n)]
    steps = [*source.needed(changed, cuts), *result.needed(changed, cuts)]
    feeds = dict.fromkeys(name for step in steps for name in step.reads if name in cuts)
    return Segments(cuts, changed, list(feeds), edited)


def same_tensor(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype is ir.DataType.STRING:
        return bool(np.array_equal(a.numpy(), b.numpy()))
    if a.nbytes < LARGE_BYTES:
        return a.tobytes() == b.tobytes()
    return all(x == y for x, y in zip(chunks(a), chunks(b), strict=True))


def _has_subgraph(step: Step) -> bool:
    return any(attribute.HasField("g") or attribute.graphs for attribute in step.node.attribute)


def _edit(
    name: str,
    old: ir.TensorProtocol,
    new: ir.TensorProtocol,
    max_share: float,
    tolerance: Tolerance,
) -> Mismatch | None:
    comparable = (old.dtype, old.shape) == (new.dtype, new.shape) and old.dtype.name != "STRING"
    if not comparable or old.nbytes < LARGE_BYTES:
        return None
    distance = tolerance.distance(old.numpy(), new.numpy())
    if not distance.text or distance.share > max_share:
        return None
    return Mismatch(name, f"weight {name!r} {distance.text}")
