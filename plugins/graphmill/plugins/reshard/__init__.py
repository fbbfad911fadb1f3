"""The `reshard` pass: check a model's multi-device annotations and plan the transfers."""

from pydantic import Field, PositiveInt

from graphmill.engine import Context, Options, Registry, hookimpl


class ReshardOptions(Options):
    dims: dict[str, PositiveInt] = Field(default_factory=dict)
    """Sizes of named input dimensions to plan for. The model keeps them dynamic."""

    collectives_only: bool = False
    """Never plan a direct exchange where collectives can do the work, at whatever cost."""


def reshard(ctx: Context, options: ReshardOptions) -> None:
    """Check multi-device annotations, and plan a transfer wherever two nodes disagree."""
    from graphmill.plugins.reshard.report import plan_model

    plan_model(ctx, options.dims, options.collectives_only)


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.analysis("reshard", reshard)
    registry.metric(
        "reshard_received_bytes", "Bytes that all devices receive in one run of a sharded model."
    )
