"""Reading a model and its external data from a source, as one consistent set of files."""

import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from posixpath import basename, dirname, join

from graphmill.engine.model.external import data_files, names_after, relocate
from graphmill.jobs.mirror.content import PERMISSIONS, Bundle, content_digest, private_copy
from graphmill.jobs.state.history import Origin
from graphmill.jobs.stores import Folder, open_source


class SourceChanged(Exception):
    """The source was written or removed while we read it."""


class SourceFiles:
    """A model or companion in its source. Files in a local folder are read where they are."""

    def __init__(self, origin: Origin, scratch: Path) -> None:
        self.read: dict[str, str] = {}
        """Stamps by name in the source: the file's, then its data's, which is empty if missing."""
        self.size_bytes = 0
        self.digest = ""
        """A digest of all the content, once it has been fetched."""
        self.data: dict[str, Path] = {}
        """The external data, by the name that the graph gives it."""
        self.path = Path()
        self._origin, self._scratch = origin, scratch
        self._store = open_source(origin.root)

    @property
    def is_local(self) -> bool:
        return isinstance(self._store, Folder)

    @property
    def modes(self) -> tuple[int, ...]:
        paths = (self.path, *self.data.values()) if self.is_local and self.digest else ()
        return tuple(path.stat().st_mode & PERMISSIONS for path in paths)

    def fetch(self, admit: Callable[[int], None] = lambda _: None, model: bool = True) -> None:
        """Get the files. `admit` is told their size before each download, and may raise."""
        self.read, self.size_bytes, name = {}, 0, self._origin.path
        if not self._stat(name):
            raise SourceChanged(f"{self._origin.source} is gone")
        admit(self.size_bytes)
        self.path = self._store.fetch(name, self._scratch / "in")
        located = {data: self._locate(data) for data in (data_files(self.path) if model else ())}
        admit(self.size_bytes)
        self.data = {
            data: self._store.fetch(found, self._scratch / "in")
            for data, found in located.items()
            if found and found != name
        }
        self.digest = content_digest([self.path, *self.data.values()])

    def check(self) -> None:
        """Raise SourceChanged unless the files are still those that were fetched."""
        if self._store.stamps(self.read) != {n: stamp for n, stamp in self.read.items() if stamp}:
            raise SourceChanged(f"{self._origin.source} changed while it was read")

    def copies(self, target: str) -> dict[str, Path]:
        """Private copies of the files, by their names in an output. The graph comes last."""
        names = names_after([*self.data], basename(self._origin.path), basename(target))
        paths = {
            join(dirname(target), name): self._copy(path)
            for name, path in zip(names, self.data.values(), strict=True)
        }
        paths[target] = graph = self._copy(self.path)
        self.check()
        if names != [*self.data]:
            renamed = dict(zip(self.data, names, strict=True))
            paths[target] = relocate(graph, graph.with_name("renamed"), renamed)
        return paths

    def has_file(self, name: str) -> bool:
        """Whether the source has a file of this name beside the model."""
        return self._store.stat(join(dirname(self._origin.path), name)) is not None

    def _copy(self, path: Path) -> Path:
        return private_copy(path, self._scratch / f"copies-{uuid.uuid4().hex}")

    def _locate(self, data: str) -> str | None:
        """Find data as the engine does: beside the model, or beside the file that it links to."""
        if self._stat(name := join(dirname(self._origin.path), data)):
            return name
        if not (self.is_local and self.path.is_symlink()):
            return None
        name = os.path.relpath(self.path.resolve().parent / data, Path(self._origin.root).resolve())
        return name if self._stat(name) else None

    def _stat(self, name: str) -> bool:
        entry = self._store.stat(name)
        self.size_bytes += entry.size_bytes if entry and name not in self.read else 0
        self.read[name] = entry.stamp if entry else ""
        return entry is not None


def fetch_companion(origin: Origin, scratch: Path) -> tuple[Bundle, dict[str, str]]:
    """Return a companion ready to be published, and its stamp by its name in the source."""
    source = SourceFiles(origin, scratch)
    source.fetch(model=False)
    return Bundle.of(source.copies(origin.target), "source", source.digest), source.read


def source_exists(origin: Origin) -> bool | None:
    """Whether the source exists, or None if it is out of reach."""
    try:
        return open_source(origin.root or "/").stat(origin.path) is not None
    except OSError:
        return None


def check_companions(root: str, stamps: Mapping[str, str]) -> None:
    """Raise SourceChanged if a companion has changed since the run planned its unit."""
    now = open_source(root).stamps(stamps)
    if changed := [name for name, stamp in stamps.items() if now.get(name) != stamp]:
        raise SourceChanged(f"{root.rstrip('/')}/{changed[0]} changed after the run began")
