"""Checking that two models give the same answers. Its modules are imported only when used."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.engine.settings import Settings

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphmill.engine.samples.dataset import Dataset
    from graphmill.engine.verify.check import Report


def verify_files(source: Path, result: Path, settings: Settings | None = None) -> Report:
    """Whether the model at `result` gives the answers of that at `source`."""
    from graphmill.engine.verify.check import Verifier

    with ExitStack() as cleanup:
        return Verifier(Path(source), settings or Settings(), cleanup).check_file(Path(result))


def sample_inputs(
    model: ir.Model, settings: Settings, dims: Mapping[str, int] | None = None
) -> dict[str, Any] | None:
    """Inputs on which `model` runs with `dims` at these sizes: the user's, or else generated."""
    from graphmill.engine.samples.dataset import real_samples

    settings = settings.model_copy(update={"dims": {**settings.dims, **(dims or {})}})
    return generated_inputs(model, settings, real_samples(model, settings))


def generated_inputs(
    model: ir.Model, settings: Settings, preferred: Dataset | None = None
) -> dict[str, Any] | None:
    """Made-up inputs on which `model` runs, unless it runs on one of the `preferred` samples."""
    from graphmill.engine.model.save import outline_model
    from graphmill.engine.verify.network import Network
    from graphmill.engine.verify.program import Program
    from graphmill.engine.verify.reference import Reference
    from graphmill.engine.verify.search import SampleSearch

    program = Program(Network(outline_model(model)), settings.threads, settings.verify.libraries)
    with ExitStack() as cleanup:
        sample = SampleSearch(Reference(program, cleanup), settings, preferred).find_one()
        return dict(sample.feeds) if sample else None
