"""Find the outputs that a caller feeds back as inputs, and derive the calls that follow a first.

All that Graphmill knows of decoders, their caches and streaming models is in this module.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.model.graphs import reads
from graphmill.engine.runtime.values import Feeds

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_BEFORE = {"past", "prev", "previous", "old", "init", "initial", "in", "input", "current", "last"}
_BEFORE |= {"i"}  # as in `r1i` and `r1o`
_AFTER = {"present", "next", "new", "updated", "final", "out", "output", "o", "last"}
_PERHAPS_AFTER = {"n", "r"}
"""These mark the next value in `stateN` and `r_cache`, but not in `out_n_layer_cache`."""
_STATE_NAME = re.compile("state|cache|past|mem|hidden|context|buffer", re.IGNORECASE)
_NOT_STATE = re.compile(
    r"mask|image|pixel|text|audio|\bsample\b|feat|embed|encoder|logit|prob|score|label|box",
    re.IGNORECASE,
)
_NOT_TOKENS = re.compile("mask|encoder|position|type|len")


@dataclass(frozen=True)
class State:
    """What a model carries from one call to the next. It is empty for most models."""

    links: Mapping[str, str] = field(default_factory=dict)
    """For each input that is fed back, the output that holds its next value."""
    tokens: str | None = None
    """A decoder's input of tokens. Other models with state take a stream of inputs."""
    is_guess: bool = False
    """Whether only shapes and types suggest the links."""

    def carry(self, feeds: Feeds, outputs: Feeds) -> dict[str, Any]:
        """The state after a call, as inputs.

        An empty or missing output leaves its input as it was: an encoder-decoder model computes the
        encoder's part of its cache in the first step only.
        """
        links = self.links.items()
        return {n: outputs[to] if np.size(outputs.get(to, ())) else feeds[n] for n, to in links}

    def is_prompt(self, feeds: Feeds) -> bool:
        """Whether a decoder's call begins a request, and is not a step for one new token."""
        assert self.tokens
        has_cache = all(feeds[name].any() for name in self.links)
        is_switched_off = any(_is_switch(value) and not value.any() for value in feeds.values())
        return feeds[self.tokens].shape[1] > 1 or not has_cache or is_switched_off

    def next_token(self, feeds: Feeds, outputs: Feeds, prompt: Feeds) -> dict[str, Any]:
        """A decoder's inputs, apart from its cache, for the token that follows a call."""
        assert self.tokens
        length, step = feeds[self.tokens].shape[1], {}
        for name, value in feeds.items():
            if name in self.links or "encoder" in name or not isinstance(value, np.ndarray):
                continue
            if name == self.tokens:
                step[name] = self._greedy_choice(value, outputs, prompt[name])
            elif "mask" in name and value.ndim >= 2:
                row = value if value.ndim == 2 else value[..., -1:, :]
                # A token may attend to itself, which an additive mask writes as 0.
                itself = np.ones_like(row[..., :1]) if value.ndim == 2 else row[..., -1:]
                step[name] = np.concatenate([row, itself], axis=-1)
            elif "position" in name:
                step[name] = np.asarray((value[..., -1:] if value.ndim else value) + 1)
            elif _is_switch(value):  # a merged decoder's `use_cache_branch`
                step[name] = np.ones_like(value)
            elif re.search("len|offset", name) and value.ndim < 2 and value.dtype.kind == "i":
                step[name] = np.asarray(value + (length if re.search("past|offset", name) else 1))
            elif value.ndim >= 2 and value.shape[1] == length:
                step[name] = np.ascontiguousarray(value[:, -1:])
        return step

    def _greedy_choice(self, tokens: Any, outputs: Feeds, prompt: Any) -> Any:
        """The likeliest next token. A model that gives no logits gets one of its prompt's."""
        answers = [(n, v) for n, v in outputs.items() if n not in self.links.values()]
        for name, value in sorted(answers, key=lambda answer: "logit" not in answer[0]):
            if tokens.dtype.kind == "i" and np.ndim(value) in (2, 3) and "hidden" not in name:
                last = value[:, -1] if value.ndim == 3 else value
                if last.shape[-1] > prompt.max():
                    return last.argmax(-1)[:, None].astype(tokens.dtype)
        cached = max(outputs[to].size for to in self.links.values())  # differs from step to step
        return prompt[:, [np.random.default_rng(cached).integers(prompt.shape[1])]]


