"""Convolutions that feed one another: which are neighbours, and evening out their channels."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, constant, op_name
from graphmill.plugins.quantize.conv import Conv
from graphmill.plugins.quantize.edit import JOINS
from graphmill.plugins.quantize.layers import Layer, weight_tensor
from graphmill.plugins.quantize.statistics import Statistics

_COMMUTES_WITH_SCALING = ("Add", "MaxPool", "Relu")

Divisors = dict[int, tuple[Array | None, Array | None]]
"""By a layer's index, what each channel of its input and of its output is divided by."""


def upstream_convs(layers: Sequence[Layer]) -> dict[int, list[int]]:
    """For each convolution that is fed by others, directly or through one join, those others."""
    convs = {i: layer for i, layer in enumerate(layers) if isinstance(layer, Conv)}
    makers = {site.outputs[0]: i for i, conv in convs.items() for site in conv.sites}
    upstream = {}
    for index, conv in convs.items():
        sources: Sequence[ir.Value | None] = [conv.sites[0].input]
        node = None if sources[0] in makers else conv.sites[0].input.producer()
        if node and op_name(node) == "Relu" and node.inputs[0]:
            node = node.inputs[0].producer()
        if node and op_name(node) in JOINS:
            sources = node.inputs
        if found := [makers[value] for value in sources if value in makers]:
            upstream[index] = found
    return upstream


def plan_equalization(layers: Sequence[Layer], seen: Sequence[Statistics]) -> Divisors:
    """Divide each channel between convolutions by the root of its peak, and update `seen`.

    A tensor has one int8 scale, so without this its quiet channels would round to nothing. The
    convolutions on both sides take the factors into their weights, so it costs no time.
    """
    divisors: Divisors = {}
    for makers, readers in _regions(layers, seen):
        ranges = [seen[i].outputs for i in makers] + [seen[i].inputs for i in readers]
        if len({found.peak.shape for found in ranges}) > 1:
            continue  # an Add broadcasts
        peaks = np.max([found.peak for found in ranges], axis=0)
        if not (typical := np.median(peaks)) > 0 or not np.isfinite(peaks).all():
            continue
        divisor = np.sqrt(np.maximum(peaks / typical, 0.25)).astype(np.float32)
        for found in ranges:
            found.lows, found.highs = found.lows / divisor, found.highs / divisor
        for index in makers:
            divisors[index] = divisors.get(index, (None, None))[0], divisor
        for index in readers:
            divisors[index] = divisor, divisors.get(index, (None, None))[1]
            kernel_size = weight_tensor(layers[index].weights[0]).shape.numpy()[2:]
            seen[index].row_divisor = np.repeat(divisor, np.prod(kernel_size))
    return divisors


def equalize(layers: Sequence[Layer], divisors: Divisors) -> None:
    """Take the divisors into the layers' weights. The model computes what it did before."""
    for index, (of_input, of_output) in divisors.items():
        conv = layers[index]
        assert isinstance(conv, Conv)
        weights = conv.weights[0]
        old = weight_tensor(weights)
        scale = partial(_scaled, old, conv.groups, of_input, of_output)
        weights.const_value = ir.LazyTensor(
            scale, old.dtype, ir.Shape(conv.shape), name=weights.name
        )
        if of_output is not None and (bias := _bias(conv)):
            conv.bias = conv.bias / of_output
            bias.const_value = ir.Tensor(conv.bias, name=bias.name)


def _scaled(
    tensor: ir.TensorProtocol, groups: int, of_input: Array | None, of_output: Array | None
) -> ir.TensorProtocol:
    shape = tensor.shape.numpy()
    weights = np.array(tensor.numpy()).reshape(groups, shape[0] // groups, shape[1], -1)
    if of_input is not None:
        weights *= of_input.reshape(groups, 1, -1, 1)
    if of_output is not None:
        weights /= of_output.reshape(groups, -1, 1, 1)
    return ir.Tensor(weights.reshape(shape))


def _bias(conv: Conv) -> ir.Value | None:
    inputs = conv.sites[0].nodes[0].inputs
    return inputs[2] if len(inputs) > 2 else None


def _owns_its_weights(conv: Conv) -> bool:
    values = [conv.weights[0], *filter(None, [_bias(conv)])]
    return all(
        v.is_initializer() and len(v.uses()) == 1 and not v.is_graph_output() for v in values
    )


def _regions(
    layers: Sequence[Layer], seen: Sequence[Statistics]
) -> Iterator[tuple[list[int], list[int]]]:
    """The makers and readers of each set of values that only convolutions make and read."""
    makers, readers = {}, {}
    for index, conv in enumerate(layers):
        if isinstance(conv, Conv) and _owns_its_weights(conv) and seen[index].is_usable:
            readers[conv.sites[0].nodes[0]] = index
            if conv.ceiling in (None, np.inf):
                makers[conv.sites[0].outputs[0]] = index
    done: set[ir.Value] = set()
    for start in makers:
        if start in done:
            continue
        region, is_closed = [start], True
        done.add(start)
        for value in region:
            links = [use.node for use in value.uses() if use.node not in readers or use.idx]
            links += [] if value in makers else [value.producer()]  # type: ignore[list-item]
            is_closed &= not value.is_graph_output() and constant(value) is None
            for node in links:
                if node is None or op_name(node) not in _COMMUTES_WITH_SCALING:
                    is_closed = False
                    continue
                linked = [v for v in (*node.inputs, node.outputs[0]) if v and v not in done]
                region += dict.fromkeys(linked)
                done.update(linked)
        if is_closed:
            reading = (node for value in region for node in value.consumers() if node in readers)
            yield [makers[v] for v in region if v in makers], [readers[n] for n in reading]
