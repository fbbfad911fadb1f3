"""The user's own samples: `.npz` files and ONNX's `test_data_set` folders."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphmill.engine.errors import ConfigError
from graphmill.engine.model.declared import fits
from graphmill.engine.verify.network import Network

_UNREADABLE = (OSError, ValueError, TypeError, KeyError, EOFError, DecodeError, zlib.error)


def sample_paths(given: Sequence[str]) -> list[Path]:
    """Each sample in `given`, whose entries are samples or folders of them."""
    found = []
    for path in map(Path, given):
        if path.is_file() or _input_files(path):
            found.append(path)
            continue
        inside = sorted(p for p in path.glob("*") if not p.name.startswith("."))
        samples = [p for p in inside if p.suffix.lower() == ".npz" or _input_files(p)]
        if not samples:
            problem = "holds no .npz file and no test_data_set" if path.exists() else "is missing"
            raise ConfigError(f"inputs: {path} {problem}")
        found += samples
    return found


def read_sample(path: Path, network: Network, dims: Mapping[str, int]) -> dict[str, Any] | str:
    """The sample as feeds for `network`, or why it is not meant for it."""
    with _reading(path):
        arrays = dict(_test_data(path, network)) if path.is_dir() else read_arrays(path)
    if missing := [n for n in network.inputs if n not in arrays and n not in network.defaults]:
        return f"{path.name} has no {missing[0]!r}"
    feeds = {}
    for name in (name for name in network.inputs if name in arrays):
        array, declared = arrays[name], network.inputs[name]
        if not fits(declared, array.shape, dims):
            return f"{name!r} in {path.name} has the wrong shape, {list(array.shape)}"
        if not (element := declared.tensor_type.elem_type):
            return f"{name!r} is not a tensor"
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
        if (array.dtype.kind in "OUS") != (dtype.kind == "O"):
            return f"{name!r} in {path.name} has the wrong type, {array.dtype}"
        feeds[name] = (array.astype(str) if array.dtype.kind == "S" else array).astype(dtype)
        if dtype.kind in "iub" and not np.array_equal(feeds[name], array):
            return f"{name!r} in {path.name} does not fit its type, {dtype}"
    return feeds


def read_arrays(path: Path) -> dict[str, Any]:
    """Read an .npz file's arrays by name, or raise ConfigError."""
    with _reading(path):
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not an .npz file; write one with numpy.savez(path, NAME=array)")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(value) for name, value in archive.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (*_UNREADABLE, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise ConfigError(f"inputs: {path} cannot be read: {error}") from None


def _input_files(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("input_*.pb") if re.fullmatch(r"input_\d+", file.stem)]
    return sorted(files, key=lambda file: int(file.stem.removeprefix("input_")))


def _test_data(folder: Path, network: Network) -> Iterator[tuple[str, Any]]:
    """Tensors go by their names where the model has those, and otherwise by position."""
    tensors = [onnx.TensorProto.FromString(file.read_bytes()) for file in _input_files(folder)]
    if any(tensor.external_data for tensor in tensors):
        raise ValueError("a tensor's data is external")
    required = [name for name in network.inputs if name not in network.defaults]
    by_name = all(tensor.name in network.inputs for tensor in tensors)
    names = [tensor.name for tensor in tensors] if by_name else required
    if len(names) == len(tensors):
        yield from zip(names, map(onnx.numpy_helper.to_array, tensors), strict=True)
