"""Serve a model with state, keeping that state in buffers which onnxruntime updates in place."""

from collections.abc import Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.engine import ModelError, open_session
from graphmill.plugins.inplace.state.record import METADATA_KEY, Alias, StateRecord

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class CacheFull(ValueError):
    """A step would need more tokens than the cache holds. The state is as it was before it."""


class Stepper:
    """Runs a model that `inplace` has written, one step after another. It is for one thread."""

    def __init__(
        self,
        model: "str | PathLike[str] | InferenceSession",
        threads: int = 1,
        libraries: Sequence[str] = (),
        *,
        record: StateRecord | None = None,
    ) -> None:
        session: Any = model
        if isinstance(model, str | PathLike):
            session = open_session(Path(model), threads, libraries, "serving")
        self._session: InferenceSession = session
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if not (record or text):
            name = "the model" if session is model else model
            raise ModelError(f"{name} names no state; optimize it with the pass inplace")
        self._record = record or StateRecord.model_validate_json(text)
        self._inputs = {value.name: value for value in self._session.get_inputs()}
        self.reset()

    def reset(self) -> None:
        """Forget the state, to begin another request, of any batch size."""
        self._state: dict[str, Any] = {}
        self._mask: Any = None

    @property
    def length(self) -> int:
        """How many tokens a decoder's cache holds."""
        return 0 if self._mask is None else int(self._mask.shape[1])

    def step(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model on `feeds` and its state, and return the outputs that are not state.

        A decoder's mask may cover only the new tokens, and it and the positions may be left out.
        State that is among `feeds` replaces what is held; otherwise it begins as zeros.
        """
        feeds = {name: np.asarray(value, order="C") for name, value in feeds.items()}
        state, aliases = dict(self._state), self._record.aliases
        cached = self.length
        for alias in aliases:
            if alias.input in feeds or alias.input not in state:
                given = feeds.pop(alias.input, None)
                state[alias.input] = self._new_buffer(alias, feeds, given)
                if alias.kind == "growing" and np.ndim(given) > 2:
                    cached = np.shape(given)[-2]
        mask = self._complete(feeds, cached) if self._record.mask else None
        outputs = self._run(feeds, state)
        self._state, self._mask = state, mask
        return outputs

    def _fill(self, cached: int) -> None:
        """Take on a made-up cache of one row, to measure a step without running a long prompt."""
        self.reset()
        for alias in self._record.aliases:
            buffer = self._state[alias.input] = self._new_buffer(alias, {}, None, cached)
            buffer[..., :cached, :] = 0.1
        self._mask = np.ones((1, cached), self._dtype(str(self._record.mask)))

    @property
    def _states(self) -> set[str]:
        return {alias.input for alias in self._record.aliases}

    def _dtype(self, name: str) -> Any:
        element = self._inputs[name].type.removeprefix("tensor(").removesuffix(")")
        return np.dtype(_NUMPY_NAMES.get(element, element))

    def _first_shape(self, state: str, feeds: Mapping[str, Any]) -> list[int]:
        """A dynamic size is that of its name in another input, or else the first input's rows."""
        others = {n: v for n, v in feeds.items() if n in self._inputs and n not in self._states}
        rows = next((len(value) for value in others.values() if value.ndim), 1)
        pairs = (zip(self._inputs[n].shape, v.shape, strict=False) for n, v in others.items())
        sizes = {dim: size for dim, size in chain(*pairs) if dim}
        return [d if isinstance(d, int) else sizes.get(d, rows) for d in self._inputs[state].shape]

    def _new_buffer(
        self, alias: Alias, feeds: Mapping[str, Any], given: Any, cached: int = 0
    ) -> Any:
        dtype, shape = self._dtype(alias.input), self._first_shape(alias.input, feeds)
        is_cache = alias.kind == "growing" and len(shape) > 2
        if given is not None and (alias.refused or not is_cache):
            return np.array(given, dtype)  # a copy, because the caller's array must not change
        if is_cache:
            shape[-2] = cached if alias.refused else self._record.max_tokens or 0
        buffer = np.zeros(shape, dtype)
        if given is not None:
            self._check_room(given.shape[2])
            buffer[:, :, : given.shape[2]] = given
        return buffer

    def _check_room(self, total: int) -> None:
        if (limit := self._record.max_tokens) and total > limit:
            raise CacheFull(
                f"the cache holds {limit} tokens, and this step needs {total}; call reset(), "
                "or optimize the model with a larger inplace.cache"
            )

    def _complete(self, feeds: dict[str, Any], cached: int) -> Any:
        """Add a decoder's whole mask and its positions to `feeds`, and return the mask."""
        name, (batch, new) = str(self._record.mask), feeds[str(self._record.tokens)].shape[:2]
        self._check_room(cached + new)
        mask = feeds.get(name, np.ones((batch, new))).astype(self._dtype(name))
        if mask.shape[1] == new and cached:
            earlier = self._mask if self.length == cached else np.ones((batch, cached), mask.dtype)
            mask = np.concatenate([earlier, mask], axis=1)
        if mask.shape != (batch, cached + new):
            raise ValueError(f"{name} must cover {new} or {cached + new} tokens of {batch} rows")
        feeds[name] = mask
        if "position_ids" in self._inputs and "position_ids" not in feeds:
            places = np.maximum(np.cumsum(mask, axis=1)[:, cached:] - 1, 0)
            feeds["position_ids"] = places.astype(self._dtype("position_ids"))
        return mask

    def _run(self, feeds: Mapping[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        binding, aliases = self._session.io_binding(), self._record.aliases
        shared = {alias.output: alias.input for alias in aliases if not alias.refused}
        names = [value.name for value in self._session.get_outputs() if value.name not in shared]
        for name, array in {**feeds, **state}.items():
            binding.bind_cpu_input(name, array)
        for name in names:
            binding.bind_output(name)
        for name, buffer in ((name, state[source]) for name, source in shared.items()):
            binding.bind_output(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
        self._session.run_with_iobinding(binding)
        outputs = {
            name: value.numpy() for name, value in zip(names, binding.get_outputs(), strict=False)
        }
        for alias in (alias for alias in aliases if alias.refused):
            # An encoder's part of a cache comes back empty after the first step.
            if (value := outputs.pop(alias.output)).size:
                state[alias.input] = value
        return outputs
