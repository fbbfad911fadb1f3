import json
import os

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine import Settings, Verification, load_plugins, optimize
from graphmill.engine.build import optimize_file, outcome
from graphmill.engine.gates import latency
from graphmill.engine.result import Cost, Timing
from graphmill.engine.testing import parse_model, scripted_target
from graphmill.jobs.cli import main

WASTEFUL = """g (float[N] x) => (float[N] y, float top) <int64[2] s = {2000, 4000}> {
    wide = Expand(x, s)  e = Exp(wide)  top = ReduceMax<keepdims=0>(e)  n = Neg(x)  y = Neg(n) }"""


@pytest.fixture(autouse=True)
def fewest_rounds(monkeypatch):
    monkeypatch.setattr(latency, "BUDGET_S", 0)


def test_a_model_that_does_less_measures_faster_and_smaller(tmp_path):
    np.savez(tmp_path / "s.npz", x=np.ones(4000, np.float32))
    verify = Verification(inputs=(str(tmp_path / "s.npz"),))
    settings = Settings(verify=verify, outputs=("y",), measure=True)
    found = optimize(parse_model(WASTEFUL), settings).result.cost
    assert (found.problem, found.has_real_inputs, found.inputs) == (None, True, {"x": [4000]})
    assert found.timing.speedup_low > 2
    assert found.peak_bytes_before - found.peak_bytes_after > 2000 * 4000 * 4
    [profile] = found.profiles
    assert "Exp" in profile.before_s and "Exp" not in profile.after_s


def test_the_cost_has_the_speed_that_the_gate_measured(tmp_path):
    text = "g (float[4] x) => (float[4] y) { a = Neg(x)  b = Neg(a)  y = Exp(b) }"
    onnx.save(parse_model(text), source := tmp_path / "in.onnx")
    rng = np.random.default_rng(0)
    clock = scripted_target(lambda model, _: len(model.graph.node) * rng.uniform(1, 1.1))
    settings = Settings(goal="latency", target="scripted", chain=("fold", "patterns"))
    result = optimize_file(source, tmp_path / "out.onnx", settings, load_plugins({"c": clock}))
    gate = result.gates[-1].evidence["over_source"]["mix"]
    assert result.cost.problem is None and 2.7 < gate["ratio"] < 3.3
    assert result.cost.timing.speedup == pytest.approx(gate["ratio"])


def test_a_crash_while_measuring_costs_only_the_figures(tmp_path, monkeypatch):
    onnx.save(parse_model("g (float x) => (float y) { y = Neg(x) }"), source := tmp_path / "a.onnx")
    monkeypatch.setattr(outcome, "measure_cost", lambda *_: os._exit(9))
    words = ["optimize", str(source), "-o", str(tmp_path / "b.onnx"), "--measure", "--json"]
    [result] = json.loads(CliRunner().invoke(main, words).stdout)["models"]
    assert result["status"] == "done" and result["cost"]["problem"]


def test_a_record_without_a_mix_keeps_its_figure():
    timing = {"before_s": 2, "after_s": 1, "speedup_low": 1.9, "speedup_high": 2.1}
    stored = {"timings": [timing | {"workload": name} for name in ("prompt", "token")]}
    assert Cost.model_validate(stored).timing.workload == "token"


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
