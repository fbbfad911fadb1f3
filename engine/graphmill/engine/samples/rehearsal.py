"""Run the source on its samples, to pass over those that it rejects and to write their scripts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, overload

from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.requests import Request
from graphmill.engine.samples.scripts import NoLaterStep, Script, write_script
from graphmill.engine.samples.state import State

_MOST_FOR_CALIBRATION, _MOST_FOR_TUNING = 96, 64
_FEWEST_HELD_OUT, _MOST_HELD_OUT_WITH_STATE = 32, 96
_HELD_OUT_BUDGET_S = 20.0
"""More than the fewest held-out samples are taken for as long as this CPU time lasts."""


@dataclass(frozen=True)
class Samples(Sequence[Feeds]):
    """One part of a dataset: each sample's inputs by name."""

    requests: Sequence[Request] = ()
    scripts: Sequence[Script] = ()
    """For each sample, its own call and those that follow it."""

    def __len__(self) -> int:
        return len(self.requests)

    def __add__(self, other: "Samples") -> "Samples":
        return Samples([*self.requests, *other.requests], [*self.scripts, *other.scripts])

    @overload
    def __getitem__(self, index: int) -> Feeds: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Feeds | Samples":
        if isinstance(index, slice):
            return Samples(self.requests[index], self.scripts[index])
        return self.requests[index].feeds

    def arrays(self, index: int) -> dict[str, Any]:
        """A sample's inputs together with the other arrays of its file, such as labels."""
        feeds, others = self.requests[index].load()
        return {**others, **feeds}


@dataclass
class Rehearsal:
    """The samples that the source accepts, in three parts with none in common."""

    state: State
    parts: Sequence[Samples] = (Samples(),) * 3
    rejections: list[str] = field(default_factory=list)
    """For each sample that the source fails on, why."""
    no_later_step: str | None = None
    """Why the state could not be fed back after most of the samples."""


def part_sizes(count: int) -> tuple[int, int]:
    """How many of `count` requests are for calibration and for tuning. The rest are held out."""
    return min(count * 3 // 8, _MOST_FOR_CALIBRATION), min(count // 4, _MOST_FOR_TUNING)


def rehearse(requests: Sequence[Request], state: State, run: Run, ends: Sequence[int]) -> Rehearsal:
    """Split `requests` for calibration, tuning and the gates. `run` runs the source."""
    found = Rehearsal(state)
    first, second = accumulate(part_sizes(len(requests)))
    last = second + _MOST_HELD_OUT_WITH_STATE if state.links else None
    parts = [
        _accepted(requests[:first], run, found, first),
        _accepted(requests[first:second], run, found, second),
        _accepted(requests[second:last], run, found, _FEWEST_HELD_OUT),
    ]
    found.parts = [_with_scripts(part, run, ends, found) for part in parts]
    if found.no_later_step and state.is_guess:  # then the shapes were alike by chance
        found.state, found.no_later_step = State(), None
        found.parts = [_with_scripts(part, run, ends, found) for part in parts]
    return found


def rejection(run: Run, request: Request) -> str | None:
    """Why the source fails on a request, if it does."""
    try:
        run(request.feeds)
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base
        return runtime_message(error)
    return None


def _accepted(requests: Sequence[Request], run: Run, found: Rehearsal, fewest: int) -> Samples:
    accepted, deadline = list[Request](), time.process_time() + _HELD_OUT_BUDGET_S
    for request in requests:
        if len(accepted) >= fewest and time.process_time() > deadline:
            break
        if why := rejection(run, request):
            found.rejections.append(why)
        else:
            accepted.append(request)
    return Samples(accepted)


def _with_scripts(part: Samples, run: Run, ends: Sequence[int], found: Rehearsal) -> Samples:
    """A sample may leave no room for a later call, as a prompt of the greatest length does."""
    scripts, failures = [], []
    for index in range(len(part)):
        try:
            scripts.append(write_script(part, index, found.state, run, ends))
        except NoLaterStep as error:
            scripts.append(write_script(part, index, State(), run))
            failures.append(str(error))
    if 2 * len(failures) > len(part) or (failures and found.state.is_guess):
        found.no_later_step = failures[0]
    return Samples(part.requests, scripts)