def find_state(
    feeds: Feeds,
    outputs: Feeds,
    model: ir.Model | None = None,
    given: Mapping[str, str] | None = None,
) -> State:
    """The state of a model that gave `outputs` for `feeds`: as `given`, or by names and shapes."""
    if given is not None:
        for name, to in given.items():
            if name not in feeds or to not in outputs:
                kind, wrong, known = (
                    ("input", name, feeds) if name not in feeds else ("output", to, outputs)
                )
                raise ConfigError(f"feedback: {unknown_name(kind, wrong, known)}")
        return State(given, _token_input(feeds, given))
    tensors = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
    links = _by_name(tensors, outputs) or _empty_caches(tensors, outputs)
    if tokens := _token_input(feeds, links):
        return State(links, tokens)
    guessed = _by_shape(model, tensors, outputs, links) if model else {}
    return State(links | guessed, is_guess=not links and bool(guessed))


def empty_cache(inputs: Iterable[ir.Value]) -> dict[str, Any]:
    """A decoder's cache before its first token, with the switch of a merged one. Else nothing."""
    cache, switches = {}, {}
    for value in inputs:
        if value.shape is None or value.dtype is None:
            continue
        name, dims = str(value.name), list(value.shape)
        if re.search("past|cache", name) and value.dtype == ir.DataType.BOOL:
            switches[name] = np.zeros([1] * len(dims), bool)
        elif re.search("past|cache", name) and len(dims) > 2:
            batch = next((axis for axis, dim in enumerate(dims) if "batch" in str(dim)), 0)
            sizes = [d if isinstance(d, int) else int(at == batch) for at, d in enumerate(dims)]
            cache[name] = np.zeros(sizes, value.dtype.numpy())
    return cache and cache | switches


def generation_config(model_folder: Path | None) -> dict[str, Any]:
    """How a decoder generates, as the files beside it or above an `onnx` or version folder say."""
    folders = [model_folder] if model_folder else []
    folders[:0] = [folder.parent for folder in folders if re.fullmatch(r"onnx|\d+", folder.name)]
    config: dict[str, Any] = {}
    for path in (f / name for name in ("config.json", "generation_config.json") for f in folders):
        try:
            found = json.loads(path.read_bytes()) if path.is_file() else {}
            config |= {key: value for key, value in found.items() if value is not None}
        except (ValueError, AttributeError) as error:
            raise ConfigError(f"{path} cannot be read: {error}") from None
    return config


def end_tokens(model_folder: Path | None) -> list[int]:
    """The tokens that end a decoder's answer."""
    found = generation_config(model_folder).get("eos_token_id", [])
    return found if isinstance(found, list) else [found]


