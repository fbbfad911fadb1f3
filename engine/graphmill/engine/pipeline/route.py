"""Run the files of a pipeline as if they were one decoder, so that scripts and gates apply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.engine.pipeline.parts import DECODER, ENCODER, MERGED, WITH_PAST
from graphmill.engine.runtime.values import Feeds, Run
from graphmill.engine.samples.state import State, find_state

TOKENS, ENCODED, HISTORY = "input_ids", "encoder_hidden_states", "earlier_tokens"
_OF_ENCODER = "encoder/"


@dataclass(frozen=True)
class Route:
    """One way through a pipeline, from a request to each next token's logits.

    Its state is the encoder's output, the tokens so far, and the decoder's cache.
    """

    parts: Mapping[str, Run]

    def __call__(self, feeds: Feeds) -> dict[str, Any]:
        encoded = feeds[ENCODED] if feeds[ENCODED].size else self.encode(feeds)
        later = self.parts.get(MERGED) or self.parts.get(WITH_PAST)
        if later and feeds[HISTORY].size:
            outputs = later(feeds)
        else:
            first = self.parts.get(MERGED) or self.parts[DECODER]
            outputs = first({**without_cache(feeds), ENCODED: encoded})
        cache = {n: v for n, v in outputs.items() if later and n.startswith("present")}
        history = np.hstack([feeds[HISTORY], feeds[TOKENS]])
        return {"logits": outputs["logits"][:, -1:], ENCODED: encoded, HISTORY: history, **cache}

    def encode(self, feeds: Feeds) -> Any:
        request = {n.removeprefix(_OF_ENCODER): v for n, v in feeds.items() if _OF_ENCODER in n}
        return self.parts[ENCODER](request)["last_hidden_state"]

    def find_state(self, feeds: Feeds) -> State:
        """What the route carries from one call to the next, given its first call."""
        cache = {name: feeds[name] for name in feeds if name.startswith("past_key_values")}
        links = find_state(cache, self(feeds)).links
        return State({**links, ENCODED: ENCODED, HISTORY: HISTORY}, TOKENS)


def first_call(request: Feeds, cache: Feeds) -> dict[str, Any]:
    """A route's inputs for the encoder's `request`, which lack only a prompt."""
    feeds = {f"{_OF_ENCODER}{name}": value for name, value in request.items()}
    rows = len(next(iter(request.values())))
    if "attention_mask" in request:
        feeds["encoder_attention_mask"] = request["attention_mask"]
    feeds |= {
        name: value.repeat(rows, 0) if value.ndim > 2 else value for name, value in cache.items()
    }
    return {**feeds, ENCODED: np.zeros(0, np.float32), HISTORY: np.zeros((rows, 0), np.int64)}


def with_tokens(feeds: Feeds, tokens: Any) -> dict[str, Any]:
    return {**feeds, TOKENS: tokens, "cache_position": np.arange(tokens.shape[1])}


def without_cache(feeds: Feeds) -> dict[str, Any]:
    """The same call for a decoder that takes all the tokens so far."""
    return with_tokens(feeds, np.hstack([feeds[HISTORY], feeds[TOKENS]]))
