"""Choosing the files beside the models that go into the output, and the models they belong to.

By default only what a model server needs is taken, because a source may hold anything else too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from posixpath import basename, dirname, splitext
from typing import NamedTuple

from graphmill.jobs.mirror.server_files import ServerFiles, is_known, is_known_ending
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.stores.base import folders_above

_LICENSE = re.compile(r"(LICEN[CS]E|NOTICE)(\.(txt|md))?", re.IGNORECASE)
_LOOKS_PRIVATE = re.compile(
    r"secret|credential|password|passwd|service.?account|(^|[._-])(keys?|tokens?)(\.\w+)?$"
    r"|(^|[._-])(api|o?auth|access|refresh|bearer|private|hf|github|gitlab)[._-]?"
    r"(key|token)s?(\b|_)"
    r"|^id_(rsa|dsa|ecdsa|ed25519)|\.env\.|\.(env|pem|p12|pfx|jks)$|input_example\.json$",
    re.IGNORECASE,
)
"""Names to leave out of a folder that is otherwise copied whole, such as a Python backend's."""
# MLflow lets onnx name the data file with a UUID.
_USUAL_DATA = re.compile(r"\.onnx([._]data(_\d+)?|\.[0-9a-f]{16}\.data)$|(^|/)[0-9a-f-]{36}\.data$")


class Companion(NamedTuple):
    path: str
    """Its name in the source."""
    owners: Sequence[str]
    """The models that it is served with."""
    is_namesake: bool = False
    """It is named after its one model, as `voice.onnx.json` is."""
    is_loose: bool = False
    """No model's answers depend on it, so it never holds one back: a licence, or the files of a
    model that is not ONNX."""
    may_be_data: bool = False
    """It was not taken for its name, and it may yet turn out to be a model's external data."""


def choose_companions(
    names: Iterable[str],
    models: Collection[str],
    chosen: Sequence[str],
    more: Patterns,
    read: Callable[[str], bytes],
) -> tuple[list[Companion], list[str]]:
    """Return the companions of the `chosen` among a source's `models`, and the files left behind.

    A file that is not named after a model belongs to those under the nearest folder that has any,
    as `NAME/tokenizer.json` belongs to `NAME/onnx/model.onnx`. `read` gives a file's content.
    """
    names = sorted(name for name in names if name not in models and not _USUAL_DATA.search(name))
    under, is_chosen = defaultdict(list), set(chosen)
    for model in chosen:
        for folder in folders_above(model):
            under[folder].append(model)
    by_stem = {splitext(model)[0]: model for model in models}
    files, taken, left = ServerFiles(names, models, read), [], []
    for name in names:
        scope, namesake = files.scope_of(name), _model_named_in(name, by_stem)
        owners = [namesake] if namesake in is_chosen else [] if namesake else under[scope]
        if not owners:
            continue
        is_license = bool(_LICENSE.fullmatch(basename(name))) and dirname(name) == scope
        is_own = namesake and is_known_ending(name.removeprefix(splitext(namesake)[0]))
        is_others = files.is_of_other_model(name)
        is_named = is_license or is_own or files.is_needed(name)
        is_in_folder = (
            not is_named
            and (is_others or files.is_in_needed_folder(name))
            and (is_known(basename(name)) or not _LOOKS_PRIVATE.search(basename(name)))
        )
        if is_named or is_in_folder or more.match(name):
            is_loose, may_be_data = is_others or is_license, not (is_named or is_others)
            taken.append(Companion(name, owners, bool(namesake), is_loose, may_be_data))
        else:
            left.append(name)
    return taken, left


def _model_named_in(name: str, by_stem: dict[str, str]) -> str | None:
    """The model that a file such as `voice.onnx.json` or `voice.labels.txt` is named after."""
    if is_known(basename(name)) and basename(name).count(".") == 1:
        return None  # `tokenizer.json` is for all the models, even beside a `tokenizer.onnx`
    stem, suffix = splitext(name)
    while suffix and stem not in by_stem:
        stem, suffix = splitext(stem)
    return by_stem[stem] if suffix else None
