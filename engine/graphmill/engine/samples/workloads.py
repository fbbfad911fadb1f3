"""The calls on which a model is timed, each weighted by how often it comes in the traffic."""

import time
import timeit
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.requests import Request
from graphmill.engine.samples.scripts import Script, generate
from graphmill.engine.samples.state import State, find_state

TOKENS_PER_PROMPT = 32
"""A decoder's request counts as one prompt and this many new tokens."""
_DISTINCT_SIZE = 1.5
"""Calls whose sizes differ by less than this factor are timed as one."""
_EXTREME_SHARE = 0.05
_GROWTH, _MOST_GROWTH = 4, 64
_PROPORTIONAL = 0.8
"""A larger batch whose rows still cost this share of the smaller one's has nothing more to show."""
_QUICK_RUN_S, _SLOW_RUN_S = 0.1, 0.5

Size = Literal["small", "typical", "large"]


@dataclass(frozen=True)
class Workload:
    """One call to time."""

    kind: str
    """`sample`, or for a decoder `prompt` or `token`."""
    size: Size
    """`small`, `typical` or `large`."""
    feeds: Feeds
    """The inputs by name."""
    weight: float
    """How many such calls an average request makes. With 0, it only must not get slower."""

    @property
    def shapes(self) -> dict[str, list[int]]:
        """The inputs' shapes by name."""
        return {name: list(getattr(value, "shape", ())) for name, value in self.feeds.items()}

    @property
    def name(self) -> str:
        """The size and the kind together, such as `large prompt`."""
        return self.kind if self.size == "typical" else f"{self.size} {self.kind}"


def workloads(sample: Feeds, run: Run, state: State | None = None) -> dict[str, Feeds]:
    """What to time for one sample: `sample`, or for a decoder `prompt` and `token`.

    A token is timed after 31 others, because it costs more as the cache grows.
    """
    state = state or find_state(sample, run(sample))
    if not state.tokens or not state.is_prompt(sample):
        return {"sample": sample}
    script = Script(lambda: sample, state, generate(sample, state, run, TOKENS_PER_PROMPT))
    [(token, _)] = deque(script.play(run), maxlen=1)
    return {"prompt": sample, "token": token}


def typical_index(sizes: Sequence[int]) -> int:
    """The median weighted by size, because large samples make most of the cost."""
    order = np.argsort(sizes, kind="stable")
    totals = np.cumsum(np.array(sizes)[order])
    return int(order[np.searchsorted(totals, totals[-1] / 2)])


def mix_of_sizes(requests: Sequence[Request], runs: Callable[[Request], bool]) -> list[Workload]:
    """A typical, a small and a large request, each weighted by the share that is nearest to it."""
    ranked = sorted(requests, key=lambda request: (request.size_bytes, request.digest))
    while ranked:
        sizes = [max(request.size_bytes, 1) for request in ranked]
        typical, outer = typical_index(sizes), int(_EXTREME_SHARE * len(ranked))
        chosen: dict[Size, int] = {"typical": typical}
        if sizes[outer] * _DISTINCT_SIZE <= sizes[typical]:
            chosen["small"] = outer
        if sizes[-1 - outer] >= sizes[typical] * _DISTINCT_SIZE:
            chosen["large"] = -1 - outer
        if rejected := [ranked[index] for index in chosen.values() if not runs(ranked[index])]:
            ranked.remove(rejected[0])
            continue
        logs = np.log(sizes)
        nearest = np.abs(logs[:, None] - logs[list(chosen.values())]).argmin(1)
        return [
            Workload("sample", size, ranked[index].feeds, float(np.mean(nearest == place)))
            for place, (size, index) in enumerate(chosen.items())
        ]
    return []


def other_batches(feeds: Feeds, run: Run, axes: Mapping[str, int]) -> list[Workload]:
    """A small and a large batch of `feeds`, with no weight, for samples that are all of one size.

    A form that is fastest for one row can be slower than the source for many, and the reverse.
    """
    rows = max((feeds[name].shape[axis] for name, axis in axes.items() if name in feeds), default=0)
    loads = []
    if rows > 1:
        with suppress(RunError):  # the axis may be no batch after all
            run(single := _batch_of(feeds, axes, 1))
            loads.append(Workload("sample", "small", single, 0.0))
    if rows and (count := _large_batch(feeds, run, axes, rows)) > rows:
        loads.append(Workload("sample", "large", _batch_of(feeds, axes, count), 0.0))
    return loads


def _large_batch(feeds: Feeds, run: Run, axes: Mapping[str, int], rows: int) -> int:
    """A batch size beyond which rows get little cheaper, or `rows` if the request is that large.

    A small batch is limited by reading the weights and a large one by arithmetic, so the fastest
    kernel can differ.
    """

    def seconds(count: int) -> float:
        call = partial(run, _batch_of(feeds, axes, count))
        return min(timeit.repeat(call, timer=time.process_time, repeat=2, number=1))

    count = rows
    with suppress(RunError):  # the axis may be no batch after all
        last_s = seconds(rows)
        while count < _MOST_GROWTH * rows and last_s <= _SLOW_RUN_S:
            larger_s = seconds(larger := _GROWTH * count)
            if larger_s > max(_PROPORTIONAL * _GROWTH * last_s, _QUICK_RUN_S):
                return rows if count == rows else larger
            count, last_s = larger, larger_s
    return count


def weigh(
    mix: Sequence[Workload], state: State, run: Run, batch: int, axes: Mapping[str, int]
) -> list[Workload]:
    """The calls that a server makes for `mix`: in batches, and for a decoder with new tokens."""
    if batch > 1 and axes and mix:
        # A server at rest still sends single requests, and they must not get slower.
        single = min(mix, key=lambda load: load.size != "small")
        mix = [
            Workload("sample", "typical", _batch_of(mix[0].feeds, axes, batch), 1.0),
            Workload("sample", "small", _batch_of(single.feeds, axes, 1), 0.0),
        ]
    if not mix or not (token := workloads(mix[0].feeds, run, state).get("token")):
        return list(mix)
    prompts = [replace(load, kind="prompt") for load in mix]
    return [*prompts, Workload("token", "typical", token, TOKENS_PER_PROMPT)]


def _batch_of(feeds: Feeds, axes: Mapping[str, int], rows: int) -> Feeds:
    """A request with its rows repeated or cut, to make a batch of `rows`."""

    def resized(value: Any, axis: int) -> Any:
        return value.take(np.arange(rows) % max(value.shape[axis], 1), axis)

    return {name: resized(v, axes[name]) if name in axes else v for name, v in feeds.items()}
