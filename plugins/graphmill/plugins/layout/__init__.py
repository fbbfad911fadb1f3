"""Split a model over a device mesh. Plugins add operators with `factors`."""

from typing import TYPE_CHECKING

from graphmill.engine import Context, Registry, hookimpl
from graphmill.plugins.layout.options import LayoutOptions

__all__ = ["factors"]

if TYPE_CHECKING:
    from graphmill.plugins.layout.equations import factors
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        from graphmill.plugins.layout.equations import factors

        return factors


def layout(ctx: Context, options: LayoutOptions) -> object:
    """Find how to split the model over a device mesh, and annotate it so."""
    from graphmill.plugins.layout.layout_pass import lay_out

    return lay_out(ctx, options)


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.transform("layout", layout, once=True, phase="plan")
    registry.metric("layout_gap_ratio", "How far the layout may be from the best: 0 is optimal.")
    registry.metric("layout_peak_bytes", "Planned weights and live tensors of the fullest device.")
    registry.metric("layout_traffic_bytes", "Planned bytes that the devices exchange in one run.")
