"""What several forms need."""

from collections.abc import Callable, Hashable

from graphmill.engine import Builder, Value


def may_fuse(b: Builder) -> bool:
    """Whether the target has onnxruntime's own operators."""
    return b.target.allows("com.microsoft")


def shared(b: Builder, key: Hashable, make: Callable[[], Value]) -> Value:
    """A value that every layer needs, made only for the first."""
    made: dict[Hashable, Value] = b.memo.setdefault("lower", {})
    if key not in made or not b.is_available(made[key]):
        made[key] = make()
    return made[key]
