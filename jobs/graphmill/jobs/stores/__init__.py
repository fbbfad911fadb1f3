"""Where models and records are kept: folders, buckets and the Hugging Face hub."""

import os
import re
from functools import lru_cache
from pathlib import Path

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.jobs.stores.base import Entry, Readable, Store
from graphmill.jobs.stores.folder import Folder

__all__ = ["Entry", "Folder", "Readable", "Store", "normalize", "open_source", "open_store"]

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "hf")


def normalize(location: str, base: Path | None = None) -> str:
    """One spelling for each place. A relative path starts at `base`, or else where we are."""
    location = location.removeprefix("file://")
    if not location:
        raise ConfigError("a path is empty")
    if not (url := re.fullmatch(r"(\w+)://([^/]*)(.*)", location)):
        return os.path.normpath(
            (Path.cwd() if base is None else base) / Path(location).expanduser()
        )
    scheme, host, path = url[1].lower(), url[2], url[3]
    if scheme not in _SCHEMES:
        raise unknown_name("kind of address", f"{scheme}://", (f"{s}://" for s in _SCHEMES))
    if re.search(r":.*@", host if scheme == "hf" else host + path) or re.search(
        r"\?[\w-]+=", host + path
    ):
        raise ConfigError(f"give {scheme}:// credentials in the environment, not in the address")
    return f"{scheme}://{host}{path.rstrip('/')}"


@lru_cache(maxsize=64)
def open_source(location: str) -> Readable:
    """The place at a normalized location, to read."""
    if location.startswith("hf://"):
        from graphmill.jobs.stores.hub import Hub

        return Hub(location)
    return open_store(location) if "://" in location else Folder(location, foreign=True)


@lru_cache(maxsize=64)  # a bucket holds a pool of connections
def open_store(location: str) -> Store:
    """The place at a normalized location, to write."""
    if location.startswith("hf://"):
        raise ConfigError(f"{location} can only be a source")
    if "://" in location:
        from graphmill.jobs.stores.bucket import Bucket

        return Bucket(location)
    return Folder(location)
