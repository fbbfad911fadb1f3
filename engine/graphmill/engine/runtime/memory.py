"""Hand freed memory back to the system between the stages of a build."""

import ctypes
import gc
from contextlib import suppress


def release_memory() -> None:
    """Closed sessions leave a model's worth of pages in glibc's heap, where large weights never go.

    Without this, each stage's peak would stand on top of the one before.
    """
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such function
        ctypes.CDLL(None).malloc_trim(0)
