"""A model's inputs and outputs as a server sees them, to compare with its configuration."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

DYNAMIC = -1


class Tensor(NamedTuple):
    dtype: str
    """NumPy's name for it."""
    shape: Sequence[int]
    """Empty for a scalar, and where the rank is unknown."""


class Interface(NamedTuple):
    inputs: Mapping[str, Tensor]
    optional_inputs: Mapping[str, Tensor]
    """The weights that a caller may override."""
    outputs: Mapping[str, Tensor]
