"""Each rule offers the splits that it should, and every one of them computes the same."""

import pytest

from graphmill.plugins.layout import factors
from graphmill.plugins.reshard.layouts import Mesh
from tests.plugins.layout import rig


def case(splits, inputs, call, constants="", outputs="float y", opset=18):
    """`splits` counts the ways to split the last node over two devices."""
    names = ", ".join(output.split()[1] for output in outputs.split(","))
    *before, last = call.split(";")
    declared = ", ".join(output.replace(" ", "[] ", 1) for output in outputs.split(", "))
    held = f"<{constants}>" if constants else ""
    text = f"g ({inputs}) => ({declared}) {held} {{ {' '.join(before)} {names} = {last} }}"
    if "com.microsoft" in call:
        text = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {text}'
    return pytest.param(text, opset, splits, id=f"{last.strip()} of {inputs}"[:70])


IMAGE = "float[n,4,5,5] x"
TWO, THREE = "float y, float z", "float y, float z, float w"
CACHE = "float[n,3,p,4] pk, float[n,3,p,4] pv"
CASES = [
    case(3, "float[n,1,5] x, float[4,1] B", "Add(x, B)"),
    case(1, "float[n,4] x, float[m,4] z", "Add(x, z)"),  # n or m might be 1
    case(2, "bool[n,1] c, float[n,5] x, float S", "Where(c, x, S)"),
    case(4, "float[n,3,5] x, float[5,4] W", "MatMul(x, W)"),
    case(2, "float[5] x, float[5,4] W", "MatMul(x, W)"),
    case(3, "float[2,3,5] x, float[5] W", "MatMul(x, W)"),
    case(2, "float[3,n] x, float[n,4] z", "MatMul(x, z)"),  # a dynamic sum stays whole
    case(0, "float[4,4] x", "MatMul(x, x)"),
    case(4, "float[n,3,5] x, float[7,5] W", "t = Transpose(W); MatMul(x, t)"),
    case(3, "float[n,5] x, float[4,5] W, float[4] B", "Gemm<transB=1, beta=2.0>(x, W, B)"),
    case(3, "float[5,3] x, float[5,4] W, float[3,1] B", "Gemm<transA=1>(x, W, B)"),
    case(2, "float[n,5] x, float[5,4] W, float[4] B", "Gemm(x, W, B)", opset=9),
    case(4, "float[n,3,5] x, float[5,4] W", 'Einsum<equation="...ij,jk->...ki">(x, W)'),
    case(1, "float[4,4,3] x", 'Einsum<equation="iij->j">(x)'),
    case(
        3,
        "uint8[n,6] x, uint8[6,4] W, uint8 A, uint8[4] B",
        "MatMulInteger(x, W, A, B)",
        "",
        "int32 y",
    ),
    case(
        2,
        "uint8[n,6] x, uint8[6,4] W, float POS, uint8 Z, float[4] POS2, uint8[4] Z2",
        "QLinearMatMul(x, POS, Z, W, POS2, Z2, POS, Z)",
        outputs="uint8 y",
    ),
    case(3, f"{IMAGE}, float[3,4,3,3] W, float[3] B", "Conv<pads=[1,1,1,1]>(x, W, B)"),
    case(4, f"{IMAGE}, float[6,2,3,3] W, float[6] B", "Conv<group=2>(x, W, B)"),
    case(2, "float[n,5,7] x, float[5,1,3] W", "Conv<group=5>(x, W)"),
    case(4, f"{IMAGE}, float[4,3,2,2] W, float[6] B", "ConvTranspose<group=2>(x, W, B)"),
    case(3, "uint8[n,4,5] x, uint8[3,4,2] W, uint8 Z", "ConvInteger(x, W, Z)", "", "int32 y"),
    case(
        2,
        "uint8[n,4,5] x, uint8[3,4,2] W, float POS, uint8 Z, float[3] POS2, int32[3] B",
        "QLinearConv(x, POS, Z, W, POS2, Z, POS, Z, B)",
        outputs="uint8 y",
    ),
    case(2, IMAGE, "MaxPool<kernel_shape=[2,2]>(x)"),
    case(0, IMAGE, "MaxPool<kernel_shape=[2,2]>(x)", outputs="float y, int64 i"),
    case(2, IMAGE, "GlobalAveragePool(x)"),
    case(1, IMAGE, "LRN<size=3>(x)"),
    case(2, f"{IMAGE}, float[4] S, float[4] POS", "BatchNormalization(x, S, S, S, POS)"),
    case(2, f"{IMAGE}, float[4] S", "InstanceNormalization(x, S, S)"),
    case(2, "float[n,6,5] x, float[6] S", "GroupNormalization<num_groups=3>(x, S, S)", opset=21),
    case(2, "float[n,3,4] x, float[4] S", "LayerNormalization(x, S, S)"),
    case(1, "float[n,3,4] x, float[3,4] S", "LayerNormalization<axis=1>(x, S)", outputs=THREE),
    case(2, "float[n,3,4] x, float[4] S", "RMSNormalization(x, S)", opset=23),
    case(2, "float[n,3,4] x", "Softmax<axis=1>(x)"),
    case(1, "float[n,3,4] x", "Softmax(x)", opset=11),
    case(3, "float[n,3,4] x", "ReduceSum<keepdims=0>(x, a)", "int64[1] a = {-2}"),
    case(2, "float[3,4] x", "ReduceSumSquare<keepdims=0>(x)"),
    case(2, "float[n,3,4] x", "ReduceMean<axes=[1]>(x)", opset=13),
    case(1, "float[n,4] x", "ArgMax<axis=1>(x)", outputs="int64 y"),
    case(1, "float[n,4] x", "CumSum(x, a)", "int64 a = {1}"),
    case(1, "float[n,4] x", "TopK(x, k)", "int64[1] k = {2}", "float y, int64 i"),
    case(1, "float[n,4,4] x", "Trilu(x)"),
    case(1, "float[n,4] x", "Pad(x, p)", "int64[4] p = {0,1,0,0}"),
    case(4, "int64[n,3] i, float[7,4] T", "j = Sub(i, two); Gather(T, j)", "int64 two = {2}"),
    case(4, "int64[n] i, float[7,4,2] T", "Gather(T, i)", opset=11),
    case(2, "float[n,5,4] x", "Gather<axis=1>(x, i)", "int64 i = {1}"),
    case(3, "float[n,3,4] x", "Transpose<perm=[2,0,1]>(x)"),
    case(3, "float[n,12] x", "Reshape(x, s)", "int64[3] s = {0,3,4}"),
    case(3, "float[n,3,4] x", "Reshape(x, s)", "int64[2] s = {-1,4}"),
    case(2, "float[6,8] x", "Reshape(x, s)", "int64[2] s = {8,6}"),
    case(4, "float[2,4,4] x", "Reshape(x, s)", "int64[3] s = {4,0,2}"),
    case(3, "float[n,3,4] x", "s = Shape(x); f = Flatten<axis=2>(x); Reshape(f, s)"),
    case(2, "float[n,1,2] x", "Squeeze(x, a)", "int64[1] a = {1}"),
    case(0, "float[2,1,2] x", "Squeeze(x)"),
    case(2, "float[n,2] x", "Unsqueeze(x, a)", "int64[1] a = {1}"),
    case(2, "float[n,9] x", "Split<axis=1, num_outputs=3>(x)", outputs=THREE),
    case(2, "float[n,6] x", "Split<axis=1>(x, s)", "int64[2] s = {3,3}", TWO),
    case(2, "float[n,6] x", "Split<axis=1, split=[3,3]>(x)", outputs=TWO, opset=11),
    case(1, "float[n,6] x", "Split<axis=1>(x, s)", "int64[2] s = {2,4}", TWO),
    case(1, "float[n,7] x", "Split<axis=1, num_outputs=2>(x)", outputs=TWO),
    case(2, "float[n,3] x, float[n,3] z", "Concat<axis=-1>(x, z)"),
    case(2, "float[n,3] x, float[n,3] z", "Concat<axis=0>(x, z)"),
    case(1, "float[n,3] x, float[n,2] z", "Concat<axis=1>(x, z)"),
    case(
        1,
        "float[n,4] x",
        "Slice(x, a, b, c, a)",
        "int64[1] a = {-1}, int64[1] b = {-9}, int64[1] c = {1}",
    ),
    case(3, "float[n,1,4] x", "Expand(x, s)", "int64[2] s = {3,1}"),
    case(2, "float[n,4] x, float[4] V", "s = Shape(x); Expand(V, s)"),
    case(2, "float[n,4] x", "s = Shape(x); ConstantOfShape<value=float[1] {2}>(s)"),
    case(2, "int8[3,4] W, float[4] POS", "DequantizeLinear(W, POS)"),
    case(2, "int8[3,4] W, float[3,2] POS", "DequantizeLinear<block_size=2>(W, POS)", opset=21),
    case(2, "float[n,4] x, float POS", "QuantizeLinear(x, POS)", outputs="uint8 y"),
    case(0, "float[n,4] x", "DynamicQuantizeLinear(x)", outputs="uint8 y, float s, uint8 z"),
    case(
        3,
        "float[n,6,s,4] q, float[n,3,s,4] k, float[n,1,s,s] m",
        "Attention(q, k, k, m)",
        opset=23,
    ),
    case(
        2,
        f"float[n,s,24] q, float[n,s,12] k, {CACHE}",
        'Attention<q_num_heads=6, kv_num_heads=3, is_causal=1>(q, k, k, "", pk, pv)',
        outputs=THREE,
        opset=23,
    ),
    case(3, "float[n,3,s,4] x, float[n,s,2] c", "RotaryEmbedding(x, c, c)", opset=23),
    case(
        3,
        "float[n,s,12] x, float[5,2] C, int64[n,s] i",
        "RotaryEmbedding<num_heads=3>(x, C, C, i)",
        opset=23,
    ),
]
NBITS = "com.microsoft.MatMulNBits<N=6, block_size=16, accuracy_level=4"
FLOAT_PRODUCT = "com.microsoft.MatMulIntegerToFloat(x, W, POS, POS2, Z"
CASES += [
    case(1, "int8[3,5] W, float[3,3] POS", "DequantizeLinear<block_size=2>(W, POS)", opset=21),
    case(3, "int64[n] i, int8[4,7] T", "t = Transpose(T); Gather(t, i)", outputs="int8 y"),
    case(
        3,
        "float[n,48] x, uint8[6,3,16] W, float[6,3] POS, uint8[6,3] Z, float[6] B",
        f'{NBITS}, K=48, bits=8>(x, W, POS, Z, "", B)',
    ),
    case(3, "float[n,48] x, uint8[6,3,8] W, float[18] POS", f"{NBITS}, K=48, bits=4>(x, W, POS)"),
    case(2, "float[n,40] x, uint8[6,3,8] W, float[18] POS", f"{NBITS}, K=40, bits=4>(x, W, POS)"),
    case(
        2,
        "float[n,48] x, uint8[6,3,8] W, float[18] POS, uint8[12] Z",
        f"{NBITS}, K=48, bits=4>(x, W, POS, Z)",
    ),
    case(
        4,
        "uint8[n,3,5] x, int8[5,4] W, float POS, float[4] POS2, uint8 Z, float[4] B",
        f'{FLOAT_PRODUCT}, "", B)',
    ),
    case(
        1,
        "float[n,5] x, int8[5,4] W, float[4] POS, float[4] B",
        'com.microsoft.DynamicQuantizeMatMul(x, W, POS, "", B)',
    ),
    case(
        2,
        "float[n,s,12] q, float[n,m,12] k, float[n,m,6] v, float[1,3,s,m] a",
        'com.microsoft.MultiHeadAttention<num_heads=3>(q, k, v, "", "", a)',
    ),
    case(
        1,
        "float[1,2,48] q, float[1,2,24] k, float[1,3,4,8] p",
        "com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=3>(q, k, k, p, p, a, b)",
        "int32[1] a = {5}, int32 b = {6}",
        THREE,
    ),
    case(
        2,
        "float[n,3,s,4] x, int64[n,s] i, float[5,2] C",
        "com.microsoft.RotaryEmbedding(x, i, C, C)",
    ),
    case(
        2,
        "float[n,s,12] x, int64[n,s] i, float[5,2] C",
        "com.microsoft.RotaryEmbedding(x, i, C, C)",
    ),
    case(2, "float[n,3,4] x, float[4] S", "com.microsoft.SkipLayerNormalization(x, x, S, S)"),
    case(2, "float[n,4] x, float[4] B", "com.microsoft.BiasGelu(x, B)"),
]


@pytest.mark.parametrize(("text", "opset", "splits"), CASES)
def test_every_split_computes_the_same(text, opset, splits):
    model, mesh = rig.build(text, opset), Mesh.parse("x=2")
    program = rig.program_for(model, {"n": 4, "m": 4, "s": 4})
    strategies = rig.all_strategies(program, mesh)
    last = program.ops[-1]
    assert not program.without_rule
    assert len(strategies[last]) - 1 == splits
    for strategy in strategies[last][1:]:
        chosen = {op: own[0] for op, own in strategies.items()} | {last: strategy}
        rig.assert_runs(rig.ranks_for(rig.forced(program, mesh, chosen)), model, {"n": 3}, {"n": 1})


@pytest.mark.parametrize(
    ("equation", "summed"), [("mk,kn", ""), ("m(k->m", ""), ("m...k->m", ""), ("mk->mk", "k")]
)
def test_a_senseless_rule_is_refused(equation, summed):
    with pytest.raises(ValueError, match=r"cannot read|must be in inputs"):
        factors(equation, summed=summed)
