"""onnxruntime's table, against the installed onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from graphmill.engine import open_session
from graphmill.plugins.inplace.kernels import TARGETS

TYPES = ["float32", "float64", "float16", "int32", "int64", "int8", "uint8", "bool"]
SHAPES = [(1, 1, 1), (2, 3, 5), (3, 7, 1031)]  # scalar paths, vector tails, several blocks
ARITY = {"Clip": 3, "Max": 3, "Min": 3, "Sum": 3, "LayerNormalization": 3}
PER_CHANNEL = {"BatchNormalization", "InstanceNormalization"}
SAME_WIDTH = {"float32": "int32", "int32": "float32", "int64": "float64", "float64": "int64"}
SAME_WIDTH |= {"float16": "int16", "int8": "bool", "uint8": "int8", "bool": "uint8"}


def cases(op, position, dtype):
    """Inputs and attributes, with each way of broadcasting the inputs that are not overwritten."""
    rng = np.random.default_rng(0)
    count = ARITY.get(op, onnx.defs.get_schema(op).min_input)

    def draw(shape, kind=dtype):
        if kind == "bool":
            return np.asarray(rng.random(shape) < 0.5)
        data = np.asarray(rng.uniform(1, 5, shape))
        return np.asarray(
            data * rng.choice([-0.2, 0.2, 1], shape) if "float" in kind else data, kind
        )

    attributes = [{"axis": axis} for axis in (-1, 1)] if "Softmax" in op else [{}]
    if op == "Cast":
        attributes = [{"to": helper.np_dtype_to_tensor_dtype(np.dtype(SAME_WIDTH[dtype]))}]
    for shape in SHAPES:
        others = [shape, (), shape[-1:], (shape[1], 1)][: 4 if count > 1 else 1]
        if "Normalization" in op or op == "Clip":
            others = [shape[1:2] if op in PER_CHANNEL else shape[-1:] if "Norm" in op else ()]
        for other in others:
            inputs = [draw(shape if index == position else other) for index in range(count)]
            if op == "Where":
                inputs[0] = draw(other, "bool")
            yield from ((inputs, chosen) for chosen in attributes)
        if op in TARGETS["elementwise"] and count == 2 and op != "PRelu":
            yield [draw(shape)] * 2, {}


def outcomes(op, position):
    """For each case that onnxruntime implements, whether it is right in place."""
    for dtype in TYPES:
        sessions = {}
        for inputs, attributes in cases(op, position, dtype):
            names = [f"x{index}" for index in range(len(inputs))]
            if (key := str(attributes)) not in sessions:
                sessions[key] = session_of(op, names, inputs, attributes)
            if (session := sessions[key]) is None:
                break
            (wanted,) = session.run(None, dict(zip(names, inputs, strict=True)))
            binding, target = session.io_binding(), inputs[position].copy()
            for name, array in zip(names, inputs, strict=True):
                bound = target if array is inputs[position] else array
                binding.bind_input(name, "cpu", 0, bound.dtype.type, bound.shape, bound.ctypes.data)
            binding.bind_output("y", "cpu", 0, wanted.dtype.type, wanted.shape, target.ctypes.data)
            session.run_with_iobinding(binding)
            yield target.tobytes() == wanted.tobytes()


def session_of(op, names, inputs, attributes):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in zip(names, inputs, strict=True)
    ]
    node = helper.make_node(op, names, ["y"], **attributes)
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 23)])
    try:
        return open_session(model.SerializeToString())
    except Exception as error:
        assert "NOT_IMPLEMENTED" in str(error) or "Type Error" in str(error)
        return None


@pytest.mark.parametrize(
    ("op", "position"),
    [(op, position) for op, safe in TARGETS["onnxruntime"].items() for position in safe],
)
def test_a_listed_kernel_is_exact_in_place(op, position):
    assert set(outcomes(op, position)) == {True}


@pytest.mark.parametrize("op", ["Hardmax", "LogSoftmax"])
def test_the_same_check_rejects_kernels_that_are_left_out(op):
    """Gelu is left out too, but its AVX-512 kernel happens to be safe."""
    assert op not in TARGETS["onnxruntime"]
    assert False in outcomes(op, 0)
