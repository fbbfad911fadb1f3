"""Types and shapes of the common com.microsoft operators, which ONNX's inference does not know."""

import onnx_ir as ir

from graphmill.engine.shapes.dims import unknown
from graphmill.engine.shapes.rules import Facts, broadcast_shapes, conv, matmul
from graphmill.engine.shapes.site import Fact, ShapeRule, Site


def _like_input(site: Site) -> Fact:
    return Fact(site.fact().dtype, site.shape())


def _skip_normalization(site: Site) -> Facts:
    return [_like_input(site), None, None, _like_input(site)]


def _embedding(site: Site) -> Facts:
    embedded = Fact(site.fact(2).dtype, (*site.shape(), site.shape(2)[1]))
    return [embedded, Fact(ir.DataType.INT32, site.shape()[:1]), embedded]


def _attention(site: Site) -> Fact:
    sizes = site.attr("qkv_hidden_sizes")
    packed = site.shape(1)[1]
    hidden = sizes[2] if sizes else packed // 3 if isinstance(packed, int) else unknown()
    return Fact(site.fact().dtype, (*site.shape()[:2], hidden))


def _quantized_attention(site: Site) -> Fact:
    return Fact(site.fact(2).dtype, _attention(site).shape)


def _multi_head_attention(site: Site) -> Fact:
    value = site.shape(2) if site.has(2) else ()
    return Fact(site.fact().dtype, (*site.shape()[:2], value[2] if len(value) == 3 else unknown()))


def _group_query_attention(site: Site) -> Facts:
    query, groups = site.shape(), site.attr("kv_num_heads")
    result = Fact(site.fact().dtype, (*query[:2], query[2] if site.has(1) else unknown()))
    dtype = site.fact(3).dtype if site.has(3) else None
    return [result, *(Fact(dtype, (query[0], groups, unknown(), unknown())) for _ in range(2))]


def _fused_matmul(site: Site) -> Fact:
    a, b = site.shape(0), site.shape(1)
    if site.attr("transBatchA") or site.attr("transBatchB") or min(len(a), len(b)) < 2:
        return Fact(site.fact().dtype)
    rows, columns = a[-1 if site.attr("transA") else -2], b[-2 if site.attr("transB") else -1]
    return Fact(site.fact().dtype, (*broadcast_shapes(a[:-2], b[:-2]), rows, columns))


def _matmul_bnb4(site: Site) -> Fact:
    columns = site.attr("K" if site.attr("transB") == 0 else "N")
    return Fact(site.fact().dtype, (*site.shape()[:-1], columns))


def _quantized_pair(site: Site) -> Fact:
    return Fact(site.fact().dtype, broadcast_shapes(site.shape(0), site.shape(3)))


def _fused_conv(site: Site) -> Fact | None:
    return Fact(site.fact().dtype, conv(site)) if site.attr("auto_pad") else None


_MICROSOFT: dict[str, ShapeRule] = {
    **dict.fromkeys(
        ["BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding", "GroupNorm"], _like_input
    ),
    **dict.fromkeys(["QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"], _like_input),
    "Attention": _attention,
    "DynamicQuantizeMatMul": lambda site: Fact(ir.DataType.FLOAT, matmul(site)),
    "EmbedLayerNormalization": _embedding,
    "FusedConv": _fused_conv,
    "FusedMatMul": _fused_matmul,
    "GroupQueryAttention": _group_query_attention,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulIntegerToFloat": lambda site: Fact(site.fact(2).dtype, matmul(site)),
    "MatMulNBits": lambda site: Fact(site.fact().dtype, (*site.shape()[:-1], site.attr("N"))),
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantized_attention,
    "QLinearAdd": _quantized_pair,
    "QLinearMul": _quantized_pair,
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
}
RULES: dict[str, ShapeRule] = {
    **{f"com.microsoft.{op}": rule for op, rule in _MICROSOFT.items()},
    # onnxruntime keeps this one in the standard domain, though the standard has no such operator.
    "SimplifiedLayerNormalization": lambda site: Fact(site.fact(1).dtype, site.shape()),
}
