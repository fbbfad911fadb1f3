"""Choose the inputs on which a model is timed."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Feeds = Mapping[str, Any]
Run = Callable[[Feeds], Mapping[str, Any]]
"""Runs a model, and returns its outputs by name."""

_PAST = re.compile(r"past(_key_values?)?")


def typical_sample(samples: Sequence[Feeds]) -> Feeds:
    """The sample at which half of all the samples' bytes are reached, as cost grows with size."""
    sizes = [sum(getattr(value, "nbytes", 1) for value in feeds.values()) for feeds in samples]
    order = np.argsort(sizes, kind="stable")
    totals = np.cumsum(np.array(sizes)[order])
    return samples[int(order[np.searchsorted(totals, totals[-1] / 2)])]


def workloads(sample: Feeds, run: Run) -> dict[str, Feeds]:
    """What to time, by name: `sample`, or for a decoder with a cache, `prompt` and `token`."""
    step = next_token(sample, run(sample), run)
    return {"sample": sample} if step is None else {"prompt": sample, "token": step}


def next_token(sample: Feeds, outputs: Mapping[str, Any], run: Run) -> Feeds | None:
    """The inputs of a decoder's step for one new token after `sample`, which gave `outputs`.

    None if the model has no cache, or if `sample` is such a step already.
    """
    caches = _caches(sample, outputs)
    others = {n: v for n, v in sample.items() if n not in caches and isinstance(v, np.ndarray)}
    tokens = [v for n, v in others.items() if v.ndim >= 2 and not re.search("mask|encoder", n)]
    if not caches or not tokens or (length := tokens[0].shape[1]) < 2:
        return None
    step = {**sample, **{name: outputs[output] for name, output in caches.items()}}
    for name, value in others.items():
        if "encoder" in name:
            continue
        if "mask" in name and value.ndim == 2:
            step[name] = np.concatenate([value, np.ones_like(value[:, :1])], axis=1)
        elif "position" in name and value.ndim:
            step[name] = value[..., -1:] + 1
        elif value.dtype == bool and value.size == 1:  # a merged decoder's `use_cache_branch`
            step[name] = np.ones_like(value)
        elif value.ndim >= 2 and value.shape[1] == length:
            step[name] = np.ascontiguousarray(value[:, length // 2, None])
    try:
        run(step)
    except Exception:  # onnxruntime's errors share no narrower base
        return None
    return step


def _caches(sample: Feeds, outputs: Mapping[str, Any]) -> dict[str, str]:
    """The output that holds each cache input's next value, by name or else by position."""
    named = {name: _PAST.sub("present", name) for name in sample if _PAST.search(name)}
    if named and all(output in outputs for output in named.values()):
        return named
    empty = [n for n, v in sample.items() if np.ndim(v) >= 3 and not np.size(v)]
    if not empty or len(empty) >= len(outputs):
        return {}
    return dict(zip(empty, list(outputs)[-len(empty) :], strict=True))
