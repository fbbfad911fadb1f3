"""Recognize the attention that extends a pair of caches and reads them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphmill.engine import Shapes, constant, op_name

_MOVES = {"Expand", "Identity", "Reshape", "Transpose", "Unsqueeze"}
_GUARDS = {"Dropout", "Identity", "IsNaN", "Reshape", "ThresholdedRelu", "Where"}
"""What exporters put between a Softmax and its product. None changes a row that sees a token."""
_HEAD_SIZE_STEP = 8  # GroupQueryAttention takes no other sizes
_ABSORBING = -1e4


class Unsuited(Exception):
    """Why a cache cannot be updated in place."""


@dataclass
class AttentionLayer:
    """Softmax(query · keysᵀ · scale + biases) · values, over the cached and the new tokens."""

    pasts: list[ir.Value] = field(default_factory=list)
    news: list[ir.Value] = field(default_factory=list)
    presents: list[ir.Value] = field(default_factory=list)
    """Each of the three has the keys, then the values."""
    query: ir.Value | None = None
    result: ir.Value | None = None
    heads: int = 0
    groups: int = 0
    size: int = 0
    """The heads of the queries, those of the keys and values, and the size of each."""
    scale: float = 1.0
    biases: list[tuple[ir.Value, bool | None]] = field(default_factory=list)
    """Numbers to add, with None; or a condition, with the value that it has where a token shows."""
    nodes: set[ir.Node] = field(default_factory=set)
    """All that reads the caches' contents, up to the result."""


def find_layer(
    past: ir.Value, presents: Mapping[ir.Value, ir.Value], shapes: Shapes
) -> AttentionLayer:
    """The layer that reads the cache `past`. `presents` has each cache's next value."""
    node = presents[past].producer()
    if node and op_name(node) == "Attention" and past in node.inputs[4:6]:
        layer = _from_operator(node, shapes)
    elif node and op_name(node) == "Concat":
        layer = _from_nodes(_last_node(presents[past]), shapes)
    else:
        raise Unsuited(f"its next value comes from {op_name(node) if node else 'no node'}")
    if [presents.get(cache) for cache in layer.pasts] != layer.presents or past not in layer.pasts:
        raise Unsuited("its attention reads something else than the caches that are fed back")
    layer.groups, layer.size = sizes = _size(shapes, past, 1), _size(shapes, past, 3)
    for cache in layer.pasts:
        if cache.dtype is not ir.DataType.FLOAT:
            raise Unsuited("it is not of the type float")
        if (_size(shapes, cache, 1), _size(shapes, cache, 3)) != sizes or layer.heads % sizes[0]:
            raise Unsuited("its keys, values and queries do not have heads of one shape")
    if layer.size % _HEAD_SIZE_STEP:
        raise Unsuited(f"a head's size is not a multiple of {_HEAD_SIZE_STEP}")
    inner = [value for node in layer.nodes for value in node.outputs if value is not layer.result]
    for value in (*layer.pasts, *inner):
        strays = [user for user in _readers(value) if user not in layer.nodes]
        if strays or (value.is_graph_output() and value not in layer.presents):
            raise Unsuited(f"{value.name!r} is also read outside its attention")
    return layer


def _readers(value: ir.Value) -> list[ir.Node]:
    return [use.node for use in value.uses() if op_name(use.node) != "Shape"]


def _last_node(present: ir.Value) -> ir.Node:
    """Follow a cache to the product with the values, or to an Attention operator."""
    value = present
    while readers := _readers(value):
        node = readers[-1]
        source = node.inputs[1] if op_name(node) == "MatMul" else None
        if op_name(node) == "Attention" or (source and _weights(node.inputs[0])):
            return node
        value = node.outputs[0]
    raise Unsuited("no attention reads it")


def _weights(value: ir.Value | None) -> list[ir.Node]:
    """The nodes from a Softmax to `value`, the Softmax last. Empty if there is none."""
    nodes = []
    while value and (node := value.producer()) and op_name(node) in (*_GUARDS, "Softmax"):
        nodes.append(node)
        if op_name(node) == "Softmax":
            return nodes
        if op_name(node) == "Where":
            test = node.inputs[0].producer() if node.inputs[0] else None
            if not test or op_name(test) != "IsNaN":
                break
            nodes.append(test)
        value = node.inputs[2 if op_name(node) == "Where" else 0]
    return []


def _from_operator(node: ir.Node, shapes: Shapes) -> AttentionLayer:
    query, keys, values, mask, *pasts = (*node.inputs, None, None, None)[:6]
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    heads = settings.pop("q_num_heads", None) or _size(shapes, query, 1)
    scale, is_causal = settings.pop("scale", None), settings.pop("is_causal", 0)
    settings.pop("kv_num_heads", None)
    if any(settings.values()) or (is_causal and not pasts[0]) or any(node.inputs[6:]):
        raise Unsuited("its Attention node has a setting that GroupQueryAttention lacks")
    layer = AttentionLayer(query=query, result=node.outputs[0], heads=heads, nodes={node})
    if pasts[0] and pasts[1] and keys and values:
        layer.pasts, layer.news = [pasts[0], pasts[1]], [keys, values]
        layer.presents = [*node.outputs[1:3]]
    else:
        _add_cache(layer, keys)
        _add_cache(layer, values)
    layer.scale *= scale or _size(shapes, layer.pasts[0], 3) ** -0.5
    if mask:
        layer.biases.append((mask, shapes.fact(mask).dtype is ir.DataType.BOOL or None))
    return layer


