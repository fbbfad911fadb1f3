"""Registration. Graphmill imports this on every run, so import heavy libraries where used."""

from graphmill.engine import Registry, hookimpl

from .audit import DENIED_NODES, audit
from .rules import RULES

GRAPHMILL_API = 1


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.rules("example", RULES, "Fuse the logarithm of a softmax.")
    registry.analysis("example-audit", audit)
    registry.metric(DENIED_NODES, "Nodes whose operator is denied.")
