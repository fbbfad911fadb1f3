"""Finding a model's samples by convention, so that a fleet needs no override for each model."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from posixpath import basename, commonpath, dirname, join, splitext

from graphmill.jobs.mirror import triton
from graphmill.jobs.mirror.content import content_digest
from graphmill.jobs.mirror.places import version_of
from graphmill.jobs.mirror.server_files import is_known
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Entry, open_source
from graphmill.jobs.stores.base import folders_above

_TEST_DATA = re.compile(r"(^|/)test_data_set_\w+/input_\d+\.pb$")
_PRIVATE = re.compile(r"(^|/)(([^/]*\.)?samples[/.]|test_data_set_\w+/)")
_MOST_RAW_FILES = 1024
"""No more than this are read, so no more are downloaded."""


@dataclass(frozen=True)
class Samples:
    """Where one model's samples are."""

    root: str
    stamps: Mapping[str, str]
    """By name under the root: sample files, test data, or a server's warm-up files."""
    config: str = ""
    """For warm-up files, the configuration that describes them."""
    companions: Mapping[str, str] = field(default_factory=dict)
    """The stamps of the tokenizer and the other files that reading them takes, by location."""

    @cached_property
    def stamp(self) -> str:
        return digest_of({**self.stamps, **{basename(n): s for n, s in self.companions.items()}})

    @property
    def place(self) -> str:
        """The one file, or the folder that holds them all. Empty if there are none."""
        return join(self.root, commonpath(list(self.stamps))) if self.stamps else ""

    def fetch(self, scratch: Path, model_folder: Path) -> tuple[list[str], str]:
        """Return the local paths to verify with, and a digest of the content.

        Companions that are not local are downloaded into `model_folder`.
        """
        store = open_source(self.root)
        paths = store.each(lambda name: store.fetch(name, scratch), self.stamps)
        files = dict(zip(self.stamps, paths, strict=True))
        beside = [open_source(dirname(n)).fetch(basename(n), model_folder) for n in self.companions]
        digest = content_digest([*files.values(), *beside])
        if self.config:
            return triton.save_warm_up(self.config, files, scratch), digest
        samples = (file.parent if _TEST_DATA.search(name) else file for name, file in files.items())
        return [*map(str, dict.fromkeys(samples))], digest


