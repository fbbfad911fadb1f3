"""The ways in which a comparison can end other than in agreement."""

from dataclasses import dataclass


class RunError(Exception):
    """onnxruntime refused a graph, or failed while running it."""


class TimedOut(RunError):
    """A graph with a loop did not end."""


class Unverifiable(Exception):
    """The models cannot be compared, for the reason given."""


@dataclass
class Mismatch(Exception):
    """The result is not the source's equal."""

    value: str
    """The first value that differs."""
    reason: str

    def __str__(self) -> str:
        return self.reason
