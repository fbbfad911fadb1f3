"""Finding a source's models, and the files that belong with them."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from posixpath import dirname, join

from graphmill.engine.errors import ConfigError
from graphmill.jobs.spec.job import Source
from graphmill.jobs.spec.patterns import WILDCARD, Patterns
from graphmill.jobs.stores import Entry, normalize, open_source
from graphmill.jobs.stores.base import folders_above

_HIDDEN = re.compile(r"(^|/)\.|\.graphmill/")
_USUAL_DATA = re.compile(r"\.onnx[._]data(_\d+)?$")
_OTHER_FRAMEWORKS = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".ot", ".pt", ".safetensors")


class Listing:
    """The files under a root, less hidden ones and those in `ours`, which we write ourselves."""

    def __init__(self, root: str, recursive: bool, ours: Sequence[str]) -> None:
        self.store = open_source(root)
        inside = tuple(f"{name}/" for place in ours if (name := name_within(root, place)))
        self.entries = {
            name: entry
            for name, entry in self.store.list(recursive=recursive).items()
            if not name.startswith(inside) and not _HIDDEN.search(name)
        }
        self.names = sorted(self.entries)

    def entry(self, name: str) -> Entry | None:
        return self.entries.get(name) or self.store.stat(name)

    def starting_with(self, prefix: str) -> Iterator[str]:
        later = (self.names[at] for at in range(bisect_left(self.names, prefix), len(self.names)))
        return takewhile(lambda name: name.startswith(prefix), later)


class Found:
    """What one source holds. `listings` is shared among sources, so that each root is read once."""

    def __init__(
        self, source: Source, ours: Sequence[str], listings: dict[tuple[str, bool], Listing]
    ) -> None:
        self.source = source
        self.root, glob = _split(normalize(source.path))
        recursive = "/" in glob or "**" in glob or not _is_model(glob)
        if (self.root, recursive) not in listings:
            listings[self.root, recursive] = Listing(self.root, recursive, ours)
        self.listing = listings[self.root, recursive]
        self._exclude = Patterns(source.exclude)
        self._whole = not glob
        self._names = self.listing.names
        if glob in self.listing.entries:
            self._names = [glob]
        elif glob:
            self._names = list(filter(Patterns([f"/{glob}"]).match, self._names))
        include = Patterns(source.include or ["/"])
        self.models = [
            name
            for name in self._names
            if _is_model(name) and include.match(name) and not self._exclude.match(name)
        ]
        if not self.models:
            missing = "://" not in self.root and not Path(self.root).exists()
            raise ConfigError(f"{source.path}: {'not found' if missing else 'no .onnx file found'}")

    def output_name(self, path: str) -> str:
        return join(self.source.into, path)

    def companions(self, models: Collection[str]) -> list[str]:
        """The other files that belong with these models.

        A file belongs with the models under the nearest folder that has any, as Triton's
        `NAME/config.pbtxt` does with `NAME/1/model.onnx`. A file or a glob brings only what it
        matches, and what is named after a model, such as `voice.onnx.json`.
        """
        if not self.source.companions:
            return []
        with_any = _folders_of([name for name in self._names if _is_model(name)])
        with_chosen = _folders_of(models)
        names = {
            name
            for name in self._names
            if next(up for up in folders_above(name) if up in with_any) in with_chosen
        }
        if not self._whole:
            names.update(name for m in models for name in self.listing.starting_with(f"{m}."))
        unwanted = _OTHER_FRAMEWORKS if self.root.startswith("hf://") else ()
        return [
            name
            for name in sorted(names)
            if not (_is_model(name) or _USUAL_DATA.search(name) or name.endswith(unwanted))
            and not self._exclude.match(name)
        ]


def name_within(outer: str, inner: str) -> str | None:
    """The name of one location in another: "" if they are the same, None if it is not inside."""
    outer, inner = (p if "://" in p else str(Path(p).resolve()) for p in (outer, inner))
    prefix = f"{outer.rstrip('/')}/"
    return inner[len(prefix) :] if f"{inner}/".startswith(prefix) else None


def _split(location: str) -> tuple[str, str]:
    """The folder to list, and the glob or file name within it, if any."""
    local = "://" not in location
    parts = location.split("/")
    for at, part in enumerate(parts):
        if WILDCARD.search(part) and not (local and Path("/".join(parts[: at + 1])).exists()):
            return "/".join(parts[:at]) or "/", "/".join(parts[at:])
    fixed_parts = 4 if location.startswith("hf://") else 3
    if Path(location).is_file() if local else _is_model(location) and len(parts) > fixed_parts:
        return dirname(location), parts[-1]
    return location, ""


def _is_model(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _folders_of(names: Collection[str]) -> set[str]:
    return {folder for name in names for folder in folders_above(name)}
