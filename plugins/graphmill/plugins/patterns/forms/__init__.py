"""Forms: rules that keep the answers, and that `lower` applies where they measure faster."""

from graphmill.plugins.patterns.forms import (
    attention,
    heads,
    int8_edges,
    kernels,
    masks,
    pointwise,
    products,
    rotary,
    winograd,
)

_FAMILIES = kernels, products, pointwise, masks, heads, attention, rotary, int8_edges, winograd
RULES = [rule for family in _FAMILIES for rule in family.RULES]
