"""The inputs on which a model is measured, among them a decoder's step for one new token."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.runtime.values import Feeds, Run

_PAST = re.compile(r"past(_key_values?)?")
_NEW_TOKENS, _GENERATING_S = 32, 3.0


def typical_sample(samples: Sequence[Feeds]) -> Feeds:
    sizes = [sum(getattr(value, "nbytes", 1) for value in feeds.values()) for feeds in samples]
    return samples[typical_index(sizes)]


def typical_index(sizes: Sequence[int]) -> int:
    """The median weighted by size, because large samples make most of the cost."""
    order = np.argsort(sizes, kind="stable")
    totals = np.cumsum(np.array(sizes)[order])
    return int(order[np.searchsorted(totals, totals[-1] / 2)])


def workloads(sample: Feeds, run: Run) -> dict[str, Feeds]:
    """What to time, by name: `sample`, or for a decoder with a cache, `prompt` and `token`."""
    if (step := next_token(sample, outputs := run(sample), run)) is None:
        return {"sample": sample}
    caches = {n: to for n, to in cache_outputs(sample, outputs).items() if "encoder" not in n}
    # A token costs more as the cache grows, so the first one would flatter slow attention.
    deadline, outputs = time.process_time() + _GENERATING_S, run(step)
    with suppress(Exception):  # the model may have no more positions
        for _ in range(_NEW_TOKENS - 1):
            if time.process_time() > deadline:
                break
            later = _following(step, outputs, caches, length=1)
            step, outputs = later, run(later)
    return {"prompt": sample, "token": step}


def with_token_steps(
    model: ir.Model, sample: Feeds, run: Run
) -> Iterator[tuple[Feeds, Mapping[str, Any]]]:
    """Run `sample`, and yield its inputs and outputs.

    A merged decoder computes new tokens in a branch that no prompt reaches, so for a model with
    an If, the step for one new token follows.
    """
    yield sample, (outputs := run(sample))
    may_be_merged = cache_outputs(sample, outputs) and any(n.op_type == "If" for n in model.graph)
    if may_be_merged and (step := next_token(sample, outputs, run)):
        yield step, run(step)


def next_token(sample: Feeds, outputs: Mapping[str, Any], run: Run) -> Feeds | None:
    """The inputs of a decoder's step for one new token after `sample`, which gave `outputs`.

    None if the model has no cache, or if `sample` is such a step already.
    """
    caches = cache_outputs(sample, outputs)
    others = {n: v for n, v in sample.items() if n not in caches and isinstance(v, np.ndarray)}
    tokens = [v for n, v in others.items() if v.ndim >= 2 and not re.search("mask|encoder", n)]
    if not caches or not tokens or (length := tokens[0].shape[1]) < 2:
        return None
    try:
        run(step := _following(sample, outputs, caches, length))
    except Exception:  # onnxruntime's errors share no narrower base
        return None
    return step


def _following(
    sample: Feeds, outputs: Mapping[str, Any], caches: Mapping[str, str], length: int
) -> Feeds:
    """The inputs for one more token, after a `sample` of `length` tokens gave `outputs`."""
    step = {**sample, **{name: outputs[output] for name, output in caches.items()}}
    for name, value in sample.items():
        if name in caches or "encoder" in name or not isinstance(value, np.ndarray):
            continue
        if "mask" in name and value.ndim == 2:
            step[name] = np.concatenate([value, np.ones_like(value[:, :1])], axis=1)
        elif "position" in name and value.ndim:
            step[name] = value[..., -1:] + 1
        elif value.dtype == bool and value.size == 1:  # a merged decoder's `use_cache_branch`
            step[name] = np.ones_like(value)
        elif value.ndim >= 2 and value.shape[1] == length:
            step[name] = np.ascontiguousarray(value[:, length // 2, None])
    return step


def cache_outputs(sample: Feeds, outputs: Mapping[str, Any]) -> dict[str, str]:
    """The output that holds each cache input's next value, by name or else by position."""
    named = {name: _PAST.sub("present", name) for name in sample if _PAST.search(name)}
    if named and all(output in outputs for output in named.values()):
        return named
    empty = [n for n, v in sample.items() if np.ndim(v) >= 3 and not np.size(v)]
    if not empty or len(empty) >= len(outputs):
        return {}
    return dict(zip(empty, list(outputs)[-len(empty) :], strict=True))
