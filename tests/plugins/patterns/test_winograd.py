"""Winograd's forms give a convolution's answers at any size, and decline what they would change."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from graphmill.engine import Settings, Target, open_session, optimize
from graphmill.engine.testing import parse_model
from tests.downstream.old_runtimes import run_in_oldest
from tests.plugins.patterns.test_forms import lowered

LARGE, SMALL = "winograd-large-tiles", "winograd-small-tiles"
SHAPES = {LARGE: (96, 100, 3, 3), SMALL: (200, 196, 3, 3)}
PADDED = "y = Conv<pads=[1,1,1,1]>(x, w, b)"


def convolution(body, shape, sizes="H,W", opset=18, channels=None):
    head = f"g (float[B,{channels or shape[1]},{sizes}] x) => (float[?,?,?,?] y)"
    model, rng = parse_model(f"{head} {{ {body} }}", opset), np.random.default_rng(0)
    weights = {"w": rng.standard_normal(shape, "f") / 30, "b": rng.standard_normal(shape[0], "f")}
    model.graph.initializer.extend(from_array(array, name) for name, array in weights.items())
    return model


def picture(form, batch, height, width):
    return np.random.default_rng(1).standard_normal((batch, SHAPES[form][1], height, width), "f")


def assert_same(source, result, *pictures):
    old, new = (open_session(m.SerializeToString(), mode="optimized") for m in (source, result))
    for x in pictures:
        np.testing.assert_allclose(*new.run(None, {"x": x}), *old.run(None, {"x": x}), atol=1e-4)


@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "body",
    [
        PADDED,
        "y = Conv(x, w)",
        "c = Conv<pads=[0,2,3,1]>(x, w, b) y = Relu(c)",
        "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) y = Add(r, c)",
        "c = Conv<pads=[1,1,1,1]>(x, w, b) n = Neg(x) d = Conv<pads=[2,0,0,2]>(n, w) y = Mul(c, d)",
    ],
)
def test_tiles_give_the_same_answers_at_any_size(form, body, opset):
    result, has_fired = lowered(form, source := convolution(body, SHAPES[form], opset=opset))
    assert has_fired
    onnx.checker.check_model(result, full_check=True)
    sizes = [(1, 3, 3), (2, 4, 9), (1, 7, 6), (3, 8, 8), (0, 5, 5)]
    assert_same(source, result, *(picture(form, *each) for each in sizes))


@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38])
def test_a_value_that_is_not_finite_spreads_no_further_than_in_the_source(form, odd):
    result, _ = lowered(form, source := convolution(PADDED, SHAPES[form], "9,10"))
    x = picture(form, 2, 9, 10)
    x[0, :, 4, 4] = odd
    old, new = (open_session(m.SerializeToString()).run(None, {"x": x}) for m in (source, result))
    assert np.isfinite(old).mean() > 0.9
    np.testing.assert_allclose(*new, *old, atol=1e-4, rtol=1e-4)


def test_onnxruntime_loads_tiles_between_quantizers():
    """It aborts if a branch reads a Transpose of a dequantized value."""
    rounded = """s = Constant<value_float=0.05>()  q = QuantizeLinear(x, s)
        d = DequantizeLinear(q, s)  y = Conv<pads=[1,1,1,1]>(d, w, b)"""
    result, has_fired = lowered(LARGE, source := convolution(rounded, SHAPES[LARGE]))
    assert has_fired
    Target().profile(result.SerializeToString(), [])  # in a process of its own
    assert_same(source, result, picture(LARGE, 1, 6, 6))


@pytest.mark.parametrize("form", SHAPES)
def test_the_kernel_is_transformed_as_the_model_loads_and_the_file_hardly_grows(form):
    result, _ = lowered(form, source := convolution(PADDED, SHAPES[form], "8,8"))
    assert result.ByteSize() < source.ByteSize() + 20_000
    [profile] = Target().profile(result.SerializeToString(), [{"x": picture(form, 1, 8, 8)}])
    operators = [node.operator for node in profile.nodes]
    assert operators.count("Conv") == 1 and not {"Gemm", "Range"} & set(operators)


@pytest.mark.parametrize("form", SHAPES)
def test_the_verifier_can_check_both_branches(form, tmp_path):
    onnx.save(convolution(PADDED, SHAPES[form]), source := tmp_path / "source.onnx")
    settings = Settings(chain=["lower"], options={"lower": {"forms": [form]}})
    result = optimize(source, settings, output=tmp_path / "result.onnx").result
    assert (result.verification, result.left_out, result.blamed) == ("verified", [], [])
    assert result.operators_after["If"] == 1


@pytest.mark.parametrize(
    "source",
    [
        convolution("y = Conv<strides=[1,2]>(x, w)", SHAPES[LARGE]),
        convolution("y = Conv<dilations=[2,1]>(x, w)", SHAPES[LARGE]),
        convolution('y = Conv<auto_pad="SAME_UPPER">(x, w)', SHAPES[LARGE]),
        convolution("y = Conv<group=2>(x, w)", SHAPES[LARGE], channels=200),
        convolution(PADDED, (96, 100, 3, 1)),
        convolution(PADDED, (512, 16, 3, 3)),
        convolution(PADDED, SHAPES[LARGE], "4,4"),
        convolution(PADDED, SHAPES[LARGE], opset=10),
    ],
    ids=["stride", "dilation", "auto_pad", "groups", "3x1", "narrow", "few pixels", "opset 10"],
)
def test_tiles_decline(source):
    assert not any(lowered(form, source)[1] for form in SHAPES)


@pytest.mark.parametrize(("form", "other"), [(LARGE, SMALL), (SMALL, LARGE)])
def test_the_size_of_the_kernel_decides_that_of_the_tiles(form, other):
    assert not lowered(form, convolution(PADDED, SHAPES[other]))[1]


@pytest.mark.parametrize("form", SHAPES)
def test_the_goal_size_goes_without_the_larger_kernel(form):
    assert not lowered(form, convolution(PADDED, SHAPES[form]), goal="size")[1]


@pytest.mark.slow
@pytest.mark.parametrize("form", SHAPES)
def test_two_unnamed_convolutions_of_other_sizes_load_in_the_oldest_onnxruntime(form, tmp_path):
    body = """c = Conv<pads=[1,1,1,1]>(x, w, b)  d = Conv(x, w)
        p = GlobalAveragePool(d)  y = Add(c, p)"""
    source, given = convolution(body, SHAPES[form]), {"x": picture(form, 1, 9, 7)}
    onnx.save(lowered(form, source)[0], tmp_path / "result.onnx")
    expected = open_session(source.SerializeToString()).run(None, given)[0]
    found = run_in_oldest(tmp_path / "result.onnx", given)["y"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", SHAPES)
def test_tiles_run_in_the_oldest_onnxruntime_even_on_an_empty_batch(form, tmp_path):
    source = convolution(PADDED, SHAPES[form])
    onnx.save(lowered(form, source)[0], tmp_path / "result.onnx")
    for given in ({"x": picture(form, batch, 5, 7)} for batch in (0, 2)):
        expected = open_session(source.SerializeToString()).run(None, given)[0]
        found = run_in_oldest(tmp_path / "result.onnx", given)["y"]
        np.testing.assert_allclose(found, expected, atol=1e-4)
