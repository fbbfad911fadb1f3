"""Nodes and operands that exporters write although they have no effect."""

from graphmill.engine import (
    Builder,
    Replacement,
    Unknown,
    Value,
    made_by,
    op,
    operand,
    require,
    rule,
    variables,
)

(x,) = variables("x")
_STATE_INPUTS = slice(5, 7)  # initial_h, and an LSTM's initial_c
_KEEP_POSITIONS = {
    None,
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
}
"""Resize's coordinate transformations that map each pixel to itself at a scale of 1."""


def _is_zeros(b: Builder, value: Value) -> bool:
    """Also sees through the pieces that a stack of layers cuts from one tensor of zeros."""
    while node := made_by(value, "Gather", "Slice", "Squeeze", "Unsqueeze"):
        value = operand(node)
    try:
        return bool(b.fill(value) == 0)
    except Unknown:
        return False


@rule("zero-state", op("GRU", "LSTM", "RNN")(...))
def zero_state(b: Builder) -> Replacement:
    """Drop an LSTM's, GRU's or RNN's initial state of zeros, which is the default."""
    node, inputs = b.node, list(b.node.inputs)
    states = [value for value in inputs[_STATE_INPUTS] if value is not None]
    # Both states go or neither, since some importers take one only together with the other.
    require(states and all(_is_zeros(b, state) for state in states))
    inputs[_STATE_INPUTS] = [None] * len(inputs[_STATE_INPUTS])
    return b.make(node.op_type, *inputs, outputs=len(node.outputs), **node.attributes)


@rule("same-size-resize", op("Resize", "Upsample")(x, ...))
def same_size_resize(b: Builder, x: Value) -> Value | None:
    """Remove a Resize or Upsample by a factor of 1, or to the input's own size."""
    site = b.site()
    require(site.attr("coordinate_transformation_mode") in _KEEP_POSITIONS)
    if (index := site.position("sizes")) is not None and site.shape(index) != (0,):
        require(site.attr("keep_aspect_ratio_policy") in (None, "stretch"))
        return x if b.shape(b.result) == b.shape(x) else None
    # Equal shapes would not do here: a factor of 1.1 keeps a size of 3, but moves the samples.
    index = site.position("scales")
    scales = site.attr("scales") if index is None else site.array(index).tolist()
    return x if scales and set(scales) == {1} else None


@rule("einsum-to-transpose", op.Einsum(x, ...))
def einsum_to_transpose(b: Builder, x: Value) -> Value | None:
    """An Einsum that only reorders the axes of one input is a Transpose, or nothing."""
    require(len(b.node.inputs) == 1)
    before, arrow, after = b.site().attr("equation").replace(" ", "").partition("->")
    before, after = before.replace("...", "."), after.replace("...", ".")
    if not arrow:  # the implicit output: the ellipsis, then the letters in order
        # Runtimes disagree on how capitals sort among small letters.
        require(before.lower() == before or before.upper() == before)
        after = "".join(sorted(before))
    require(len(set(before)) == len(before) and sorted(before) == sorted(after))
    if before == after:
        return x
    hidden = len(b.shape(x)) - len(before.replace(".", ""))
    labels = [
        [(label, at) for label in side for at in range(hidden if label == "." else 1)]
        for side in (before, after)
    ]
    require(len(labels[0]) == len(b.shape(x)))
    return b.Transpose(x, perm=[labels[0].index(label) for label in labels[1]])


RULES = [zero_state, same_size_resize, einsum_to_transpose]
