"""Rotary embeddings as onnxruntime's own operator."""

from functools import partial

import onnx_ir as ir

from graphmill.engine import Builder, Value, require, rule
from graphmill.plugins.patterns.forms.shared import may_fuse, shared
from graphmill.plugins.patterns.fusions.rotary import DOUBLED, HALVES, angle_table, halved


def _positions(b: Builder, x: Value) -> Value:
    """onnxruntime looks angles up by position, so each token is given a row of its own."""
    zero, one = b.constant(0), b.constant(1)
    batch, length = (b.Gather(b.Shape(x), b.constant(axis)) for axis in (0, 2))
    starts = b.Unsqueeze(b.Mul(b.Range(zero, batch, one), length), axes=[1])
    return b.Add(starts, b.Range(zero, length, one))


def _rows(b: Builder, x: Value, angles: Value, is_doubled: bool) -> Value:
    """A row of angles for each token, padded because the kernel wants rows for an empty batch."""
    rows = b.Flatten(angle_table(b, x, angles, is_doubled), axis=2)
    return b.Concat(rows, b.ConstantOfShape(b.sizes([b.shape(x)[2], b.shape(rows)[1]], x)), axis=0)


def _rotated(b: Builder, x: Value, cos: Value, sin: Value, is_doubled: bool) -> Value:
    require(b.shape(x) == b.shape(b.result) and b.dtype(x) is ir.DataType.FLOAT)
    batch, _, length, size = b.shape(x)
    positions = shared(b, (batch, length), partial(_positions, b, x))
    tables = [
        shared(b, (angles, batch, length, size), partial(_rows, b, x, angles, is_doubled))
        for angles in (cos, sin)
    ]
    return b.make("com.microsoft.RotaryEmbedding", x, positions, *tables)[0]


@rule("lower-rotary", DOUBLED, when=may_fuse)
def lower_rotary(b: Builder, x: Value, low: Value, high: Value, cos: Value, sin: Value) -> Value:
    """A rotary embedding becomes onnxruntime's RotaryEmbedding."""
    require(halved(b, low, high) is x)
    return _rotated(b, x, cos, sin, is_doubled=True)


@rule("lower-rotary", HALVES, when=may_fuse)
def lower_rotary_halves(b: Builder, low: Value, high: Value, cos: Value, sin: Value) -> Value:
    return _rotated(b, halved(b, low, high), cos, sin, is_doubled=False)


RULES = [lower_rotary, lower_rotary_halves]
