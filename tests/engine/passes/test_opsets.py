import onnx
import pytest

from graphmill.engine.testing import assert_same_outputs, parse_model, run_passes

CONSTANTS = """float[4] up = {1,1,2,1.5}, float[4] down = {1,1,0.6,0.5}, float[2] g = {2,3},
    int64[1,1,1,2] at = {1,0}, float[1,1,1,2] new = {7,8}, float[1,4] box = {0,0,2,3},
    int64[1] first = {0}, float[1,1,2,2] grid = {0.1,0.2,-0.4,0.7}"""


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "y, i = TopK<k=2>(x)"),
        (9, "y, mask = Dropout<ratio=0.3>(x)"),
        (9, "y = Scatter<axis=3>(x, at, new)"),
        (10, "y = Resize(x, up)"),
        (10, "y = Resize(x, down)"),
        (10, 'y = Resize<mode="linear">(x, down)'),
        (10, "y = Clip<max=1.0>(x)"),
        (10, "y = Pad<pads=[0,0,1,0,0,0,0,2], value=2.5>(x)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=3>(x)"),
        (11, "y = Hardmax<axis=2>(x)"),
        (11, "u = Unsqueeze<axes=[0]>(x) y = Squeeze<axes=[1]>(u)"),
        (11, "y = ReduceSum<axes=[1]>(x)"),
        (11, "y, z = Split<axis=1, split=[1,3]>(x)"),
        (11, "y = RoiAlign<output_height=2>(x, box, first)"),
        (13, "y, z = Split<axis=1>(x)"),
        (13, "y = ReduceMean<axes=[-1]>(x)"),
        (16, 'y = GridSample<mode="bicubic">(x, grid)'),
        (17, "s = ReduceMax<axes=[3]>(x) y = DFT(s)"),
        (18, "y = GroupNormalization<num_groups=2>(x, g, g)"),
    ],
)
def test_raising_keeps_the_answers(opset, body):
    text = f"g (float[1,4,5,6] x) => (float[?,?,?,?] y) <{CONSTANTS}> {{ {body} }}"
    source = parse_model(text, opset)
    result, _ = run_passes(source, chain=(), opset=21)
    assert result.opset_import[0].version == 21
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(source, result)


def test_a_newer_model_is_not_lowered():
    source = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }", 21)
    assert run_passes(source, opset=17)[0].opset_import[0].version == 21
