"""Made-up outputs for an operator that onnxruntime cannot run, so that the rest still can be."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from graphmill.engine.runtime.values import is_float
from graphmill.engine.verify.network import Step


def stand_in(
    step: Step, inputs: Sequence[Any], types: Mapping[str, onnx.TypeProto]
) -> dict[str, Any]:
    """Noise that depends smoothly on every input, so that it differs where they do.

    An output has the type that the source declares for it, and otherwise the first input's.
    """
    rng = np.random.default_rng(zlib.crc32(repr(step.recipe).encode()))
    arrays = [value for value in inputs if isinstance(value, np.ndarray)]
    model = arrays[0] if arrays else np.zeros(2, np.float32)
    level = sum(np.arcsinh(_projection(array, rng)) for array in arrays)
    outputs = {}
    for name in filter(None, step.makes):
        declared = types.get(name, onnx.TypeProto()).tensor_type
        shape = model.shape
        if declared.HasField("shape"):
            dims = declared.shape.dim
            free = (*model.shape, *[2] * len(dims))
            shape = tuple(d.dim_value if d.dim_value > 0 else free[i] for i, d in enumerate(dims))
        dtype = declared.elem_type and onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        value = np.zeros(shape, dtype or model.dtype)
        if is_float(value):
            value[...] = 1 + np.sin(rng.uniform(0, 2 * np.pi, shape) + level) / 2
        elif value.dtype == object:
            value[...] = ""
        outputs[name] = value
    return outputs


def shows_inputs(inputs: Sequence[Any], outputs: Mapping[str, Any]) -> bool:
    """Whether made-up outputs depend on the inputs, which needs tensors in and floats out."""
    return all(map(is_float, outputs.values())) and all(isinstance(x, np.ndarray) for x in inputs)


def _projection(array: np.ndarray[Any, Any], rng: np.random.Generator) -> float:
    if array.dtype.kind in "OUS":
        return zlib.crc32(repr(array.tolist()).encode()) / 2**32
    flat = np.nan_to_num(array.real.astype(np.float32)).astype(np.float64).ravel()
    return float(flat @ rng.standard_normal(flat.size) / np.sqrt(flat.size + 1))
