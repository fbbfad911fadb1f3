"""Small models for verification's tests."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from graphmill.engine import Settings, Verification
from graphmill.engine.testing import parse_model
from graphmill.engine.verify.check import verify_files
from tests.engine.verify.planting import rename_values


def build(text, weights=(), opset=18):
    """A model from text, with arrays as its weights; a shape stands for seeded noise."""
    model, rng = parse_model(text, opset), np.random.default_rng(0)
    for name, weight in dict(weights).items():
        array = rng.standard_normal(weight, np.float32) / 4 if isinstance(weight, tuple) else weight
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def compare(folder, source, result=None, dims=None, math="safe", equal_dims=(), **verify):
    paths = [folder / "source.onnx", folder / "result.onnx"]
    for model, path in zip([source, result or source], paths, strict=True):
        onnx.save(build(model) if isinstance(model, str) else model, path)
    settings = {"dims": dims or {}, "math": math, "equal_dims": equal_dims}
    return verify_files(*paths, Settings(**settings, verify=Verification(**verify)))


def renamed(proto):
    """The same model with other names for all its inner values and weights."""
    model = ir.from_proto(copy.deepcopy(proto))
    rename_values(model)
    return ir.to_proto(model)


def encoder():
    """One layer of attention over token ids, with a mask and a table of positions."""
    text = """
        g (int64[batch, seq] ids, int64[batch, seq] mask) => (float[batch, seq, 32] y)
        <int64[1] zero = {0}, int64[1] one = {1}, float low = {-1e9}, float unit = {1}, float root = {5.6}> {
            size = Shape(ids)
            length = Gather(size, one)
            placed = Slice(places, zero, length, zero)
            looked_up = Gather(words, ids)
            x = Add(looked_up, placed)
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            kt = Transpose <perm = [0, 2, 1]> (k)
            raw = MatMul(q, kt)
            scores = Div(raw, root)
            kept = Cast <to = 1> (mask)
            padded = Sub(unit, kept)
            penalty = Mul(padded, low)
            bias = Unsqueeze(penalty, one)
            masked = Add(scores, bias)
            attention = Softmax <axis = -1> (masked)
            mixed = MatMul(attention, x)
            same = Identity(mixed)
            y = Sub(same, x)
        }"""  # noqa: E501
    return build(text, {"words": (500, 32), "places": (64, 32), "wq": (32, 32), "wk": (32, 32)})
