"""How a pass that annotates a model has its files written once the annotations are checked."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from graphmill.engine import Context


@runtime_checkable
class Handover(Protocol):
    """What such a pass returns. `reshard` looks for it among the earlier passes' results."""

    @property
    def dims(self) -> Mapping[str, int]:
        """The sizes of the input dimensions that were planned for."""

    def after_reshard(self, ctx: Context) -> None:
        """Emit the files."""
