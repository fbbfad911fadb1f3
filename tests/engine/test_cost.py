import numpy as np
import onnx
import pytest

from graphmill.engine import Settings, Verification, cost, optimize
from graphmill.engine.result import Timing
from graphmill.engine.testing import parse_model


@pytest.fixture(autouse=True)
def fewest_rounds(monkeypatch):
    monkeypatch.setattr(cost, "BUDGET_S", 0)


def test_a_model_that_does_less_measures_faster_and_smaller(tmp_path):
    wasteful = """g (float[N] x) => (float[N] y) <int64[2] s = {4000, 4000}> {
        wide = Expand(x, s)  e = Exp(wide)  top = ReduceMax<keepdims=0>(e)  y = Mul(x, top) }"""
    onnx.save(parse_model(wasteful), before := tmp_path / "before.onnx")
    onnx.save(parse_model("g (float[N] x) => (float[N] y) { y = Exp(x) }"), tmp_path / "after.onnx")
    np.savez(tmp_path / "s.npz", x=np.ones(4000, np.float32))
    settings = Settings(verify=Verification(inputs=(str(tmp_path / "s.npz"),)))
    found = cost.measure_cost(before, tmp_path / "after.onnx", settings)
    assert (found.problem, found.has_real_inputs, found.inputs) == (None, True, {"x": [4000]})
    assert found.timing.speedup_low > 2
    assert found.peak_bytes_before - found.peak_bytes_after > 4000 * 4000 * 4


def test_a_model_that_does_not_run_is_published_without_figures():
    text = '<ir_version: 10, opset_import: ["my": 1]> g (float x) => (float y) { y = my.Op(x) }'
    result = optimize(parse_model(text), Settings(measure=True)).result
    assert result.status == "done" and result.cost.problem and result.cost.timing is None
    assert optimize(parse_model(text)).result.cost is None


@pytest.mark.parametrize(("low", "high", "saved_s"), [(1.5, 3, 1), (0.9, 3, 0), (0.4, 0.9, -2)])
def test_only_a_change_beyond_the_noise_counts(low, high, saved_s):
    after_s = 1 if high > 1 else 4
    timing = Timing(workload="", before_s=2, after_s=after_s, speedup_low=low, speedup_high=high)
    assert timing.saved_s == saved_s
