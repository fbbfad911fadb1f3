"""The factor rules of onnxruntime's own operators, which quantized and fused models have."""

from graphmill.engine import Site
from graphmill.plugins.layout.equations import Factors, Rule, factors
from graphmill.plugins.layout.rules import along, elementwise


def _block_product(site: Site) -> Factors | None:
    """MatMulNBits. Its weight has n rows of k blocks, and a block covers b input channels.

    Scales and zero points come as a matrix or flat. Zero points may share bytes along k.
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


def _rotary_embedding(site: Site) -> Factors | None:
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
    "RotaryEmbedding": _rotary_embedding,
}
CONTRIB_FACTORS: dict[str, Rule] = {
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
    "SimplifiedLayerNormalization": along(_simplified_axes, inputs=2),
}
