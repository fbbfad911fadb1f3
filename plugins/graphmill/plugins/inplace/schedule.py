"""Order steps for a low peak of live bytes, by a beam search over sets of finished steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphmill.engine import Effort
from graphmill.plugins.inplace.analysis import Dataflow, DataflowStep, Flow

MAX_STEPS = 20_000
"""Sets of steps are bit masks, whose memory is quadratic. Larger graphs keep their order."""

_WIDTHS = (1, 8, 64, 512)
_NEGLIGIBLE = 256
"""The search ignores tensors this many times smaller than the peak, such as shapes.

They can be ordered in very many ways, none of which lowers the peak.
"""

_Trail: TypeAlias = "tuple[int, _Trail] | None"


class _State(NamedTuple):
    peak: int
    live: int
    done: int
    ready: tuple[int, ...]
    trail: _Trail


def low_peak_order(
    data: Dataflow, effort: Effort, flow: Flow, kept: Mapping[ir.Value, str]
) -> list[DataflowStep]:
    """Return the order with the lowest peak that is found, preferring the file's."""
    if not 1 < len(flow.steps) <= MAX_STEPS or not effort.remains():
        return flow.steps
    exact = _Costs(data, flow, kept, 0)
    best = list(range(len(flow.steps)))
    peak = exact.peak_of(best)
    if peak <= exact.floor:
        return flow.steps
    coarse = _Costs(data, flow, kept, peak // _NEGLIGIBLE)
    for width in _WIDTHS:
        order, was_exhaustive = coarse.beam(width, coarse.peak_of(best), effort)
        if order and (lower := exact.peak_of(order)) < peak:
            best, peak = order, lower
        if was_exhaustive:
            break
    return [flow.steps[index] for index in best]


class _Costs:
    """A graph in numeric form: its steps by index, and each tensor's size and readers."""

    def __init__(
        self, data: Dataflow, flow: Flow, kept: Mapping[ir.Value, str], ignored_bytes: int
    ) -> None:
        def size(owner: ir.Value) -> int:
            known = data.size_bytes.get(owner, 0)
            return known if known > ignored_bytes else 0

        def total(owners: Iterable[ir.Value]) -> int:
            return sum(map(size, owners))

        steps = flow.steps
        readers: dict[ir.Value, int] = {}
        maker = {value: index for index, step in enumerate(steps) for value in step.outputs}
        self.needs = [0] * len(steps)
        self.followers: list[list[int]] = [[] for _ in steps]
        for index, step in enumerate(steps):
            for owner in step.reads:
                readers[owner] = readers.get(owner, 0) | 1 << index
            for earlier in {maker[v] for v in (*step.node.inputs, *step.captured) if v in maker}:
                self.needs[index] |= 1 << earlier
                self.followers[earlier].append(index)
        self.written, self.retained = [], []
        self.releases: list[list[tuple[int, int, int]]] = []
        """For each step and tensor that it may free: the readers, the size and who can reuse it."""
        self.floor = total(flow.inputs)
        """A lower bound on the peak of any order."""
        kept_inputs = {value for value in flow.inputs if value in kept}
        always = total(kept_inputs)
        for step in steps:
            fresh = step.outputs[step.is_view :]
            taker = {data.owner[v]: o for o, p in step.candidates if (v := step.node.inputs[p])}
            freed = [(readers[o], size(o), taker.get(o, -1)) for o in step.reads if o not in kept]
            self.releases.append([release for release in freed if release[1]])
            self.written.append(total(fresh))
            self.retained.append(total(v for v in fresh if v in readers or v in kept))
            reused = sum({output: size for _, size, output in freed if output >= 0}.values())
            held = always + total(owner for owner in step.reads if owner not in kept_inputs)
            self.floor = max(self.floor, held + total(fresh) - reused)
        live = total(value for value in flow.inputs if value in readers or value in kept)
        ready = tuple(index for index, needs in enumerate(self.needs) if not needs)
        self.start = _State(self.floor, live, 0, ready, None)

    def _growth(self, done: int, index: int) -> tuple[int, int]:
        """Return how many more bytes are live during a step, and after it."""
        during, after = self.written[index], self.retained[index]
        done |= 1 << index
        taken = {-1}
        for readers, size, output in self.releases[index]:
            if readers & done == readers:
                after -= size
                if output not in taken:
                    taken.add(output)
                    during -= size
        return during, after

    def peak_of(self, order: list[int]) -> int:
        peak, live, done, *_ = self.start
        for index in order:
            during, after = self._growth(done, index)
            peak, live, done = max(peak, live + during), live + after, done | 1 << index
        return peak

    def _moves(self, state: _State) -> list[tuple[int, int, int]]:
        """List the next steps worth trying, each as (peak, live bytes, step).

        A step that raises neither the peak nor the live bytes can only help, so it is tried alone.
        """
        moves = []
        for index in state.ready:
            during, after = self._growth(state.done, index)
            move = (max(state.peak, state.live + during), state.live + after, index)
            if after <= 0 and move[0] == state.peak:
                return [move]
            moves.append(move)
        return moves

    def _after(self, state: _State, peak: int, live: int, index: int) -> _State:
        done = state.done | 1 << index
        freed = [n for n in self.followers[index] if self.needs[n] & done == self.needs[n]]
        ready = (*freed, *(other for other in state.ready if other != index))
        return _State(peak, live, done, ready, (index, state.trail))

    def beam(self, width: int, ceiling: int, effort: Effort) -> tuple[list[int], bool]:
        """Search for an order whose peak is below `ceiling`.

        Returns the order, which is empty if none is found, and whether a wider beam would be
        pointless.
        """
        states, dropped = [self.start], False
        for _ in self.needs:
            effort.spend(sum(10 + 1.5 * len(state.ready) for state in states))
            moves = sorted(
                (*move, rank)
                for rank, state in enumerate(states)
                for move in self._moves(state)
                if move[0] < ceiling
            )
            reached: dict[int, _State] = {}
            for peak, live, index, rank in moves:
                if (done := states[rank].done | 1 << index) not in reached:
                    if len(reached) == width:
                        dropped = True
                        break
                    reached[done] = self._after(states[rank], peak, live, index)
            if not reached or not effort.remains():
                return [], not (dropped and effort.remains())
            states = list(reached.values())
        order, trail = [], states[0].trail
        while trail:
            order.append(trail[0])
            trail = trail[1]
        return order[::-1], not dropped or states[0].peak == self.floor
