"""Give a decoder's attention a form in which one buffer can be both its past and its present cache.

Each layer becomes an If. For one new token, GroupQueryAttention writes that token into the buffer
and copies nothing. Any other call runs the layer's own nodes on the filled part of the buffer,
because that operator is always causal, and refuses several new tokens for a batch with a cache.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphmill.engine import GraphEditor, Shapes
from graphmill.plugins.inplace.state.attention import AttentionLayer, Unsuited, shape_readers

_TOKEN_AXIS = 2
_ALL = np.iinfo(np.int64).max
_HIDDEN = np.finfo(np.float32).min


class CacheRewriter:
    """Rewrites the layers of one model. What they all need is computed once."""

    def __init__(self, model: ir.Model, shapes: Shapes, tokens: ir.Value, mask: ir.Value) -> None:
        self._graph, self._shapes, self._tokens, self._mask = model.graph, shapes, tokens, mask
        self._edit, self._made = GraphEditor(model, "cache"), dict[Hashable, ir.Value]()

    def check(self, layer: AttentionLayer) -> None:
        """Raise Unsuited unless every size that the model reads of the layer can be told anew."""
        for reader in shape_readers(layer):
            self._dims(layer, reader)

    def rewrite(self, layers: Sequence[AttentionLayer]) -> None:
        """It leaves the graph out of order."""
        sizes = [(layer, r, self._dims(layer, r)) for layer in layers for r in shape_readers(layer)]
        ranks = [len(self._shapes.fact(layer.result).shape or "BHSD") for layer in layers]  # type: ignore[arg-type]
        order = {node: place for place, node in enumerate(self._graph)}
        self._measure(layers[0].pasts[0])
        for _, reader, dims in sorted(sizes, key=lambda entry: order[entry[1]]):
            parts = [self._lengths[d] if isinstance(d, str) else self._ints(d) for d in dims]
            told = self._edit.op("Concat", *parts, axis=0) if parts else self._ints()
            reader.outputs[0].replace_all_uses_with(told)
            self._graph.remove(reader, safe=True)
        self._graph.extend(self._edit.take())
        for layer, rank in zip(layers, ranks, strict=True):
            self._branch(layer, sorted(layer.nodes, key=order.__getitem__), rank)

    def _dims(self, layer: AttentionLayer, reader: ir.Node) -> list[int | str]:
        """What a Shape node gives, in terms that also hold for a buffer with room to spare."""
        shape, past = (self._shapes.fact(v).shape for v in (reader.inputs[0], layer.pasts[0]))  # type: ignore[arg-type]
        tokens = self._shapes.fact(self._tokens).shape
        own = [self._shapes.fact(cache).shape for cache in layer.pasts]
        if not shape or not past or not tokens:
            raise Unsuited("the model reads a size of it that is not understood")
        known = {tokens[1]: "new"}
        for length in (cache[_TOKEN_AXIS] for cache in own if cache):
            known |= {length: "cached", length + tokens[1]: "total"}
        dims = [
            dim if isinstance(dim, int) else known.get(dim) if axis else "batch"
            for axis, dim in enumerate(shape)
        ]
        dims = dims[reader.attributes.get_int("start", 0) : reader.attributes.get_int("end")]
        if None in dims:
            raise Unsuited("the model reads a size of it that is not understood")
        return [dim for dim in dims if dim is not None]

    def _ints(self, *numbers: int) -> ir.Value:
        return self._edit.constant(np.array(numbers, np.int64), "sizes")

    def _measure(self, past: ir.Value) -> None:
        """Compute the lengths. The mask covers the cached and the new tokens, and no more."""
        op = self._edit.op

        def size(value: ir.Value, axis: int) -> ir.Value:
            return op("Gather", op("Shape", value), self._ints(axis))

        batch, new = size(self._tokens, 0), size(self._tokens, 1)
        by_mask = op("Max", op("Sub", size(self._mask, 1), new), self._ints(0))
        cached = op("Min", size(past, _TOKEN_AXIS), by_mask)
        total = op("Add", cached, new)
        self._lengths = {"batch": batch, "new": new, "cached": cached, "total": total}
        is_filled = op("Greater", op("Mul", batch, cached), self._ints(0))
        self._is_step = op("And", op("Equal", new, self._ints(1)), is_filled)
        int32 = int(ir.DataType.INT32)
        self._last_places = op("Expand", op("Cast", cached, to=int32), batch)
        self._total = op("Reshape", op("Cast", total, to=int32), self._ints())

    def _shared(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._made:
            self._made[key] = make()
            self._graph.extend(self._edit.take())
        return self._made[key]

    def _bias(self, layer: AttentionLayer) -> tuple[ir.Value | None, ir.Value]:
        """The sum of the layer's masks, and the condition for the quick branch."""
        op, zero = self._edit.op, self._edit.constant(np.float32(0), "zero")
        hidden = self._edit.constant(_HIDDEN, "hidden")
        if not layer.biases:
            return None, self._is_step

        def as_numbers(value: ir.Value, shows: bool | None) -> ir.Value:
            choices = (zero, hidden) if shows else (hidden, zero)
            return value if shows is None else op("Where", value, *choices)

        def make_bias() -> ir.Value:
            total = reduce(lambda a, b: op("Add", a, b), [as_numbers(*b) for b in layer.biases])
            shape = op("Concat", self._ints(1, 1, 1), self._lengths["total"], axis=0)
            return op("Expand", total, shape)

        def make_condition() -> ir.Value:
            # What a row that sees no token gives depends on the exporter, so its own nodes decide.
            is_seen = op("Cast", op("Greater", bias, hidden), to=int(ir.DataType.FLOAT))
            ones = op("Expand", self._edit.constant(np.float32(1), "one"), self._lengths["total"])
            fewest = op("ReduceMin", op("MatMul", is_seen, ones), keepdims=0)
            return op("And", self._is_step, op("Greater", fewest, zero))

        bias = self._shared(("bias", *layer.biases), make_bias)
        return bias, self._shared(("condition", bias), make_condition)

    def _branch(self, layer: AttentionLayer, nodes: list[ir.Node], rank: int) -> None:
        assert layer.result
        bias, condition = self._bias(layer)
        olds = [layer.result, *layer.presents]
        quick = self._one_token(layer, bias, rank)
        choice = self._edit.node("If", len(olds), condition, then_branch=quick)
        self._graph.extend(self._edit.take())
        for old, new in zip(olds, choice.outputs, strict=True):
            for use in [use for use in old.uses() if use.node not in layer.nodes]:
                use.node.replace_input_with(use.idx, new)
            old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape
            self._graph.outputs[:] = [new if end is old else end for end in self._graph.outputs]
        self._graph.remove(nodes)
        choice.attributes.add(ir.AttrGraph("else_branch", self._any_tokens(layer, nodes)))

    def _one_token(self, layer: AttentionLayer, bias: ir.Value | None, rank: int) -> ir.Graph:
        """With one token, splitting and joining the heads moves no numbers."""
        op = self._edit.op
        operands = [op("Reshape", v, self._ints(0, 1, -1)) for v in (layer.query, *layer.news)]
        result, *presents = self._edit.node(
            "com.microsoft.GroupQueryAttention",
            3,
            *(*operands, *layer.pasts, self._last_places, self._total),
            *((None, None, None, bias) if bias else ()),
            num_heads=layer.heads,
            kv_num_heads=layer.groups,
            scale=layer.scale,
        ).outputs
        if rank == 4:
            sizes = self._shapes.fact(layer.result).shape  # type: ignore[arg-type]
            heads = sizes[1] if sizes and isinstance(sizes[1], int) else layer.heads
            result = op("Reshape", result, self._ints(0, heads, -1, layer.size))
        return self._subgraph("one_token", self._edit.take(), [result, *presents])

    def _any_tokens(self, layer: AttentionLayer, nodes: list[ir.Node]) -> ir.Graph:
        """The buffer's unfilled end is passed on, so that the output has the buffer's shape."""
        op, axis, lengths = self._edit.op, self._ints(_TOKEN_AXIS), self._lengths
        for past in layer.pasts:
            filled = op("Slice", past, self._ints(0), lengths["cached"], axis)
            for use in [use for use in past.uses() if use.node in layer.nodes]:
                use.node.replace_input_with(use.idx, filled)
        nodes, outputs = [*self._edit.take(), *nodes], [layer.result]
        for past, present in zip(layer.pasts, layer.presents, strict=True):
            unfilled = op("Slice", past, lengths["total"], self._ints(_ALL), axis)
            outputs.append(op("Concat", present, unfilled, axis=_TOKEN_AXIS))
        return self._subgraph("any_tokens", [*nodes, *self._edit.take()], outputs)  # type: ignore[arg-type]

    def _subgraph(self, name: str, nodes: list[ir.Node], outputs: list[ir.Value]) -> ir.Graph:
        for value in outputs:
            value.dtype, value.shape = ir.DataType.FLOAT, None
        return ir.Graph([], outputs, nodes=nodes, name=self._edit.name(name))
