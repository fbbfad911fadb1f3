"""The plan, as `NAME.memory.json` stores it."""

from typing import Literal

from pydantic import BaseModel

from graphmill.plugins.inplace.packing.problem import Buffer
from graphmill.plugins.inplace.state.record import Alias


class Sharing(BaseModel):
    """One node, and which of its outputs share an input's bytes."""

    graph: str
    """Empty for the main graph; `/7.0` for the first subgraph of its node 7."""
    node: int
    """The node's position in that graph."""
    op: str
    outputs: list[str]
    view_of: str | None
    in_place: dict[str, str]
    """The input that each output overwrites."""
    refused: dict[str, str]
    """The reason why each input is not overwritten."""


class PlacedTensor(BaseModel):
    graph: str
    name: str
    dtype: str
    shape: list[int] | None
    """None where only the bytes are known, as for a view whose shape depends on data."""
    bytes: int
    offset: int
    buffer: int


class Block(BaseModel):
    """A buffer that one tensor after another uses, from step `lower` until before `upper`."""

    lower: int
    upper: int
    size: int
    alignment: int
    offset: int = 0

    def as_buffer(self, index: int) -> Buffer:
        return Buffer(str(index), self.lower, self.upper, self.size, self.alignment)


class Unplanned(BaseModel):
    graph: str
    name: str
    reason: str


class MemoryPlan(BaseModel):
    version: Literal[1] = 1
    arena_bytes: int
    lower_bound_bytes: int
    """No arena is smaller for these buffers and lifetimes."""
    no_reuse_bytes: int
    alignment: int
    dims: dict[str, int]
    missing_dims: list[str]
    target: str
    policy: str
    overwrite_inputs: bool
    ran_bit_exact: bool = False
    peak_step: int
    peak_tensors: list[str]
    """What is live at the step with the most live bytes, largest first."""
    unplanned: list[Unplanned]
    steps: list[Sharing]
    """In the order of running. The steps of a node's subgraphs follow the node's own."""
    tensors: list[PlacedTensor]
    buffers: list[Block]
    analysis: list[Sharing] = []
    """The sharing that is valid in the file's order at every size, as in the node metadata."""
    aliases: list[Alias] = []
    """The outputs that are fed back, and whether each may take its input's buffer."""

    def tensors_by_buffer(self) -> list[list[PlacedTensor]]:
        held: list[list[PlacedTensor]] = [[] for _ in self.buffers]
        for tensor in self.tensors:
            held[tensor.buffer].append(tensor)
        return held
