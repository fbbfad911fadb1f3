"""Find the cheapest sequence of collectives: build one directly, then improve on it with A*.

Costs are elements received over all devices, in units of (tensor size / devices).
"""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import combinations, islice
from math import prod

from graphmill.plugins.reshard.digits import ADDEND, COPY, Space, State
from graphmill.plugins.reshard.steps import Kind

Move = tuple[Kind, State]
Slot = tuple[int, int]
"""A stride and the radix of the digits that can take it."""

MAX_MOVES = 20_000
"""The search's work budget; a count, so that plans do not depend on the machine."""
_ADDITIVE = ("slice", "all-gather", "reduce-scatter")
"""These cost the same digit by digit as all at once, so they are searched singly and merged."""


def cheapest(space: Space) -> list[Move] | None:
    """Find the cheapest moves from start to goal that never hold more than the larger tile."""
    spares = _spare_slots(space)
    best = _construct(space, spares)
    record = (_total(space, best), len(best)) if best is not None else (float("inf"), 0)
    floor = _estimate(space, space.start)
    if record[0] == floor:
        return best
    named = list(dict.fromkeys(_slots(space, space.goal) + _slots(space, space.start)))
    most_copies = max(space.copies(space.start), space.copies(space.goal))
    queue: list[tuple[int, int, int, State, tuple[Move, ...]]] = [(floor, 0, 0, space.start, ())]
    reached = {space.start: (0, 0)}
    budget = MAX_MOVES
    while queue and budget and queue[0][:2] < record:
        _, length, cost, state, path = heappop(queue)
        if reached[state] < (cost, length):
            continue
        for kind, after in islice(_moves(space, state, named, spares), budget):
            budget -= 1
            joins = bool(path) and kind == path[-1][0] and kind in _ADDITIVE
            mark = (cost + _cost(space, kind, state, after), length + (not joins))
            if mark >= reached.get(after, record) or space.copies(after) > most_copies:
                continue
            if not space.compatible(state, after):
                continue
            reached[after] = mark
            route = (*(path[:-1] if joins else path), (kind, after))
            if after == space.goal and mark < record:
                best, record = list(route), mark
            elif (hope := (mark[0] + _estimate(space, after), mark[1])) < record:
                heappush(queue, (*hope, mark[0], after, route))
    return best


def _total(space: Space, moves: Iterable[Move]) -> int:
    total, state = 0, space.start
    for kind, after in moves:
        total += _cost(space, kind, state, after)
        state = after
    return total


