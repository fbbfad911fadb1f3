"""Telling from their names which models answer a request together, such as a decoder's encoder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from posixpath import basename, dirname, splitext

_ROLE = re.compile(
    r"(?<![a-z])(encoder|decoder|joiner|joint|vocoder|unet|embed_tokens|textual|visual"
    r"|(text|vision|audio)_model)(?![a-z])"
)


def group_parts(models: Iterable[str]) -> list[list[str]]:
    """Return the groups of two or more models that are parts of each other.

    A part has a role in its name, as `encoder_model.onnx` and `unet/model.onnx` do. The parts in
    one folder are one group, but those whose names begin alike, such as `tiny-encoder.onnx` and
    `tiny-decoder.onnx`, are a group of their own.
    """
    alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for model in sorted(models):
        name = splitext(model)[0].removesuffix("/model")
        if role := _ROLE.search(stem := basename(name).lower()):
            alike[dirname(name), stem[: role.start()]].append(model)
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for (folder, start), names in alike.items():
        groups[folder, start if len(names) > 1 else ""] += names
    return [sorted(names) for names in groups.values() if len(names) > 1]
