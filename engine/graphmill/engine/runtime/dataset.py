"""The user's real samples, split so that none both shapes a candidate and judges it."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.save import outline_model
from graphmill.engine.runtime.samples import read_sample, sample_paths
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.runtime.workloads import typical_index
from graphmill.engine.settings import Settings
from graphmill.engine.verify.network import Network

FEWEST_SAMPLES = 32
ADVISED_SAMPLES = 64
_MOST_SAMPLES = 1024
_MOST_FOR_CALIBRATION, _MOST_FOR_TUNING = 96, 64
_NOT_A_BATCH = re.compile("seq|len|time|frame|node|edge", re.IGNORECASE)


class _Place(NamedTuple):
    path: Path
    row: int | None
    """The row of a batch that counts as a sample by itself."""


class Samples(Sequence[Feeds]):
    """Inputs by name, each read from its file when it is asked for."""

    def __init__(self, places: Sequence[_Place], read: Callable[[_Place], Feeds]) -> None:
        self._places, self._read = places, read

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Feeds: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Feeds | Samples":
        if isinstance(index, slice):
            return Samples(self._places[index], self._read)
        return self._read(self._places[index])

    def arrays(self, index: int) -> dict[str, Any]:
        """A sample's inputs together with the other arrays of its file, such as labels."""
        (path, row), feeds = self._places[index], self[index]
        if path.is_dir():
            return dict(feeds)
        with np.load(path, allow_pickle=False) as archive:
            extra = {name: archive[name] for name in archive.files if name not in feeds}
        if row is not None:
            extra = {name: v[row : row + 1] if v.ndim else v for name, v in extra.items()}
        return extra | dict(feeds)


@dataclass(frozen=True)
class Dataset:
    """The distinct samples that fit a model, in three parts with none in common."""

    calibration: Samples
    """For fitting ranges and weights."""
    tuning: Samples
    """For choosing among a pass's options."""
    held_out: Samples
    """For the accuracy gate alone."""
    typical: Feeds | None
    """One file's inputs, of a typical size, to time the model on."""
    files: Sequence[Path]
    """Those that fit the model, from the smallest to the largest."""
    shortage: str | None
    """Why the samples cannot show accuracy, and what to bring."""


def real_samples(model: ir.Model, settings: Settings) -> Dataset:
    """Find the samples in `settings` that fit `model`. Generated inputs are never among them."""
    network = Network(outline_model(model))
    batched = [v.name for v in model.graph.inputs if v.name and _has_batch_axis(v)]
    paths = sample_paths(settings.verify.inputs)
    paths = paths[:: len(paths) // _MOST_SAMPLES + 1]

    @lru_cache(maxsize=1)
    def read_file(path: Path) -> dict[str, Any] | str:
        return read_sample(path, network, settings.dims)

    def read(place: _Place) -> Feeds:
        if isinstance(feeds := read_file(place.path), str):
            raise OSError(f"a sample changed while it was in use: {feeds}")
        if (row := place.row) is None:
            return feeds
        return {name: v[row : row + 1] if name in batched else v for name, v in feeds.items()}

    sizes, misfits, places = {}, [], dict[bytes, _Place]()
    for path in paths:
        if isinstance(feeds := read_file(path), str):
            misfits.append(feeds)
            continue
        sizes[path] = sum(value.nbytes for value in feeds.values())
        rows = _rows(feeds, batched if len(paths) < ADVISED_SAMPLES else [], len(paths))
        for place in (_Place(path, row) for row in rows):
            places.setdefault(_digest(read(place)), place)
    # In the order of their digests, the parts do not depend on how the files are named or sorted.
    shuffled = [places[digest] for digest in sorted(places)]
    first = min(len(shuffled) * 3 // 8, _MOST_FOR_CALIBRATION)
    second = first + min(len(shuffled) // 4, _MOST_FOR_TUNING)
    parts = [shuffled[:first], shuffled[first:second], shuffled[second:]]
    typical = read(_Place([*sizes][typical_index([*sizes.values()])], None)) if sizes else None
    calibration, tuning, held_out = (Samples(part, read) for part in parts)
    shortage = _shortage(len(shuffled), misfits, network)
    return Dataset(
        calibration, tuning, held_out, typical, sorted(sizes, key=sizes.__getitem__), shortage
    )


def _has_batch_axis(value: ir.Value) -> bool:
    first = value.shape[0] if value.shape else 1
    is_dynamic = not isinstance(first, int) or first < 0
    return is_dynamic and not _NOT_A_BATCH.search(str(first))


def _rows(feeds: Feeds, batched: Sequence[str], files: int) -> Iterator[int | None]:
    """The rows of a file's batch that count as samples, or None for the file as a whole."""
    sizes = {len(feeds[name]) for name in batched if name in feeds}
    if len(sizes) == 1 and (size := sizes.pop()) > 1:
        yield from range(0, size, size * files // (_MOST_SAMPLES + 1) + 1)
    else:
        yield None


def _digest(feeds: Feeds) -> bytes:
    digest = hashlib.sha256()
    for name, value in sorted(feeds.items()):
        digest.update(f"{name}{value.shape}".encode())
        digest.update(repr(value.tolist()).encode() if value.dtype == object else value.tobytes())
    return digest.digest()


def _shortage(count: int, misfits: Sequence[str], network: Network) -> str | None:
    if count >= FEWEST_SAMPLES:
        return None
    names = ", ".join(name for name in network.inputs if name not in network.defaults)
    passed_over = f" ({len(misfits)} did not fit: {misfits[0]})" if misfits else ""
    return (
        f"judging accuracy takes at least {FEWEST_SAMPLES} different real samples, and this model "
        f"has {count}{passed_over}; save {ADVISED_SAMPLES} or more real requests as .npz files "
        f"that hold {names}, and give their folder as inputs"
    )
