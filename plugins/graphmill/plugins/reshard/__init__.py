"""The `reshard` pass and command, which plan how sharded tensors move between layouts."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from graphmill.engine import hookimpl

if TYPE_CHECKING:
    from click import Command

    from graphmill.engine import Context, Registry


class Sharded(NamedTuple):
    """What a pass that annotates a model can return, for `reshard` to find."""

    dims: Mapping[str, int]
    """The sizes of the input dimensions that it planned for."""
    when_checked: Callable[["Context"], None] | None = None
    """Called once the annotations have been checked, to emit files that depend on them."""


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
