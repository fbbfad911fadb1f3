"""Refusing, in one line, what cannot work on this operating system or under `ray job submit`."""

from importlib import import_module

from graphmill.engine.errors import ConfigError


def require_linux(what: str) -> None:
    """Raise ConfigError on a system without POSIX processes and file locks, such as Windows.

    macOS has them, so jobs are not refused there, though they are tested only on Linux.
    """
    try:
        import_module("fcntl")
    except ImportError:
        message = f"{what} needs Linux; on this system, optimize one file at a time"
        raise ConfigError(message) from None


def refuse_package_cache(location: str) -> None:
    """Refuse an output in Ray's copy of the working directory, which Ray later removes."""
    if "/runtime_resources/working_dir_files/" in location:
        raise ConfigError(
            f"{location} is in Ray's copy of the working directory, where it would be lost; "
            "give an absolute path or a bucket"
        )
