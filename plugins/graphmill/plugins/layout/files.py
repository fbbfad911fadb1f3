"""The contents of `NAME.sharded/`: each rank's stages, which are the runs between transfers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import onnx_ir as ir

from graphmill.engine import PLAIN_TYPES, walk
from graphmill.plugins.layout import manifest as saved
from graphmill.plugins.layout.localize import Draft, localize
from graphmill.plugins.layout.placement import WHOLE, Cut, Placement
from graphmill.plugins.layout.plan import Compute, LayoutPlan, Move, Tile
from graphmill.plugins.layout.program import LayoutProgram

MAX_REPEATED_BYTES = 256
"""A weight up to this size is stored again in each stage that reads it."""


@dataclass(frozen=True)
class RankStage:
    runs: Sequence[Compute]
    reads: Sequence[Tile]
    """The tiles that it needs and does not compute, including weights."""
    writes: Sequence[Tile]


def cut_stages(plan: LayoutPlan) -> list[tuple[RankStage | Move, list[Tile]]]:
    """Group the steps that the outputs need, and list the tiles that can be freed after each."""
    makers = {tile: s for s in plan.steps if isinstance(s, Compute) for tile in s.writes}
    needed = set(plan.results)
    steps: list[tuple[RankStage | Move, list[Tile]]] = []
    for is_move, group in groupby(reversed(plan.steps), lambda step: isinstance(step, Move)):
        members = list(group)
        runs = [step for step in members if isinstance(step, Compute)]
        moves = [step for step in members if isinstance(step, Move)]
        for step in moves if is_move else [_stage(plan.program, runs, needed, makers)]:
            if needed.intersection(step.writes):
                steps.append((step, [tile for tile in step.reads if tile not in needed]))
                needed.difference_update(step.writes)
                needed.update(step.reads)
    return steps[::-1]


def shared_weights(plan: LayoutPlan, stages: Sequence[RankStage]) -> list[Tile]:
    """The weights that a rank holds outside its stages: several read them, or the caller does."""
    program = plan.program
    readers = Counter(tile for stage in stages for tile in stage.reads)
    repacked = {value for op in program.ops for value in op.repacked}
    return [
        tile
        for tile in dict.fromkeys([*readers, *plan.results])
        if program.is_weight(value := tile[0])
        if value.is_graph_input()
        or tile in plan.results
        or (
            readers[tile] > 1
            and value not in repacked
            and program.bytes_of(value) > MAX_REPEATED_BYTES
            and program.shapes.dtype(value) in PLAIN_TYPES
        )
    ]


def _stage(
    program: LayoutProgram,
    backwards: Sequence[Compute],
    needed: set[Tile],
    makers: dict[Tile, Compute],
) -> RankStage:
    wanted, runs = set(needed), []
    for run in backwards:
        if wanted.intersection(run.writes):
            wanted.update(run.reads)
            runs.append(run)
    runs.reverse()
    writes = [tile for run in runs for tile in run.writes if tile in needed]
    runs[:0] = _repeated(program, runs, makers)
    made = {tile for run in runs for tile in run.writes}
    reads = dict.fromkeys(tile for run in runs for tile in run.reads if tile not in made)
    return RankStage(runs, list(reads), writes)


def _repeated(
    program: LayoutProgram, runs: Sequence[Compute], makers: dict[Tile, Compute]
) -> Iterator[Compute]:
    """The earlier operations that a stage runs again, since their results cannot be passed in.

    Their types are unknown or not numpy's, or the runtime must see that they are constant.
    """
    seen, again = {run.op for run in runs}, []
    pending = [tile for run in runs for tile in run.reads]
    for tile in pending:
        dtype, maker = program.shapes.dtype(tile[0]), makers.get(tile)
        can_pass = dtype in PLAIN_TYPES or dtype is ir.DataType.STRING
        if maker and maker.op not in seen and (maker.op.folded or not can_pass):
            if maker.op.random:
                raise ValueError(f"{tile[0].name} is random, and of a type that ranks cannot share")
            seen.add(maker.op)
            again.append(maker)
            pending += maker.reads
    if again:
        order = {op: index for index, op in enumerate(program.ops)}
        yield from sorted(again, key=lambda run: order[run.op])


def sharded_files(
    plan: LayoutPlan, ir_version: int, predicted_s: float | None = None
) -> Iterator[tuple[str, str | ir.Model]]:
    """Yield the name and the content of each file in the folder."""
    steps = cut_stages(plan)
    stages = [step for step, _ in steps if isinstance(step, RankStage)]
    writer = _Writer(plan, ir_version, shared_weights(plan, stages))
    numbered: dict[int | None, RankStage] = dict(enumerate(stages))
    if writer.shared:
        numbered[None] = RankStage((), writer.shared, writer.shared)
    weight_bytes = [0] * plan.mesh.size
    inputs = {}
    for number, stage in numbered.items():
        for rank in plan.mesh.devices:
            model = writer.model(stage, rank, holds_shared=number is None)
            tensors = (value.const_value for value in model.graph.initializers.values())
            weight_bytes[rank] += sum(tensor.nbytes for tensor in tensors if tensor)
            inputs[number] = [value.name or "" for value in model.graph.inputs]
            yield saved.stage_file(rank, number), model
    numbers = iter(range(len(stages)))
    records: list[saved.StageStep | saved.MoveStep] = []
    for step, finished in steps:
        frees = [writer.name(tile) for tile in finished if not plan.program.is_weight(tile[0])]
        if isinstance(step, Move):
            records.append(writer.move(step, frees))
        else:
            number, outputs = next(numbers), [writer.name(tile) for tile in step.writes]
            record = saved.StageStep(
                stage=number, inputs=inputs[number], outputs=outputs, frees=frees
            )
            records.append(record)
    read = [*(tile for stage in stages for tile in stage.reads), *plan.results]
    manifest = saved.Manifest(
        version=1,
        mesh=str(plan.mesh),
        objective=plan.objective,
        gap=plan.gap,
        dims=plan.program.dims,
        weight_bytes=weight_bytes,
        peak_bytes=plan.peak_bytes,
        traffic_bytes=sum(sum(r.received_bytes) for r in records if isinstance(r, saved.MoveStep)),
        predicted_s=predicted_s,
        inputs={
            value.name or "": writer.input(value, read) for value in plan.program.model.graph.inputs
        },
        outputs={
            tile[0].name or "": saved.Output(tile=writer.name(tile), placement=tile[1])
            for tile in plan.results
        },
        shared=[writer.name(tile) for tile in writer.shared],
        extents={name: extent for extent, name in writer.extents.items()},
        steps=records,
    )
    yield saved.FILE_NAME, manifest.model_dump_json(indent=1, exclude_defaults=True) + "\n"


class _Writer:
    """Builds the stages' models, and names the tiles that pass between them."""

    def __init__(self, plan: LayoutPlan, ir_version: int, shared: Sequence[Tile]) -> None:
        self.plan, self.program, self.shared = plan, plan.program, shared
        self.ir_version = max(ir_version, 4)  # before, weights had to be inputs too
        self.extents: dict[saved.Extent, str] = {}
        self._placements: dict[ir.Value, list[Placement]] = {}
        graph = plan.program.model.graph
        values = (value for node in walk(graph) for value in (*node.inputs, *node.outputs))
        names = " ".join(value.name or "" for value in (*graph.inputs, *values) if value)
        self._mark = "@"
        while self._mark in names:
            self._mark += "@"

    def name(self, tile: Tile) -> str:
        """Name a tile. A whole tensor keeps its own name, because subgraphs refer to it by that."""
        value, placement = tile
        known = self._placements.setdefault(value, [WHOLE])
        if placement not in known:
            known.append(placement)
        index = known.index(placement)
        return f"{value.name}{self._mark}{index}" if index else value.name or ""

    def move(self, move: Move, frees: list[str]) -> saved.MoveStep:
        return saved.MoveStep(
            collectives=self.plan.collectives(move),
            received_bytes=self.plan.received_bytes(move),
            input=self.name(*move.reads),
            output=self.name(*move.writes),
            source=move.source,
            target=move.target,
            frees=frees,
        )

    def input(self, value: ir.Value, read: Sequence[Tile]) -> saved.Input:
        dtype, shape = self.program.shapes.dtype(value), self.program.shapes.shape(value)
        symbols = self.program.symbols
        sizes = [d if isinstance(d, int) else symbols.name(symbols.size(d)) for d in shape or ()]
        return saved.Input(
            dtype=dtype.numpy().name if dtype in PLAIN_TYPES else None,
            shape=None if shape is None else sizes,
            optional=self.program.is_weight(value),
            tiles={self.name(tile): tile[1] for tile in read if tile[0] is value},
        )

    def model(self, stage: RankStage, rank: int, holds_shared: bool) -> ir.Model:
        inputs: dict[str, ir.Value] = {}

        def extent(cut: Cut, axis: str | None) -> ir.Value:
            fresh = f"{self._mark}size{len(self.extents)}"
            name = self.extents.setdefault(saved.Extent(cut=cut, axis=axis), fresh)
            return inputs.setdefault(name, ir.val(name, ir.DataType.INT64, [1]))

        draft = Draft(self.plan, rank, f"{self._mark}local", extent)
        local = {tile: ir.Value(name=self.name(tile)) for tile in stage.reads}
        for tile, value in local.items():
            if self.program.is_weight(tile[0]) and (holds_shared or tile not in self.shared):
                value.const_value = self._weight(tile, rank)
                draft.constants.append(value)
            else:
                inputs[self.name(tile)] = self._described(value, tile, rank)
        for run in stage.runs:
            read = {tile[0]: local[tile] for tile in run.reads}
            operands = [value and read[value] for value in run.op.inputs[: len(run.op.node.inputs)]]
            results = (value for value in localize(draft, run, operands) if value.name)
            for tile, value in zip(run.writes, results, strict=True):
                value.name, local[tile] = self.name(tile), value
        outputs = [self._described(local[tile], tile, rank) for tile in stage.writes]
        captured = {self.name((v, WHOLE)) for r in stage.runs for v in r.op.captured}
        used = (v for v in draft.constants if v.uses() or v in outputs or v.name in captured)
        source = self.program.model
        graph = ir.Graph(
            list(inputs.values()),
            outputs,
            nodes=draft.nodes,
            initializers=list(used),
            opset_imports=dict(source.opset_imports),
            name=f"rank{rank}",
        )
        functions = list(source.functions.values())
        return ir.Model(
            graph, ir_version=self.ir_version, producer_name="graphmill", functions=functions
        )

    def _described(self, local: ir.Value, tile: Tile, rank: int) -> ir.Value:
        value = tile[0]
        dtype, shape = self.program.shapes.dtype(value), self.program.shapes.shape(value)
        local.type = ir.TensorType(dtype) if dtype else value.type
        if shape is not None:
            sizes = self._tile_shape(tile, rank)
            local.shape = ir.Shape(
                [
                    size if isinstance(dim, int) else None
                    for dim, size in zip(shape, sizes, strict=True)
                ]
            )
        return local

    def _tile_shape(self, tile: Tile, rank: int) -> list[int]:
        sizes = self.program.sizes(tile[0])
        if not tile[1].splits:
            return list(sizes)
        return tile[1].tile_shape(self.plan.mesh, sizes, self.program.dims, rank)

    def _weight(self, tile: Tile, rank: int) -> ir.TensorProtocol:
        """Return a rank's share of a weight. It is cut when it is saved, which saves memory."""
        tensor, placement = self.program.weight(tile[0]), tile[1]
        assert tensor is not None

        def share() -> ir.TensorProtocol:
            array = placement.tile(self.plan.mesh, tensor.numpy(), self.program.dims, rank)
            return ir.Tensor(
                np.require(array, requirements="C"), tensor.dtype, name=self.name(tile)
            )

        shape = ir.Shape(self._tile_shape(tile, rank) if placement.splits else tensor.shape.numpy())
        if tensor.dtype is ir.DataType.STRING:
            return ir.StringTensor(tensor.numpy(), shape=shape)
        return ir.LazyTensor(share, tensor.dtype, shape)
