"""Telling from their names which models answer a request together, as encoder and decoder do."""

import re
from collections import defaultdict
from collections.abc import Iterable
from posixpath import basename, dirname, splitext

from graphmill.jobs.mirror.places import version_of

_ROLE = re.compile(
    r"(?<![a-z])(encoder|decoder|joiner|joint|vocoder|unet|embed_tokens|textual|visual"
    r"|(text|vision|audio)_model)(?![a-z])"
)
_KIND = re.compile(r"(?<![a-z])(text|vision|image|audio|speech|vae|prompt|mask)[_.-]$")
"""Before a role, these words say which part of a model it is, and not which model."""
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


def group_parts(models: Iterable[str]) -> list[list[str]]:
    """Return the groups of two or more models that are parts of each other.

    A part has a role in its name, as `encoder_model.onnx` and `unet/model.onnx` do. The parts in
    one folder are one group, but those whose names begin alike, such as `tiny-encoder.onnx` and
    `tiny-decoder.onnx`, are a group of their own. A Triton repository holds unrelated models side
    by side, so there the names must begin alike and the versions be the same.
    """
    alike: defaultdict[tuple[str, str, int | None], list[str]] = defaultdict(list)
    for model in sorted(models):
        name, version = splitext(model)[0].removesuffix("/model"), None
        if not _role_in(name) and (numbered := version_of(model)):
            name, version = numbered
        if role := _role_in(name):
            alike[dirname(name), _KIND.sub("", role.string[: role.start()]), version].append(model)
    groups: defaultdict[tuple[str, str, int | None], list[str]] = defaultdict(list)
    for (folder, start, version), names in alike.items():
        groups[folder, start if len(names) > 1 or version is not None else "", version] += names
    return [sorted(names) for names in groups.values() if len(names) > 1]


def _role_in(name: str) -> re.Match[str] | None:
    return _ROLE.search(_WORD_START.sub("_", basename(name)).lower())
