import os
import subprocess
import sys
from datetime import timedelta
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from graphmill.engine import ConfigError, Settings, Target, load_plugins, optimize
from graphmill.engine.testing import parse_model
from graphmill.plugins import openvino
from tests.plugins.quantize import models

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")


def test_without_the_extra_the_target_says_what_to_install(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("not installed"))
    openvino._installed_version.cache_clear()
    with pytest.raises(ConfigError, match=r"graphmill\[openvino\]"):
        Target.of(Settings(target="openvino"), load_plugins())


@pytest.mark.slow
@needs_openvino
def test_a_run_has_the_models_own_names():
    text = """g (float[N] x, float[N] unused) => (float[N] z, float[N] y, float[N] same) {
        a = Neg(x)  y = Identity(a)  z = Exp(y)  same = Identity(y) }"""
    model, x = parse_model(text).SerializeToString(), np.arange(3, dtype=np.float32)
    run = Target.of(Settings(target="openvino"), load_plugins()).load(model)
    first = run({"x": x, "unused": x, "unknown": x})
    run({"x": x + 1, "unused": x})  # which must not overwrite the first answer
    assert list(first) == ["z", "y", "same"]
    assert first["y"].tolist() == first["same"].tolist() == [0, -1, -2]


@pytest.mark.slow
@needs_openvino
def test_a_result_is_judged_and_measured_in_openvino(tmp_path):
    verify = models.save_samples(tmp_path, models.normal(2, 3, 12, 12), 64)
    settings = Settings(goal="size", target="openvino", max_loss=0.2, verify=verify, strict=True)
    done = optimize(models.residual_block(), settings)
    assert {node.domain for node in done.model.graph.node} == {""}
    assert any(j.gate == "accuracy" and j.passed for j in done.result.gates)
    assert any("openvino" in j.evidence for j in done.result.gates if j.gate == "latency")
    cost = done.result.cost
    assert cost.problem is None and cost.peak_bytes_after
    assert "Convolution" in cost.profiles[0].before_s


@pytest.mark.slow
@needs_openvino
def test_an_opset_without_int8_for_openvino_is_told(tmp_path):
    source = models.model(
        "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", 11, w=(64, 64)
    )
    verify = models.save_samples(tmp_path, models.normal(2, 64))
    done = optimize(source, Settings(goal="size", target="openvino", verify=verify, measure=False))
    assert any("--opset 13" in w for report in done.result.passes for w in report.warnings)


def test_a_profile_leaves_out_the_cost_of_the_first_run(monkeypatch):
    class Request:
        def __init__(self, _):
            self.request, self.times = self, []

        def __call__(self, _):
            self.times.append(2 if self.times else 100)
            mean, status = timedelta(seconds=np.mean(self.times)), SimpleNamespace(EXECUTED=1)
            fields = {"node_name": "n", "node_type": "Add", "status": 1, "Status": status}
            self.profiling_info = [SimpleNamespace(real_time=mean, **fields)]

    monkeypatch.setattr(openvino, "_Request", Request)
    monkeypatch.setattr(openvino.OpenVino, "_compile", lambda *_, **__: None)
    assert openvino.OpenVino().profile(b"", [{}])[0].seconds == pytest.approx(2, abs=1e-4)


@pytest.mark.slow
@needs_openvino
def test_the_telemetry_package_is_never_imported(tmp_path):
    """The stand-in ends the process, as a plain import of OpenVINO shows."""
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(7)")
    onnx.save(parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "m.onnx")

    def status(*words):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run([sys.executable, *words], env=env, cwd=tmp_path).returncode

    assert status("-c", "import openvino") == 7
    assert status("-m", "graphmill", "inspect", "m.onnx", "--profile", "--target", "openvino") == 0
