"""The factor rules of the standard operators, and of onnxruntime's own."""

from collections.abc import Callable, Iterable, Sequence
from string import ascii_letters

import onnx_ir as ir

from graphmill.engine import BROADCASTING, REDUCTIONS, UNARY, Site, product
from graphmill.plugins.layout.equations import Factors, Rule, factors

WHOLE_ONLY = factors("->")
LOOKUP = "ρ"  # noqa: RUF001
"""The rows of a Gather's table. A rank gives zeros for the rows that it lacks."""
_SELECTABLE = {
    ir.DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8", "INT64")
}

POOLS = "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool"
SUMS = "ReduceL1 ReduceSum ReduceSumSquare"


def _letters(site: Site, whole: Iterable[int] = ()) -> str:
    """The first input's term."""
    rank = len(site.shape())
    fixed = {axis % rank for axis in whole}
    return "".join("_" if axis in fixed else ascii_letters[axis] for axis in range(rank))


def along(axes: Callable[[Site], Iterable[int]], inputs: int = 1) -> Rule:
    """The rule of an operator that works along `axes` and is elementwise in the rest."""

    def rule(site: Site) -> Factors:
        term = _letters(site, axes(site))
        return factors(f"{','.join([term] * inputs)}->{','.join([term] * len(site.node.outputs))}")

    return rule


def _from_axis(site: Site) -> range:
    return range(site.axis(), len(site.shape()))


def _softmax_axes(site: Site) -> Iterable[int]:
    return [site.axis()] if (site.opset or 0) >= 13 else _from_axis(site)


def _padded_axes(site: Site) -> list[int]:
    pads, axes = site.dims("pads") or [], site.axes() or range(len(site.shape()))
    return [axis for i, axis in enumerate(axes) if pads[i] != 0 or pads[i + len(axes)] != 0]


def elementwise(site: Site) -> Factors:
    return factors(",".join(["..."] * len(site.node.inputs)) + "->...")


def _product(
    template: str, right: int = 1, summed: str = "k", repacked: Sequence[int] = ()
) -> Rule:
    """A product like numpy's matmul, in which either side may be a vector."""

    def rule(site: Site) -> Factors:
        m, n = ("m" * (len(site.shape(0)) > 1), "n" * (len(site.shape(right)) > 1))
        terms = template.format(a=f"...{m}k", b=f"...k{n}")
        return factors(
            f"{terms}->...{m}{n}", summed=summed, repacked=repacked, work=site.shape()[-1]
        )

    return rule


def _gemm(site: Site) -> Factors:
    a, b = "km" if site.attr("transA") else "mk", "nk" if site.attr("transB") else "kn"
    whole = "" if (site.opset or 0) >= 11 else "k"  # before that, C cannot be left out
    return factors(f"{a},{b},mn->mn", summed="k", whole=whole, added=[2])


def _einsum(site: Site) -> Factors | None:
    equation = site.attr("equation")
    left, arrow, right = equation.partition("->")
    summed = {letter for letter in left if letter.isalpha() and letter not in right}
    return factors(equation, summed="".join(sorted(summed))) if arrow else None


def _convolution(template: str, weight: int = 1, summed: str = "c") -> Rule:
    def rule(site: Site) -> Factors:
        return factors(
            template.replace("*", "_" * (len(site.shape()) - 2)),
            summed=summed,
            sizes={"g": site.attr("group")},
            added=[2] if site.position("B") == 2 else [],
            scaled={"group": "g"},
            work=product(site.shape(weight)[1:]),
        )

    return rule


def _spatial(template: str) -> Rule:
    return lambda site: factors(template.replace("*", "_" * (len(site.shape()) - 2)))


def _batch_normalization(site: Site) -> Factors | None:
    if site.attr("training_mode") or len(site.node.outputs) > 1:
        return None
    return factors("nc*,c,c,c,c->nc*".replace("*", "_" * (len(site.shape()) - 2)))


