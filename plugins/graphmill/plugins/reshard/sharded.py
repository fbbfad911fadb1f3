"""How a pass that annotates a model tells `reshard` about it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from graphmill.engine import Context


class Sharded(NamedTuple):
    """What a pass that annotates a model can return, for `reshard` to find."""

    dims: Mapping[str, int]
    """The sizes of the input dimensions that it planned for."""
    when_checked: Callable[["Context"], None] | None = None
    """Called once the annotations have been checked, to emit files that depend on them."""
