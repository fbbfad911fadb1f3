"""The `inplace` pass, which plans a model's memory, and the `pack` command."""

from importlib import import_module
from typing import TYPE_CHECKING

from graphmill.engine import hookimpl

if TYPE_CHECKING:
    from click import Command

    from graphmill.engine import Context, Registry
    from graphmill.plugins.inplace.state.stepper import CacheFull, Stepper

__all__ = ["CacheFull", "Stepper"]


def __getattr__(name: str) -> object:
    """The public classes are imported on first use, so that `graphmill --help` stays quick."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.state.stepper"), name)


@hookimpl
def register_passes(registry: "Registry") -> None:
    from graphmill.plugins.inplace.options import Inplace

    def inplace(ctx: "Context", options: Inplace) -> object:
        """Find what can run in place, and place every activation in one arena."""
        from graphmill.plugins.inplace.memory_pass import plan_memory

        return plan_memory(ctx, options)

    registry.transform("inplace", inplace, once=True, phase="plan")
    registry.metric("arena_bytes", "Size of the planned arena of activations.")
    registry.metric("arena_lower_bound_bytes", "The least that the plan's buffers could take.")
    registry.metric("arena_unplanned_tensors", "Tensors of unknown size, which the arena omits.")


@hookimpl
def register_commands() -> dict[str, "Command"]:
    from graphmill.plugins.inplace.command import command

    return {"pack": command}
