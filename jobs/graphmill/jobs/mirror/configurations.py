"""Checking a result against the server's configuration files that go out with it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from posixpath import basename

from graphmill.engine.errors import ConfigError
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
    warnings = []
    for name, path in files.items():
        if basename(name) != mlmodel.FILE:
            if reason := triton.refusal(name, path.read_bytes(), model, before, after):
                raise ConfigError(f"Triton would refuse the result under {name}: {reason}")
            if reason := triton.mismatch(name, path.read_bytes(), model, after):
                warnings.append(f"Triton refuses the source too under {name}: {reason}")
        elif updated := mlmodel.with_signature(path.read_bytes(), basename(model), before, after):
            remedy = "register the result with mlflow-output://, or exclude that file"
            if may_rewrite:
                path.write_bytes(updated)
            elif before.inputs.keys() != after.inputs.keys():
                raise ConfigError(f"the signature in {name} has the source's inputs; {remedy}")
            else:
                warnings.append(f"the signature in {name} describes the source; {remedy}")
    return warnings
