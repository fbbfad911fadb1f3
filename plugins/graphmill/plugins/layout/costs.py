"""The cost model: how long operations, transfers and whole plans take on given devices."""

from dataclasses import dataclass
from math import prod

from graphmill.engine import size_at
from graphmill.plugins.layout.dimensions import Strategy
from graphmill.plugins.layout.options import DeviceFigures
from graphmill.plugins.layout.placement import WHOLE
from graphmill.plugins.layout.plan import LayoutPlan, Move, Run, Scales
from graphmill.plugins.layout.program import Op
from graphmill.plugins.reshard.layouts import Mesh

STAGE_S = 5e-5
"""What it costs to leave onnxruntime and enter it again."""
MAX_EXACT_GRID = 4
"""On a grid of more devices, planning each of some 10,000 possible transfers takes too long."""


@dataclass(frozen=True)
class Costs:
    scales: Scales
    figures: DeviceFigures

    def run_s(self, op: Op, strategy: Strategy) -> float:
        """2 * multiply-adds / arithmetic rate + bytes read and written / memory bandwidth."""
        program, figures = self.scales.program, self.figures
        if op.folded or op.rule.equation is None:  # a reshape moves no data
            return 0.0
        work = float(size_at(op.work, program.dims) or 0)
        work *= prod(program.sizes(op.writes[0])) if work else 0
        for axis, way in strategy.ways.items():
            units = max(way.cut.units.at(program.dims), 1)
            work *= -(-units // self.scales.mesh.sizes[axis]) / units
        dtypes = map(program.shapes.dtype, op.reads[:2])
        is_integer = any(dtype and dtype.is_integer() for dtype in dtypes)
        rate = (is_integer and figures.integer_ops) or figures.flops
        # An operation that does no arithmetic reads no more than it writes.
        touched = strategy.placements if op.work else op.writes
        moved = sum(self.scales.tile_bytes(value, strategy.placements[value]) for value in touched)
        return 2 * work / rate + moved / figures.memory_bandwidth

    def move_s(self, move: Move) -> float:
        """Rounds of messages * latency + bytes that the busiest rank receives / link bandwidth."""
        rounds, received = self._traffic(move)
        return (
            STAGE_S
            + rounds * self.figures.link_latency_s
            + received / self.figures.link_bandwidth
            + self.scales.tile_bytes(move.value, move.target) / self.figures.memory_bandwidth
        )

    def rounds(self, plan: LayoutPlan) -> int:
        """How often the ranks wait for each other in one run."""
        return sum(self._traffic(step)[0] for step in plan.steps if isinstance(step, Move))

    def plan_s(self, plan: LayoutPlan) -> float:
        """One run, from handing out the inputs to holding the whole outputs."""
        if plan.mesh.size == 1:
            return self.one_device_s()
        program, figures = plan.program, self.figures
        steps_s = sum(
            self.run_s(step.op, step.strategy) if isinstance(step, Run) else self.move_s(step)
            for step in plan.steps
        )
        inputs = {t for s in plan.steps for t in s.reads if t[0].is_graph_input()}
        sent = sum(plan.tile_bytes(*tile) for tile in inputs if not program.is_weight(tile[0]))
        returned = sum(program.bytes_of(value) for value, _ in plan.results)
        joined = sum(program.bytes_of(value) for value, held in plan.results if held != WHOLE)
        return (
            steps_s
            + 2 * figures.link_latency_s
            + (sent * plan.mesh.size + returned) / figures.link_bandwidth
            + joined / figures.memory_bandwidth
        )

    def one_device_s(self) -> float:
        """One run of the whole model in one session."""
        ops, mesh = self.scales.program.ops, self.scales.mesh
        return sum(self.run_s(op, Strategy.of(op, {}, mesh)) for op in ops)

    def _traffic(self, move: Move) -> tuple[int, float]:
        """The rounds of messages, and the bytes that the busiest rank receives."""
        mesh, program = self.scales.mesh, self.scales.program
        if move.source == move.target:
            return 1, program.bytes_of(move.value)
        if len(mesh.axes) > 1 and mesh.size > MAX_EXACT_GRID:
            return _axis_by_axis(move, mesh, self.scales.tile_bytes(move.value, move.source))
        transfer = self.scales.transfer(move)
        rounds = sum(
            1 if step.is_pairwise_sum else len(step.rounds)
            for step in transfer.steps
            if step.kind != "slice"
        )
        return rounds, program.bytes_of(move.value, max(transfer.received))


def _axis_by_axis(move: Move, mesh: Mesh, tile_bytes: float) -> tuple[int, float]:
    """Rounds and bytes received with one collective for each axis, those that shrink first."""
    before, after = ({s.axis: s for s in p.splits} for p in (move.source, move.target))
    rounds, received = 0, 0.0
    for axis in sorted(mesh.sizes, key=lambda axis: (axis in before) - (axis in after)):
        parts, summed = mesh.sizes[axis], axis in move.source.partial
        gathered = axis not in after and (summed or axis in before)
        if summed or (axis in before and axis in after and before[axis] != after[axis]):
            rounds, received = rounds + 1, received + tile_bytes * (parts - 1) / parts
        if summed or (axis in after and axis not in before):
            tile_bytes /= parts
        if gathered:
            rounds, received = rounds + 1, received + tile_bytes * (parts - 1)
            tile_bytes *= parts
    return rounds, received
