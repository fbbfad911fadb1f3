"""Finding a source's models, and the files that belong with them."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from posixpath import basename, dirname, join, splitext

from graphmill.engine.errors import ConfigError
from graphmill.jobs.mirror import mlmodel
from graphmill.jobs.mirror.companions import Companion, choose_companions
from graphmill.jobs.mirror.ownership import outputs_among
from graphmill.jobs.mirror.places import Identity, identity, name_within
from graphmill.jobs.planning.samples import is_sample
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.spec.job import Source
from graphmill.jobs.spec.patterns import WILDCARD, Patterns
from graphmill.jobs.stores import Entry, Folder, Store, normalize, open_source
from graphmill.jobs.stores.base import folders_above

_HIDDEN = re.compile(r"(^|/)\.|\.graphmill/")
_STATE = re.compile(r"(.+)\.graphmill/queue/")
_PROGRAMS = ("node_modules", "site-packages", "__pycache__")


class Listing:
    """The files under a root that may be input.

    It leaves out hidden files, installed programs, whatever lies in `ours` (this job's outputs and
    state), and the outputs of other jobs, known by their marks or by the state beside them.
    """

    def __init__(self, root: str, recursive: bool, ours: Sequence[str]) -> None:
        self.root, self.is_recursive, self.store = root, recursive, open_source(root)
        self.unreadable: dict[str, OSError] = {}
        self.folders: set[Identity] = set()
        """The local folders that were listed."""
        # An output may hold the source, and then not all that is in it is ours.
        self._ours = [place for place in ours if name_within(place, root) is None]
        self._our_folders = {identity(place) for place in ours}
        if isinstance(self.store, Folder):
            self.folders.update(filter(None, [identity(root)]))
            entries = self.store.list(
                recursive=recursive, skip=self._skips, on_error=self.unreadable.__setitem__
            )
        else:
            entries = self.store.discover(recursive, self.unreadable.__setitem__)
        outputs = {match[1] for name in entries if (match := _STATE.match(name))}
        outputs.update(name for place in ours if (name := name_within(root, place)))
        if isinstance(self.store, Store):
            outputs |= outputs_among(self.store, {*filter(_is_model, entries)})
        inside = tuple(f"{name}/" for name in outputs)
        self.entries = {
            name: entry
            for name, entry in entries.items()
            if not name.startswith(inside) and not _HIDDEN.search(name)
        }
        self.names = sorted(self.entries)
        self.models = frozenset(filter(_is_model, self.names))

    def entry(self, name: str) -> Entry | None:
        return self.entries.get(name) or self.store.stat(name)

    def starting_with(self, prefix: str) -> Iterator[str]:
        later = (self.names[at] for at in range(bisect_left(self.names, prefix), len(self.names)))
        return takewhile(lambda name: name.startswith(prefix), later)

    def links_to_ours(self, name: str) -> bool:
        path = f"{self.root}/{name}"
        is_link = isinstance(self.store, Folder) and Path(path).is_symlink()
        return is_link and any(name_within(place, path) is not None for place in self._ours)

    def _skips(self, name: str) -> bool:
        path = f"{self.root}/{name}"
        found = identity(path)
        if (
            found in self._our_folders
            or name.endswith(".graphmill")
            or basename(name) in _PROGRAMS
            or any(map(identity, (f"{path}.graphmill", f"{path}/pyvenv.cfg", f"{path}/conda-meta")))
            or self.links_to_ours(name)
        ):
            return True
        self.folders.update(filter(None, [found]))
        return False


class SourceContents:
    """What one source holds. `listings` is shared among sources, so that each root is read once."""

    def __init__(
        self, source: Source, ours: Sequence[str], listings: dict[tuple[str, bool], Listing]
    ) -> None:
        self.source = source
        self.root, self._glob = split_location(source.path)
        recursive = "/" in self._glob or "**" in self._glob or not _is_model(self._glob)
        if (self.root, recursive) not in listings:
            listings[self.root, recursive] = Listing(self.root, recursive, ours)
        self.listing = listing = listings[self.root, recursive]
        self._within = Patterns([f"/{self._glob}"])
        self._include, self._exclude = Patterns(source.include or ["/"]), Patterns(source.exclude)
        self._names = listing.names
        if self._glob in listing.entries:
            self._names = [self._glob]
        elif self._glob:
            self._names = list(filter(self._within.match, self._names))
        self.models = [
            name
            for name in self._names
            if _is_model(name) and self.selects(name) and not listing.links_to_ours(name)
        ]
        self.unreadable = {
            name: error
            for name, error in listing.unreadable.items()
            if not self._exclude.match(join(name, "model.onnx"))
        }
        """The folders and files that may hold models of this source, but could not be listed."""
        self.runtimes: dict[str, str | None] = {}
        """For each model that MLflow has saved, the onnxruntime that its requirements name."""
        if not self.models and not self.unreadable:
            missing = "://" not in self.root and not Path(self.root).exists()
            raise ConfigError(f"{source.path}: {'not found' if missing else 'no .onnx file found'}")

    def selects(self, name: str) -> bool:
        """Whether the source's patterns take a file of this name, if it exists."""
        included = self._include.match(name) or not _is_model(name)
        return included and self._within.match(name) and not self._exclude.match(name)

    def output_name(self, path: str) -> str:
        return join(self.source.into, path)

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(map(self.output_name, self.models))

    def companions(self, private: Collection[str]) -> tuple[list[Companion], list[str]]:
        """Return the chosen models' companions, and the files that are left behind.

        A file or a glob brings only what it matches and what is named after a model. `private`
        holds the locations of files and folders that the job itself uses.
        """
        if self.source.companions is False:
            return [], []
        models, names = {name for name in self._names if _is_model(name)}, set(self._names)
        if self._glob:
            for model in self.models:
                names.update(self.listing.starting_with(f"{splitext(model)[0]}."))
        hidden = Patterns(f"/{name}" for p in private if (name := name_within(self.root, p)))
        folders = {folder for model in models for folder in folders_above(model)}
        more = Patterns(() if self.source.companions is True else self.source.companions)
        samples = {name for name in names if is_sample(name, models, folders)}
        if self.source.companions is not True:  # a pattern could match what a sample links to
            samples |= {name_within(self.root, f"{self.root}/{name}") or name for name in samples}
        candidates = [
            name
            for name in names - samples
            if not (_is_model(name) or hidden.match(name) or self._exclude.match(name))
        ]
        taken, left = choose_companions(candidates, models, self.models, more, self._read)
        return [one for one in taken if not self.listing.links_to_ours(one.path)], left

    def read_requirements(self) -> None:
        """Fill in `runtimes`."""

        def runtime_of(model: str) -> str | None:
            files = [join(dirname(model), name) for name in mlmodel.REQUIREMENTS]
            texts = (self._read(name) for name in files if name in self.listing.entries)
            return mlmodel.oldest_runtime(b"\n".join(texts))

        saved = [m for m in self.models if join(dirname(m), mlmodel.FILE) in self.listing.entries]
        self.runtimes = dict(zip(saved, self.listing.store.each(runtime_of, saved), strict=True))

    def _read(self, name: str) -> bytes:
        """Read a configuration file. If the store fails, so do the models in that folder."""
        with scratch_folder() as scratch:
            try:
                return self.listing.store.fetch(name, scratch).read_bytes()
            except (FileNotFoundError, PermissionError):  # copying it will report that
                return b""
            except OSError as error:
                failed = {m: error for m in self.models if dirname(name) in folders_above(m)}
                if not failed:
                    raise
                self.unreadable.update(failed)
                self.listing.unreadable.update(failed)
                return b""


def split_location(path: str) -> tuple[str, str]:
    """Return the folder to list, and the glob or file name within it, if any."""
    location = normalize(path)
    local = "://" not in location
    parts = location.split("/")
    for at, part in enumerate(parts):
        if WILDCARD.search(part) and not (local and Path("/".join(parts[: at + 1])).exists()):
            return "/".join(parts[:at]) or "/", "/".join(parts[at:])
    # A bucket or a hub repository may itself have a name that ends in .onnx.
    hub = re.match(r"hf://((models|datasets|spaces)/)?", location)
    fixed_parts = 3 + bool(hub) + bool(hub and hub[1])
    if Path(location).is_file() if local else _is_model(location) and len(parts) > fixed_parts:
        return dirname(location), parts[-1]
    return location, ""


def _is_model(name: str) -> bool:
    return name.lower().endswith(".onnx")
