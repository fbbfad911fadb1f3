"""What Graphmill knows of Triton's model repositories: `NAME/config.pbtxt` and `NAME/1/model`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.state.history import Origin

CONFIG = "config.pbtxt"
WARM_UP = "warmup"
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


def warm_up_requests(config_name: str, files: Mapping[str, Path]) -> Iterator[dict[str, Any]]:
    """Yield the arrays of each warm-up request that holds real data.

    `files` has the local paths of the configuration and the warm-up files, by name in the source.
    """
    config, folder = read_config(files[config_name]), join(dirname(config_name), WARM_UP, "")
    batch = [] if config["max_batch_size"] in ([], ["0"]) else [1]
    data = {name.removeprefix(folder): path for name, path in files.items()}
    for number, request in enumerate(messages(config, "model_warmup"), 1):
        inputs = {
            str(key): value
            for entry in messages(request, "inputs")
            for key, value in zip(entry["key"], messages(entry, "value"), strict=False)
        }
        if any(value["input_data_file"] for value in inputs.values()):
            try:
                yield {name: _warm_up_array(value, batch, data) for name, value in inputs.items()}
            except (KeyError, IndexError, TypeError, ValueError) as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ConfigError(f"{config_name}: warm-up request {number}: {reason}") from None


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


def _warm_up_array(value: Message, batch: list[int], files: Mapping[str, Path]) -> Any:
    """A warm-up file holds one row of a batch, as raw bytes. Inputs without a file get zeros."""
    import numpy as np

    kind, shape = value["data_type"][0].removeprefix("TYPE_"), [*batch, *map(int, value["dims"])]
    data = files[value["input_data_file"][0]].read_bytes() if value["input_data_file"] else None
    if kind == "STRING":
        return np.array([""] * math.prod(shape) if data is None else [*_strings(data)]).reshape(
            shape
        )
    dtype = np.dtype(kind.lower().replace("fp", "float"))
    if data is None:
        return np.zeros(shape, dtype)
    return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape)


def _strings(data: bytes) -> Iterator[str]:
    """Each string follows its length, which takes four bytes."""
    at = 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        yield data[at + 4 : end].decode()
        at = end
