"""Finding plugins: those installed, and those in wheels and single files that a user names."""

import hashlib
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from graphmill.engine.errors import ConfigError

GROUP = "graphmill"
COMMANDS_GROUP = "graphmill.commands"
"""Plugins that import quickly name themselves here too, and `--help` then lists their commands."""
BUILT_IN = "built in"
MAX_WHEEL_BYTES = 256 << 20
"""The limit on a wheel's unpacked size. Ray's store takes packages of up to 512 MiB."""

hookimpl = pluggy.HookimplMarker("graphmill")
"""The decorator that marks a plugin's hook."""

_wheel_folders: set[str] = set()
"""Unpacked wheels on `sys.path`, which must not be mistaken for installed plugins."""


@dataclass(frozen=True)
class FoundPlugin:
    """A plugin that is not imported yet."""

    name: str
    version: str
    """For a named file, this ends in a digest of its content."""
    origin: str
    load: Callable[[], object]


def find_plugins(files: Iterable[str | Path]) -> list[FoundPlugin]:
    """List the built-in plugins, then the installed ones, then those in `files`.

    The built-in ones come first so that they keep their names in a clash. A named file takes the
    place of an installed plugin of the same name.
    """
    paths = list(dict.fromkeys(Path(file).expanduser().absolute() for file in files))
    named = [plugin for path in paths for plugin in _in_file(path)]
    if paths and not named:
        raise ConfigError(f"{paths[0]}: no entry point in the group `{GROUP}`")
    replaced = {plugin.name for plugin in named}
    installed = [c for c in _installed() if c.origin == BUILT_IN or c.name not in replaced]
    return sorted(installed, key=lambda c: (c.origin != BUILT_IN, c.name)) + named


def listed_commands() -> dict[str, Any]:
    """The commands that can be had without loading all plugins, and so without importing ONNX."""
    commands: dict[str, Any] = {}
    for found in sorted(_installed(COMMANDS_GROUP), key=lambda c: (c.origin != BUILT_IN, c.name)):
        with suppress(Exception, SystemExit):  # `graphmill plugins` reports a faulty plugin
            plugin: Any = found.load()
            for name, command in plugin.register_commands().items():
                commands.setdefault(name, command)
    return commands


def _installed(group: str = GROUP) -> Iterator[FoundPlugin]:
    seen = set()
    search_path = [folder for folder in sys.path if folder not in _wheel_folders]
    for package in metadata.distributions(path=search_path):
        if GROUP not in (package.read_text("entry_points.txt") or ""):
            continue  # parsing every package's metadata would slow each start
        about = package.metadata
        name, version = about["Name"], about["Version"]
        if name not in seen:  # as for an import, the first on the path hides the rest
            seen.add(name)
            origin = BUILT_IN if name == "graphmill" else f"package {name}"
            for entry in package.entry_points.select(group=group):
                yield FoundPlugin(entry.name, version, origin, entry.load)


def _in_file(path: Path) -> list[FoundPlugin]:
    if path.suffix not in (".py", ".whl"):
        raise ConfigError(f"{path}: a plugin file is a wheel (.whl) or one module (.py)")
    files = plugin_contents(path)
    digest = contents_digest(files)
    if path.suffix == ".py":
        load = partial(_run_module, path, files[""], f"graphmill_plugin_{digest}")
        return [FoundPlugin(path.stem, f"0+{digest}", str(path), load)]
    folder = path if path.is_dir() else _unpacked(path, files, digest)
    package = next(iter(metadata.distributions(path=[str(folder)])), None)
    if package is None or package.name == "graphmill":
        raise ConfigError(f"{path}: not the wheel of a plugin")
    _put_on_path(folder)
    return [
        FoundPlugin(entry.name, f"{package.version}+{digest}", str(path), entry.load)
        for entry in package.entry_points.select(group=GROUP)
    ]


def plugin_contents(path: Path) -> dict[str, bytes]:
    """Read a wheel's files by name, packed or unpacked. A single module gets the empty name."""
    try:
        if path.suffix == ".py":
            return {"": path.read_bytes()}
        if path.is_dir():
            paths = {file.relative_to(path).as_posix(): file for file in path.rglob("*")}
            return {n: file.read_bytes() for n, file in paths.items() if file.is_file() and _own(n)}
        with zipfile.ZipFile(path) as wheel:
            members = [m for m in wheel.infolist() if not m.is_dir() and _own(m.filename)]
            if sum(member.file_size for member in members) > MAX_WHEEL_BYTES:
                raise ConfigError(f"{path}: over {MAX_WHEEL_BYTES >> 20} MiB; install it instead")
            if any(m.filename.startswith("/") or ".." in m.filename.split("/") for m in members):
                raise ConfigError(f"{path}: not a wheel: it has files outside its own folder")
            return {member.filename: wheel.read(member) for member in members}
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"{path}: not a wheel: {error}") from None


def contents_digest(files: dict[str, bytes]) -> str:
    """Hash a plugin's files, regardless of where they lie and when they were packed."""
    sums = [(name, hashlib.sha256(files[name]).hexdigest()) for name in sorted(files)]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:12]


def _own(name: str) -> bool:
    return "__pycache__" not in name.split("/")


@cache
def _run_module(path: Path, source: bytes, name: str) -> ModuleType:
    """Run exactly the bytes that were hashed, under a name that hides no other module."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


@cache
def _unpacking_place() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="graphmill-wheels-")


def _unpacked(path: Path, files: dict[str, bytes], digest: str) -> Path:
    folder = Path(_unpacking_place().name, digest, path.name)
    if not folder.exists():
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder


def _put_on_path(folder: Path) -> None:
    """Make imports find this wheel's packages, even if another version was imported before."""
    _wheel_folders.add(str(folder))
    sys.path[:] = [str(folder), *(other for other in sys.path if other != str(folder))]
    tops = [file.parent for file in folder.glob("*/__init__.py")] + list(folder.glob("*.py"))
    for top in (file.stem for file in tops):
        where = getattr(sys.modules.get(top), "__file__", None)
        if where and not Path(where).is_relative_to(folder):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
