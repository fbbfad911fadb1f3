"""Keeping sources and outputs apart. Folders are compared by inode, so links cannot hide one."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from posixpath import basename, dirname

from graphmill.engine.errors import ConfigError
from graphmill.jobs.platforms import refuse_package_cache
from graphmill.jobs.state.history import Origin
from graphmill.jobs.stores.base import folders_above

Identity = tuple[int, int]


def identity(path: str | Path) -> Identity | None:
    """The device and inode of a folder, which are the same through any link or bind mount."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def name_within(outer: str, inner: str) -> str | None:
    """The name of one location in another: "" if they are the same, None if it is not inside."""
    if "://" not in outer + inner:
        path, wanted = Path(inner).resolve(), identity(outer)
        for folder in (path, *path.parents):
            if wanted and identity(folder) == wanted:
                return "" if folder == path else path.relative_to(folder).as_posix()
        outer, inner = str(Path(outer).resolve()), str(path)
    outer, inner = (location.replace("s3a://", "s3://", 1) for location in (outer, inner))
    prefix = f"{outer.rstrip('/')}/"
    return inner[len(prefix) :] if f"{inner}/".startswith(prefix) else None


def version_of(model: str) -> tuple[str, int] | None:
    """The served folder and the version's number, for a model such as `ranker/3/model.onnx`.

    Model servers also take `ranker/3/model.onnx/model.onnx`, which has its data beside it.
    """
    folder = dirname(model).removesuffix("/model.onnx")
    return (dirname(folder), int(basename(folder))) if basename(folder).isdecimal() else None


def check_places(outputs: Sequence[str], state: str, roots: Iterable[str]) -> None:
    """Raise ConfigError if writing to these outputs and this state would do harm."""
    for location in (*outputs, state):
        refuse_package_cache(location)
        if "://" not in location and Path(location).exists() and not Path(location).is_dir():
            raise ConfigError(f"{location} is a file, and a folder is needed")
    if any(name_within(state, output) is not None for output in outputs):
        raise ConfigError(f"the output cannot be kept in the state, {state}")
    for root in roots:
        if same := [output for output in outputs if name_within(output, root) == ""]:
            raise ConfigError(f"{same[0]} is the source itself; choose another output")


def check_targets(
    output: str, names: Iterable[str], roots: Iterable[str], source_folders: set[Identity]
) -> None:
    """Raise ConfigError if one of these files of the output would land in a source's folder."""
    inside = {name for root in roots if (name := name_within(output, root))}
    checked: set[str] = set()
    for name in names:
        for folder in (folder for folder in folders_above(name) if folder not in checked):
            checked.add(folder)
            linked = "://" not in output and identity(Path(output, folder)) in source_folders
            if linked or folder in inside:
                raise ConfigError(f"{output}/{name} would be written into a source")


def whereabouts(root: str, path: str) -> tuple[tuple[int, ...], str]:
    """Return a local file's `Origin.folders` and `Origin.mount`."""
    if "://" in root:
        return (), ""
    names = [*folders_above(path)]
    devices, inodes = zip(*(identity(f"{root}/{name}") or (0, 0) for name in names), strict=True)
    mounts = (name for at, name in enumerate(names[:-1]) if devices[at] != devices[at + 1])
    return inodes[:-1], next(mounts, "")


def looks_unreachable(origin: Origin) -> bool:
    """Whether a missing local file may be behind a broken link or on a disk that is not mounted.

    A mount point without its disk is not the folder that held the file. It holds no models, though
    it may hold other files, such as a marker.
    """
    root, path, inodes = origin.root, origin.path, origin.folders
    if "://" in root:
        return False
    if origin.mount:
        own, outer = identity(Path(root, origin.mount)), identity(Path(root, origin.mount).parent)
        if not own or not outer or own[0] == outer[0]:
            return True
    for at, name in enumerate((path, *folders_above(path))):
        if os.path.lexists(place := Path(root, name)):
            if not (found := identity(place)):
                return True
            is_other = not 0 < at <= len(inodes) or found[1] != inodes[at - 1]
            return (
                at > 0
                and is_other
                and place.is_dir()
                and not any(place.rglob("*.[oO][nN][nN][xX]"))
            )
    return True
