"""Many models: the command line, job files, stores, the queue, Ray, metrics and reports.

The public names are those of `api`. They are imported on first use, which keeps `--help` quick.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphmill.jobs.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name != "__all__" and (name.startswith("_") or find_spec(f"{__name__}.{name}")):
            raise AttributeError(name)  # so that `from graphmill.jobs import driver` imports it
        return getattr(import_module(f"{__name__}.api"), name)
