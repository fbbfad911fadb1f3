"""A plan, its steps, and the messages that carry them out on real tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from graphmill.plugins.reshard.layouts import Layout
from graphmill.plugins.reshard.overlap import (
    missing_elements,
    shared_elements,
    shared_index,
    tile_elements,
)

Kind = Literal[
    "slice", "all-gather", "all-to-all", "permute", "reduce-scatter", "all-reduce", "exchange"
]
Tile = NDArray[Any]


@dataclass(frozen=True)
class Step:
    """One collective, run by every group of devices that differ only along `axes`.

    The layouts may be finer views of the plan's. A tile's elements always stand in the
    tensor's row-major order, so passing from one view to the next is a local reshape.
    """

    kind: Kind
    axes: tuple[str, ...]
    source: Layout
    target: Layout

    @cached_property
    def rounds(self) -> tuple[Step, ...]:
        """This step as steps in which each device sends once and then receives once."""
        if self.kind != "all-reduce":
            return (self,)
        tile = self.source.tile_shape(self.source.mesh.devices[0])
        count = self.source.mesh.count(self.axes)
        dim = max(range(len(tile)), key=lambda dim: (tile[dim] % count == 0, tile[dim]))
        first = reduce_scatter(self.source, self.axes, dim)
        return first, Step("all-gather", self.axes, first.target, self.target)

    @property
    def is_pairwise_sum(self) -> bool:
        """Two devices can all-reduce by swapping whole tiles: the same traffic, in one round."""
        return self.kind == "all-reduce" and self.source.mesh.count(self.axes) == 2

    @cached_property
    def received(self) -> tuple[int, ...]:
        """The elements that each device gets from others."""
        devices = range(device_count(self.source, self.target))
        if self.kind == "all-reduce":
            return tuple(sum(part.received[d] for part in self.rounds) for d in devices)
        if self.kind == "reduce-scatter":
            others = self.source.mesh.count(self.axes) - 1
            return tuple(others * tile_elements(self.target, d) for d in devices)
        return tuple(missing_elements(self.source, self.target, d) for d in devices)

    @property
    def received_elements(self) -> int:
        return sum(self.received)

    def senders(self, device: int) -> Sequence[int]:
        """List the devices whose pieces make up this device's new tile. It may be one of them."""
        return self._senders.get(device, ())

    def send(self, device: int, tile: Tile) -> dict[int, Tile]:
        """Cut this device's tile into pieces, by receiver."""
        tile = tile.reshape(self.source.tile_shape(device))
        return {
            peer: tile[shared_index(self.source, device, self.target, peer)]
            for peer in self._receivers[device]
        }

    def receive(self, device: int, pieces: Mapping[int, Tile]) -> Tile:
        """Assemble this device's new tile from the pieces, which are given by sender."""
        peers = self.senders(device)
        if self.kind == "reduce-scatter":
            return np.asarray(reduce(np.add, (pieces[peer] for peer in peers)))
        tile = np.empty(self.target.tile_shape(device), pieces[peers[0]].dtype)
        for peer in peers:
            tile[shared_index(self.target, device, self.source, peer)] = pieces[peer]
        return tile

    def to_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {
            "kind": self.kind,
            "mesh": str(self.source.mesh),
            "from": str(self.source),
            "to": str(self.target),
            "axes": list(self.axes),
            "received_elements": self.received_elements,
        }
        if self.kind == "exchange":
            described["to_mesh"] = str(self.target.mesh)
        elif self.kind == "permute":
            pairs = [[peer, device] for device, (peer,) in self._senders.items() if peer != device]
            described["pairs"] = sorted(pairs)
        elif self.kind != "slice":
            described["groups"] = self.source.mesh.groups(self.axes)
        return described

    @cached_property
    def _senders(self) -> dict[int, list[int]]:
        if self.kind == "exchange":
            return _exchange_senders(self.source, self.target)
        if self.kind == "permute":
            return _permute_senders(self.source, self.target)
        groups = self.source.mesh.groups(() if self.kind == "slice" else self.axes)
        return {device: group for group in groups for device in group}

    @cached_property
    def _receivers(self) -> dict[int, list[int]]:
        receivers: dict[int, list[int]] = {device: [] for device in self.source.mesh.devices}
        for device, peers in self._senders.items():
            for peer in peers:
                receivers[peer].append(device)
        return receivers