class SampleIndex:
    """The samples among the files of a source, or of a `samples` root.

    Files with one of `suffixes`, such as text and pictures, count where there are no arrays.
    """

    def __init__(
        self, root: str, entries: Mapping[str, Entry], suffixes: Collection[str] = ()
    ) -> None:
        self._root, self._entries = root, entries
        self._in_folder: defaultdict[str, list[str]] = defaultdict(list)
        """Arrays, by every folder above them, since each day's may have a folder of their own."""
        self._test_data: defaultdict[str, list[str]] = defaultdict(list)
        self._warm_up = triton.warm_up_files(entries)
        self._raw: defaultdict[str, list[str]] = defaultdict(list)
        """By their names without the suffix, and by every folder above them."""
        self._shared = cache(self._find_shared)
        self._made: dict[tuple[str, ...], Samples] = {}
        for name in sorted(name for name in entries if "/." not in f"/{name}"):
            stem, suffix = splitext(name)
            if _TEST_DATA.search(name):
                self._test_data[dirname(dirname(name))].append(name)
            elif suffix.lower() == ".npz":
                for folder in folders_above(name):
                    self._in_folder[folder].append(name)
            elif suffix.lower() in suffixes and not is_known(basename(name)):
                for place in (stem, *folders_above(name)):
                    self._raw[place].append(name)
        self._by_ending: defaultdict[str, list[str]] = defaultdict(list)
        """The folders of arrays, by each path that theirs ends with."""
        for folder in self._in_folder:
            for at in range(1, len(parts := folder.split("/"))):
                self._by_ending["/".join(parts[at:])].append(folder)

    def beside(self, model: str, models: frozenset[str] = frozenset()) -> Samples | None:
        """The samples for one of this source's `models`. Those named after it come first."""
        stem, folders = splitext(model)[0], own_folders(model)
        places = [self._at(f"{stem}.samples"), self._file(f"{stem}.npz")]
        places += [
            self._named(stem, models, up, join(up, "samples")) for up in folders_above(model)
        ]
        for near in folders:
            shared = self._shared(root := join(near, "samples"), models, near, root)
            places += [shared, self._test_data.get(near, [])]
        if not any(places) and (warm_up := self._warm_up.get(folders[-1])):
            return self._samples([warm_up], warm_up[0])
        return self._samples(places)

    def by_name(self, model: str, models: frozenset[str]) -> Samples | None:
        """The samples that this root has under the model's name, or that of a folder above it."""
        shared = (self._shared(folder, models) for folder in folders_above(model) if folder)
        return self._samples([self._named(splitext(model)[0], models), *shared])

    def _named(self, stem: str, models: Container[str], top: str = "", root: str = "") -> list[str]:
        """What is named after a model in the folder `root`, which mirrors the folder `top`.

        `graphmill record` knows a model by a longer path than a job does, so the one folder that
        ends with the name counts too.
        """
        name = stem.removeprefix(top).lstrip("/")
        if named := self._at(join(root, name)):
            return named
        recorded = [
            folder
            for folder in self._by_ending.get(name, ())
            if folder.startswith(join(root, ""))
            and _longest_ending(folder.removeprefix(root), top, models) in (name, None)
        ]
        return self._in_folder[recorded[0]] if len(recorded) == 1 else []

    def _find_shared(
        self, place: str, models: frozenset[str], top: str = "", root: str = ""
    ) -> list[str]:
        """The samples at a place, but for those that one of the `models` or its folder names."""

        def is_anothers(name: str) -> bool:
            inner = name.removeprefix(root).lstrip("/")
            if any(
                f"{join(top, stem)}.onnx" in models
                for stem in (splitext(inner)[0], *folders_above(inner))
            ):
                return True
            below = [folder for folder in folders_above(name) if len(folder) > len(place)]
            below = [folder.removeprefix(root).lstrip("/") for folder in below]
            return any(
                join(top, f) in _folders_of(models) or _longest_ending(f, top, models)
                for f in below
            )

        return [name for name in self._at(place) if not is_anothers(name)]

    def _at(self, name: str) -> list[str]:
        in_folder = self._in_folder.get(name, []) + self._test_data.get(name, [])
        if arrays := self._file(f"{name}.npz") + in_folder:
            return arrays
        if len(self._raw.get(name, ())) > _MOST_RAW_FILES:
            self._raw[name] = sorted(sorted(self._raw[name], key=digest_of)[:_MOST_RAW_FILES])
        return self._raw.get(name, [])

    def _file(self, name: str) -> list[str]:
        return [name] if name in self._entries else []

    def _samples(self, places: Iterable[list[str]], config: str = "") -> Samples | None:
        if not (names := tuple(next(filter(None, places), ()))):
            return None
        if names not in self._made:
            stamps = {name: self._entries[name].stamp for name in names}
            self._made[names] = Samples(self._root, stamps, config)
        return self._made[names]


def own_folders(model: str) -> list[str]:
    """The model's folder, and the one above if that is a numbered version or a hub's `onnx`."""
    folder = dirname(model)
    if version := version_of(model):
        return [folder, version[0]]
    return [folder, dirname(folder)] if basename(folder) == "onnx" else [folder]


@lru_cache(maxsize=4)
def _folders_of(models: frozenset[str]) -> set[str]:
    return {folder for model in models for folder in folders_above(model)}


def _longest_ending(folder: str, top: str, models: Container[str]) -> str | None:
    """The longest name of a model under `top` that the folder's path ends with."""
    parts = folder.strip("/").split("/")
    endings = ("/".join(parts[at:]) for at in range(len(parts)))
    return next((name for name in endings if f"{join(top, name)}.onnx" in models), None)


def is_sample(name: str, models: Container[str], model_folders: Container[str]) -> bool:
    """Whether a file of a source is in a place for samples, and so must never be published.

    A folder named `samples` may hold models too, and those need their companions.
    """
    if name.lower().endswith(".npz"):
        return bool(_PRIVATE.search(name)) or f"{splitext(name)[0]}.onnx" in models
    scope = next((folder for folder in folders_above(name) if folder in model_folders), "")
    return bool(_PRIVATE.search(name.removeprefix(scope)))
