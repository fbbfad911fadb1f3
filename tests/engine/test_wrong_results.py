"""Rewrites that are right on paper, and wrong in onnxruntime or ahead of a step function."""

import numpy as np
import onnx
import pytest

from graphmill.engine.testing import parse_model, run_passes
from tests.engine.served import assert_serves_alike, model_of
from tests.plugins.cases import REGISTRY

QUANTIZERS = [
    "QuantizeLinear(@, 0.5, uint8{128})",
    "DequantizeLinear(@, 0.5, uint8{128})",
    "QuantizeLinear(@, 0.02, uint8{128})",
    "DequantizeLinear(@, 0.02, uint8{128})",
]


def chained(nodes):
    steps = ["Sin(@)", *nodes, "Cos(@)"]
    names = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    body = " ".join(f"{names[i + 1]} = {s.replace('@', names[i])}" for i, s in enumerate(steps))
    return model_of("(float[8,8] x) => (float[8,8] y)", body)


@pytest.mark.parametrize("place", [1, 2, 3])
@pytest.mark.parametrize(
    "between",
    [
        ["Reshape(@, [8,8])"],
        ["Concat<axis=0>(@)"],
        ["Pad(@, [0,0,0,0])", "Identity(@)"],
        ["Unsqueeze(@, [0])", "Squeeze(@, [0])"],
        ["Identity(@)", "Tile(@, [1,1])", "Slice(@, [0], [8])"],
    ],
)
def test_two_quantizer_pairs_stay_apart(between, place):
    assert_serves_alike(chained([*QUANTIZERS[:place], *between, *QUANTIZERS[place:]]), [(8, 8)])


def test_a_no_op_goes_between_quantizers_with_one_scale():
    source = chained([*QUANTIZERS[:2], "Reshape(@, [8,8])", *QUANTIZERS[:2]])
    assert "same-shape" in assert_serves_alike(source, [(8, 8)])[1]


COUNTS = [[[a, b, 49 * n - a - b] for n in range(1, 9) for a in range(12) for b in (0, 7, 20)]]
ONES = "float[3,1]{1,1,1}"


@pytest.mark.parametrize(
    "step",
    [
        "y = Floor(q)",
        "i = Cast<to=7>(q) y = Cast<to=1>(i)",
        "r = Relu(q) e = GreaterOrEqual(r, 2.0) y = Cast<to=1>(e)",
        "o = Mul(q, 0.0) p = Add(o, 2.0) c = Concat<axis=1>(q, p) i = ArgMax<axis=1>(c) y = Cast<to=1>(i)",  # noqa: E501
    ],
)
@pytest.mark.parametrize(
    "arithmetic",
    [
        f"s = MatMul(x, {ONES}) q = Div(s, 49.0)",
        f"s = Gemm(x, {ONES}, float[1]{{49}}) q = Div(s, float[1]{{49}})",
        f"s = MatMul(x, {ONES}) t = Transpose(s) u = Div(t, 49.0) q = Transpose(u)",
        "s = MatMul(x, float[3,2]{1,0.3,1,0.7,1,0.9}) t = Div(s, 49.0) q = Slice(t, [0], [1], [1])",
        f"s = MatMul(x, {ONES}) t = Sub(s, 98.0) a = Add(t, 49.0) k = Clip(a, 0.0, 49.0) q = Div(k, 49.0)",  # noqa: E501
    ],
)
def test_exact_arithmetic_stays_exact_ahead_of_a_step(arithmetic, step):
    source = model_of("(float[N,3] x) => (float[N,1] y)", f"{arithmetic} {step}")
    assert_serves_alike(source, COUNTS)


@pytest.mark.parametrize(
    "body",
    [
        f"s = MatMul(x, {ONES}) q = Div(s, 49.0) y = Tanh(q)",
        f"s = MatMul(x, {ONES}) q = Div(s, 4.0) y = Floor(q)",
        "s = MatMul(x, float[3,1]{0.3,0.7,0.9}) q = Div(s, 49.0) y = Floor(q)",
        f"s = MatMul(x, {ONES}) q = Div(s, 49.0) r = Relu(q) m = MatMul(r, float[1,1]{{0.3}}) y = Floor(m)",  # noqa: E501
    ],
)
def test_a_scale_is_folded_where_no_step_relies_on_exactness(body):
    source = model_of("(float[N,3] x) => (float[N,1] y)", body)
    assert "fold-scale" in run_passes(source, REGISTRY)[1]


@pytest.mark.parametrize(
    "body",
    [
        "h = Cast<to=10>(-3.4e38) m = Mul(x, h)",
        "h = CastLike(float[2]{1,70000}, x) m = Mul(x, h)",
        "h = Cast<to=10>(#100000) m = Mul(x, h)",
        "h = Cast<to=10>(1.0e-12) d = Add(x, h) m = Div(x, d)",
        "h = Cast<to=10>(300.0) s = Mul(h, h) m = Mul(x, s)",
    ],
)
def test_a_number_that_float16_cannot_hold_is_not_stored_as_one(body):
    source = model_of("(float16[2] x) => (float[2] y)", f"{body} y = Cast<to=1>(m)")
    assert_serves_alike(source, [[0, 0.5]], [[0.5, 0]])


SEARCH = """<ir_version: 10, opset_import: ["" : 17, "own" : 1]>
g (float[N] input_ids) => (float[N] logits) <float[2] w = {1, 2}> {
    kept = Identity(input_ids)
    twice = Add(input_ids, input_ids)
    logits = own.Search<
        encoder = e (float[N] input_ids) => (float[N] logits) {
            t = Add(input_ids, kept) logits = Identity(t) },
        decoder = d (float[N] input_ids, float[1,12,P,64] past)
            => (float[N] logits, float[1,12,T,64] present) <float a = {2}, float c = {3}> {
            k = Mul(a, c) logits = Mul(input_ids, k) present = Neg(past) }
    >(twice)
}"""


def test_an_unknown_operators_subgraphs_keep_their_interface():
    source = parse_model(SEARCH)
    result, fired = run_passes(source, REGISTRY)
    before, after = ({a.name: a.g for a in m.graph.node[-1].attribute} for m in (source, result))
    for name, graph in before.items():
        assert (after[name].input, after[name].output) == (graph.input, graph.output)
    assert fired["fold-constants"] == 1
    (six,) = after["decoder"].initializer  # and not of the graph around it
    assert np.array_equal(onnx.numpy_helper.to_array(six), 6)
    assert list(after["encoder"].node[0].input) == ["input_ids", "kept"]


GREEDY = """<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>
g (int32[B,S] input_ids, int32[1] max_length) => (int32[B,L] sequences) {
    sequences = com.microsoft.GreedySearch<eos_token_id = 0, pad_token_id = 0, decoder = d (
        int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask,
        float[2,B,1,P,3] past_0
    ) => (float[B,S,3] logits, float[2,B,1,T,3] present_0)
    <float[3,3] table = {0,1,0, 0,0,1, 0,2,1}, float two = {2}, int64[2] axes = {0,2}> {
        rows = Gather(table, input_ids) scaled = Mul(rows, two) logits = Identity(scaled)
        one = Unsqueeze(scaled, axes) both = Concat<axis=0>(one, one)
        present_0 = Concat<axis=3>(past_0, both)
    }>(input_ids, max_length)
}"""


def test_a_search_over_a_decoder_still_runs():
    _, fired = assert_serves_alike(parse_model(GREEDY), [[[1, 2], [2, 1]], [6]])
    assert "fold-scale" in fired
