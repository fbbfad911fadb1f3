"""Run a model as it will be used, with its buffers shared, beside the model that it was made of."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Target, added_memory, walk
from graphmill.plugins.inplace.state.record import StateRecord
from graphmill.plugins.inplace.state.stepper import Stepper

Feeds = Mapping[str, Any]

_STREAM_STEPS = 32
_NEW_TOKENS = (5, *[1] * 24, 3, *[1] * 6)
"""For each call of a decoder: a prompt, an answer, another prompt and its answer."""
_ROUNDING = 1e-3
_SHORT_CONTEXT, _TIMED_TOKENS = 32, 3
_ROUNDS_ACTIVATIONS = {"DynamicQuantizeLinear", "MatMulInteger", "MatMulNBits", "QuantizeLinear"}


@dataclass(frozen=True)
class StateTrial:
    """`after` shares the buffers that `record` allows, and `before` shares none."""

    before: ir.Model
    after: ir.Model
    record: StateRecord
    sample: Feeds
    target: Target

    def difference(self) -> str | None:
        """Play many steps on both, and describe the first answer that differs."""
        # Rounded activations can turn the last bit into a visible change, so a quantized model is
        # compared with itself here, and the gates compare it with its source.
        is_rounded = any(node.op_type in _ROUNDS_ACTIVATIONS for node in walk(self.before.graph))
        reference, calls = self.after if is_rounded else self.before, list(self._calls())
        expected = list(map(self._open(reference, self.record.unshared()).step, calls))
        stepper = self._open(self.after, self.record)
        for step, (feeds, olds) in enumerate(zip(calls, expected, strict=True), 1):
            if wrong := [
                n for n, new in stepper.step(feeds).items() if not _is_close(olds[n], new)
            ]:
                return f"with shared buffers, {wrong[0]!r} differs in step {step}"
        return None

    def costs(self) -> Iterator[dict[str, Any]]:
        """A new token's time and its memory beyond the weights, in a short and a long context."""
        longest, token = (self.record.max_tokens or 0) - _TIMED_TOKENS, self._tokens([0], rows=1)
        with self.target.saved(self.before) as before, self.target.saved(self.after) as after:
            sides = [(before, self.record.unshared()), (after, self.record)]
            loads = [partial(_load, *side, self.target) for side in sides]
            steppers = [load() for load in loads]
            for cached in sorted({min(_SHORT_CONTEXT, longest), longest}) if longest > 0 else ():
                steps = [partial(_step_again, _filled(each, cached), token) for each in steppers]
                old_s, new_s = map(median, self.target.time_rounds(steps))
                old, new = (added_memory(load, partial(_serve, cached, token)) for load in loads)
                yield {
                    "cached_tokens": cached,
                    "ms_before": round(1e3 * old_s, 3),
                    "ms_in_place": round(1e3 * new_s, 3),
                    "peak_bytes_before": old,
                    "peak_bytes_in_place": new,
                }

    def _open(self, model: ir.Model, record: StateRecord) -> Stepper:
        return Stepper(self.target.open(model, "optimized"), record=record)

    def _calls(self) -> Iterator[Feeds]:
        states = {alias.input for alias in self.record.aliases}
        if not self.record.mask:
            yield self.sample
            inputs = {name: value for name, value in self.sample.items() if name not in states}
            yield from [inputs] * _STREAM_STEPS
            return
        batch = next(v.shape for v in self.after.graph.inputs if v.name == self.record.tokens)
        rows, used = batch[0] if batch and isinstance(batch[0], int) else 2, 0
        for count in _NEW_TOKENS:
            if (count := min(count, (self.record.max_tokens or sum(_NEW_TOKENS)) - used)) > 0:
                mask = np.ones((rows, count))
                mask[1:, : 0 if used else 2] = 0  # the other rows' prompts are padded
                yield {**self._tokens(range(used, used + count), rows), self.record.mask: mask}
                used += count

    def _tokens(self, places: Any, rows: int) -> Feeds:
        """The sample's tokens at these places, in a circle. The stepper adds all else."""
        batch, length = self.sample[str(self.record.tokens)].shape[:2]
        known = {self.record.mask, "position_ids", *(alias.input for alias in self.record.aliases)}
        feeds = {name: value for name, value in self.sample.items() if name not in known}
        for name, value in feeds.items():
            if value.shape[:2] == (batch, length) and "encoder" not in name:
                value = value.take(places, axis=1, mode="wrap")
            if value.ndim > 1 and len(value) == batch:
                feeds[name] = value.take(range(rows), axis=0, mode="wrap")
        return feeds


def _is_close(old: Any, new: Any) -> bool:
    if old.shape != new.shape or old.dtype.kind != "f":
        return np.array_equal(old, new)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(old, new, rtol=0, atol=_ROUNDING * scale, equal_nan=True)


def _load(model: Path | bytes, record: StateRecord, target: Target) -> Stepper:
    return Stepper(target.open(model, "serving"), record=record)


def _filled(stepper: Stepper, cached: int) -> Stepper:
    stepper._fill(cached)
    return stepper


def _step_again(stepper: Stepper, token: Feeds) -> Any:
    """A copy takes the step, so that the context keeps its length."""
    return copy.copy(stepper).step(token)


def _serve(cached: int, token: Feeds, stepper: Stepper) -> None:
    _filled(stepper, cached)
    for _ in range(_TIMED_TOKENS):
        stepper.step(token)
