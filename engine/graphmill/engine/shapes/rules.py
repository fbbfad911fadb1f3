"""The output shapes of standard operators, where ONNX's own inference loses symbols."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import TypeVar

from graphmill.engine.model.operators import BROADCASTING, REDUCTIONS, UNARY, names
from graphmill.engine.shapes.dims import (
    Dim,
    are_independent,
    as_float32,
    at_least,
    broadcast,
    floor_divide,
    if_positive,
    is_zero_with,
    maximum,
    minimum,
    product,
    quotient,
    unknown,
    unless_zero,
)
from graphmill.engine.shapes.site import (
    Fact,
    Shape,
    ShapeRule,
    Site,
    Unknown,
    normalize,
    static,
    unknown_shape,
)

RULES: dict[str, ShapeRule] = {}
Facts = list[Shape | Fact | None]
END = 2**31 - 1
"""Exporters write "to the end" as this or more, and no dynamic dimension is taken to exceed it."""


_Rule = TypeVar("_Rule", bound=ShapeRule)


def shape_of(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape that broadcasting gives."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reduce(broadcast, column) for column in columns)[::-1]


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _target(site: Site, index: int) -> list[Dim]:
    """The entries of a shape input, or fresh unknowns if only their count is known."""
    if site.fact(index).elements is not None:
        return site.elements(index)
    (rank,) = static(site.shape(index))
    if rank > 64:
        raise Unknown
    return list(unknown_shape(rank))


SAME_SHAPE = UNARY | names("""
    CastLike Clip CumSum DequantizeLinear Hardmax InstanceNormalization LogSoftmax LpNormalization
    LRN QuantizeLinear RandomNormalLike RandomUniformLike RotaryEmbedding ScatterElements ScatterND
    Softmax Trilu""")
shape_of(*SAME_SHAPE)(Site.shape)


@shape_of(*BROADCASTING)
def elementwise(site: Site) -> Shape:
    return broadcast_shapes(*(site.shape(index) for index in range(len(site.facts))))


@shape_of("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(site: Site) -> Shape:
    a, b = site.shape(0), site.shape(3 if site.node.op_type == "QLinearMatMul" else 1)
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@shape_of("Einsum")
def einsum(site: Site) -> Shape | Fact:
    """Broadcast the operands. ONNX's own inference takes each size from the first one."""
    terms, arrow, result = (
        site.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    )
    if any(fact is None or fact.shape is None for fact in site.facts):
        return Fact()
    sizes: dict[str, Shape] = {}
    for index, term in enumerate(terms.split(",")):
        shape = site.shape(index)
        for label in term:
            width = len(site.shape(index)) - len(term) + 1 if label == "." else 1
            sizes[label], shape = (
                broadcast_shapes(sizes.get(label, ()), shape[:width]),
                shape[width:],
            )
    if not arrow:
        result = "".join(
            sorted(label for label in sizes if label == "." or terms.count(label) == 1)
        )
    return tuple(dim for label in result for dim in sizes.get(label, ()))


@shape_of("Transpose")
def transpose(site: Site) -> Shape:
    return tuple(site.shape()[axis] for axis in site.perm())


@shape_of("Reshape")
def reshape(site: Site) -> Shape:
    target, source = _target(site, 1), site.fact().shape
    if site.fact(1).elements is None:
        return tuple(target)
    dims = [_reshaped(site, target, axis) for axis in range(len(target))]
    if -1 in dims:
        axis = dims.index(-1)
        rest = product(dims[:axis] + dims[axis + 1 :])
        is_open = source is None or (isinstance(rest, int) and rest <= 0)
        dims[axis] = unknown() if is_open else quotient(product(source or ()), rest)
    return tuple(dims)


