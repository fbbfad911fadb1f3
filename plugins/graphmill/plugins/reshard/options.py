"""The pass's options."""

from pydantic import Field, NonNegativeInt

from graphmill.engine import Options


class ReshardOptions(Options):
    dims: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Sizes of named input dimensions to plan for; by default those that `layout` planned for, or
    else the number of devices."""

    collectives_only: bool = False
    """Never plan a direct exchange where collectives can do the work, at whatever cost."""