def _group_normalization(site: Site) -> Factors:
    scale, space = "(gc)" if (site.opset or 0) >= 21 else "g", "_" * (len(site.shape()) - 2)
    return factors(
        f"n(gc){space},{scale},{scale}->n(gc){space}",
        whole="c",
        sizes={"g": site.attr("num_groups")},
        scaled={"num_groups": "g"},
    )


def _reduction(site: Site) -> Factors:
    term, one_axis = _letters(site), site.attr("axis") is not None
    axes = [site.axis()] if one_axis else site.axes()
    reduced = axes or ([] if site.attr("noop_with_empty_axes") else range(len(term)))
    left = "_" if site.attr("keepdims") else ""
    after = "".join(left if axis in reduced else letter for axis, letter in enumerate(term))
    summed = "".join(term[axis] for axis in reduced) if site.node.op_type in SUMS.split() else ""
    return factors(f"{term}->{after}", summed=summed)


def _gather(site: Site) -> Factors:
    axis, rank = site.axis(), len(site.shape())
    term, indices = _letters(site), ascii_letters[rank : rank + len(site.shape(1))]
    is_table = axis == 0 and rank > 1
    rows = (
        LOOKUP if is_table and site.fact().dtype in _SELECTABLE and (site.opset or 0) >= 9 else ""
    )
    before, after = term[:axis], term[axis + 1 :]
    equation = f"{before}{rows or '_'}{after},{indices}->{before}{indices}{after}"
    return factors(equation, summed=rows, work=0)


def _transpose(site: Site) -> Factors:
    term = _letters(site)
    return factors(f"{term}->{''.join(term[axis] for axis in site.perm())}")


def _joined(site: Site, pieces: int, equal: bool) -> tuple[str, str]:
    """The terms of a tensor and of its pieces. Equal pieces can each be cut along the axis too."""
    piece = _letters(site, [] if equal else [site.axis()])
    along = piece[site.axis()]
    return piece.replace(along, f"(Z{along})") if equal else piece, ",".join([piece] * pieces)


def _split(site: Site) -> Factors:
    count, length, sizes = len(site.node.outputs), site.shape()[site.axis()], site.dims("split")
    fixed = not site.has(1) or site.fact(1).tensor is not None
    equal = (
        isinstance(length, int) and fixed and all(size * count == length for size in sizes or [])
    )
    whole, pieces = _joined(site, count, equal)
    letter = ascii_letters[site.axis()]
    scaled: dict[str | int, str] = {"split": letter, 1: letter}
    return factors(f"{whole}->{pieces}", whole="Z", sizes={"Z": count}, scaled=scaled)


def _concat(site: Site) -> Factors:
    lengths = [site.shape(index)[site.axis()] for index in range(len(site.node.inputs))]
    whole, pieces = _joined(site, len(lengths), len(set(lengths)) == 1)
    return factors(f"{pieces}->{whole}", whole="Z", sizes={"Z": len(lengths)})


def _slice(site: Site) -> Factors:
    starts = site.attr("starts")
    count = len(starts) if starts is not None else len(site.elements(1))
    term = _letters(site, site.axes() or range(count))
    return factors(f"{term}->{term}")


def _quantization(site: Site) -> Factors:
    term = _letters(site)
    if site.attr("block_size"):
        blocks = term.replace(letter := term[site.axis()], f"({letter}Z)")
        sizes = {"Z": site.attr("block_size")}
        return factors(f"{blocks},{term},{term}->{blocks}", whole="Z", sizes=sizes)
    scale = "" if site.shape(1) in ((), (1,)) else term[site.axis()]
    return factors(f"{term},{scale},{scale}->{term}")


