"""Recognize a pipeline by the names that Optimum gives its files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

ENCODER, MERGED = "encoder_model", "decoder_model_merged"
DECODER, WITH_PAST = "decoder_model", "decoder_with_past_model"
PARTS = (ENCODER, MERGED, DECODER, WITH_PAST)
"""In the order in which they are built."""

_NAME = re.compile(rf"(.*/)?({'|'.join(PARTS)})([^/]*\.onnx)")


def find_pipelines(paths: Iterable[str]) -> list[dict[str, str]]:
    """Each pipeline's paths by part. They share a folder and an ending such as `_fp16.onnx`."""
    groups: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_NAME.fullmatch, paths)):
        groups[match[1], match[3]][match[2]] = match[0]
    served = ((files, {part for r in routes_of(files) for part in r}) for files in groups.values())
    return [{part: files[part] for part in PARTS if part in used} for files, used in served if used]


def routes_of(parts: Collection[str]) -> list[tuple[str, ...]]:
    """The sets of files that are each enough for a request. Optimum loads the first."""
    routes = [(ENCODER, MERGED), (ENCODER, DECODER, *([WITH_PAST] if WITH_PAST in parts else []))]
    return [route for route in routes if all(part in parts for part in route)]
