"""Ordering operations, and finding the moments at which memory can peak."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Operation:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def list_schedule(
    operations: Sequence[Operation], size_bytes: Mapping[str, int], kept: Collection[str]
) -> list[int]:
    """Always run the ready operation that frees the most bytes; of equals, the earliest."""
    readers: dict[str, set[int]] = {name: set() for name in size_bytes}
    for index, operation in enumerate(operations):
        for name in operation.inputs:
            readers[name].add(index)
    made = {name for operation in operations for name in operation.outputs}
    waiting = [len(made.intersection(operation.inputs)) for operation in operations]

    def growth(index: int) -> int:
        inputs, outputs = set(operations[index].inputs), operations[index].outputs
        freed = (name for name in inputs if len(readers[name]) == 1 and name not in kept)
        held = (name for name in outputs if readers[name] or name in kept)
        return sum(size_bytes[name] for name in held) - sum(size_bytes[name] for name in freed)

    ready = sorted((growth(index), index) for index, count in enumerate(waiting) if not count)
    order: dict[int, None] = {}
    while ready:
        _, index = heapq.heappop(ready)
        if index in order:  # growth only falls, so this is an older, higher entry
            continue
        order[index] = None
        changed = set()
        for name in set(operations[index].inputs):
            readers[name].remove(index)
            if len(readers[name]) == 1:
                changed |= readers[name]
        for name in operations[index].outputs:
            for reader in readers[name]:
                waiting[reader] -= 1
            changed |= readers[name]
        for other in changed:
            if not waiting[other]:
                heapq.heappush(ready, (growth(other), other))
    return list(order)


def busy_moments(spans: Sequence[tuple[int, int]]) -> list[int]:
    """Find where memory can peak, given half-open lifetimes: at the last start before each end."""
    events = {event for a, b in spans if a < b for event in ((a, "start"), (b, "end"))}
    pairs = pairwise(sorted(events))  # at one moment, ends come first
    return [moment for (moment, kind), (_, later) in pairs if (kind, later) == ("start", "end")]