def _attention(site: Site) -> Factors:
    """g counts the key/value heads, and q the query heads that share one."""
    query, key = site.shape(0), site.shape(1)
    rest, results = "b(gq)__,bg__,bg__,b", "bg__,bg__,b(gq)__"
    if len(query) == 4:
        equation = f"b(gq)__,bg__,bg__,{rest}->b(gq)__,{results}"
        return factors(equation, work=2 * key[2])
    groups, heads = site.attr("kv_num_heads"), site.attr("q_num_heads")
    return factors(
        f"b_(gqd),b_(gd),b_(ge),{rest}->b_(gqe),{results}",
        whole="de",
        sizes={"g": groups, "q": heads // groups},
        scaled={"kv_num_heads": "g", "q_num_heads": "gq"},
        work=2 * key[1],
    )


def _rotary_embedding(site: Site) -> Factors:
    tables = ",,bs" if site.has(3) else "bs_,bs_"
    if len(site.shape()) == 4:
        return factors(f"bhs_,{tables}->bhs_", scaled={"num_heads": "h"})
    sizes = {"h": site.attr("num_heads")}
    return factors(f"bs(hd),{tables}->bs(hd)", whole="d", sizes=sizes, scaled={"num_heads": "h"})


_REGROUP = Factors(None)

FACTORS: dict[str, Rule] = {
    **dict.fromkeys([*UNARY, *BROADCASTING, "Clip"], elementwise),
    **dict.fromkeys(POOLS.split(), _spatial("nc*->nc*")),
    **dict.fromkeys([*REDUCTIONS, "ArgMax", "ArgMin"], _reduction),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], along(_softmax_axes)),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _quantization),
    **dict.fromkeys(["DynamicQuantizeLinear", "Range", "Size", "Shape"], WHOLE_ONLY),
    "MatMul": _product("{a},{b}"),
    "MatMulInteger": _product("{a},{b},m,n", repacked=[1]),
    "QLinearMatMul": _product("{a},m,m,{b},n,n", right=3, summed="", repacked=[3]),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _convolution("n(gc)*,(gm)c*,(gm)->n(gm)*"),
    "ConvTranspose": _convolution("n(gc)*,(gc)m*,(gm)->n(gm)*"),
    "ConvInteger": _convolution("n(gc)*,(gm)c*,,(gm)->n(gm)*"),
    "QLinearConv": _convolution("n(gc)*,,,(gm)c*,(gm),(gm),,,(gm)->n(gm)*", weight=3, summed=""),
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _spatial("nc*,c,c->nc*"),
    "GroupNormalization": _group_normalization,
    "LayerNormalization": along(_from_axis, inputs=3),
    "RMSNormalization": along(_from_axis, inputs=2),
    "LpNormalization": along(lambda site: [site.axis()]),
    "LRN": _spatial("n_*->n_*"),
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "Gather": _gather,
    "Reshape": Factors(None, shape_input=1),
    "Flatten": _REGROUP,
    "Unsqueeze": _REGROUP,
    # Without axes it would also drop a dimension that is 1 only on this rank.
    "Squeeze": lambda site: _REGROUP if site.axes() else WHOLE_ONLY,
    "Transpose": _transpose,
    "Split": _split,
    "Concat": _concat,
    "Slice": _slice,
    "Pad": along(_padded_axes),
    "Expand": factors("...->...", shape_input=1),
    "ConstantOfShape": factors("->...", shape_input=0),
    "CastLike": factors("...->..."),
    "CumSum": along(lambda site: site.ints("axis") or range(len(site.shape()))),
    "TopK": along(lambda site: [site.axis()]),
    "Trilu": factors("...__->...__"),
}


# onnxruntime's own operators, which quantized and fused models have.


