"""The plugin files that a job names: read by the driver, and packed for its workers."""

import io
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from graphmill.engine.errors import ConfigError
from graphmill.engine.passes.discovery import contents_digest, plugin_contents
from graphmill.jobs.stores import normalize, open_source

BUNDLE_VARIABLE = "GRAPHMILL_PLUGIN_BUNDLE"
"""Tells a worker which folder on its Python path holds the job's plugin files."""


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


def bundle(files: Sequence[Path]) -> tuple[str, bytes]:
    """A name that follows from the content, and a zip archive with one folder of that name.

    Wheels go unpacked. Ray would take a wheel's file name for its content, and so miss a rebuilt
    one; and it would have pip fetch all that the wheel requires, a second Graphmill included.
    """
    members = {
        f"{place:04}/{file.name}/{name}".rstrip("/"): content
        for place, file in enumerate(files)
        for name, content in plugin_contents(file).items()
    }
    folder, packed = f"graphmill_plugins_{contents_digest(members)}", io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"{folder}/{name}", content)
    return folder, packed.getvalue()


def bundled_files() -> list[Path]:
    """In a worker, the files of the bundle that Ray has unpacked, in the job's order."""
    if name := os.environ.get(BUNDLE_VARIABLE):
        for folder in (Path(entry, name) for entry in sys.path):
            if folder.is_dir():
                return sorted(folder.glob("*/*"))
    return []
