"""A float 3x3 convolution with fewer multiplications, by Winograd's minimal filtering.

The picture is cut into overlapping patches, each of which gives a square tile of the result. After
a linear transform of the patch and of the kernel, a tile takes one product for each of the patch's
pixels: 16 in place of 36 for a tile of 2x2, and 36 in place of 144 for one of 4x4. The method is
from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    CONSTANT,
    Array,
    Builder,
    Replacement,
    Value,
    op,
    op_name,
    operand,
    optional_operand,
    product,
    require,
    rule,
    static,
    variables,
)
from graphmill.plugins.patterns.forms.shared import shared

x, weight = variables("x weight")
_FLOAT = ir.DataType.FLOAT
_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_POINTS = (1, 0, -1, 0.5, -2)
"""Where the polynomials are evaluated. These give smaller rounding errors than whole numbers."""
_FEWEST_CHANNELS, _FEWEST_PIXELS = 96, 36
"""With fewer, the transforms or the reading of the larger kernel cost more than is saved."""
_MOST_FOR_LARGE_TILES = 9 * 192**2
"""Large tiles make a kernel 4 times as large in memory, and small ones 1.8 times."""


def _transforms(tile: int) -> list[Array]:
    """The matrices for a patch, a kernel and a tile, each of which is flattened row by row."""

    def evaluation(terms: int) -> Array:
        at_points = np.vander(_POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([at_points, np.eye(terms)[-1]])  # the last row is the point at infinity

    by_axis = np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in by_axis]


def _patch_pixels(b: Builder, result_sizes: Value, tile: int) -> Value:
    """For each row and column of tiles, where its patch's pixels are in the flat padded picture."""
    height, width = (b.Gather(result_sizes, b.constant(axis)) for axis in range(2))
    stride = b.Add(width, b.constant(tile + 1))
    rows, columns = (b.Range(b.constant(0), end, b.constant(tile)) for end in (height, width))
    down, across = np.divmod(np.arange((tile + 2) ** 2), tile + 2)
    rows = b.Mul(b.Add(b.Unsqueeze(rows, axes=[1, 2]), b.constant(down)), stride)
    return b.Add(rows, b.Add(b.Unsqueeze(columns, axes=[1]), b.constant(across)))


def _tiled(b: Builder, padded: Value, patch_pixels: Value, tile: int) -> Value:
    """The root's result in whole tiles. Like `padded`, it has the channels last."""
    weight, points = operand(b.node, 1), (tile + 2) ** 2
    outputs, inputs, *_ = static(b.shape(weight))
    of_patch, of_kernel, of_tile = (
        shared(b, ("winograd", matrix.shape), partial(b.constant, matrix))
        for matrix in _transforms(tile)
    )

    def reshaped(value: Value, *sizes: int) -> Value:
        return b.Reshape(value, b.constant(sizes))

    # The runtime folds the new kernel and bias as it loads, so the file holds only the old ones.
    kernel = reshaped(b.Gemm(of_kernel, reshaped(weight, -1, 9), transB=1), -1, inputs, 1, 1)
    if bias := optional_operand(b.node, 2):  # each pixel of a tile takes the first point once
        bias = b.Pad(bias, pads=[0, (points - 1) * outputs])
    patches = b.Gather(reshaped(padded, 0, -1, inputs), patch_pixels, axis=1)
    spread = reshaped(b.MatMul(of_patch, patches), 0, 0, 0, points * inputs)
    products = b.Conv(b.Transpose(spread, perm=_CHANNELS_FIRST), kernel, bias, group=points)
    products = reshaped(b.Transpose(products, perm=_CHANNELS_LAST), 0, 0, 0, points, outputs)
    tiles = reshaped(b.MatMul(of_tile, products), 0, 0, 0, tile, tile * outputs)
    rows = reshaped(b.Transpose(tiles, perm=[0, 1, 3, 2, 4]), 0, 0, tile, -1, outputs)
    return b.Reshape(rows, b.Concat(b.constant([0, -1]), b.sizes(b.shape(rows)[3:], rows), axis=0))


def _by_winograd(b: Builder, x: Value, weight: Value, tile: int) -> Replacement:
    site, (outputs, inputs, *kernel) = b.site(), static(b.shape(weight))
    require(kernel == [3, 3] and site.attr("group") == 1 and b.dtype(x) is _FLOAT)
    require({*(site.attr("strides") or ()), *(site.attr("dilations") or ())} <= {1})
    require(site.attr("auto_pad") == "NOTSET")
    require(b.settings.goal != "size")  # the loaded model grows
    require(weight.graph is b.node.graph)  # or the rule would match its own fallback in the branch
    require(2 * inputs * outputs >= _FEWEST_CHANNELS * (inputs + outputs))
    count = product(b.shape(b.result)[2:])
    require(not isinstance(count, int) or count >= _FEWEST_PIXELS)
    top, left, bottom, right = site.attr("pads") or [0] * 4
    pads = [0, top, left, 0, 0, bottom + tile - 1, right + tile - 1, 0]
    padded = b.Pad(b.Transpose(x, perm=_CHANNELS_LAST), pads=pads)
    sizes = b.Sub(b.sizes(b.shape(padded)[1:3], padded), b.constant(tile + 1))
    key = "winograd", tile, b.shape(padded)[1:3]
    patch_pixels = shared(b, key, lambda: _patch_pixels(b, sizes, tile))

    def cropped(y: Value) -> Value:
        return b.Slice(y, starts=[0, 0], ends=sizes, axes=[1, 2])

    def directly() -> Value:
        # onnxruntime aborts if a branch reads a Transpose of a dequantized value, so take `padded`.
        y = b.Conv(b.Transpose(padded, perm=_CHANNELS_FIRST), *b.node.inputs[1:])
        return cropped(b.Transpose(y, perm=_CHANNELS_LAST))

    # Tiles would spread a NaN or an infinity, and in onnxruntime 1.20 they fail on an empty batch.
    power = b.ReduceSumSquare(padded, keepdims=0)
    zero, infinity = (b.constant(limit, _FLOAT) for limit in (0, np.inf))
    is_ordinary = b.And(b.Less(zero, power), b.Less(power, infinity))
    in_tiles = b.branch(lambda: cropped(_tiled(b, padded, patch_pixels, tile)))
    y, result = b.If(is_ordinary, then_branch=in_tiles, else_branch=b.branch(directly)), b.result
    # onnxruntime joins the last Transpose with the next convolution only if nothing is between.
    reader = result.consumers()[0] if b.is_private(result) else None
    if reader and op_name(reader) == "Relu" and b.is_ahead(reader):
        y, result = b.Relu(y), reader.outputs[0]
    return {result: b.Transpose(y, perm=_CHANNELS_FIRST)}


@rule("winograd-large-tiles", op.Conv(x, weight @ CONSTANT, ...))
def winograd_large_tiles(b: Builder, x: Value, weight: Value) -> Replacement:
    """A float 3x3 Conv is computed in tiles of 4x4, with a quarter of the multiplications."""
    require(b.tensor(weight).size <= _MOST_FOR_LARGE_TILES)
    return _by_winograd(b, x, weight, tile=4)


@rule("winograd-small-tiles", op.Conv(x, weight @ CONSTANT, ...))
def winograd_small_tiles(b: Builder, x: Value, weight: Value) -> Replacement:
    """A float 3x3 Conv with many channels gets tiles of 2x2, with 4 multiplications for each 9."""
    require(b.tensor(weight).size > _MOST_FOR_LARGE_TILES)
    return _by_winograd(b, x, weight, tile=2)


RULES = [winograd_large_tiles, winograd_small_tiles]
