"""Checking that two models give the same answers."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphmill.engine.model.save import outline_model
from graphmill.engine.samples.dataset import Dataset, real_samples
from graphmill.engine.settings import Settings
from graphmill.engine.verify.check import Report, Verifier
from graphmill.engine.verify.network import Network
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.reference import Reference
from graphmill.engine.verify.search import SampleSearch


def verify_files(source: Path, result: Path, settings: Settings | None = None) -> Report:
    """Whether the model at `result` gives the answers of that at `source`."""

    with ExitStack() as cleanup:
        return Verifier(Path(source), settings or Settings(), cleanup).check_file(Path(result))


def sample_inputs(
    model: ir.Model, settings: Settings, dims: Mapping[str, int] | None = None
) -> dict[str, Any] | None:
    """Inputs on which `model` runs with `dims` at these sizes: the user's, or else generated."""

    settings = settings.model_copy(update={"dims": {**settings.dims, **(dims or {})}})
    return generated_inputs(model, settings, real_samples(model, settings))


def generated_inputs(
    model: ir.Model, settings: Settings, preferred: Dataset | None = None
) -> dict[str, Any] | None:
    """Made-up inputs on which `model` runs, unless it runs on one of the `preferred` samples."""

    program = Program(Network(outline_model(model)), settings.threads, settings.verify.libraries)
    with ExitStack() as cleanup:
        sample = SampleSearch(Reference(program, cleanup), settings, preferred).find_one()
        return dict(sample.feeds) if sample else None
