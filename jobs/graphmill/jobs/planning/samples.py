"""Finding a model's samples by convention, so that a fleet needs no override for each model."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from posixpath import basename, dirname, join, splitext

from graphmill.jobs.mirror import triton
from graphmill.jobs.mirror.content import content_digest
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Entry, open_source
from graphmill.jobs.stores.base import folders_above

_TEST_DATA = re.compile(r"(^|/)test_data_set_\w+/input_\d+\.pb$")
_PRIVATE = re.compile(r"(^|/)(([^/]*\.)?samples[/.]|test_data_set_\w+/)")


@dataclass(frozen=True)
class Samples:
    """Where one model's samples are."""

    root: str
    stamps: Mapping[str, str]
    """By name under the root: `.npz` files, test data, or a Triton model's warm-up files."""
    config: str = ""
    """For warm-up files, the `config.pbtxt` that describes them."""

    @cached_property
    def stamp(self) -> str:
        return digest_of(self.stamps)

    def fetch(self, scratch: Path) -> tuple[list[str], str]:
        """Return the local paths to verify with, and a digest of the content."""
        store = open_source(self.root)
        paths = store.each(lambda name: store.fetch(name, scratch), self.stamps)
        files = dict(zip(self.stamps, paths, strict=True))
        digest = content_digest(files.values())
        if self.config:
            return _convert_warm_up(self.config, files, scratch), digest
        samples = (file.parent if _TEST_DATA.search(name) else file for name, file in files.items())
        return [*map(str, dict.fromkeys(samples))], digest


class SampleIndex:
    """The samples among the files of a source, or of a `samples` root."""

    def __init__(self, root: str, entries: Mapping[str, Entry]) -> None:
        self._root, self._entries = root, entries
        self._in_folder: defaultdict[str, list[str]] = defaultdict(list)
        self._test_data: defaultdict[str, list[str]] = defaultdict(list)
        self._warm_up: defaultdict[str, list[str]] = defaultdict(list)
        self._made: dict[tuple[str, ...], Samples] = {}
        for name in sorted(entries):
            if _TEST_DATA.search(name):
                self._test_data[dirname(dirname(name))].append(name)
            elif name.lower().endswith(".npz"):
                self._in_folder[dirname(name)].append(name)
            elif basename(dirname(name)) == triton.WARM_UP:
                self._warm_up[dirname(dirname(name))].append(name)

    def beside(self, model: str) -> Samples | None:
        """The samples for a model of this source. Those named after it come first."""
        stem, folder = splitext(model)[0], dirname(model)
        # Triton's version folders and a hub repository's `onnx` folder hold only the model.
        is_inner = triton.version_of(model) or basename(folder) == "onnx"
        folders = [folder, dirname(folder)] if is_inner else [folder]
        places = [self._at(f"{stem}.samples"), self._file(f"{stem}.npz")]
        for near in folders:
            places += [self._at(join(near, "samples")), self._test_data.get(near, [])]
        config = join(folders[-1], triton.CONFIG)
        if not any(places) and config in self._entries and folders[-1] in self._warm_up:
            return self._samples([[config, *self._warm_up[folders[-1]]]], config)
        return self._samples(places)

    def by_name(self, model: str, models: Container[str]) -> Samples | None:
        """The samples that this root has under the model's name, or that of a folder above it.

        A file that is named after another of the `models` is that one's alone.
        """
        above = (self._at(folder) for folder in folders_above(model) if folder)
        shared = ([n for n in names if f"{splitext(n)[0]}.onnx" not in models] for names in above)
        return self._samples([self._at(splitext(model)[0]), *shared])

    def _at(self, name: str) -> list[str]:
        in_folder = self._in_folder.get(name, []) + self._test_data.get(name, [])
        return self._file(f"{name}.npz") + in_folder

    def _file(self, name: str) -> list[str]:
        return [name] if name in self._entries else []

    def _samples(self, places: Iterable[list[str]], config: str = "") -> Samples | None:
        if not (names := tuple(next(filter(None, places), ()))):
            return None
        if names not in self._made:
            stamps = {name: self._entries[name].stamp for name in names}
            self._made[names] = Samples(self._root, stamps, config)
        return self._made[names]


def is_sample(name: str, models: Container[str], model_folders: Container[str]) -> bool:
    """Whether a file of a source is in a place for samples, and so must never be published.

    A folder named `samples` may hold models too, and those need their companions.
    """
    if name.lower().endswith(".npz"):
        return bool(_PRIVATE.search(name)) or f"{splitext(name)[0]}.onnx" in models
    scope = next((folder for folder in folders_above(name) if folder in model_folders), "")
    return bool(_PRIVATE.search(name.removeprefix(scope)))


def _convert_warm_up(config: str, files: Mapping[str, Path], scratch: Path) -> list[str]:
    """Write an `.npz` file for each of Triton's warm-up requests that holds real data."""
    import numpy as np

    scratch.mkdir(exist_ok=True)
    samples = []
    for number, arrays in enumerate(triton.warm_up_requests(config, files), 1):
        samples.append(str(scratch / f"warmup-{number}.npz"))
        np.savez(samples[-1], **arrays)
    return samples
