"""What Graphmill knows of Triton's model repositories: `NAME/config.pbtxt` and `NAME/1/model`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from posixpath import basename, dirname, join, normpath
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.mirror.interface import DYNAMIC, Interface
from graphmill.jobs.state.history import Origin
from graphmill.jobs.stores.base import folders_above

_CONFIG_FILE = "config.pbtxt"
_WARM_UP = "warmup"
Message = defaultdict[str, list[Any]]
"""A protobuf message read without its schema: the values of each field, as text or messages."""

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[][{}<>]|[\w.+-]+""")
_MAX_DEPTH = 20
_CONFIG = r"config\.pbtxt|configs/[^/]+\.pbtxt"
_MODEL = r"\d+/model\.(onnx(/model\.onnx)?|py|plan|pt2?|graphdef|xml|dali|savedmodel/.+)"
_CONFIG_PATH = re.compile(rf"(?:(.*?)/)??(?:{_CONFIG})")
_MODEL_PATH = re.compile(rf"(?:(.*)/)?{_MODEL}")
_LOOKED_FOR = re.compile(
    rf"{_CONFIG}|{_MODEL}"
    r"|(\d+/)?(batchstrategy\.so|libtriton_\w+\.so|triton_python_backend_stub)"
)
_ANY_VERSION = "<version>/"
_NAMING_FIELDS = (
    ("", "output.label_filename"),
    (f"{_WARM_UP}/", "model_warmup.inputs.value.input_data_file"),
    ("initial_state/", "sequence_batching.state.initial_state.data_file"),
    (_ANY_VERSION, "default_model_filename"),
    (_ANY_VERSION, "cc_model_filenames.value"),
    (_ANY_VERSION, "runtime"),
    ("", "runtime"),
)
"""The fields that name a file, each with the folder in which Triton looks for it."""
_INPUT_FIELDS = (
    "input.name",
    "batch_input.target_name",
    "sequence_batching.control_input.name",
    "sequence_batching.state.input_name",
)


def mirror_empty_versions(config: Origin, output: str) -> None:
    """Triton wants a version folder beside an ensemble's configuration, though it is empty."""
    if basename(config.target) == _CONFIG_FILE and "://" not in config.root + output:
        for version in Path(config.source).parent.glob("[0-9]*/"):
            if version.is_dir() and not any(version.iterdir()):
                Path(output, config.target).with_name(version.name).mkdir(exist_ok=True)


class Repository:
    """The Triton models among a source's files. `read` gives a configuration's bytes."""

    def __init__(
        self, names: Collection[str], models: Collection[str], read: Callable[[str], bytes]
    ) -> None:
        self._read = read
        self._with_onnx = {folder for model in models for folder in folders_above(model)}
        # Python's and OpenVINO's backends open further files beside these.
        self._whole = {dirname(n) for n in names if basename(n) in ("model.py", "model.xml")}
        self._configs = defaultdict(list)
        for name in names:
            if found := _CONFIG_PATH.fullmatch(name):
                self._configs[found[1] or ""].append(name)
        onnx = {found[1] or "" for model in models if (found := _MODEL_PATH.fullmatch(model))}
        self._folders = onnx | {dirname(name) for name in names if basename(name) == _CONFIG_FILE}
        # A model needs no configuration. But `runs/3/model.pt` is one only among other models.
        repositories = {dirname(folder) for folder in self._folders if folder}
        others = {found[1] for name in names if (found := _MODEL_PATH.fullmatch(name))}
        self._folders |= {other for other in others if other and dirname(other) in repositories}
        self._named: dict[str, set[str]] = {}

    def is_of_other_backend(self, name: str) -> bool:
        folder, inner = self._split(name)
        is_served = folder in self._configs or bool(re.match(r"\d+/", inner))
        return bool(inner) and is_served and folder not in self._with_onnx

    def is_in_needed_folder(self, name: str) -> bool:
        """Whether the file is in a folder that a backend takes whole, such as an environment."""
        folder, inner = self._split(name)
        version = inner.partition("/")[0]
        if version.isdecimal() and join(folder, version) in self._whole:
            return True
        return any(f"{up}/" in self._named_in(folder) for up in folders_above(inner))

    def is_needed(self, name: str) -> bool:
        """Whether Triton looks for the file by itself, or one of the configurations names it."""
        folder, inner = self._split(name)
        spellings = {inner, re.sub(r"^\d+/", _ANY_VERSION, inner)}
        return bool(inner) and bool(
            _LOOKED_FOR.fullmatch(inner) or spellings & self._named_in(folder)
        )

    def _split(self, name: str) -> tuple[str, str]:
        """The model's folder and the name within it. Both are empty for a file of no model."""
        folder = next((up for up in folders_above(name) if up in self._folders), None)
        return ("", "") if folder is None else (folder, name.removeprefix(folder).lstrip("/"))

    def _named_in(self, folder: str) -> set[str]:
        if folder not in self._named:
            configs = (_parse(self._read(name)) for name in self._configs.get(folder, ()))
            self._named[folder] = {path for config in configs for path in _files_named(config)}
        return self._named[folder]


