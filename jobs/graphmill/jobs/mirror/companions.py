"""Choosing the files beside the models that go into the output, and the models they belong to.

By default only what a model server needs is taken, because a source may hold anything else too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from posixpath import basename, dirname, join, splitext
from typing import NamedTuple

from graphmill.jobs.mirror import triton
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.stores.base import folders_above

_FOR_SERVERS = re.compile(
    r"""(config|tokenizer|special_tokens_map|added_tokens|normalizer|modules|model_index)\.json
    | (tokenizer|(video_)?preprocessor|processor|generation|genai|quantize|ort|scheduler
        |sentence_bert|feature_extractor)_config\.json
    | config_sentence_transformers\.json | model-settings\.json | chat_template\.(jinja|json)
    | (?!train|test|val)(\w+[._-])?(vocab|merges|tokens|lexicon|labels?|classes|synsets?)([._-]\w+)?
        \.(txt|json|csv|names)
    | (spiece|spm|tokenizer|sentencepiece(\.bpe)?|bpe)\.model | \w+\.(spm|tiktoken)""",
    re.VERBOSE | re.IGNORECASE,
)
_PARTS = re.compile(r"tokenizer(_\d)?|scheduler|feature_extractor|\d_(Pooling|Normalize)|voices")
_LICENSE = re.compile(r"(LICEN[CS]E|NOTICE)(\.(txt|md))?", re.IGNORECASE)
_NAMESAKE_SUFFIXES = (".json", ".txt", ".yaml", ".yml")
_SECRET = re.compile(
    r"secret|credential|password|passwd|service.?account|(^|[._-])(keys?|token)(\.\w+)?$"
    r"|(^|[._-])(api|o?auth|access|refresh|bearer|private|hf|github|gitlab)[._-]?"
    r"(key|token)s?(\b|_)"
    r"|^id_(rsa|dsa|ecdsa|ed25519)|\.env\.|\.(env|pem|p12|pfx|jks)$",
    re.IGNORECASE,
)
_USUAL_DATA = re.compile(r"\.onnx([._]data(_\d+)?|\.[0-9a-f]{16}\.data)$")


class Companion(NamedTuple):
    path: str
    """Its name in the source."""
    owners: Sequence[str]
    """The models that it is served with."""
    is_namesake: bool = False
    """It is named after its one model, as `voice.onnx.json` is."""
    is_loose: bool = False
    """No model's answers depend on it, so it never holds one back: a licence, or the files of a
    Triton model that is not ONNX."""
    may_be_data: bool = False
    """It was not taken for its name, and it may yet turn out to be a model's external data."""


def choose_companions(
    names: Iterable[str],
    models: Collection[str],
    chosen: Sequence[str],
    more: Patterns,
    read_config: Callable[[str], triton.Message],
) -> tuple[list[Companion], list[str]]:
    """Return the companions of the `chosen` among a source's `models`, and the files left behind.

    A file that is not named after a model belongs to those under the nearest folder that has any,
    as Triton's `NAME/config.pbtxt` belongs to `NAME/1/model.onnx`.
    """
    names = sorted(name for name in names if name not in models and not _USUAL_DATA.search(name))
    has_models = {folder for model in models for folder in folders_above(model)}
    under, is_chosen = defaultdict(list), set(chosen)
    for model in chosen:
        for folder in folders_above(model):
            under[folder].append(model)
    by_stem = {splitext(model)[0]: model for model in models}
    configured = {dirname(name) for name in names if basename(name) == triton.CONFIG}
    mlflow_models = {dirname(name) for name in names if basename(name) == "MLmodel"}
    named_by = cache(lambda folder: triton.files_named(read_config(join(folder, triton.CONFIG))))
    taken, left = [], []
    for name in names:
        scope = next(folder for folder in folders_above(name) if folder in has_models)
        namesake = _model_named_in(name, by_stem)
        owners = [namesake] if namesake in is_chosen else [] if namesake else under[scope]
        if not owners:
            continue
        repository = next((up for up in folders_above(name) if up in configured), None)
        other_backend = repository is not None and repository not in has_models
        is_license = bool(_LICENSE.fullmatch(basename(name))) and dirname(name) == scope
        needed = not _SECRET.search(basename(name)) and (
            other_backend
            or is_license
            or not mlflow_models.isdisjoint(folders_above(name))
            or (namesake and name.endswith(_NAMESAKE_SUFFIXES))
            or _is_for_servers(name, scope)
        )
        if not needed and repository is not None and not other_backend:
            inner = name.removeprefix(repository).lstrip("/")
            needed = _is_for_triton(inner) or inner in named_by(repository)
        if needed or more.match(name):
            is_any = not needed or not mlflow_models.isdisjoint(folders_above(name))
            is_loose = other_backend or is_license
            taken.append(Companion(name, owners, bool(namesake), is_loose, is_any))
        else:
            left.append(name)
    return taken, left


def _model_named_in(name: str, by_stem: dict[str, str]) -> str | None:
    """The model that a file such as `voice.onnx.json` or `voice.labels.txt` is named after."""
    if _FOR_SERVERS.fullmatch(basename(name)) and basename(name).count(".") == 1:
        return None  # `tokenizer.json` is for all the models, even beside a `tokenizer.onnx`
    stem, suffix = splitext(name)
    while suffix and stem not in by_stem:
        stem, suffix = splitext(stem)
    return by_stem[stem] if suffix else None


def _is_for_servers(name: str, scope: str) -> bool:
    folder = dirname(name)
    if folder != scope and not (dirname(folder) == scope and _PARTS.fullmatch(basename(folder))):
        return False
    is_voice = basename(folder) == "voices" and name.endswith(".bin")
    return is_voice or bool(_FOR_SERVERS.fullmatch(basename(name)))


def _is_for_triton(inner: str) -> bool:
    """Its configurations, and in version folders the models of its other backends."""
    backends = r"\d+/(.*\.py|model\.(plan|pt|graphdef|xml|dali|savedmodel/.*))"
    return bool(re.fullmatch(rf"config\.pbtxt|configs/[^/]+\.pbtxt|{backends}", inner))
