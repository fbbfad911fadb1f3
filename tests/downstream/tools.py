"""Give a model to the tools that people use after Graphmill, and measure how each one does.

Every figure is a cost, so less is better. The tools run in another process, since some crash.
"""

import logging
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from graphmill.engine.runtime.sessions import import_runtime

FUSIONS = {
    "attention": ("Attention", "MultiHeadAttention", "GroupQueryAttention"),
    "gelu": ("Gelu", "FastGelu", "BiasGelu"),
    "embedding": ("EmbedLayerNormalization",),
    "skip_norm": ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}


def run_onnxruntime(path, feeds):
    runtime = import_runtime()
    runtime.set_seed(0)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def error_of(outputs, expected):
    """The largest relative error of any output, by the Euclidean norm."""
    errors = []
    for name, want in expected.items():
        got, want = (np.asarray(array, np.float64).ravel() for array in (outputs[name], want))
        distance = np.linalg.norm(got - want) if got.shape == want.shape else np.inf
        errors.append(np.nan_to_num(distance / (np.linalg.norm(want) or 1), nan=np.inf))
    return float(max(errors))


def opencv(path, feeds, expected, scratch):
    import cv2

    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(str(path))
    for name, array in feeds.items():
        net.setInput(array, name)
    outputs = dict(zip(expected, net.forward(list(expected)), strict=True))
    return {"error": error_of(outputs, expected)}


def openvino(path, feeds, expected, scratch):
    sys.modules["openvino_telemetry"] = None  # importing OpenVINO would otherwise report to Intel
    from openvino import Core

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return {"error": error_of(Core().compile_model(str(path), "CPU", config)(feeds), expected)}


def quantize_static(path, feeds, expected, scratch, operators=None):
    from onnxruntime import quantization

    class OneSample(quantization.CalibrationDataReader):
        samples = iter([feeds])

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(
        onnx.load(path),
        scratch,
        OneSample(),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=operators,
    )
    return {"quantization_error": error_of(run_onnxruntime(scratch, feeds), expected)}


def quantize_static_products(path, feeds, expected, scratch):
    """With every operator quantized, most transformers give noise, which would hide a fault."""
    return quantize_static(path, feeds, expected, scratch, ["Conv", "Gemm", "MatMul"])


def quantize_4_bit(path, feeds, expected, scratch):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(scratch))
    error = error_of(run_onnxruntime(scratch, feeds), expected)
    weights = onnx.load(scratch).graph.initializer
    matrices = (tensor for tensor in weights if len(tensor.dims) > 1)
    size = sum(tensor.ByteSize() for tensor in matrices)
    return {"quantization_error": error, "weight_bytes": size}


def transformer_optimizer(path, feeds, expected, scratch):
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    model = onnx.load(path)
    is_decoder = any("past" in value.name for value in model.graph.input)
    optimized = optimize_by_fusion(model, "gpt2" if is_decoder else "bert")
    optimized.save_model_to_file(str(scratch))
    counts = Counter(node.op_type for node in optimized.nodes())
    fused = {f"minus_{kind}": -sum(counts[op] for op in ops) for kind, ops in FUSIONS.items()}
    return {"error": error_of(run_onnxruntime(scratch, feeds), expected), **fused}


TOOLS = {
    tool.__name__: tool
    for tool in (
        opencv,
        openvino,
        quantize_static,
        quantize_static_products,
        quantize_4_bit,
        transformer_optimizer,
    )
}


def measure(tool, path, feeds, expected):
    """The tool's figures for the model at `path`, or as text why the tool failed."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return _worker().submit(_measure_here, tool, path, feeds, expected, folder).result()
        except BrokenProcessPool:
            _worker.cache_clear()
            return "the tool crashed"
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _measure_here(tool, path, feeds, expected, folder):
    import_runtime().set_default_logger_severity(4)
    logging.disable()
    with chdir(folder):  # some tools leave files behind
        return TOOLS[tool](path, feeds, expected, Path(folder, "model.onnx"))


ALLOWED = {
    "error": lambda before: max(2 * before, 1e-3),
    "quantization_error": lambda before: 1.5 * before + 0.01,
    "weight_bytes": lambda before: 1.01 * before,
    # The optimizer fuses an Add of a computed position table, but not of one that has been folded.
    "minus_skip_norm": lambda before: before + 1,
}
USELESS_ERROR = 0.5
"""A tool whose answers for the source are this far off has failed on the source."""


def regressions(before, after):
    """How a tool does worse on the result, which gave `after`, than on the source."""
    if isinstance(before, str) or before.get("error", 0) > USELESS_ERROR:
        return []
    if isinstance(after, str):
        return [after]
    if after.get("weight_bytes", 0) < 0.95 * before.get("weight_bytes", 0):
        return []  # more was quantized, so a larger error is no fault
    return [
        f"{name} went from {figure:.3g} to {after[name]:.3g}"
        for name, figure in before.items()
        if after[name] > ALLOWED.get(name, lambda before: before)(figure)
        and not (name.endswith("error") and figure > USELESS_ERROR)
    ]
