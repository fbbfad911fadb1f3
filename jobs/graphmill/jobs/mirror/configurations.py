"""Checking a result against the server's configuration files that go out with it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from graphmill.jobs.mirror import mlmodel, triton
from graphmill.jobs.mirror.interface import Interface


def configurations_of(model: str, companions: Iterable[str]) -> list[str]:
    """Those of a model's companions that describe its inputs and outputs."""
    return [n for n in companions if triton.configures(n, model) or mlmodel.describes(n, model)]


def check_configurations(
    model: str, files: Mapping[str, Path], before: Interface, after: Interface, may_rewrite: bool
) -> list[str]:
    """Raise ConfigError if a server would refuse the result and not its source. Return warnings.

    `model` is the result's name in the output, and `files` are private copies, by their names
    there. With `may_rewrite`, a signature in them is brought up to date.
    """
    warnings = (
        mlmodel.check(name, path, model, before, after, may_rewrite)
        if mlmodel.describes(name, model)
        else triton.check(name, path.read_bytes(), model, before, after)
        for name, path in files.items()
    )
    return [*filter(None, warnings)]