def _files_named(config: Message) -> Iterator[str]:
    """Yield the paths in a model's folder that its configuration names. Folders end with `/`."""
    for prefix, fields in _NAMING_FIELDS:
        yield from (prefix + normpath(name) for name in _texts(config, fields))
    for path in _texts(config, "parameters.value.string_value"):
        if path.startswith("$$TRITON_MODEL_DIRECTORY/"):
            yield normpath(path.partition("/")[2]) + "/"
    # These are paths on the server, which may have mounted the repository anywhere.
    for fields in ("parameters.value.string_value", "model_operations.op_library_filename"):
        for parts in (path.split("/") for path in _texts(config, fields)):
            yield from ("/".join(parts[at:]) for at in range(len(parts)))


def configures(name: str, model: str) -> bool:
    """Whether the file is a configuration of the Triton model that `model` is a version of."""
    return _within_version(name, model) is not None


def _within_version(config_name: str, model: str) -> str | None:
    """The model's path in its version folder, if that belongs to this configuration."""
    config = _CONFIG_PATH.fullmatch(config_name)
    found = config and re.fullmatch(re.escape(join(config[1] or "", "")) + r"\d+/(.+)", model)
    return found[1] if found else None


def check(name: str, content: bytes, model: str, before: Interface, after: Interface) -> str | None:
    """Raise ConfigError if Triton would refuse the result under this configuration.

    If it refuses the source for the same reason, return a warning instead.
    """
    checked = _texts(_parse(content), "model_repository_agents.agents.parameters.key")
    reason = mismatch(name, content, model, after)
    if any(key.startswith("MD5:") and f"/{model}".endswith(f"/{key[4:]}") for key in checked):
        reason = "it holds the source's checksum"
    if reason and reason != mismatch(name, content, model, before):
        raise ConfigError(f"Triton would refuse the result under {name}: {reason}")
    return reason and f"Triton refuses the source too under {name}: {reason}"


def mismatch(name: str, content: bytes, model: str, interface: Interface) -> str | None:
    """The first thing that Triton's onnxruntime backend would refuse, if it loads this file."""
    config = _parse(content)
    loaded = _texts(config, "default_model_filename") or ["model.onnx"]
    loaded += _texts(config, "cc_model_filenames.value")
    backends = _texts(config, "backend") + _texts(config, "platform")
    is_loaded = any(_within_version(name, model) in (f, f"{f}/model.onnx") for f in loaded)
    if not is_loaded or not all(backend.startswith("onnxruntime") for backend in backends):
        return None
    return next(_mismatches(config, interface), None)


