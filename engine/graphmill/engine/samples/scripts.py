"""A sample as the series of calls that it stands for, which any model can play on its own state."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.state import State, find_state

_LONG_EVERY = 8
"""One script in so many is long, to show the drift that the short ones cannot."""
_TOKENS, _LONG_TOKENS = 8, 32
_STEPS, _LONG_STEPS = 128, 2048
_FEWEST_STEPS = 16
_MOST_GROWTH = 1e5
_STEP_BUDGET_S = 0.001
"""A stream whose steps are slower than this gets fewer, down to `_FEWEST_STEPS`."""


class NoLaterStep(Exception):
    """The source ran a sample, but not the call that was derived to follow it."""


@dataclass(frozen=True)
class Script:
    """A sample's own call, then the later ones of a model with state.

    Every model that plays it gets the same tokens or stream, but carries its own state. So an
    error in the state builds up as it would in use, while the answers can still be compared.
    """

    first: Callable[[], Feeds]
    """The inputs of the first call."""
    state: State = field(default_factory=State)
    """What is fed back from call to call."""
    later: Sequence[Feeds] = ()
    """For each later call, the inputs that change, apart from the state."""

    @property
    def caches(self) -> set[str]:
        """The outputs that need no measure of their own, because later answers depend on them."""
        return set(self.state.links.values()) if self.later and self.state.tokens else set()

    @property
    def steps(self) -> list[int]:
        """The calls that `play` yields, from 0: all of a decoder's, and some of a stream's."""
        last = len(self.later)
        if self.state.tokens:
            return list(range(last + 1))
        return sorted({0, *(min(round(step), last) for step in np.geomspace(1, last or 1, 15))})

    def play(self, run: Run) -> Iterator[tuple[Feeds, Feeds]]:
        """Make every call, and yield the inputs and outputs of those in `steps`."""
        feeds, shown = self.first(), set(self.steps)
        yield feeds, (outputs := run(feeds))
        for step, changes in enumerate(self.later, 1):
            feeds = {**feeds, **changes, **self.state.carry(feeds, outputs)}
            outputs = run(feeds)
            if step in shown:
                yield feeds, outputs


def write_script(
    samples: Sequence[Feeds], index: int, state: State, run: Run, ends: Sequence[int] = ()
) -> Script:
    """Derive the later calls for one of `samples` by running the source. Raises NoLaterStep.

    A decoder goes on with its own likeliest tokens, until each row has given one of `ends`.
    A stream goes on with the inputs of the other samples.
    """
    first, is_long = partial(samples.__getitem__, index), index % _LONG_EVERY == 0
    if not state.links:
        return Script(first)
    if state.tokens:
        later = generate(first(), state, run, _LONG_TOKENS if is_long else _TOKENS, ends)
    else:
        later = _stream(samples, index, state, run, _LONG_STEPS if is_long else _STEPS)
    return Script(first, state, later)


def generate(
    prompt: Feeds, state: State, run: Run, count: int, ends: Sequence[int] = ()
) -> list[Feeds]:
    """The changing inputs for up to `count` new tokens after `prompt`."""
    assert state.tokens
    ended = np.zeros(len(prompt[state.tokens]), bool)

    def follow(done: int, feeds: Feeds, outputs: Feeds) -> Feeds | None:
        changes = state.next_token(feeds, outputs, prompt)
        if ends and (tokens := changes[str(state.tokens)]).ndim == 2:
            ended[np.isin(tokens[:, 0], ends)] = True
        return None if done == count or (done and ended.all()) else changes

    return _unroll(prompt, state, run, follow)


def _stream(
    samples: Sequence[Feeds], index: int, state: State, run: Run, count: int
) -> list[Feeds]:
    def layout(feeds: Feeds) -> list[object]:
        """Samples can follow each other if their state's shapes and their settings agree."""
        return [
            value.shape if name in state.links else value.tobytes() if is_setting(value) else None
            for name, value in feeds.items()
        ]

    def is_setting(value: np.ndarray) -> bool:
        return value.ndim == 0 and value.dtype.kind in "iu"  # such as a sampling rate

    first, rng = samples[index], np.random.default_rng(index)
    others = (samples[other] for other in rng.permutation(len(samples))[:_STEPS].tolist())
    alike = [first, *(feeds for feeds in others if layout(feeds) == layout(first))]
    inputs = [{n: v for n, v in feeds.items() if n not in state.links} for feeds in alike]
    deadline = time.process_time() + count * _STEP_BUDGET_S

    def follow(done: int, feeds: Feeds, outputs: Feeds) -> Feeds | None:
        # Only a power of two may end it early, so that the length seldom depends on the clock.
        is_late = done >= _FEWEST_STEPS and done.bit_count() == 1 and time.process_time() > deadline
        return None if done == count or is_late else inputs[rng.integers(len(inputs))]

    return _unroll(first, state, run, follow)


def _unroll(
    feeds: Feeds, state: State, run: Run, follow: Callable[[int, Feeds, Feeds], Feeds | None]
) -> list[Feeds]:
    """Call the source until `follow` ends the script, or the source can go no further."""
    outputs, later = run(feeds), list[Feeds]()
    start = 0 if state.tokens else max(map(_magnitude, (feeds, state.carry(feeds, outputs))))
    limit = _MOST_GROWTH * (start or 1)
    while (changes := follow(len(later), feeds, outputs)) is not None:
        feeds = {**feeds, **changes, **state.carry(feeds, outputs)}
        try:
            outputs = run(feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            if later:  # the model has no more positions
                break
            raise NoLaterStep(runtime_message(error)) from None
        if not state.tokens and not _magnitude(state.carry(feeds, outputs)) <= limit:
            if later and not state.is_guess:
                break
            raise NoLaterStep("the source's state grows without bound")
        later.append(changes)
    return later


def _magnitude(values: Feeds) -> float:
    floats = (v for v in values.values() if isinstance(v, np.ndarray) and v.dtype.kind == "f")
    return float(np.max([np.abs(value).max(initial=0) for value in floats], initial=0))


def scripts_of(model: ir.Model, samples: Sequence[Feeds], run: Run) -> Sequence[Script]:
    """The scripts that a part of a `Dataset` has, or else those that `run` gives for `samples`."""
    if (known := getattr(samples, "scripts", None)) is not None:
        return list(known)
    state = find_state(samples[0], run(samples[0]), model) if samples else State()
    return [write_script(samples, index, state, run) for index in range(len(samples))]


def with_token_steps(model: ir.Model, sample: Feeds, run: Run) -> Iterator[tuple[Feeds, Feeds]]:
    """Run `sample` and the calls that follow it, and yield their inputs and outputs."""
    return scripts_of(model, [sample], run)[0].play(run)
