"""Moving one finished model and its files to the place that the user named."""

import filecmp
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import and_
from pathlib import Path

from graphmill.engine.errors import ConfigError
from graphmill.engine.files import STAGING_PREFIX, atomic_write, is_special, temporary_folder
from graphmill.engine.model.external import content_name, data_files, load_time_s, relocate
from graphmill.engine.model.tensors import DataFile


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield an empty hidden folder, if possible on the file system of `path`."""
    parent = Path(tempfile.gettempdir()) if is_special(path) else path.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with temporary_folder(parent, STAGING_PREFIX) as folder:
        (folder / "files").mkdir()
        yield folder / "files"


def publish(
    files: Sequence[Path], folder: Path, path: Path, read: Sequence[DataFile]
) -> list[Path]:
    """Move `files` from `folder` to stand beside `path`, and return their new paths.

    The last file is the graph. An existing data file is overwritten only if the model being
    replaced uses it or it is named after that model, and only if no other model uses it and it is
    not among the source's files, `read`.
    """
    if is_special(path) and len(files) > 1:
        raise ConfigError(f"{path} is not a regular file, and this result has {len(files)} files")
    *others, graph = files
    names = [file.relative_to(folder).as_posix() for file in others]
    _set_modes(files, path, read)
    used = data_files(graph) if others else []
    differing = [name for name in used if _differs(folder / name, path.parent / name)]
    own = {*data_files(path)} if path.is_file() else set()
    own.update(name for name in differing if name.startswith(path.name))
    replaceable = _unshared(own, path, read)
    if taken := [name for name in differing if name not in replaceable]:
        renamed = {name: content_name(path.name, folder / name) for name in taken}
        relocate(graph, graph, renamed)
        for name, new in renamed.items():
            (folder / name).replace(folder / new)
        names = [renamed.get(name, name) for name in names]
    # A plan's folder is replaced whole, so that it keeps no file of an earlier plan.
    for top in {name.partition("/")[0] for name in names if "/" in name and name not in used}:
        if (path.parent / top).is_dir():
            shutil.rmtree(path.parent / top)
    interim = _publish_interim(graph, [name for name in differing if name in replaceable], path)
    for name in names:
        _move(folder / name, path.parent / name)
    _move(graph, path)
    old = [path.parent / name for name in {*replaceable, *interim} - {*names}]
    if old := [data for data in old if data.name.startswith(path.name) and data.exists()]:
        _wait_for_readers(old)
        for data in old:
            data.unlink(missing_ok=True)
    return [*(path.parent / name for name in names), path]


def _publish_interim(graph: Path, changed: Sequence[str], path: Path) -> list[str]:
    """Publish a graph that uses copies of the new data, so that the old data can be replaced.

    Returns the names of the copies.
    """
    if not changed or not path.exists():
        return []
    interim = {name: content_name(path.name, graph.parent / name) for name in changed}
    for name, new in interim.items():
        with atomic_write(path.parent / new) as draft:
            shutil.copy(graph.parent / name, draft)
    for name in data_files(graph):
        if not (target := path.parent / name).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as draft:
                shutil.copy(graph.parent / name, draft)
    with atomic_write(path) as draft:
        relocate(graph, draft, interim)
    _wait_for_readers([path.parent / name for name in changed])
    return list(interim.values())


def _unshared(data: set[str], path: Path, read: Sequence[DataFile]) -> set[str]:
    """Those of the data files that neither our source nor a neighbour of `path` uses."""
    if not (names := set(data)):
        return names
    for neighbour in path.parent.iterdir():
        if neighbour.name not in (path.name, *names) and neighbour.is_file():
            names -= set(data_files(neighbour))
    sources = {file.path.resolve() for file in read}
    return {name for name in names if (path.parent / name).resolve() not in sources}


def _differs(file: Path, target: Path) -> bool:
    return target.exists() and not filecmp.cmp(file, target, shallow=False)


def _set_modes(files: Sequence[Path], path: Path, read: Sequence[DataFile]) -> None:
    """Give the files the mode of the model they replace, or else the source's strictest mode."""
    patterns = [path] if path.is_file() else [file.path for file in read]
    if modes := [stat.S_IMODE(file.stat().st_mode) for file in patterns if file.exists()]:
        for file in files:
            file.chmod(reduce(and_, modes, 0o777) | stat.S_IRUSR)


def _move(file: Path, target: Path) -> None:
    if target.exists() or target.is_symlink():
        with atomic_write(target) as draft:
            shutil.move(file, draft)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)


def _wait_for_readers(data: Sequence[Path]) -> None:
    time.sleep(load_time_s(sum(file.stat().st_size for file in data)))
