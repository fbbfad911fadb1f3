"""One model in one process. The public names are those of `api`, and `graphmill.engine.testing`.

They are imported on first use, so that settings and results can be had without ONNX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphmill.engine.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        # `--help` imports the plugins that have commands, and they need only the decorator.
        module = "passes.discovery" if name == "hookimpl" else "api"
        return getattr(import_module(f"{__name__}.{module}"), name)