def _block_product(site: Site) -> Factors | None:
    """MatMulNBits. Its weight has n rows of k blocks, and a block covers b input channels.

    TileSizes and zero points come as a matrix or flat. Zero points may share bytes along k.
    """
    if site.has(4) or site.attr("weight_prepacked"):  # the blocks are not in their plain order
        return None
    per_block, whole = {1: "(nk)", 2: "nk"}, "bz"
    zero_points = per_block[len(site.shape(3))] if site.has(3) else ""
    if site.has(3) and site.fact(3).dtype != site.fact(2).dtype and site.attr("bits") != 8:
        zero_points, whole = zero_points.replace("k", "z"), "bzk"
    return factors(
        f"...(kb),nk_,{per_block[len(site.shape(2))]},{zero_points},,n->...n",
        summed="k",
        whole=whole,
        sizes={"b": site.attr("block_size")},
        added=[5],
        scaled={"K": "k", "N": "n"},
        repacked=[1, 2, 3],
        work=site.attr("K"),
    )


def _integer_product(site: Site) -> Factors | None:
    if min(len(site.shape(0)), len(site.shape(1))) < 2:
        return None
    equation = "...mk,...kn,...m_,..._n,...m_,..._n,n->...mn"
    return factors(equation, summed="k", added=[6], repacked=[1], work=site.shape()[-1])


def _dynamic_product(site: Site) -> Factors:
    """The input's scale depends on all of it, so only the weight's columns can be split."""
    leading = "_" * (len(site.shape()) - 1)
    return factors(f",_n,_n,_n,n->{leading}n", repacked=[1], work=site.shape()[-1])


def _multi_head_attention(site: Site) -> Factors | None:
    if any(len(site.shape(index)) != 3 for index in range(3)) or site.has(3) or site.has(8):
        return None
    return factors(
        "b_(hd),b_(hd),b_(he),,,bh__,bh__,bh__->b_(he),bh__,bh__,bh__",
        whole="deb" if site.has(4) else "de",  # the padding mask has many forms
        sizes={"h": site.attr("num_heads")},
        scaled={"num_heads": "h"},
        work=2 * site.shape(1)[1],
    )


def _group_query_attention(site: Site) -> Factors | None:
    """g counts the key/value heads, and q the query heads that share one."""
    if not site.has(1) or any(map(site.has, range(12, len(site.node.inputs)))):
        return None
    groups = site.attr("kv_num_heads")
    return factors(
        "__(gqd),__(gd),__(gd),_g__,_g__,,,,,,_(gq)__,(gq)->__(gqd),_g__,_g__,_(gq)__",
        whole="dq",
        sizes={"g": groups, "q": site.attr("num_heads") // groups},
        scaled={"kv_num_heads": "g", "num_heads": "g"},
        work=2 * (site.shape(1)[1] + (site.shape(3)[2] if site.has(3) else 0)),
    )


def _microsoft_rotary_embedding(site: Site) -> Factors | None:
    if site.attr("is_packed_batching"):
        return None
    if len(site.shape()) == 4:
        return factors("bh__,b_->bh__", scaled={"num_heads": "h"})
    heads = site.attr("num_heads")
    sizes = {"h": heads} if heads else {"d": 2 * site.shape(2)[1]}
    return factors("b_(hd),b_->b_(hd)", whole="d", sizes=sizes, scaled={"num_heads": "h"})


def _simplified_axes(site: Site) -> range:
    rank, axis = len(site.shape()), site.attr("axis")
    return range((-1 if axis is None else axis) % rank, rank)


_ELEMENTWISE = """
    BiasGelu FastGelu Gelu QuickGelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid
"""
_SKIP_NORMALIZATIONS = ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"]
_MICROSOFT: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), elementwise),
    **dict.fromkeys(_SKIP_NORMALIZATIONS, along(lambda site: [-1], inputs=2)),
    "DynamicQuantizeMatMul": _dynamic_product,
    "GroupQueryAttention": _group_query_attention,
    "MatMulIntegerToFloat": _integer_product,
    "MatMulNBits": _block_product,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _microsoft_rotary_embedding,
}
CONTRIB_FACTORS: dict[str, Rule] = {
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
    "SimplifiedLayerNormalization": along(_simplified_axes, inputs=2),
}
