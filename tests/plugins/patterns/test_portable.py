"""What a default result keeps for other tools. `tests/downstream` runs the tools themselves."""

from collections import Counter

import pytest

from tests.engine.served import assert_serves_alike, model_of

HEAD = "(float[N,M,2] x, float[N,1,1,M] mask) => (float[N,2,M,1] y)"
HEADS = " ".join(
    f"""{n}m = MatMul(x, float[2,2]{{{i},0.3,0.7,0.2}}) {n}a = Add({n}m, float[2]{{0.1,{i}}})
    {n}r = Reshape({n}a, [0,0,2,1]) {n} = Transpose<perm=[0,2,{order}]>({n}r)"""
    for i, (n, order) in enumerate([("q", "1,3"), ("k", "3,1"), ("v", "1,3")], start=1)
)
WEIGHTED = "z = Add(s, mask) p = Softmax(z) y = MatMul(p, v)"


def before_softmax(model):
    makers = {node.output[0]: node for node in model.graph.node}
    scores = makers[makers["z"].input[0]]
    return scores.op_type, makers[scores.input[0]].op_type


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ("t = MatMul(q, k) s = Div(t, 1.414)", "Div"),
        ("a = Mul(q, 0.84) c = Mul(k, 0.84) s = MatMul(a, c)", "Mul"),
    ],
)
def test_berts_attention_keeps_its_scale_after_the_product(scores, kept):
    source, run = model_of(HEAD, f"{HEADS} {scores} {WEIGHTED}"), [(2, 3, 2), (2, 1, 1, 3)]
    assert before_softmax(assert_serves_alike(source, run)[0]) == (kept, "MatMul")
    result, _ = assert_serves_alike(source, run, target="onnxruntime")
    assert before_softmax(result) == ("MatMul", "Transpose")


@pytest.mark.parametrize(("target", "biases"), [("standard", 3), ("onnxruntime", 1)])
def test_each_layer_keeps_a_bias_of_its_own(target, biases):
    text = """a = Gemm(x, float[1,1]{3}, float[1]{2}) c = Gemm(a, float[1,1]{4}, float[1]{2})
        copy = Identity(k1) y = Gemm(c, float[1,1]{5}, copy)"""
    source = model_of("(float[N,1] x) => (float[N,1] y)", text)
    result, _ = assert_serves_alike(source, [(2, 1)], target=target)
    assert Counter(node.op_type for node in result.graph.node) == {"Gemm": 3}
    assert len({node.input[2] for node in result.graph.node}) == biases
