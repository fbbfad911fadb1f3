"""What Graphmill knows of Triton's model repositories: `NAME/config.pbtxt` and `NAME/1/model`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

from graphmill.jobs.state.history import Origin

CONFIG = "config.pbtxt"
Message = defaultdict[str, list[Any]]
"""A protobuf message read without its schema: the values of each field, as text or messages."""

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[][{}<>]|[\w.+-]+""")
_MAX_DEPTH = 20


def version_of(name: str) -> tuple[str, int] | None:
    """The model's folder and the version's number, if the file is in a version folder."""
    folder = dirname(name)
    return (dirname(folder), int(basename(folder))) if basename(folder).isdecimal() else None


def mirror_empty_versions(config: Origin, output: str) -> None:
    """Triton wants a version folder beside an ensemble's configuration, though it is empty."""
    if basename(config.target) == CONFIG and "://" not in config.root + output:
        for version in Path(config.source).parent.glob("[0-9]*/"):
            if version.is_dir() and not any(version.iterdir()):
                Path(output, config.target).with_name(version.name).mkdir(exist_ok=True)


def read_config(path: Path) -> Message:
    """Read protobuf's text format. Triton judges its syntax; we take what we can understand."""
    tokens = _TOKEN.findall(path.read_text("utf-8-sig", errors="replace"))
    return _message((token for token in tokens if not token.startswith("#")), 0)


def files_named(config: Message) -> set[str]:
    """The files, relative to the model's folder, without which Triton refuses to load it."""
    labels = {name for output in messages(config, "output") for name in output["label_filename"]}
    warm_up = {
        f"warmup/{name}"
        for sample in messages(config, "model_warmup")
        for entry in messages(sample, "inputs")
        for value in messages(entry, "value")
        for name in value["input_data_file"]
    }
    return {name for name in labels | warm_up if isinstance(name, str)}


def messages(message: Message, field: str) -> list[Message]:
    return [value for value in message[field] if not isinstance(value, str)]


def _message(tokens: Iterator[str], depth: int) -> Message:
    message: Message = defaultdict(list)
    for field in tokens:
        if field in ("}", ">"):
            break
        token = next(tokens, "")
        for value in iter(lambda: next(tokens, "]"), "]") if token == "[" else [token]:
            nested = value in ("{", "<") and depth < _MAX_DEPTH
            message[field].append(_message(tokens, depth + 1) if nested else value.strip("\"'"))
    return message
