"""Match what the sample files hold to a model's inputs, and keep it for the length of a build."""

import hashlib
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine.runtime.values import Feeds
from graphmill.engine.samples.readers import Misfit

MOST_REQUESTS = 1024
REQUEST_DIGEST = "graphmill.request"
"""Names the digest of the request from which a pipeline has derived a sample."""
_RESIDENT_BYTES = 64 << 20
_NOT_A_BATCH = re.compile("seq|len|time|frame|node|edge", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Request:
    """One real call of a model."""

    path: Path
    load: Callable[[], tuple[Feeds, Feeds]]
    """Gives the inputs, and the other arrays that came with them, such as labels."""
    size_bytes: int
    digest: bytes
    switches: tuple[bytes, ...]
    """Its boolean and integer scalars, which often choose a branch."""

    @property
    def feeds(self) -> Feeds:
        return self.load()[0]


@dataclass
class Requests:
    """The requests that fit a model. Each file is read once; large sets then wait on disk."""

    inputs: Sequence[ir.Value]
    dims: Mapping[str, int]
    fitting: list[Request] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    """For each file that was meant for another model, why it does not fit."""
    _held_bytes: int = 0
    _folder: "tempfile.TemporaryDirectory[str] | None" = None

    def read(self, paths: Sequence[Path], read: Callable[[Path], Iterator[Feeds]]) -> None:
        """Read files until there are enough requests that fit."""
        if len(paths) > MOST_REQUESTS:  # so that those which are read come from all over the list
            paths = sorted(paths, key=lambda p: hashlib.sha256(str(p.parts[-2:]).encode()).digest())
        for path in paths:
            if len(self.fitting) >= MOST_REQUESTS:
                break
            try:
                for arrays in islice(read(path), MOST_REQUESTS):
                    self.add(path, arrays)
            except Misfit as misfit:
                self.misfits.append(str(misfit))

    def add(self, path: Path, arrays: Feeds) -> None:
        feeds = fit(arrays, self.inputs, self.dims, path.name)
        others = {name: np.asarray(value) for name, value in arrays.items() if name not in feeds}
        self.fitting.append(self._keep(path, feeds, others))

    def rows(self, request: Request) -> Iterator[Request]:
        """Each row of a request's batch, as a request of its own."""
        (feeds, others), axes = request.load(), batch_axes(self.inputs)
        sizes = {feeds[name].shape[axis] for name, axis in axes.items() if name in feeds}
        if len(sizes) != 1 or (size := sizes.pop()) < 2:
            yield request
            return
        for row in range(0, size, size * len(self.fitting) // (MOST_REQUESTS + 1) + 1):
            inputs = {n: v.take([row], axes[n]) if n in axes else v for n, v in feeds.items()}
            labels = {n: v[[row]] if v.shape[:1] == (size,) else v for n, v in others.items()}
            yield self._keep(request.path, inputs, labels)

    def _keep(self, path: Path, feeds: Feeds, others: Feeds) -> Request:
        size, digest = sum(value.nbytes for value in feeds.values()), _digest(feeds)
        if REQUEST_DIGEST in others:
            digest = bytes.fromhex(str(others[REQUEST_DIGEST]))
        switches = tuple(
            v.tobytes() for v in feeds.values() if v.size == 1 and v.dtype.kind in "bi"
        )
        self._held_bytes += size + sum(value.nbytes for value in others.values())
        if self._held_bytes <= _RESIDENT_BYTES:
            return Request(path, lambda: (feeds, others), size, digest, switches)
        folder = self._folder = self._folder or tempfile.TemporaryDirectory(prefix="graphmill-")
        with tempfile.NamedTemporaryFile(dir=folder.name, delete=False) as file:
            pickle.dump((feeds, others), file)
        name = Path(file.name).name

        def load() -> Any:  # it refers to the folder, which so lasts as long as any request
            return pickle.loads(Path(folder.name, name).read_bytes())

        return Request(path, load, size, digest, switches)


def fit(arrays: Feeds, inputs: Sequence[ir.Value], dims: Mapping[str, int], file: str) -> Feeds:
    """The arrays that are the model's inputs, in its types. Raises Misfit if one is wrong."""
    if missing := [v.name for v in inputs if v.name not in arrays and not v.is_initializer()]:
        raise Misfit(f"{file} has no {missing[0]!r}")
    feeds = {}
    for value in (value for value in inputs if value.name in arrays):
        array = np.asarray(arrays[name := str(value.name)])
        if not _has_shape(array, value.shape, dims):
            raise Misfit(f"{name!r} in {file} has the wrong shape, {list(array.shape)}")
        if not isinstance(value.type, ir.TensorType) or not value.type.dtype:
            raise Misfit(f"{name!r} is not a tensor")
        dtype = value.type.dtype.numpy()
        if (array.dtype.kind in "OUS") != (dtype.kind == "O"):
            raise Misfit(f"{name!r} in {file} has the wrong type, {array.dtype}")
        feeds[name] = (array.astype(str) if array.dtype.kind == "S" else array).astype(dtype)
        if dtype.kind in "iub" and not np.array_equal(feeds[name], array):
            raise Misfit(f"{name!r} in {file} does not fit its type, {dtype}")
    return feeds


def _has_shape(array: Any, declared: ir.Shape | None, dims: Mapping[str, int]) -> bool:
    if declared is None:
        return True
    sizes = [dim if isinstance(dim, int) else dims.get(str(dim), -1) for dim in declared]
    return len(sizes) == array.ndim and all(
        size < 0 or size == actual for size, actual in zip(sizes, array.shape, strict=True)
    )


def batch_axes(inputs: Sequence[ir.Value]) -> dict[str, int]:
    """The axis of the batch in each input that has one: called so, or else a dynamic first one.

    A recurrent state has its batch on a later axis, under the name that it has in other inputs.
    """
    axes, names = {}, set()
    for value in (value for value in inputs if value.shape):
        dims = list(value.shape or ())
        is_dynamic = not isinstance(dims[0], int) or dims[0] < 0
        if named := [axis for axis, dim in enumerate(dims) if "batch" in str(dim).lower()]:
            axes[str(value.name)] = named[0]
        elif is_dynamic and not _NOT_A_BATCH.search(str(dims[0])):
            axes[str(value.name)] = 0
            names.add(getattr(dims[0], "value", None))
    for value in (value for value in inputs if value.shape):
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value and dim.value in names:
                axes.setdefault(str(value.name), axis)
    return axes


def _digest(feeds: Feeds) -> bytes:
    digest = hashlib.sha256()
    for name, value in sorted(feeds.items()):
        digest.update(f"{name}{value.shape}".encode())
        digest.update(repr(value.tolist()).encode() if value.dtype == object else value.tobytes())
    return digest.digest()
