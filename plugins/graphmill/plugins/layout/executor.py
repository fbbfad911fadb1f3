"""Run `NAME.sharded/`: one rank's part, or all ranks together in one process."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.engine import Array, open_session
from graphmill.plugins.layout.manifest import Manifest, MoveStep, StageStep, stage_file
from graphmill.plugins.layout.placement import Dims, Placement
from graphmill.plugins.reshard.layouts import Mesh
from graphmill.plugins.reshard.planner import plan_transfer
from graphmill.plugins.reshard.steps import Step

Pieces = dict[int, Array]
"""Arrays by the rank that sends or receives them."""
Tiles = dict[str, Array]
Opener = Callable[[Path], Any]
"""Gives an onnxruntime session for a file."""
Checkpoint = Callable[[str, Array, Callable[[Array], Array]], Array]
"""Verification's check of a tile: takes a tensor's name, the tile and how it is cut."""


@dataclass(frozen=True)
class Round:
    """One round of exchange: what a rank sends, and whose pieces it then waits for."""

    sends: Pieces
    senders: Sequence[int]


class Rank:
    """One device's part of a model. It says what to send, and its caller does the sending."""

    def __init__(self, manifest: Manifest, rank: int, session: Callable[[int | None], Any]) -> None:
        """`session` gives the onnxruntime session of a stage, each time that the stage runs."""
        self.manifest, self.rank, self._session = manifest, rank, session
        self.received_bytes = 0
        """What other ranks sent to it in the latest run."""
        weights = session(None).run(manifest.shared, {}) if manifest.shared else []
        self._shared = dict(zip(manifest.shared, weights, strict=True))

    def run(
        self, inputs: Mapping[str, Array], dims: Dims, checkpoint: Checkpoint | None = None
    ) -> Generator[Round, Pieces, Tiles]:
        """Yield each round of exchange, take the pieces that arrive, and return the outputs."""
        manifest, tiles = self.manifest, {**self._shared, **inputs}
        self.received_bytes = 0
        for name, extent in manifest.extents.items():
            cut, axis = extent.cut, extent.axis
            size = cut.share(manifest.grid, axis, self.rank, dims) if axis else cut.whole.at(dims)
            tiles[name] = np.array([size], np.int64)
        for step in manifest.steps:
            if isinstance(step, StageStep):
                feeds = {name: tiles[name] for name in step.inputs}
                results = self._session(step.stage).run(step.outputs, feeds)
                tiles.update(zip(step.outputs, results, strict=True))
                del feeds, results
            else:
                tiles[step.output] = yield from self._move(step, tiles[step.input], dims)
                if checkpoint:
                    part = partial(step.target.tile, manifest.grid, dims=dims, rank=self.rank)
                    tiles[step.output] = checkpoint(step.tensor, tiles[step.output], part)
            for name in step.frees:
                del tiles[name]
        return {name: tiles[name] for name in manifest.returned_by(self.rank)}

    def _move(self, step: MoveStep, tile: Array, dims: Dims) -> Generator[Round, Pieces, Array]:
        mesh, rank = self.manifest.grid, self.rank
        if step.source == step.target:
            sends = {} if rank else dict.fromkeys(mesh.devices, tile)
            return (yield from self._exchange(sends, [0]))[0]
        collectives, wanted = _route(
            mesh, rank, step.source, step.target, tile.shape, tuple(dims.items())
        )
        for collective in collectives:
            if collective.is_pairwise_sum:
                group = collective.senders(rank)
                pieces = yield from self._exchange(dict.fromkeys(group, tile), group)
                tile = np.asarray(pieces[group[0]] + pieces[group[1]])
                continue
            for part in collective.rounds:
                pieces = yield from self._exchange(part.send(rank, tile), part.senders(rank))
                tile = part.receive(rank, pieces)
        return tile.reshape(wanted)

    def _exchange(self, sends: Pieces, senders: Sequence[int]) -> Generator[Round, Pieces, Pieces]:
        own = {self.rank: sends.pop(self.rank)} if self.rank in sends else {}
        pieces = yield Round(sends, [peer for peer in senders if peer != self.rank])
        self.received_bytes += sum(np.asarray(piece).nbytes for piece in pieces.values())
        return pieces | own


@lru_cache(maxsize=1024)
def _route(
    mesh: Mesh,
    rank: int,
    source: Placement,
    target: Placement,
    tile_shape: tuple[int, ...],
    sizes: tuple[tuple[str, int], ...],
) -> tuple[Sequence[Step], list[int]]:
    """The collectives of one move at these sizes, and the shape of the tile that it leaves."""
    dims = dict(sizes)
    shape = source.whole_shape(tile_shape, dims)
    transfer = plan_transfer(source.layout(mesh, shape, dims), target.layout(mesh, shape, dims))
    return transfer.steps, target.tile_shape(mesh, shape, dims, rank)


def run_ranks(
    ranks: Sequence[Rank], feeds: Mapping[str, Any], checkpoint: Checkpoint | None = None
) -> Tiles:
    """Run all ranks in this process, round by round, and return the model's outputs."""
    manifest = ranks[0].manifest
    dims, inputs = manifest.scatter(feeds)
    runs = [rank.run(tiles, dims, checkpoint) for rank, tiles in zip(ranks, inputs, strict=True)]
    mail: list[Any] = [None] * len(runs)
    results: list[Tiles] = []
    while not results:
        rounds = []
        for run, pieces in zip(runs, mail, strict=True):
            try:
                rounds.append(run.send(pieces))
            except StopIteration as end:
                results.append(end.value)
        mail = [{p: rounds[p].sends[rank] for p in own.senders} for rank, own in enumerate(rounds)]
    return manifest.gather(results, dims)


def open_ranks(folder: Path, open_file: Opener = open_session) -> list[Rank]:
    """Make ranks that load a stage only while it runs, so that together they need little memory."""
    manifest = Manifest.read(folder)

    def opener(rank: int) -> Callable[[int | None], Any]:
        return lambda stage: open_file(folder / stage_file(rank, stage))

    return [Rank(manifest, rank, opener(rank)) for rank in manifest.grid.devices]