@dataclass(frozen=True)
class Plan:
    """The steps that turn every device's `source` tile into its `target` tile."""

    source: Layout
    target: Layout
    steps: tuple[Step, ...]

    @cached_property
    def rounds(self) -> tuple[Step, ...]:
        return tuple(part for step in self.steps for part in step.rounds)

    @cached_property
    def received(self) -> tuple[int, ...]:
        """The elements that each device gets from others."""
        totals = [0] * device_count(self.source, self.target)
        for step in self.steps:
            for device, count in enumerate(step.received):
                totals[device] += count
        return tuple(totals)

    @cached_property
    def received_elements(self) -> int:
        return sum(self.received)

    @property
    def peak_elements(self) -> int:
        """The largest tile that any device holds between steps."""
        layouts = [self.source, self.target, *(step.target for step in self.steps)]
        return max(layout.largest_tile for layout in layouts)

    @cached_property
    def lower_bound(self) -> int:
        """The fewest elements that any plan makes the devices receive.

        Each device must get what it lacks. Adding up g partial sums takes g - 1 more messages for
        each element, and the sum must then reach its other copies.
        """
        source, target = self.source, self.target
        missing = sum(missing_elements(source, target, device) for device in target.mesh.devices)
        kept = target.mesh.count(target.partial)
        addends = source.mesh.count(source.partial) // kept
        copies = target.mesh.size // target.mesh.count(target.split_axes) // kept
        sums = target.elements * kept
        return sums * (addends - 1) + max(missing, sums * (copies - 1)) if addends > 1 else missing

    def run(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Carry out the plan in this process, on the tiles of devices 0, 1, 2 and so on."""
        held = dict(enumerate(tiles))
        for step in self.rounds:
            sent = {device: step.send(device, held[device]) for device in step.source.mesh.devices}
            for device in step.target.mesh.devices:
                pieces = {peer: sent[peer][device] for peer in step.senders(device)}
                held[device] = step.receive(device, pieces)
        devices = sorted(self.target.mesh.devices)
        return [held[device].reshape(self.target.tile_shape(device)) for device in devices]

    def to_json(self) -> dict[str, Any]:
        return {
            "mesh": str(self.source.mesh),
            "from": str(self.source),
            "to_mesh": str(self.target.mesh),
            "to": str(self.target),
            "steps": [step.to_json() for step in self.steps],
            "received_elements": self.received_elements,
            "received_per_device": list(self.received),
            "lower_bound_elements": self.lower_bound,
            "peak_elements": self.peak_elements,
        }


def device_count(*layouts: Layout) -> int:
    return 1 + max(max(layout.mesh.devices) for layout in layouts)


def reduce_scatter(source: Layout, axes: tuple[str, ...], dim: int) -> Step:
    """Make the step that sums over `axes` and splits dimension `dim` along them."""
    splits = tuple(old + axes if d == dim else old for d, old in enumerate(source.splits))
    partial = tuple(axis for axis in source.partial if axis not in axes)
    return Step("reduce-scatter", axes, source, replace(source, splits=splits, partial=partial))


def _permute_senders(source: Layout, target: Layout) -> dict[int, list[int]]:
    """Pair senders with receivers one to one. A device that holds its target tile keeps it."""

    def tile_number(layout: Layout, device: int) -> int:
        return layout.mesh.index(device, layout.split_axes + layout.partial)

    senders = {device: [device] for device in source.mesh.devices}
    moving = [d for d in senders if tile_number(source, d) != tile_number(target, d)]
    holders = sorted(moving, key=lambda device: tile_number(source, device))
    wanters = sorted(moving, key=lambda device: tile_number(target, device))
    return senders | {wanter: [holder] for wanter, holder in zip(wanters, holders, strict=True)}


def _exchange_senders(source: Layout, target: Layout) -> dict[int, list[int]]:
    """Choose each device's senders from its own replica of the tensor, to spread the load."""
    mesh = source.mesh
    copies = {device: group for group in mesh.groups(source.split_axes) for device in group}
    senders = {}
    for index, device in enumerate(target.mesh.devices):
        copy = copies.get(device) or copies[mesh.devices[index % mesh.size]]
        useful = [peer for peer in copy if shared_elements(source, peer, target, device)]
        senders[device] = useful or copy[:1]  # an empty tile still needs its element type
    return senders
