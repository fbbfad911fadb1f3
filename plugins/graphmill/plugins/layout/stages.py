"""Cutting a plan's steps into stages: runs of operations with no transfer between them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from graphmill.engine import PLAIN_TYPES
from graphmill.plugins.layout.plan import Move, Plan, Run, Tile
from graphmill.plugins.layout.program import Program

MAX_REPEATED_BYTES = 256
"""A weight up to this size is stored again in each stage that reads it."""


@dataclass(frozen=True)
class Stage:
    runs: Sequence[Run]
    reads: Sequence[Tile]
    """The tiles that it needs and does not compute, including weights."""
    writes: Sequence[Tile]


def cut_stages(plan: Plan) -> list[tuple[Stage | Move, list[Tile]]]:
    """Group the steps that the outputs need, and list the tiles that can be freed after each."""
    makers = {tile: s for s in plan.steps if isinstance(s, Run) for tile in s.writes}
    needed = set(plan.results)
    steps: list[tuple[Stage | Move, list[Tile]]] = []
    for is_move, group in groupby(reversed(plan.steps), lambda step: isinstance(step, Move)):
        members = list(group)
        runs = [step for step in members if isinstance(step, Run)]
        moves = [step for step in members if isinstance(step, Move)]
        for step in moves if is_move else [_stage(plan.program, runs, needed, makers)]:
            if needed.intersection(step.writes):
                steps.append((step, [tile for tile in step.reads if tile not in needed]))
                needed.difference_update(step.writes)
                needed.update(step.reads)
    return steps[::-1]


def shared_weights(plan: Plan, stages: Sequence[Stage]) -> list[Tile]:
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
    program: Program, backwards: Sequence[Run], needed: set[Tile], makers: dict[Tile, Run]
) -> Stage:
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
    return Stage(runs, list(reads), writes)


def _repeated(program: Program, runs: Sequence[Run], makers: dict[Tile, Run]) -> Iterator[Run]:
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
