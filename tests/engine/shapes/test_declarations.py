"""A result declares only the shapes that are proved."""

import numpy as np
import pytest
from onnx.helper import make_tensor_value_info

from graphmill.engine import Settings, optimize
from graphmill.engine.testing import parse_model
from tests.engine.served import assert_serves_alike, declared, feed, model_of, served

UPSCALE = 'big = Resize<mode="nearest">(x, , float[4]{1,1,2,2}) y = Relu(big)'


def described(model, **shapes):
    model.graph.value_info.extend(make_tensor_value_info(n, 1, s) for n, s in shapes.items())
    return model


def test_fixing_a_dimension_derives_its_namesakes_inside_and_in_the_outputs():
    source = model_of("(float[1,1,height,width] x) => (float[1,1,height,width] y)", UPSCALE)
    described(source, big=[1, 1, "height", "width"])
    result, _ = assert_serves_alike(source, [(1, 1, 4, 3)], dims={"height": 4})
    assert declared(result.graph.input[0]) == [1, 1, 4, "width"]
    assert declared(result.graph.output[0]) == [1, 1, 8, "width"]
    assert declared(result.graph.value_info[-1]) == [1, 1, 8, "width_1"]


def test_fixing_a_dimension_leaves_open_what_depends_on_the_data():
    source = model_of("(float[n] x) => (int64[1,n] y)", "r = Relu(x) y = NonZero(r)")
    result, _ = assert_serves_alike(source, [[1, -1, 2]], dims={"n": 3})
    assert declared(result.graph.output[0]) == [1, "n"]


@pytest.mark.parametrize("kept", ["Identity(r)", "Mul(r, 1.0)", "Cast<to=1>(r)"])
@pytest.mark.parametrize("made", ["Relu(x)", "Compress<axis=1>(x, positive)"])
def test_an_outputs_stale_shape_does_not_pass_to_an_inner_value(made, kept):
    body = f"""total = ReduceSum<keepdims=0>(x, [0,2]) positive = Greater(total, -99.0)
        r = {made} frames = {kept} count = Shape<start=1, end=2>(r)"""
    source = model_of("(float[1,time,4] x) => (float[1,10,4] frames, int64[1] count)", body)
    result, _ = assert_serves_alike(source, [(1, 10, 4)], [(1, 3, 4)])
    assert declared(result.graph.output[0]) == [1, "time" if made == "Relu(x)" else None, 4]


def test_stale_value_info_does_not_outlive_raising_the_opset():
    body = "r = Relu(x) y = Softmax<axis=1>(r)"
    source = model_of("(float[N,T,4] x) => (float[N,T,4] y)", body, opset=11)
    result, _ = assert_serves_alike(described(source, r=[1, 10, 4]), [(2, 3, 4)], opset=17)
    assert declared(result.graph.value_info[-1]) == ["N", "T", 4]


def test_a_branchs_stale_shape_does_not_reach_the_graph_around_it():
    body = """y = If(flag) <then_branch = a () => (float[7] u) { u = Relu(x) },
        else_branch = b () => (float[7] v) { v = Neg(x) }>"""
    text = f"g (float[N] x, bool flag) => (float[N] y) {{ {body} }}"
    result, _ = assert_serves_alike(parse_model(text), [(7,), True])
    assert [declared(arm.g.output[0]) for arm in result.graph.node[0].attribute] == [["N"]] * 2


def test_an_output_declared_with_minus_one_passes_the_checker():
    body = "shape = Concat<axis=0>([2], [4]) t = Reshape(x, shape) y = Relu(t)"
    result, _ = assert_serves_alike(model_of("(float[-1,4] x) => (float[-1,4] y)", body), [(2, 4)])
    assert declared(result.graph.output[0]) == [None, 4]


def test_an_output_that_nothing_reads_keeps_what_cannot_be_disproved():
    source = model_of("(float[N] x) => (int64[rank,3] y)", "y = NonZero(x)")
    result, _ = assert_serves_alike(source, [[1, 2, 3]])
    assert declared(result.graph.output[0]) == ["rank", 3]


def test_a_loops_stale_state_shape_does_not_outlive_raising_the_opset():
    text = """g (float[N,T,4] x) => (float[N,T,4] y) <int64 trips = {2}, bool go = {1}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[1,10,4] s)
            => (bool d, float[?,?,4] t) { d = Identity(c) t = Softmax<axis=1>(s) }> }"""
    assert_serves_alike(parse_model(text, 11), [(2, 3, 4)], opset=17)


def test_unrelated_dimensions_of_one_name_do_not_come_to_share_a_buffer(tmp_path):
    towers = " ".join(
        f"""{x}n = Shape<end=1>({x}) {x}m = Abs({x}n) {x}t = Concat<axis=0>({x}m, [2,2])
        {x}r = Reshape({x}, {x}t) {x}s = Softmax({x}r) {x}u = Softmax<axis=1>({x}s)
        {x}y = ReduceMax<axes=[0]>({x}u)"""
        for x in ("text", "image")
    )
    head = "(float[batch,4] text, float[batch,4] image) => (float[1,2,2] y)"
    source = model_of(head, f"{towers} y = Add(texty, imagey)")
    result = optimize(source, Settings(verify={"enabled": False})).model
    assert "Shape" not in {node.op_type for node in result.graph.node}
    for run in ([(2, 4), (5, 4)], [(5, 4), (2, 4)]):
        feeds = feed(source, run)
        np.testing.assert_allclose(served(result).run(None, feeds), served(source).run(None, feeds))


def test_the_outputs_of_a_decoder_keep_their_dimensions_names():
    head = """(float[b,new] x, float[b,past] k, float[b,past] v, float[total] mask)
        => (float[b,total] ka, float[b,total] va, float[b,1] y)"""
    body = """ka = Concat<axis=1>(k, x) va = Concat<axis=1>(v, x)
        m = ReduceMax<axes=[1]>(ka) n = ReduceMax<axes=[1]>(va) y = Add(m, n)"""
    source = model_of(head, body)
    result, _ = assert_serves_alike(source, [(2, 1), (2, 3), (2, 3), (4,)])
    assert result.graph.output == source.graph.output
