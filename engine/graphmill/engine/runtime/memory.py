"""When memory is collected, and handed back to the system."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def release_memory() -> None:
    """Closed sessions leave a model's worth of pages in glibc's heap, where large weights never go.

    Without this, the peaks of a build's stages would add up.
    """
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such function
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Graphs are many small, long-lived objects, which the collector would scan again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
