"""Forms: rules that keep the answers, and that `lower` applies where they measure faster."""

from graphmill.plugins.patterns.forms import attention, kernels, masks, products, rotary

RULES = [rule for family in (kernels, products, masks, attention, rotary) for rule in family.RULES]