def _cost(space: Space, kind: Kind, before: State, after: State) -> int:
    if kind == "slice":
        return 0
    held = space.mesh.size * space.copies(after if kind == "all-gather" else before)
    if kind == "permute":
        return held - held // _odds(space, before, after)
    group = prod(r for r, old, new in zip(space.radices, before, after, strict=True) if old != new)
    return (held - held // group) * (2 if kind == "all-reduce" else 1)


def _odds(space: Space, state: State, wanted: State) -> int:
    """Return n such that each device already holds 1/n of the elements that it wants."""
    taker = {stride: digit for digit, stride in enumerate(wanted)}
    family = list(range(len(state)))  # digits that must be equal for the tiles to meet
    odds = 1
    for digit, stride in enumerate(state):
        if stride > 0 and stride not in taker:
            odds *= space.radices[digit]
        elif stride > 0 and (one := family[digit]) != (other := family[taker[stride]]):
            family = [one if member == other else member for member in family]
            odds *= space.radices[digit]
    return odds


def _estimate(space: Space, state: State) -> int:
    """Return A*'s heuristic: `Plan.lower_bound` for the rest of the transfer."""
    devices, goal = space.mesh.size, space.goal
    wanted = devices * space.copies(goal)
    if space.compatible(state, goal):
        missing = wanted - wanted // _odds(space, state, goal)
    else:  # some digit has to move, and that costs half of the smallest tile at least
        missing = max(wanted - devices * space.copies(state), devices // 2)
    sums, addends = (
        devices * prod(r for r, role in zip(space.radices, side, strict=True) if role == ADDEND)
        for side in (goal, state)
    )
    return addends - sums + max(missing, wanted - sums) if addends > sums else missing


def _moves(
    space: Space, state: State, named: Sequence[Slot], spares: Sequence[Slot]
) -> Iterator[Move]:
    free = [slot for slot in named if slot[0] not in state]
    unused = [slot for slot in spares if slot[0] not in state]
    split = [digit for digit, role in enumerate(state) if role > 0]
    summed = [d for d, role in enumerate(state) if role == ADDEND != space.goal[d]]
    for digit in split:
        yield "all-gather", _set(state, {digit: COPY})
    for digit, role in enumerate(state):
        if role == COPY or digit in summed:
            for after in _placed(space, state, [digit], free, unused):
                yield "slice" if role == COPY else "reduce-scatter", after
    for group in _subsets(summed):
        yield "all-reduce", _set(state, dict.fromkeys(group, COPY))
    yield from (("permute", after) for after in _permuted(space, state) if after != state)
    for group in _subsets(split):
        yield from (("all-to-all", after) for after in _placed(space, state, group, free, unused))


def _placed(
    space: Space, state: State, digits: Sequence[int], free: Sequence[Slot], spares: Sequence[Slot]
) -> Iterator[State]:
    """Yield each way to give these digits new strides. Spare strides are interchangeable."""
    if not digits:
        yield state
        return
    radix = space.radices[digits[0]]
    named, spare = (
        [s for s, r in pool if r == radix and s not in state] for pool in (free, spares)
    )
    for stride in named + spare[:1]:
        yield from _placed(space, _set(state, {digits[0]: stride}), digits[1:], free, spares)


def _permuted(space: Space, state: State) -> Iterator[State]:
    def deal(slots: Sequence[Slot], dealt: State) -> Iterator[State]:
        if not slots:
            yield dealt
            return
        for digit, radix in enumerate(space.radices):
            if dealt[digit] == COPY and radix == slots[0][1]:
                yield from deal(slots[1:], _set(dealt, {digit: slots[0][0]}))

    return deal(_slots(space, state), tuple(min(role, COPY) for role in state))


def _construct(space: Space, spares: Sequence[Slot]) -> list[Move] | None:
    """Build a plan without search: shrink the tile, move it once or twice, then grow it."""
    goal, radices = space.goal, space.radices
    state, moves = space.start, list[Move]()

    def apply(kind: Kind, roles: dict[int, int]) -> None:
        nonlocal state
        if (after := _set(state, roles)) != state:
            moves.append((kind, after))
            state = after

    def fill(digits: Iterable[int], slots: Sequence[Slot]) -> dict[int, int]:
        """Give the free `slots` to digits, preferring those that have them in the goal."""
        free = [slot for slot in slots if slot[0] not in state]
        roles = {}
        for digit in sorted(digits, key=lambda d: (goal[d], radices[d]) not in free):
            fitting = [slot for slot in free if slot[1] == radices[digit]]
            ending = [slot for slot in fitting if slot[0] == goal[digit]]
            if slot := next(iter(ending + fitting), None):
                roles[digit] = slot[0]
                free.remove(slot)
        return roles

    def having(role: int) -> list[int]:
        return [d for d, held in enumerate(state) if held == role and goal[d] != ADDEND]

    wanted = _slots(space, goal)
    alone = [_set((COPY,) * len(state), {d: role}) for d, role in enumerate(state)]
    if not space.compatible(state, goal):
        clashing = [d for d, one in enumerate(alone) if not space.compatible(one, goal)]
        apply("all-to-all", fill(clashing, spares))
    shrunk = fill(having(ADDEND) + having(COPY), wanted)
    apply("slice", {d: stride for d, stride in shrunk.items() if state[d] == COPY})
    apply("reduce-scatter", shrunk)
    apply("all-reduce", dict.fromkeys(having(ADDEND), COPY))
    apply("all-to-all", fill([d for d, s in enumerate(state) if s > 0 and s not in goal], wanted))
    extra = [(d, stride) for d, stride in enumerate(state) if stride > 0 and stride not in goal]
    dealt = list(goal)
    for digit, stride in sorted(extra, key=lambda pair: goal[pair[0]] != COPY):
        takers = [d for d, r in enumerate(radices) if dealt[d] == COPY and r == radices[digit]]
        if not takers:
            return None
        dealt[digit if digit in takers else takers[0]] = stride
    apply("permute", dict(enumerate(dealt)))
    apply("all-gather", dict(enumerate(goal)))
    befores = [space.start, *(after for _, after in moves)]
    sound = all(space.compatible(a, b) for a, (_, b) in zip(befores, moves, strict=False))
    return moves if sound else None


def _spare_slots(space: Space) -> list[Slot]:
    """Find for each digit a stride that neither side uses and both can express, if any."""
    cuts, taken = space.cuts(space.start, space.goal), {*space.start, *space.goal}
    spares = []
    for radix in space.radices:
        below = (cut // radix for cut in sorted(cuts, reverse=True) if cut % radix == 0)
        for stride in (*below, *sorted(cuts)):
            ends = (stride, stride * radix)
            inside = any(low <= stride < high for low, high, _ in space.uneven)
            if stride in taken or inside or ends[1] > space.elements:
                continue
            if all(max(cut, end) % min(cut, end) == 0 for cut in cuts for end in ends):
                spares.append((stride, radix))
                cuts.update(ends)
                taken.add(stride)
                break
    return spares


def _slots(space: Space, state: State) -> list[Slot]:
    """List the slots, outermost first."""
    return sorted((s for s in zip(state, space.radices, strict=True) if s[0] > 0), reverse=True)


def _set(state: State, roles: dict[int, int]) -> State:
    changed = list(state)
    for digit, role in roles.items():
        changed[digit] = role
    return tuple(changed)


def _subsets(digits: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for size in range(len(digits), 0, -1):
        yield from combinations(digits, size)
