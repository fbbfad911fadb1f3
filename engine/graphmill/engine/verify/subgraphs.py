"""Comparing the branches of If and the bodies of Loop and Scan, and counting the nodes that ran.

A subgraph is run as a network of its own, on the values that its node has in each sample. One that
was changed is run even if no sample enters it.
"""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.isolation import Isolated
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.verify.comparison import Comparison
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.reference import Reference
from graphmill.engine.verify.segments import partner

_CONTROL_FLOW = {"If", "Loop", "Scan"}
_BRANCHES = ("then_branch", "else_branch")


@dataclass
class Coverage:
    """How many of the source's nodes were run, and which changes could not be checked."""

    ran: int = 0
    total: int = 0
    unchecked: list[str] = field(default_factory=list)

    def add(self, other: "Coverage") -> None:
        self.ran += other.ran
        self.total += other.total
        self.unchecked += other.unchecked


def check_subgraphs(reference: Reference, comparison: Comparison | None) -> Coverage:
    """Compare the changed subgraphs, at every depth. Without a `comparison`, only count nodes."""
    source = reference.program.network
    coverage = Coverage(len(source.steps) - len(reference.program.stood_in), len(source.steps))
    partners = _partners(comparison, coverage) if comparison else {}
    kept = set(comparison.segments.kept.values()) if comparison else set(source.steps)
    for step in (step for step in source.steps if step.bodies):
        if not _is_control_flow(step, source) or step in reference.program.stood_in:
            size = sum(_size(source, body) for body in step.bodies)
            coverage.add(Coverage(0 if step in reference.program.stood_in else size, size))
            continue
        for name in _BRANCHES if step.operator == "If" else ("body",):
            old = _Subgraph(source, step, name)
            if comparison and step in partners and step not in kept:
                coverage.add(_compare(comparison, old, partners[step]))
                continue
            inner = _run_where_entered(reference, old)
            coverage.add(check_subgraphs(inner, None) if inner.samples else old.not_run())
            if not inner.samples and step not in kept and old.depends_on_values():
                coverage.unchecked.append(f"{old} was changed, and no sample enters it")
    return coverage


class _Subgraph:
    """One branch or body of a step."""

    def __init__(self, outer: Network, step: NetworkStep, name: str) -> None:
        self.outer, self.step, self.name = outer, step, name
        self.graph: GraphProto = step.attribute(name)
        self.network = outer.subgraph(self.graph)

    def __str__(self) -> str:
        made = next(filter(None, self.step.makes))
        return f"the {self.name} of the {self.step.operator} that makes {made!r}"

    @property
    def operands(self) -> list[str]:
        """The values outside that decide whether it is entered, and what it reads."""
        captured = list(self.network.inputs)[len(self.graph.input) :]
        return list(dict.fromkeys(filter(None, [*self.step.node.input, *captured])))

    def not_run(self) -> Coverage:
        return Coverage(0, _size(self.outer, self.graph))

    def depends_on_values(self) -> bool:
        """Whether the inputs' elements, and not only their shapes, decide if it is entered."""
        return bool(self.outer.inputs_behind(filter(None, self.step.node.input[:2])))

    def is_entered(self, values: Feeds) -> bool:
        first, second = (values.get(self.step.operand(position)) for position in (0, 1))
        if self.step.operator == "If":
            return bool(np.all(first)) == (self.name == "then_branch")
        if self.step.operator == "Loop":
            return all(value is None or bool(np.all(value > 0)) for value in (first, second))
        return all(np.size(values[name]) for name in self.step.node.input)

    def feeds(self, values: Feeds) -> dict[str, Any]:
        """Its inputs on entry, or on the first trip. Raises IndexError for an empty Scan."""
        bound = [values.get(name) for name in self.step.node.input]
        if self.step.operator == "Loop":
            ranks = [len(value.type.tensor_type.shape.dim) for value in self.graph.input[:2]]
            bound[:2] = np.zeros([1] * ranks[0], np.int64), np.ones([1] * ranks[1], bool)
        elif self.step.operator == "Scan":
            count = self.step.attribute("num_scan_inputs")
            axes = self.step.attribute("scan_input_axes") or [0] * count
            scanned = zip(bound[-count:], axes, strict=True)
            bound[-count:] = [np.asarray(np.take(value, 0, axis)) for value, axis in scanned]  # type: ignore[arg-type]
        own = dict(zip((value.name for value in self.graph.input), bound, strict=False))
        return {name: own[name] if name in own else values[name] for name in self.network.inputs}


def _is_control_flow(step: NetworkStep, network: Network) -> bool:
    is_batched_scan = step.operator == "Scan" and network.opsets.get("", 0) < 9
    return step.operator in _CONTROL_FLOW and not is_batched_scan


def _size(outer: Network, graph: GraphProto) -> int:
    return len(outer.subgraph(graph).flattened().steps)


