"""The `patterns` pass: chains merged, constants folded into weights, and fusions."""

from graphmill.engine import Registry, hookimpl, lower
from graphmill.plugins.patterns import (
    elementwise,
    forms,
    neutral,
    pieces,
    products,
    rows,
    sequences,
    sizes,
    transposes,
    views,
    weights,
)
from graphmill.plugins.patterns.fusions import activations, attention, heads, norms, rotary

_FUSIONS = (norms, activations, rotary, attention, heads)
_FAMILIES = (
    *_FUSIONS,
    neutral,
    views,
    products,
    transposes,
    pieces,
    sequences,
    elementwise,
    weights,
    sizes,
    rows,
)


@hookimpl
def register_passes(registry: Registry) -> None:
    rules = [rule for family in _FAMILIES for rule in family.RULES]
    registry.rules("patterns", rules, "Rewrite patterns of nodes into fewer nodes.")
    registry.transform("lower", lower, once=True, phase="lower")
    registry.forms(forms.RULES)
