"""Which operating systems can run which commands."""

import sys
from importlib import import_module

from graphmill.engine.errors import ConfigError


def require_linux(what: str) -> None:
    """Raise ConfigError elsewhere. Runs of many models rely on Linux's processes and file locks."""
    try:
        import_module("fcntl")
        is_linux = sys.platform == "linux"
    except ImportError:
        is_linux = False
    if not is_linux:
        raise ConfigError(f"{what} needs Linux; on this system, optimize one file at a time")
