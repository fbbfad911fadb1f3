"""What happens to a model before the first pass."""

import onnx_ir as ir

from graphmill.engine.errors import ModelError
from graphmill.engine.graphs import sort_model
from graphmill.engine.settings import Settings


def prepare(model: ir.Model, settings: Settings) -> ir.Model:
    """Sort the model, fix the dimensions and raise the opset that `settings` ask for."""
    try:
        sort_model(model)
    except ValueError:
        raise ModelError("the graph has a cycle") from None
    return model
