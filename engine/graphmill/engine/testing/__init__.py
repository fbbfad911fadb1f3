"""The testing kit: before-and-after assertions, and the trap models that any pass must survive."""

from graphmill.engine.testing.assertions import (
    assert_conforms,
    assert_rewrites,
    assert_same_outputs,
    assert_unchanged,
    explain,
    parse_model,
    run_passes,
    trap_names,
)
from graphmill.engine.testing.scripted import scripted_target

__all__ = [
    "assert_conforms",
    "assert_rewrites",
    "assert_same_outputs",
    "assert_unchanged",
    "explain",
    "parse_model",
    "run_passes",
    "scripted_target",
    "trap_names",
]
