"""The `layout` pass, which splits a model over a device mesh, and the commands that run it."""

from importlib import import_module
from typing import TYPE_CHECKING

from graphmill.engine import hookimpl

__all__ = ["ShardedModel", "factors", "serve_sharded"]

if TYPE_CHECKING:
    from click import Command

    from graphmill.engine import Context, Registry
    from graphmill.plugins.layout.equations import factors
    from graphmill.plugins.layout.serving.model import ShardedModel, serve_sharded
else:

    def __getattr__(name: str) -> object:
        """Import the public names on first use, so that loading the plugin stays quick."""
        if name not in __all__:
            raise AttributeError(name)
        module = "equations" if name == "factors" else "serving.model"
        return getattr(import_module(f"{__name__}.{module}"), name)


@hookimpl
def register_passes(registry: "Registry") -> None:
    from graphmill.plugins.layout.options import LayoutOptions

    def layout(ctx: "Context", options: LayoutOptions) -> object:
        """Find how to split the model over a device mesh, and annotate it so."""
        from graphmill.plugins.layout.layout_pass import lay_out

        return lay_out(ctx, options)

    registry.transform("layout", layout, once=True, phase="plan")
    registry.metric("layout_gap_ratio", "How far the layout may be from the best: 0 is optimal.")
    registry.metric("layout_peak_bytes", "Planned weights and live tensors of the fullest device.")
    registry.metric("layout_traffic_bytes", "Planned bytes that the devices exchange in one run.")


@hookimpl
def register_commands() -> dict[str, "Command"]:
    from graphmill.plugins.layout.commands import measure_ranks, run_sharded

    return {"measure-ranks": measure_ranks, "run-sharded": run_sharded}
