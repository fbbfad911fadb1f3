"""Derive each file's samples, and the requests that judge them all, by running the source."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.pipeline.parts import DECODER, ENCODER, MERGED, WITH_PAST
from graphmill.engine.pipeline.route import (
    ENCODED,
    HISTORY,
    Route,
    first_call,
    with_tokens,
    without_cache,
)
from graphmill.engine.progress import report_progress
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.samples.dataset import FEWEST_SAMPLES
from graphmill.engine.samples.rehearsal import Samples, part_sizes
from graphmill.engine.samples.requests import REQUEST_DIGEST, Request
from graphmill.engine.samples.scripts import Script, generate
from graphmill.engine.samples.state import empty_cache, end_tokens, generation_config

_MOST_REQUESTS, _MOST_BYTES = 128, 2 << 30
"""A decoder's sample holds the encoder's output or a cache, which can take many megabytes.

Beyond these bytes, only the fewest samples that the gates need are derived.
"""
_MOST_TOKENS = 64


class NoPipeline(Exception):
    """The files cannot be run together on these samples."""


def derive_samples(
    requests: Sequence[Request],
    route: Route,
    inputs: Mapping[str, Sequence[ir.Value]],
    model_folder: Path,
    folder: Path,
) -> Samples:
    """Write each part's samples to `folder/PART`, and return the requests that are held out.

    `inputs` has each part's inputs. Raises NoPipeline.
    """
    config, ends = generation_config(model_folder), end_tokens(model_folder)
    if config.get("decoder_start_token_id") is None:
        raise NoPipeline("no generation_config.json beside them gives decoder_start_token_id")
    cache = empty_cache(inputs.get(MERGED) or inputs.get(WITH_PAST, ()))
    accepted, scripts, rejections, state = list[Request](), list[Script](), [], None
    written_bytes = 0
    for number, request in enumerate(requests := requests[:_MOST_REQUESTS], 1):
        if len(accepted) >= FEWEST_SAMPLES and written_bytes > _MOST_BYTES:
            break
        report_progress(f"running the pipeline on sample {number} of {len(requests)}")
        try:
            feeds = first_call(request.feeds, cache)
            feeds[ENCODED] = route.encode(feeds)
            feeds = with_tokens(feeds, prompt := _prompt(config, route, feeds))
            state = state or route.find_state(feeds)
            later = generate(feeds, state, route, _MOST_TOKENS, ends)
            calls = _calls_of_parts(Script(partial(dict, feeds), state, later), route, inputs)
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            rejections.append(runtime_message(error))
            continue
        # With the request's digest, every part holds out the same requests as the pipeline.
        for part, call in {ENCODER: request.feeds, **calls}.items():
            arrays = {str(v.name): call[str(v.name)] for v in inputs[part] if v.name in call}
            arrays[REQUEST_DIGEST] = request.digest.hex()
            (folder / part).mkdir(exist_ok=True)
            np.savez(file := folder / part / f"{len(accepted)}.npz", **arrays)
            written_bytes += file.stat().st_size
        accepted.append(request)
        scripts.append(Script(partial(_from_request, request, cache, prompt), state, later))
    if len(accepted) < FEWEST_SAMPLES:
        why = f" ({len(rejections)} fail: {rejections[0]})" if rejections else ""
        raise NoPipeline(f"the source runs only {len(accepted)} of the encoder's samples{why}")
    return Samples(accepted, scripts)[sum(part_sizes(len(accepted))) :]


def _from_request(request: Request, cache: Feeds, prompt: Any) -> Feeds:
    return with_tokens(first_call(request.feeds, cache), prompt)


def _prompt(config: Mapping[str, Any], route: Route, feeds: Feeds) -> Any:
    """The tokens that an answer begins with: for Whisper, also its language and its task."""
    start = np.full((len(feeds[HISTORY]), 1), config["decoder_start_token_id"], np.int64)
    forced = [token for _, token in config.get("forced_decoder_ids") or ()]
    if languages := config.get("lang_to_id"):
        named = config.get("language") or ""
        language = languages.get(named) or languages.get(f"<|{named}|>") or [*forced, None][0]
        if language is None:
            choices, logits = np.array([*languages.values()]), route(with_tokens(feeds, start))
            language = choices[logits["logits"][:, :, choices].argmax(-1)]
        forced = [language, config["task_to_id"][config.get("task") or "transcribe"]]
    last = config.get("no_timestamps_token_id", config.get("forced_bos_token_id"))
    if last is not None and not config.get("return_timestamps") and [last] != forced[-1:]:
        forced.append(last)
    return np.hstack([start, *(np.broadcast_to(token, start.shape) for token in forced)])


def _calls_of_parts(
    script: Script, route: Route, inputs: Mapping[str, Sequence[ir.Value]]
) -> dict[str, Feeds]:
    """A call for each decoder. Its own build derives the steps that follow it."""
    calls = {MERGED: script.first()} if MERGED in inputs else {}
    if DECODER in inputs:
        steps = [feeds for feeds, _ in script.play(route)]
        # It may be served without a cache too, and the whole answer covers its first token.
        calls[DECODER] = without_cache(steps[-1])
        if WITH_PAST in inputs:
            calls[WITH_PAST] = steps[1]
    return calls
