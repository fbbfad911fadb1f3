"""What the plan and the model's metadata say of the model's state."""

from typing import Literal

from pydantic import BaseModel

METADATA_KEY = "graphmill.state.v1"


class Alias(BaseModel):
    """An output that is fed back into an input, and whether one buffer can hold both."""

    input: str
    output: str
    kind: Literal["fixed", "growing"]
    """State of one size, or a cache `[batch, heads, tokens, size]` that grows by tokens."""
    refused: str | None = None
    """Why the two need a buffer each."""


class StateRecord(BaseModel):
    """The value of the metadata entry."""

    aliases: list[Alias]
    max_tokens: int | None = None
    """The length of the buffer that holds a growing cache."""
    tokens: str | None = None
    mask: str | None = None
    """A decoder's inputs. The mask's length tells the model how much of a buffer is filled."""

    def unshared(self, kind: str | None = None, why: str = "for comparison") -> "StateRecord":
        """A copy in which the state of one kind, or all state, has two buffers."""
        aliases = [
            alias.model_copy(update={"refused": alias.refused or why})
            if kind in (None, alias.kind)
            else alias
            for alias in self.aliases
        ]
        return self.model_copy(update={"aliases": aliases})
