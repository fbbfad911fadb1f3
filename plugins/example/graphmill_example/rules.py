"""Rules: a pattern, and a function that returns its replacement or declines with None."""

from graphmill.engine import Builder, Value, op, rule, variables

x, axis, chances = variables("x axis chances")


@rule("example-log-softmax", op.Log(chances @ op.Softmax(x, axis=axis)))
def log_softmax(b: Builder, x: Value, axis: int, chances: Value) -> Value | None:
    """The logarithm of a softmax is one operator, and one that does not underflow."""
    if not b.is_private(chances):  # the Softmax would stay, and its work be done twice
        return None
    return b.LogSoftmax(x, axis=axis)


RULES = [log_softmax]
