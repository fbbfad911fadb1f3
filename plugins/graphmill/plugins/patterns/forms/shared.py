"""What several forms need."""

from collections.abc import Callable, Hashable

from graphmill.engine import Builder, Value, at_least, require


def may_fuse(b: Builder) -> bool:
    """Whether the target has onnxruntime's own operators."""
    return b.target.allows("com.microsoft")


def shared_values(b: Builder) -> dict[Hashable, Value]:
    """What `shared` has made so far, by key."""
    made: dict[Hashable, Value] = b.memo.setdefault("lower", {})
    return made


def shared(b: Builder, key: Hashable, make: Callable[[], Value]) -> Value:
    """A value that every layer needs, made only for the first."""
    made = shared_values(b)
    if key not in made or not b.is_available(made[key]):
        made[key] = make()
    return made[key]


def rows_restored(b: Builder, flat: Value, x: Value) -> Value:
    """`flat`, which has a row for each of `x`, in the shape of the root's result."""
    shape, has_allowzero = b.shape(b.result), b.has("Reshape", "allowzero")
    require(has_allowzero or all(at_least(dim, 1) for dim in shape[1:]))
    sizes = shared(b, shape, lambda: b.sizes(shape, x))
    return b.Reshape(flat, sizes, allowzero=1 if has_allowzero else None)
