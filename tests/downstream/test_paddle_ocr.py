"""PaddleOCR's models, whose dynamic dimensions can be fixed only by the input's name."""

import onnx
import pytest

from graphmill.engine import Settings, optimize
from tests.downstream.ocr import ocr_model

pytestmark = pytest.mark.slow


# The limits are Graphmill's own counts. onnxsim 0.8.1 leaves 179 and 227 nodes: in `det` it folds
# a factor of each of 13 GELUs into a convolution, which makes onnxruntime slower.
@pytest.mark.parametrize(
    ("kind", "shape", "most_nodes"), [("cls", (1, 3, 48, 192), 144), ("det", (1, 3, 96, 96), 232)]
)
def test_a_fixed_input_makes_the_whole_model_static(kind, shape, most_nodes):
    done = optimize(ocr_model(kind), Settings(input_shapes={"x": shape}))
    assert done.result.verification == "verified"
    assert done.result.nodes_after <= most_nodes
    graph = onnx.shape_inference.infer_shapes(done.model, strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    assert all(dim.dim_value > 0 for v in values for dim in v.type.tensor_type.shape.dim)
