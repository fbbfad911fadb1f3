"""Saying in one line that a command cannot run on this operating system."""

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
