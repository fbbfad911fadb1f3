"""What a user wants made least, as a chain of passes, the gates that judge it, and prices."""

from dataclasses import dataclass
from typing import Literal

GoalName = Literal["exact", "latency", "size"]

_EXACT = ("fold", "patterns")


@dataclass(frozen=True)
class Goal:
    """One of `exact`, `latency` and `size`."""

    name: GoalName
    """As `--goal` takes it."""
    chain: tuple[str, ...]
    """The passes that run, unless the user names others."""
    gates: tuple[str, ...] = ()
    """The built-in gates that decide whether a candidate is worth having."""
    time_price: float = 1.0
    """What the source's whole time counts for, where a pass must trade time against bytes."""
    size_price: float = 0.05
    """What all the source's bytes count for in that trade."""
    target: str = "standard"
    """The target, unless the user names another."""


_LOSSY = (*_EXACT, "quantize", "lower")
GOALS: dict[GoalName, Goal] = {
    "exact": Goal("exact", _EXACT),
    "latency": Goal("latency", _LOSSY, ("latency",), target="onnxruntime"),
    "size": Goal("size", _LOSSY, ("size", "latency"), 0.05, 1.0, "onnxruntime"),
}
