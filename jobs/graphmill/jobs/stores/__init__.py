"""Open the places where models and records are kept: local folders, and addresses by scheme."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.passes.registry import load_plugins
from graphmill.jobs.stores.base import Entry, ModelRegistry, Readable, Store
from graphmill.jobs.stores.built_in import Opener, register_stores
from graphmill.jobs.stores.folder import Folder

__all__ = [
    "Entry",
    "Folder",
    "ModelRegistry",
    "Readable",
    "Store",
    "normalize",
    "open_output",
    "open_source",
    "open_store",
    "opener_of",
    "use_plugin_files",
]

_plugin_files: list[tuple[Path, ...]] = [()]
"""The plugin files of each job that this process has seen, after those of a job with none."""


def normalize(location: str, base: Path | None = None) -> str:
    """Return the canonical form of a path or an address.

    A relative path starts at `base`, or else at the working directory.
    """
    location = location.removeprefix("file://")
    if not location:
        raise ConfigError("a path is empty")
    if not (url := re.fullmatch(r"(\w[\w+.-]*)://([^/]*)(.*)", location)):
        # An absolute path needs no working directory, which Ray may replace under a running job.
        return os.path.normpath(((base or Path()) / Path(location).expanduser()).absolute())
    scheme, host, path = url[1].lower(), url[2], url[3]
    has_password = re.match(r"[^/@]*:.*@", host + path)  # a password may contain a slash
    if has_password or re.search(r"\?[\w-]+=", host + path):
        raise ConfigError(f"give {scheme}:// credentials in the environment, not in the address")
    return f"{scheme}://{host}{path.rstrip('/')}"


def use_plugin_files(files: Iterable[Path]) -> None:
    """Let this process open the stores that a job's own plugin files provide."""
    if (paths := tuple(files)) and paths not in _plugin_files:
        _plugin_files[:] = [old for old in _plugin_files if all(file.exists() for file in old)]
        _plugin_files.append(paths)
        _open.cache_clear()


def opener_of(location: str) -> Opener:
    """Find the function that a plugin has registered for the scheme of an address."""
    scheme, openers = location.partition("://")[0], dict(register_stores())
    faults = []
    # Loading every plugin imports ONNX, so that is left for a scheme that is not built in.
    for files in reversed(_plugin_files):
        if scheme not in openers:
            registry = load_plugins(files=files)
            openers |= registry.stores()
            faults += [f"({fault})" for fault in registry.faults]
    if scheme not in openers:
        unknown = unknown_name("kind of address", f"{scheme}://", (f"{s}://" for s in openers))
        raise ConfigError(" ".join([str(unknown), *dict.fromkeys(faults)]))
    return openers[scheme]


def open_source(location: str) -> Readable:
    """Open a normalized location to read."""
    place = _open(location) if "://" in location else Folder(location, foreign=True)
    if isinstance(place, ModelRegistry):
        raise ConfigError(f"{location} can only be an output")
    return place


def open_output(location: str) -> Store | ModelRegistry:
    """Open a normalized location to publish models in."""
    place = _open(location) if "://" in location else Folder(location)
    if not isinstance(place, Store | ModelRegistry):
        raise ConfigError(f"{location} can only be a source")
    return place


def open_store(location: str) -> Store:
    """Open a normalized location to write files in."""
    if not isinstance(place := open_output(location), Store):
        raise ConfigError(
            f"{location} is in a model registry, which can hold neither a job's state nor its "
            "report; give `state` and `report` a folder or a bucket"
        )
    return place


@lru_cache(maxsize=64)  # a remote store holds a pool of connections
def _open(location: str) -> Readable:
    if not isinstance(place := opener_of(location)(location), Readable):
        raise ConfigError(f"{location}: its plugin must return a Readable, Store or ModelRegistry")
    return place
