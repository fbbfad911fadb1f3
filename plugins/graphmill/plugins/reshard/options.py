"""The pass's options and its entry point."""

from pydantic import Field, NonNegativeInt

from graphmill.engine import Context, Options


class ReshardOptions(Options):
    dims: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Sizes of named input dimensions to plan for. The model keeps them dynamic."""

    collectives_only: bool = False
    """Never plan a direct exchange where collectives can do the work, at whatever cost."""


def reshard(ctx: Context, options: ReshardOptions) -> None:
    """Check multi-device annotations, and plan a transfer wherever two nodes disagree."""
    from graphmill.plugins.reshard.report import plan_model

    plan_model(ctx, options.dims, options.collectives_only)
