"""Comparing a result with its source as users serve them: with onnxruntime's optimizations too."""

import numpy as np
import onnx

from graphmill.engine.runtime.sessions import import_runtime
from graphmill.engine.testing import parse_model, run_passes
from tests.plugins.cases import REGISTRY, spelled_out


def served(model, optimized=True):
    """A session on a path or a model, by default with onnxruntime's default settings."""
    ort = import_runtime()
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def feed(model, run):
    """Inputs from values, or from a tuple that is the shape of seeded random ones."""
    rng, feeds = np.random.default_rng(0), {}
    for value, given in zip(model.graph.input, run, strict=True):
        data = rng.uniform(-4, 4, given) if isinstance(given, tuple) else given
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        feeds[value.name] = np.array(data, dtype)
    return feeds


def assert_serves_alike(source, *runs, **settings):
    """The chain keeps the answers on each run. Returns the result and the rules that fired."""
    result, fired = run_passes(source, REGISTRY, **settings)
    onnx.checker.check_model(result, full_check=True)
    for optimized in (False, True):
        old, new = served(source, optimized), served(result, optimized)
        for feeds in (feed(source, run) for run in runs):
            for want, got in zip(old.run(None, feeds), new.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    return result, fired


def model_of(head, body, opset=17):
    """A model whose constants stand inline, as `spelled_out` reads them."""
    return parse_model(spelled_out(head, body), opset)


def declared(value):
    return [dim.dim_param or dim.dim_value or None for dim in value.type.tensor_type.shape.dim]