def _reshaped(site: Site, target: list[Dim], axis: int) -> Dim:
    """One entry of a Reshape's target, where 0 may mean "copy" and -1 "the rest"."""
    dim, source = target[axis], site.fact().shape
    copied = source[axis] if source is not None and axis < len(source) else None
    copies = not site.attr("allowzero")
    if isinstance(dim, int):
        return dim if dim or not copies else unknown() if copied is None else copied
    if dim == copied:
        return dim
    if not (at_least(dim, 0) or -1 in target or dim in (source or ())):
        return unknown()  # it could be -1
    if not copies or at_least(dim, 1):
        return dim
    if source is None:
        return unknown()
    if copied is None or is_zero_with(copied, dim):
        return dim
    # If `dim` is 0 at run time, the input's size is copied. If the input is then empty, the
    # Reshape fails unless another entry is 0 too. That takes a second, unrelated dimension of 0,
    # and results are not promised to agree on such inputs.
    others = target[:axis] + target[axis + 1 :]
    alone = all(other not in (0, -1) and are_independent(other, dim) for other in others)
    return dim if alone and is_zero_with(product(source), dim) else unless_zero(dim, copied)


@shape_of("Flatten")
def flatten(site: Site) -> Shape:
    shape, axis = site.shape(), site.attr("axis")
    return product(shape[:axis]), product(shape[axis:])


@shape_of("Squeeze")
def squeeze(site: Site) -> Shape | Fact:
    shape, axes = site.shape(), site.axes()
    if not axes:
        if axes == [] or not all(isinstance(dim, int) for dim in shape):
            return Fact()  # runtimes disagree on an empty list; a dynamic size may be 1
        return tuple(dim for dim in shape if dim != 1)
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


@shape_of("Unsqueeze")
def unsqueeze(site: Site) -> Shape:
    dims = list(site.shape())
    for axis in sorted(site.axes(len(dims) + len(site.ints("axes") or ())) or ()):
        dims.insert(axis, 1)
    return tuple(dims)


@shape_of("Concat")
def concat(site: Site) -> Shape:
    shapes, axis = [site.shape(index) for index in range(len(site.facts))], site.axis()
    # onnxruntime lets an empty input disagree on the other axes. It takes them from an input
    # that has elements, or from the first if none has.
    dims = shapes[0]
    for shape in shapes[1:]:
        if replaced(shape, axis, 0) != replaced(dims, axis, 0):
            count = product(shape)
            dims = tuple(if_positive(count, *pair) for pair in zip(shape, dims, strict=True))
    sure = next((shape for shape in shapes if all(at_least(dim, 1) for dim in shape)), dims)
    return replaced(sure, axis, sum(shape[axis] for shape in shapes))


@shape_of("Split")
def split(site: Site) -> Facts:
    shape, axis, count = site.shape(), site.axis(), len(site.node.outputs)
    sizes = site.dims("split")
    if not sizes:
        part = floor_divide(shape[axis] + (count - 1 if site.attr("num_outputs") else 0), count)
        last = shape[axis] - part * (count - 1) if site.attr("num_outputs") else part
        sizes = [*[part] * (count - 1), last]
    return [replaced(shape, axis, size) for size in sizes]


