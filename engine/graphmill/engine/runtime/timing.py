"""Measure CPU time in interleaved rounds, with a bound on the noise.

CPU time leaves out the time spent waiting for other processes. What they still do to caches and
clock speed falls on every action alike, because the actions take turns, and only times from the
same round are compared.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

Action = Callable[[], object]

SESSION_NOISE, LARGE_SESSION_NOISE = 0.02, 0.05
"""Two sessions of one model can differ in speed by this share, as their memory layout differs.

The larger share is for slow runs, whose weights may not fit in the CPU's caches.
"""
_LARGE_RUN_S = 0.005
FEWEST_ROUNDS = 8
"""With fewer, not even a win in every round would be significant."""
_MOST_ROUNDS = 200
_RISK = 0.005  # that the true median lies beyond one end of the bound
_SHORTEST_TURN_S = 0.001
_MOST_RUNS_IN_A_TURN = 50
_LONG_RUN_S = 0.05  # beyond this, caches that another action left cold make no difference


@dataclass(frozen=True)
class Speedup:
    """How much faster one action is than another. The true ratio lies from `low` to `high`."""

    before_s: float
    after_s: float
    ratio: float
    low: float
    high: float
    rounds: int

    @property
    def is_faster(self) -> bool:
        return self.low > 1

    @property
    def is_slower(self) -> bool:
        return self.high < 1

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f})"


def cpu_clock(threads: int) -> Callable[[], float]:
    """Work on several threads is timed by the whole process's CPU time."""
    return time.thread_time if threads == 1 else time.process_time


def time_rounds(
    actions: Sequence[Action],
    *,
    budget_s: float = 2.0,
    threads: int = 1,
    fewest_rounds: int = FEWEST_ROUNDS,
    warm: bool = True,
    clock: Callable[[], float] | None = None,
) -> list[list[float]]:
    """For each action, the CPU seconds of one run in each round.

    Unless `warm`, each runs once in its turn and finds the caches cold, as a layer of a model does.
    """
    clock = clock or cpu_clock(threads)
    deadline = clock() + budget_s
    first_runs_s = [_least_time(action, 1, clock) for action in actions]
    runs = [_runs_in_a_turn(seconds) if warm else 1 for seconds in first_runs_s]
    times: list[list[float]] = [[] for _ in actions]
    order = list(range(len(actions)))
    for done in range(_MOST_ROUNDS):
        if done >= fewest_rounds and clock() > deadline:
            break
        for index in order:
            times[index].append(_least_time(actions[index], runs[index], clock))
        if warm:  # a turn back runs the last actions again while the caches still hold their data
            order.reverse()
    return times


def speedup(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """The median ratio of the rounds, bounded by a sign test, which assumes no distribution."""
    ratios = sorted(old / new for old, new in zip(before, after, strict=True))
    outside = _rounds_outside_bound(len(ratios))
    low, high = (ratios[outside], ratios[-1 - outside]) if outside >= 0 else (0.0, math.inf)
    noise = LARGE_SESSION_NOISE if median(after) > _LARGE_RUN_S else SESSION_NOISE
    return Speedup(
        before_s=median(before),
        after_s=median(before) / median(ratios),
        ratio=median(ratios),
        low=low / (1 + noise),
        high=high * (1 + noise),
        rounds=len(ratios),
    )


def mixed(parts: Sequence[tuple[Speedup, float]]) -> Speedup:
    """The speed-up of an average call, where calls of several kinds come with these weights."""
    spent = [(found, found.before_s * weight) for found, weight in parts if weight]
    total_s, calls = sum(seconds for _, seconds in spent), sum(weight for _, weight in parts)

    def overall(ratio: Callable[[Speedup], float]) -> float:
        return total_s / sum(seconds / ratio(found) for found, seconds in spent)

    ratio, low, high = (overall(attrgetter(name)) for name in ("ratio", "low", "high"))
    rounds = min(found.rounds for found, _ in spent)
    return Speedup(total_s / calls, total_s / calls / ratio, ratio, low, high, rounds)


def _rounds_outside_bound(rounds: int) -> int:
    """How many of the sorted ratios to drop at each end, or -1 if there are too few rounds."""
    outside, chance = -1, 0.0
    while (chance := chance + math.comb(rounds, outside + 1) / 2**rounds) <= _RISK:
        outside += 1
    return outside


def _runs_in_a_turn(first_run_s: float) -> int:
    if first_run_s > _LONG_RUN_S:
        return 1
    return min(max(int(_SHORTEST_TURN_S / first_run_s), 2), _MOST_RUNS_IN_A_TURN)


def _least_time(action: Action, runs: int, clock: Callable[[], float]) -> float:
    least = math.inf
    for _ in range(runs):
        start = clock()
        made = action()
        least = min(least, clock() - start)
        del made  # freeing a result is no part of making it
    return max(least, 1e-9)
