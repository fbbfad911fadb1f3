"""The plugin files that a job names: read by the driver, and packed for its workers."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from graphmill.engine.errors import ConfigError
from graphmill.engine.passes.discovery import contents_digest, plugin_contents
from graphmill.jobs.stores import normalize, open_source


def local_copies(locations: Iterable[str]) -> list[Path]:
    """Each file where it is, or downloaded."""
    return [_local_copy(location) for location in dict.fromkeys(map(normalize, locations))]


def _local_copy(location: str) -> Path:
    if "://" not in location:
        return Path(location)
    root, _, name = location.rpartition("/")
    store = open_source(root)
    if (entry := store.stat(name)) is None:
        raise ConfigError(f"{location}: not found")
    folder = Path(_downloads().name, contents_digest({location: entry.stamp.encode()}))
    return folder / name if (folder / name).exists() else store.fetch(name, folder)


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="graphmill-downloads-")


def pack(files: Sequence[Path]) -> dict[str, bytes]:
    """The content of plugin files by relative path, to send to a worker. Wheels go unpacked."""
    return {
        f"{place:04}/{file.name}/{name}".rstrip("/"): content
        for place, file in enumerate(files)
        for name, content in plugin_contents(file).items()
    }


def unpack(contents: Mapping[str, bytes], folder: Path) -> list[Path]:
    """Write what `pack` gave into `folder`, and return the plugin files in the job's order."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return sorted(folder.glob("*/*"))