def _is_switch(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == bool and value.size == 1


def _token_input(feeds: Feeds, links: Collection[str]) -> str | None:
    """The input of tokens or their embeddings, if the state is a decoder's cache."""
    is_cache = any("past" in n or np.ndim(feeds[n]) > 3 or not np.size(feeds[n]) for n in links)
    for name, value in feeds.items() if is_cache else ():
        is_ids = np.ndim(value) == 2 and value.dtype.kind == "i"
        is_embedded = np.ndim(value) == 3 and "embeds" in name
        if (is_ids or is_embedded) and name not in links and not _NOT_TOKENS.search(name):
            return name
    return None


def _stem(name: str, marks: Collection[str]) -> tuple[str, ...]:
    """A name without the words that say before or after: `h0` and `hn` both give `h`."""
    name = re.sub(r"^([hc])_?[0n]$", r"\1", re.sub("_key_values?", "", name))
    return tuple(word for word in map(str.lower, _WORD.findall(name)) if word not in marks)


def _by_name(feeds: Feeds, outputs: Feeds) -> dict[str, str]:
    by_stem = defaultdict(list)
    for name in outputs:
        for stem in {_stem(name, _AFTER), _stem(name, _AFTER | _PERHAPS_AFTER)}:
            by_stem[stem].append(name)
    links = {}
    for name, value in feeds.items():
        stem = _stem(name, _BEFORE)
        # `image` and `output_image` have one stem too, but no caller feeds that back.
        is_named_so = _STATE_NAME.search(name) or "prev" in name or not _NOT_STATE.search(name)
        is_plain = not any(word.isalpha() for word in stem) and "past" not in name
        for to in by_stem[stem] if is_named_so and not is_plain else ():
            is_sole_input = len(feeds) == 1 and not re.search("next|state", to, re.IGNORECASE)
            if _can_follow(value, outputs[to]) and not is_sole_input:
                links[name] = to
    return links


def _can_follow(value: Any, output: Any) -> bool:
    """Whether an output has an input's type and shape, apart from one axis that may grow.

    A first state may also be a single zero, which the model broadcasts.
    """
    if not isinstance(output, np.ndarray) or value.dtype != output.dtype:
        return False
    differences = sum(a != b for a, b in zip(value.shape, output.shape, strict=False))
    is_placeholder = not output.size or (value.size == 1 and not value.any())
    return value.ndim == output.ndim and (differences <= 1 or is_placeholder)


def _empty_caches(feeds: Feeds, outputs: Feeds) -> dict[str, str]:
    """Empty inputs are caches that grow. Exporters list their next values last, in that order."""
    empty = [name for name, value in feeds.items() if value.ndim >= 3 and not value.size]
    if not empty or len(empty) >= len(outputs):
        return {}
    links = dict(zip(empty, list(outputs)[-len(empty) :], strict=True))
    return links if all(_can_follow(feeds[n], outputs[to]) for n, to in links.items()) else {}


def _by_shape(
    model: ir.Model, feeds: Feeds, outputs: Feeds, known: Mapping[str, str]
) -> dict[str, str]:
    """Pair inputs and outputs of one fixed shape, from the last, as exporters list state last.

    The next state must depend on an input that is not state. A wrong guess makes the gate
    stricter than it need be, which is safer than to miss a loop.
    """
    behind, links, taken = _inputs_behind(model), dict(known), set(known.values())
    free = [name for name, value in feeds.items() if value.size > 1 and "mask" not in name]
    for value in sorted(model.graph.inputs, key=lambda v: _is_state_name(v.name))[::-1]:
        name, dynamic = str(value.name), sum(not isinstance(d, int) for d in value.shape or ())
        if name in links or name not in free or feeds[name].dtype.kind != "f" or dynamic > 1:
            continue
        drivers = set(free) - {name, *links}
        for to in sorted(outputs, key=_is_state_name)[::-1]:
            output = outputs[to]
            is_alike = _can_follow(feeds[name], output) and output.shape == feeds[name].shape
            if not is_alike or to in taken:
                continue
            taken.add(to)
            is_named_so = _is_state_name(name) or not _NOT_STATE.search(f"{name} {to}")
            is_picture = output.ndim > 3 and len(outputs) == 1
            if is_named_so and not is_picture and drivers & behind[to]:
                links[name] = to
            break
    return {name: to for name, to in links.items() if name not in known}


def _is_state_name(name: str | None) -> bool:
    return bool(_STATE_NAME.search(str(name))) and "encoder" not in str(name)


def _inputs_behind(model: ir.Model) -> dict[str, set[str]]:
    """For each output, the inputs from which it is computed."""
    found = {}
    for output in model.graph.outputs:
        seen, pending = {output}, [output]
        while pending:
            if node := pending.pop().producer():
                pending += (new := [value for value in reads(node) if value not in seen])
                seen.update(new)
        found[str(output.name)] = {str(value.name) for value in seen if value.is_graph_input()}
    return found