def _partners(comparison: Comparison, coverage: Coverage) -> dict[NetworkStep, NetworkStep]:
    """The result's step for each of the source's whose subgraphs can be compared with its own."""
    source, result = comparison.reference.program.network, comparison.program.network
    partners = {}
    for step in (step for step in result.steps if _is_control_flow(step, result)):
        old = comparison.segments.kept.get(step) or partner(source, step, comparison.pairs)
        if old and _has_same_signature(old, step, comparison.pairs):
            partners[old] = step
            continue
        for name in _BRANCHES if step.operator == "If" else ("body",):
            new = _Subgraph(result, step, name)
            values = (
                comparison.result_values(s, new.operands) for s in comparison.reference.samples
            )
            is_missed = new.depends_on_values() and not any(map(new.is_entered, values))
            if is_missed and not _agrees_if_forced(comparison, new):
                coverage.unchecked.append(f"{new} is new, and no sample enters it")
    return partners


def _agrees_if_forced(comparison: Comparison, new: _Subgraph) -> bool:
    """Whether a branch is right on the inputs that take the other one, as a fallback is.

    A difference proves no fault, since the branch may be right wherever it is really entered.
    """
    if new.step.operator == "If" and not any(step.bodies for step in new.network.steps):
        with suppress(RunError):
            return comparison.agrees_if_forced(new.step, new.name == "then_branch")
    return False


def _has_same_signature(old: NetworkStep, new: NetworkStep, pairs: Mapping[str, str]) -> bool:
    if old.operator != new.operator:
        return False
    if old.operator == "If":
        return all(pairs.get(name) in old.makes for name in new.makes if name)
    before, after = old.bodies[0], new.bodies[0]
    return (len(before.input), len(before.output)) == (len(after.input), len(after.output))


def _inner_reference(outer: Reference, subgraph: _Subgraph) -> Reference:
    program = Program(subgraph.network, outer.program.threads, outer.program.libraries)
    return Reference(program, outer.cleanup, stores=outer.stores)


def _run_where_entered(reference: Reference, old: _Subgraph) -> Reference:
    inner = _inner_reference(reference, old)
    is_nested = any(step.bodies for step in old.network.steps)
    for sample in reference.samples:
        values = reference.values(sample, old.operands)
        if old.is_entered(values) and (is_nested or not inner.samples):
            with suppress(RunError):
                inner.samples.append(inner.run(old.feeds(values), edge=sample.edge))
    return inner


def _compare(outer: Comparison, old: _Subgraph, step: NetworkStep) -> Coverage:
    """Compare a subgraph of the source with that of the result's `step`."""
    reference = outer.reference
    olds = [reference.values(sample, old.operands) for sample in reference.samples]
    new = _Subgraph(outer.program.network, step, _counterpart(outer, old, step, olds[0]))
    inner = _inner_reference(reference, old)
    ends = _pair_ends(outer, old, new)
    comparison = Comparison(inner, new.network, ends, outer.tolerance)
    inner.taps = [name for name in comparison.taps if name in old.network.maker]
    is_entered = [old.is_entered(values) for values in olds]
    for sample, values, enters in zip(reference.samples, olds, is_entered, strict=True):
        if enters or not any(is_entered):
            with suppress(RunError, IndexError):
                theirs = new.feeds(outer.result_values(sample, new.operands))
                feeds = {ends[name]: value for name, value in theirs.items()} | old.feeds(values)
                if not enters:  # the condition may be there to keep these values out
                    with closing(Isolated(lambda feeds: bool(inner.run(feeds)))) as survives:
                        survives(feeds)
                inner.samples.append(inner.run(feeds, edge=sample.edge))
    if not inner.samples:
        coverage = old.not_run()
        if comparison.segments.changed and not any(is_entered):
            coverage.unchecked.append(f"{old} was changed, and runs on no sample")
        return coverage
    comparison.check(inner.samples)
    coverage = check_subgraphs(inner, comparison)
    coverage.unchecked += comparison.unchecked
    return coverage


def _counterpart(outer: Comparison, old: _Subgraph, step: NetworkStep, values: Feeds) -> str:
    """The result's name for the same subgraph. A negated condition swaps the branches."""
    if old.step.operator != "If":
        return old.name
    (theirs,) = outer.result_values(outer.reference.samples[0], step.reads[:1]).values()
    is_negated = bool(np.all(theirs)) != bool(np.all(values[old.step.reads[0]]))
    return _BRANCHES[_BRANCHES.index(old.name) ^ is_negated]


def _pair_ends(outer: Comparison, old: _Subgraph, new: _Subgraph) -> dict[str, str]:
    """Pair the inputs and outputs. An input that only the result has gets a name of its own."""
    ends = {}
    for name in new.network.inputs:
        paired = outer.segments.cuts.get(name)
        ends[name] = paired if paired in old.network.inputs else f"{name} (of the result)"
    inputs = zip(new.graph.input, old.graph.input, strict=True)
    ends |= {after.name: before.name for after, before in inputs}
    olds = list(old.network.outputs)
    if old.step.operator == "If":  # the result may have dropped outputs that nothing reads
        made = (outer.pairs.get(name) for name in new.step.makes)
        olds = [olds[old.step.makes.index(name)] for name in made]
    return ends | dict(zip(new.network.outputs, olds, strict=True))
