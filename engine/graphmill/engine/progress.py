"""Tell whoever is waiting what a long build is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], object] | None] = ContextVar("progress", default=None)


def report_progress(text: str) -> None:
    """Say what is being done now, such as `trying form 12 of 80`. Nothing keeps the text."""
    if listener := _listener.get():
        listener(text)


@contextmanager
def on_progress(listener: Callable[[str], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress_of(subject: str) -> Iterator[None]:
    """Report `subject`, and put it before whatever is reported within the block."""
    report_progress(subject)
    outer = _listener.get()
    with on_progress(lambda text: outer and outer(f"{subject}: {text}")):
        yield
