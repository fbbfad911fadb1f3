"""Find sample files and read them: `.npz` files, ONNX's `test_data_set` folders, and by plugins."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphmill.engine.errors import ConfigError

_UNREADABLE = (OSError, ValueError, TypeError, KeyError, EOFError, DecodeError, zlib.error)


class Misfit(Exception):
    """A sample is not meant for this model. That is no error, as one folder can serve a fleet."""


@dataclass(frozen=True)
class SampleFile:
    """What a reader is given."""

    path: Path
    """The file to read."""
    inputs: Sequence[ir.Value]
    """The model's inputs. One that is an initializer may be left out."""
    model_folder: Path | None
    """Where the model's tokenizer and other companions are, unless it is only in memory."""
    limit: int
    """No more requests than this are used, so a reader spreads them over a longer file."""


SampleReader = Callable[[SampleFile], Iterable[Mapping[str, Any]]]
"""Yields the arrays of each request in a file, by name: the model's inputs, and any labels."""


def sample_paths(given: Sequence[str], suffixes: Iterable[str] = ()) -> list[Path]:
    """The sample files in `given`, whose entries are samples or folders of them, at any depth.

    Files with other `suffixes` count only in a folder without arrays, because a text file that
    lies among `.npz` files is more likely a note than a sample.
    """
    found, suffixes = [], sorted(suffixes)
    for path in map(Path, given):
        if not path.exists():
            raise ConfigError(f"inputs: {path} is missing")
        entries = list(_entries(path))
        arrays = [entry for entry in entries if entry.is_dir() or entry.suffix.lower() == ".npz"]
        others = [entry for entry in entries if entry == path or entry.suffix.lower() in suffixes]
        if not arrays and not others:
            kinds = ", ".join([".npz", *suffixes])
            raise ConfigError(f"inputs: {path} holds no {kinds} file and no test_data_set")
        found += arrays or others
    return found


def _entries(path: Path) -> Iterator[Path]:
    if path.is_file() or _input_files(path):
        yield path
        return
    for inside in sorted(path.glob("*")):
        is_link_to_parent = inside.is_symlink() and path.resolve().is_relative_to(inside.resolve())
        if not inside.name.startswith(".") and not is_link_to_parent:
            yield from _entries(inside)


def read_file(file: SampleFile, readers: Mapping[str, SampleReader]) -> Iterator[Mapping[str, Any]]:
    """The requests in a file. Raises Misfit, or ConfigError if it cannot be read."""
    with _reading(file.path):
        if file.path.is_dir():
            yield dict(_test_data(file))
        elif reader := readers.get(file.path.suffix.lower()):
            yield from reader(file)
        else:
            yield read_arrays(file.path)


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


def _test_data(file: SampleFile) -> Iterator[tuple[str, Any]]:
    """Tensors go by their names where the model has those, and otherwise by position."""
    tensors = [onnx.TensorProto.FromString(part.read_bytes()) for part in _input_files(file.path)]
    if any(tensor.external_data for tensor in tensors):
        raise ValueError("a tensor's data is external")
    names = [tensor.name for tensor in tensors]
    if not {value.name for value in file.inputs}.issuperset(names):
        names = [str(value.name) for value in file.inputs if not value.is_initializer()]
    if len(names) == len(tensors):
        yield from zip(names, map(onnx.numpy_helper.to_array, tensors), strict=True)