def _mismatches(config: Message, interface: Interface) -> Iterator[str]:
    inputs = {**interface.inputs, **interface.optional_inputs}
    fed = {name for field in _INPUT_FIELDS for name in _texts(config, field)}
    # Triton completes a configuration that lists no inputs, or no outputs, from the model.
    if config["input"] and (missing := [name for name in interface.inputs if name not in fed]):
        yield f"it does not list the input {missing[0]!r}"
    batch = [DYNAMIC] if _is_batched(config) else []
    reshaped = _texts(config, "batch_output.target_name")
    for side, tensors in (("input", inputs), ("output", interface.outputs)):
        for name, tensor in tensors.items() if batch and not config[side] else ():
            if name not in interface.optional_inputs and list(tensor.shape[:1]) != batch:
                yield f"max_batch_size needs a dynamic first dimension in the {side} {name!r}"
        for entry in _messages(config, side):
            name, kind = "".join(_texts(entry, "name")), "".join(_texts(entry, "data_type"))
            if name not in tensors:
                yield f"the model has no {side} {name!r}"
                continue
            dtype, shape = tensors[name].dtype, list(tensors[name].shape)
            if _dtype(kind) != dtype:
                yield f"the {side} {name!r} is {dtype}, not {kind}"
            sizes = _texts(entry, "reshape.shape" if entry["reshape"] else "dims")
            wanted = [*map(str, batch), *sizes]
            if _texts(entry, "allow_ragged_batch") in (["true"], ["True"], ["1"]):
                wanted = [str(DYNAMIC)]
            # An input's dynamic dimension takes any size, but outputs are compared exactly.
            fits = len(shape) == len(wanted) and all(
                str(size) == want or (size == DYNAMIC and side == "input")
                for size, want in zip(shape, wanted, strict=True)
            )
            if not (fits or name in reshaped) if shape else set(sizes) - {"1"}:
                yield f"the {side} {name!r} has the shape {shape}, not [{', '.join(wanted)}]"
    for field, tensors in (("input_name", inputs), ("output_name", interface.outputs)):
        for name in _texts(config, f"sequence_batching.state.{field}"):
            if name not in tensors:
                yield f"the model lacks the state {name!r}"


def _is_batched(config: Message) -> bool:
    return config["max_batch_size"] not in ([], ["0"])


def _dtype(kind: str) -> str:
    """NumPy's name for a type such as `TYPE_FP32`."""
    name = kind.removeprefix("TYPE_").lower()
    return {"string": "str", "bf16": "bfloat16"}.get(name, name.replace("fp", "float"))


def warm_up_files(names: Collection[str]) -> dict[str, list[str]]:
    """By the folder of a model that has any: its configuration, and then its warm-up files."""
    found: dict[str, list[str]] = {}
    for name in sorted(name for name in names if basename(dirname(name)) == _WARM_UP):
        if (config := join(folder := dirname(dirname(name)), _CONFIG_FILE)) in names:
            found.setdefault(folder, [config]).append(name)
    return found


def save_warm_up(config_name: str, files: Mapping[str, Path], scratch: Path) -> list[str]:
    """Write an `.npz` file for each warm-up request that holds real data, and return their paths.

    `files` has the local paths of the configuration and the warm-up files, by name in the source.
    """
    import numpy as np

    scratch.mkdir(exist_ok=True)
    config, saved = _parse(files[config_name].read_bytes()), []
    folder, batch = join(dirname(config_name), _WARM_UP, ""), [1] if _is_batched(config) else []
    data = {name.removeprefix(folder): path for name, path in files.items()}
    for number, request in enumerate(_messages(config, "model_warmup"), 1):
        inputs = {
            str(key): value
            for entry in _messages(request, "inputs")
            for key, value in zip(entry["key"], _messages(entry, "value"), strict=False)
        }
        if any(value["input_data_file"] for value in inputs.values()):
            try:
                arrays = {n: _warm_up_array(value, batch, data) for n, value in inputs.items()}
            except (KeyError, IndexError, TypeError, ValueError) as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ConfigError(f"{config_name}: warm-up request {number}: {reason}") from None
            saved.append(str(scratch / f"warmup-{number}.npz"))
            np.savez(saved[-1], **arrays)
    return saved


def _parse(content: bytes) -> Message:
    """Read protobuf's text format. Triton judges its syntax; we take what we can understand."""
    tokens = _TOKEN.findall(content.decode("utf-8-sig", errors="replace"))
    return _message((token for token in tokens if not token.startswith("#")), 0)


def _messages(message: Message, field: str) -> list[Message]:
    return [value for value in message[field] if not isinstance(value, str)]


def _texts(message: Message, fields: str) -> list[str]:
    """The values at a path of fields, such as `output.label_filename`."""
    field, _, rest = fields.partition(".")
    if rest:
        return [text for inner in _messages(message, field) for text in _texts(inner, rest)]
    return [value for value in message[field] if isinstance(value, str)]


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

    kind, shape = _dtype(value["data_type"][0]), [*batch, *map(int, value["dims"])]
    data = files[value["input_data_file"][0]].read_bytes() if value["input_data_file"] else None
    if kind == "str":
        return np.array([""] * math.prod(shape) if data is None else [*_strings(data)]).reshape(
            shape
        )
    dtype = np.dtype(kind)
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
