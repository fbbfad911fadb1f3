"""A model's external data files: finding them, naming them, and replacing them under a reader.

Loaders such as Optimum and transformers.js look for data under the source's names, so each version
reuses those names. A reader opens the graph first and the data later, and would pair an old graph
with new weights if the data were simply replaced. A replacement therefore takes three steps:

1. Publish the new data under a name made from its content, with an interim graph that uses it.
2. Once readers of the old graph have finished, publish the data and graph under their real names.
3. Once readers of the interim graph have finished, remove the content-named data.

This module imports ONNX only to rewrite a graph, so that queue workers stay small.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from graphmill.engine.errors import ModelError
from graphmill.engine.model import wire


def data_files(model: Path) -> list[str]:
    """Name the model's external data, relative to its folder. Reads no weights.

    A file that is not a readable model has none, and a name that leaves the folder is passed over:
    loading the model reports both.
    """
    try:
        with model.open("rb") as file:
            locations = set(wire.locations(file, model.stat().st_size))
    except (OSError, wire.WireError):
        return []
    names = set()
    for location in locations:
        try:
            names.add(relative_name(location.decode()))
        except (ModelError, UnicodeDecodeError):
            continue
    return sorted(names)


def relative_name(location: str) -> str:
    """Normalize the location of external data, or raise ModelError if it leaves the folder."""
    if not isinstance(location, str):  # protobuf hands back bytes that are not UTF-8
        raise ModelError("the name of its external data is not text")
    path = PurePosixPath(location.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in location:
        raise ModelError(f"external data {location!r} is outside the model's folder")
    return str(path)


def names_after(data: Sequence[str], source: str, result: str) -> list[str]:
    """Name the data of the model file `source` for a result with the file name `result`."""
    if source == result:
        return list(data)
    if all(name.startswith(source) for name in data):
        return [result + name.removeprefix(source) for name in data]
    return [f"{result}_data_{index}" if index else f"{result}_data" for index in range(len(data))]


def content_name(model: str, data: Path) -> str:
    """Name a data file so that no other content ever has that name."""
    with data.open("rb") as file:
        return f"{model}.{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.data"


def relocate(model: Path, target: Path, names: Mapping[str, str]) -> Path:
    """Write the model's graph to `target`, with some of its data files under new names."""
    import onnx

    from graphmill.engine.model.protos import proto_bodies, proto_tensors

    proto = onnx.ModelProto.FromString(model.read_bytes())
    for tensor in (tensor for body, _ in proto_bodies(proto) for tensor in proto_tensors(body)):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names.get(relative_name(entry.value), entry.value)
    mode = model.stat().st_mode
    target.unlink(missing_ok=True)  # it may be read-only
    target.write_bytes(proto.SerializeToString())
    target.chmod(mode)
    return target


def load_time_s(size_bytes: int, remote: bool = False) -> float:
    """How long a reader may take to load a model of this size, unless the user says otherwise."""
    return 5 + size_bytes / 50e6 if remote else 1 + size_bytes / 200e6
