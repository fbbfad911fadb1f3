"""The `reshard` pass and command, which plan how sharded tensors move between layouts."""

from typing import TYPE_CHECKING

from graphmill.engine import hookimpl
from graphmill.plugins.reshard.sharded import Sharded

__all__ = ["Sharded"]

if TYPE_CHECKING:
    from click import Command

    from graphmill.engine import Context, Registry


@hookimpl
def register_passes(registry: "Registry") -> None:
    from graphmill.plugins.reshard.options import ReshardOptions

    def reshard(ctx: "Context", options: ReshardOptions) -> None:
        """Check multi-device annotations, and plan a transfer wherever two nodes disagree."""
        from graphmill.plugins.reshard.reshard_pass import plan_model

        plan_model(ctx, options.dims, options.collectives_only)

    registry.analysis("reshard", reshard)
    registry.metric(
        "reshard_received_bytes", "Bytes that all devices receive in one run of a sharded model."
    )


@hookimpl
def register_commands() -> dict[str, "Command"]:
    from graphmill.plugins.reshard.command import command

    return {"reshard": command}
