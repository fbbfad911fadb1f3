"""Replaying a plan on numbered elements, to check it and to count its traffic independently."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphmill.plugins.reshard.layouts import Layout, LayoutError
from graphmill.plugins.reshard.steps import Plan, Step, Tile, device_count

MAX_HELD = 2**26
"""The most elements that a simulation holds, over all devices."""
MAX_DEVICES = 256


class WrongPlan(AssertionError):
    """The replay showed a fault in the plan."""


@dataclass(frozen=True)
class Replay:
    received: tuple[int, ...]
    """The elements that each device got from others."""
    peak_elements: int


def check(plan: Plan) -> None:
    """Raise WrongPlan unless the plan works and its figures are the ones that a replay counts."""
    stated = Replay(plan.received, plan.peak_elements)
    if (counted := simulate(plan)) != stated:
        raise WrongPlan(f"the plan states {stated}, but the simulator counts {counted}")


def simulate(plan: Plan) -> Replay:
    """Raise WrongPlan unless each step is what it says and each device ends with its tile."""
    source, target = plan.source, plan.target
    devices = device_count(source, target)
    if devices > MAX_DEVICES or devices * plan.peak_elements > MAX_HELD:
        raise LayoutError(f"the simulator's limits are {MAX_DEVICES} devices and 2^26 elements")
    tiles = {device: _numbered(source, device, [device]) for device in source.mesh.devices}
    received = [0] * devices
    peak = max(tile.size for tile in tiles.values())
    for step in plan.rounds:
        sent = {device: step.send(device, tile) for device, tile in tiles.items()}
        _check_pattern(step, tiles, sent)
        inboxes: dict[int, dict[int, Tile]] = {device: {} for device in step.target.mesh.devices}
        for sender, pieces in sent.items():
            for receiver, piece in pieces.items():
                inboxes[receiver][sender] = piece
                received[receiver] += piece.size if receiver != sender else 0
        tiles = {device: step.receive(device, inbox) for device, inbox in inboxes.items()}
        peak = max(peak, *(tile.size for tile in tiles.values()))
    summed = [axis for axis in source.partial if axis not in target.partial]
    addends = {device: group for group in source.mesh.groups(summed) for device in group}
    for device in target.mesh.devices if target.elements else ():
        holders = addends.get(device) or addends[source.mesh.devices[0]]
        if not np.array_equal(tiles[device].ravel(), _numbered(target, device, holders, source)):
            raise WrongPlan(f"device {device} does not end with its tile of {target}")
    return Replay(tuple(received), peak)


def _numbered(
    layout: Layout, device: int, holders: list[int], summed: Layout | None = None
) -> Tile:
    """Return the tile's element numbers, times the summed weights of its holders' partial sums."""
    summed = summed or layout
    numbers = np.zeros(1, np.uint64)
    for size, bound in zip(layout.shape, layout.tile(device), strict=True):
        places = np.arange(bound.start, bound.stop, dtype=np.uint64)
        numbers = np.add.outer(numbers * np.uint64(size), places).ravel()
    # Odd and unrelated weights, so that no wrong choice of addends gives the right sum.
    indices = (summed.mesh.index(holder, summed.partial) for holder in holders)
    weight = sum(pow(0x9E3779B97F4A7C15, index, 2**64) for index in indices) % 2**64
    return (numbers + np.uint64(1)) * np.uint64(weight)


def _check_pattern(
    step: Step, tiles: Mapping[int, Tile], sent: Mapping[int, Mapping[int, Tile]]
) -> None:
    """Check that a step's messages are those of the collective that it is named after."""
    if step.kind == "exchange":
        return
    group_of = {device: group for group in step.source.mesh.groups(step.axes) for device in group}
    arrivals = Counter(receiver for pieces in sent.values() for receiver in pieces)
    for device, pieces in sent.items():
        sizes, whole = [piece.size for piece in pieces.values()], tiles[device].size
        to_group = sorted(pieces) == sorted(group_of[device])
        if step.kind == "slice":
            right = list(pieces) == [device]
        elif step.kind == "permute":
            right = sizes == [whole] and arrivals[device] == 1
        elif step.kind == "all-gather":
            right = to_group and set(sizes) == {whole}
        else:
            equal = len(set(sizes)) == 1 or not (step.source.even and step.target.even)
            right = to_group and sum(sizes) == whole and equal
        if not right:
            raise WrongPlan(f"device {device}'s messages are not those of the {step.kind}")