def _from_nodes(last: ir.Node, shapes: Shapes) -> AttentionLayer:
    if op_name(last) == "Attention":
        return _from_operator(last, shapes)
    *guards, softmax = _weights(last.inputs[0])
    if len(shapes.fact(softmax.outputs[0]).shape or ()) != 4:
        raise Unsuited("its scores do not have the shape [batch, heads, new tokens, all tokens]")
    if softmax.attributes.get_int("axis", -1) not in (-1, 3):
        raise Unsuited("its Softmax is not over the tokens")
    layer = AttentionLayer(
        heads=_size(shapes, softmax.outputs[0], 1), nodes={last, *guards, softmax}
    )
    product = _read_scores(layer, softmax.inputs[0])
    _add_cache(layer, product.inputs[1])
    key_scale, layer.query, layer.result = layer.scale, product.inputs[0], last.outputs[0]
    _add_cache(layer, last.inputs[1])
    if layer.scale != key_scale:
        raise Unsuited("its values are scaled")
    return layer


def _read_scores(layer: AttentionLayer, value: ir.Value | None) -> ir.Node:
    """Note the scale and the masks on the way back to the product of queries and keys."""
    while value and (node := value.producer()):
        layer.nodes.add(node)
        name, factor = op_name(node), _factor(node)
        if name == "MatMul":
            return node
        if factor or name in ("Reshape", "Identity"):
            layer.scale *= factor or 1.0
            value = next(operand for operand in node.inputs if constant(operand) is None)
            continue
        operands = [*node.inputs[name == "Where" :]]
        scores = [operand for operand in operands if _comes_from_cache(operand)]
        if name not in ("Add", "Sum", "Where") or len(scores) != 1 or layer.scale != 1:
            break
        value = scores[0]
        others = [operand for operand in operands if operand and operand is not value]
        if name != "Where":
            layer.biases += [(other, None) for other in others]
        elif (fill := _number(others[0])) is not None and fill <= _ABSORBING and node.inputs[0]:
            layer.biases.append((node.inputs[0], value is node.inputs[1]))
        else:
            break
    raise Unsuited("its scores are not a scaled product with masks")


def _comes_from_cache(value: ir.Value | None, steps: int = 6) -> bool:
    """Whether a product of two computed values lies a few steps behind `value`."""
    if not value or not steps or not (node := value.producer()):
        return False
    if op_name(node) == "MatMul":
        return all(constant(operand) is None for operand in node.inputs)
    operands = node.inputs[:1] if op_name(node) == "Reshape" else node.inputs
    is_on_path = op_name(node) in ("Add", "Div", "Identity", "Mul", "Reshape", "Sum", "Where")
    return is_on_path and any(_comes_from_cache(operand, steps - 1) for operand in operands)


def _add_cache(layer: AttentionLayer, value: ir.Value | None) -> None:
    """Go back from an operand, past the repeating of heads, to the Concat that extends a cache."""
    while value and (node := value.producer()):
        layer.nodes.add(node)
        if op_name(node) == "Concat" and node.attributes.get_int("axis") in (2, -2):
            past, new, *more = node.inputs
            if more or not past or not new:
                break
            layer.pasts.append(past)
            layer.news.append(new)
            layer.presents.append(value)
            return
        if not (factor := _factor(node)) and op_name(node) not in _MOVES:
            break
        layer.scale *= factor or 1.0
        value = next(operand for operand in node.inputs if constant(operand) is None)
    raise Unsuited("it does not only grow at its end before its attention reads it")


def _factor(node: ir.Node) -> float | None:
    """The number by which a Mul or Div scales its other operand."""
    first, second = (*map(_number, node.inputs), None, None)[:2]
    if op_name(node) == "Mul":
        return first or second
    return 1 / second if op_name(node) == "Div" and second else None


def _number(value: ir.Value | None) -> float | None:
    tensor = constant(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _size(shapes: Shapes, value: ir.Value | None, axis: int) -> int:
    shape = shapes.fact(value).shape if value else None
    if not shape or len(shape) != 4 or not isinstance(size := shape[axis], int):
        raise Unsuited("the number and size of its heads are not fixed")
    return size


def shape_readers(layer: AttentionLayer) -> Iterator[ir.Node]:
    """The Shape nodes that look at a cache, or at a value that is computed from one."""
    inner = (value for node in layer.nodes for value in node.outputs if value is not layer.result)
    for value in (*layer.pasts, *inner):
        yield from (use.node for use in value.uses() if op_name(use.node) == "Shape")
