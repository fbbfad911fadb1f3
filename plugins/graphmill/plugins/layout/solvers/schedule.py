"""Ordering operations, and finding the moments at which memory can peak."""

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass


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


def crowds(spans: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    """The largest sets of half-open spans that overlap, as indices. Only there can memory peak."""
    events = sorted(
        (moment, starts, index)
        for index, (start, end) in enumerate(spans)
        if start < end
        for moment, starts in ((start, True), (end, False))
    )
    live: dict[int, None] = {}
    grew = False
    for _, starts, index in events:
        if starts:
            live[index] = None
        else:
            if grew:
                yield list(live)
            del live[index]
        grew = starts
