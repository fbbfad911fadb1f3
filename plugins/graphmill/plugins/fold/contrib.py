"""onnxruntime's own operators whose outputs depend on nothing but their inputs.

Left out are those that draw random numbers, and those that may update a cache in place.
"""

from graphmill.engine import OperatorFacts

_PURE = """
    BiasAdd BiasGelu BiasSoftmax BiasSplitGelu CDist DequantizeLinear DynamicQuantizeLSTM
    DynamicQuantizeMatMul EmbedLayerNormalization ExpandDims FastGelu FusedConv FusedGemm
    FusedMatMul GatherBlockQuantized GatherND Gelu GemmFastGelu GridSample GroupNorm Inverse
    MatMulBnb4 MatMulInteger16 MatMulIntegerToFloat MatMulNBits MurmurHash3 NhwcMaxPool Pad QGemm
    QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool
    QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu
    Range RotaryEmbedding SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization
    TransposeMatMul Trilu"""

FACTS = {f"com.microsoft.{name}": OperatorFacts(pure=True) for name in _PURE.split()}