def slice_range(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first index that a Slice takes from an axis of this size, and how many it takes."""

    def clamped(index: Dim, low: int, high: Dim) -> Dim:
        if isinstance(index, int) and not isinstance(size, int) and abs(index) >= END:
            return high if index > 0 else minimum(low, high)
        if index == high or (index == low == 0 and step > 0):
            return index
        if at_least(-1, index):
            index = maximum(index + size, low)
            return index if step > 0 else minimum(index, high)
        if not at_least(index, 0):
            raise Unknown
        return minimum(index, high)

    if step > 0:
        first = clamped(start, 0, size)
        span = clamped(end, 0, size) - first
        span = span if first == 0 else maximum(span, 0)
    else:
        if not (isinstance(end, int) and end < END):
            raise Unknown  # onnxruntime reads a huge end as "to the front", against the standard
        first = clamped(start, 0, size - 1)
        span = first - (-1 if end <= -END else clamped(end, -1, size - 1))
        span = size if span == size else maximum(span, 0)
    return first, floor_divide(span + abs(step) - 1, abs(step))


@shape_of("Slice")
def slice_(site: Site) -> Shape:
    dims = list(site.shape())
    try:
        slices = site.slices()
    except Unknown:
        axes = site.axes() if site.has(3) else range(len(dims))
        return tuple(unknown() if axis in (axes or ()) else dim for axis, dim in enumerate(dims))
    for axis, written in slices.items():
        try:
            dims[axis] = slice_range(dims[axis], *written)[1]
        except Unknown:
            dims[axis] = unknown()
    return tuple(dims)


@shape_of("Gather")
def gather(site: Site) -> Shape:
    shape, axis = site.shape(), site.axis()
    return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])


@shape_of("Expand")
def expand(site: Site) -> Shape:
    return broadcast_shapes(site.shape(), _target(site, 1))


@shape_of("ConstantOfShape")
def constant_of_shape(site: Site) -> Shape:
    return tuple(_target(site, 0))


@shape_of("Tile")
def tile(site: Site) -> Shape:
    return tuple(dim * times for dim, times in zip(site.shape(), _target(site, 1), strict=True))


@shape_of("Range")
def range_(site: Site) -> Shape:
    if any(site.fact(index).elements is None for index in range(3)):
        return unknown_shape(1)  # with floats, the length depends on the runtime's rounding
    (start,), (limit,), (step,) = site.elements(0), site.elements(1), static(site.elements(2))
    span = limit - start if step > 0 else start - limit
    return (floor_divide(maximum(span, 0) + abs(step) - 1, abs(step)),)


@shape_of("Pad")
def pad(site: Site) -> Shape:
    dims, pads = list(site.shape()), site.dims("pads") or []
    axes = site.axes() or range(len(dims))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] += before + after
    return tuple(dims)


@shape_of(*REDUCTIONS)
def reduction(site: Site) -> Shape | Fact:
    shape = site.shape()
    if site.has(1) and site.fact(1).elements is None:
        return unknown_shape(len(shape)) if site.attr("keepdims") else Fact()
    axes = site.axes() or (() if site.attr("noop_with_empty_axes") else range(len(shape)))
    if site.attr("keepdims"):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


@shape_of("TopK")
def top_k(site: Site) -> Facts:
    count = site.elements(1)[0] if site.has(1) else site.attr("k")
    return [replaced(site.shape(), site.axis(), count)] * 2


def _window(site: Site, kernel: Sequence[int]) -> list[tuple[Dim, int, int, int]]:
    """For each spatial axis: the size, the dilated kernel, the stride and the padding."""
    sizes, rank = site.shape()[2:], len(kernel)
    dilations, strides = (site.attr(name) or [1] * rank for name in ("dilations", "strides"))
    pads = (site.attr("auto_pad") == "NOTSET" and site.attr("pads")) or [0] * 2 * rank
    return [
        (size, dilations[i] * (kernel[i] - 1) + 1, strides[i], pads[i] + pads[rank + i])
        for i, size in enumerate(sizes)
    ]


def _slid(site: Site, kernel: Sequence[int]) -> Shape:
    if site.attr("auto_pad").startswith("SAME"):
        return tuple(floor_divide(n + s - 1, s) for n, _, s, _ in _window(site, kernel))
    return tuple(floor_divide(n + p - k, s) + 1 for n, k, s, p in _window(site, kernel))


@shape_of("Conv", "ConvInteger", "QLinearConv")
def conv(site: Site) -> Shape:
    weight = site.shape(3 if site.node.op_type == "QLinearConv" else 1)
    return site.shape()[0], weight[0], *_slid(site, static(weight[2:]))


@shape_of("AveragePool", "LpPool", "MaxPool")
def pool(site: Site) -> Facts:
    """Leave a size unknown where runtimes differ.

    They differ on dilated SAME, on an input smaller than the kernel, and on a last window that
    starts in the padding.
    """
    kernel, padding = site.attr("kernel_shape"), site.attr("auto_pad")
    dilated = padding != "NOTSET" and set(site.attr("dilations") or [1]) != {1}
    fronts = site.attr("pads") or [0] * len(kernel)
    dims = []
    for size, (n, k, s, p), front in zip(
        _slid(site, kernel), _window(site, kernel), fronts, strict=False
    ):
        is_sure = not dilated and (s == 1 or at_least(n + p, k))
        if site.attr("ceil_mode"):
            size = floor_divide(n + p - k + s - 1, s) + 1
            is_sure &= padding == "NOTSET" and at_least(n + front - 1, (size - 1) * s)
        dims.append(size if is_sure else unknown())
    return [(*site.shape()[:2], *dims)] * 2


@shape_of("ConvTranspose")
def conv_transpose(site: Site) -> Shape:
    weight = static(site.shape(1))
    front = (site.shape()[0], weight[1] * site.attr("group"))
    if site.attr("output_shape") or site.attr("auto_pad") != "NOTSET":
        return (*front, *unknown_shape(len(weight) - 2))
    extra = site.attr("output_padding") or [0] * (len(weight) - 2)
    window = zip(_window(site, weight[2:]), extra, strict=True)
    return (*front, *(s * (n - 1) + k - p + more for (n, k, s, p), more in window))


@shape_of("Resize", "Upsample")
def resize(site: Site) -> Shape:
    dims = list(site.shape())
    axes = normalize(site.attr("axes") or range(len(dims)), len(dims))
    sizes: list[Dim] = list(unknown_shape(len(axes)))
    if (index := site.position("sizes")) is not None and site.shape(index) != (0,):
        if site.attr("keep_aspect_ratio_policy") in (None, "stretch"):
            sizes = _target(site, index)
    elif site.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        index = site.position("scales")
        scales = site.attr("scales") if index is None else site.array(index).tolist()
        for position, (axis, scale) in enumerate(zip(axes, scales, strict=True)):
            times, over = float(scale).as_integer_ratio()
            size = dims[axis]
            # The runtime multiplies in float32. That is exact for small numbers, and for a power
            # of two up to 2**24, which no side of an image reaches though a recording does.
            is_image = len(dims) > 3 and 1 not in dims[2:]
            is_small = isinstance(size, int) and size * times < 2**24
            if is_small or scale == 1 or (times.bit_count() == 1 and is_image):
                sizes[position] = floor_divide(size * times, over)
            elif times.bit_count() == 1:
                sizes[position] = floor_divide(as_float32(size) * times, over)
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return tuple(dims)


@shape_of("Dropout")
def dropout(site: Site) -> Facts:
    data = site.fact()
    return [
        Fact(data.dtype, data.shape),
        Fact(data.dtype if (site.opset or 0) < 10 else None, data.shape),
    ]


@shape_of("STFT")
def stft(site: Site) -> Shape:
    batch, length, *_ = site.shape()
    (step,), (frame,) = site.elements(1), site.elements(3) if site.has(3) else site.shape(2)
    frames = floor_divide(length - frame, step) + 1 if at_least(length, frame) else unknown()
    return batch, frames, floor_divide(frame, 2) + 1 if site.attr("onesided") else frame, 2


@shape_of("NonZero")
def non_zero(site: Site) -> Shape:
    return len(site.shape()) or unknown(), unknown()  # runtimes disagree on a scalar


@shape_of("Attention")
def attention(site: Site) -> Facts:
    q, k, v = (site.shape(index) for index in range(3))
    if len(q) == 3:
        heads, shared = site.attr("q_num_heads"), site.attr("kv_num_heads")
        k, v = ((x[0], shared, x[1], floor_divide(x[2], shared)) for x in (k, v))
        result = (q[0], q[1], heads * v[3])
    else:
        result = (*q[:3], v[3])  # type: ignore[assignment]
    total = k[2] + (site.shape(4)[2] if site.has(4) else 0)
    return [result, replaced(k, 2, total), replaced(v, 2, total)]
