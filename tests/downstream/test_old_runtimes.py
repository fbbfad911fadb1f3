"""Default results load and agree in the older runtimes that users serve with."""

import numpy as np
import onnx
import pytest

from graphmill.engine import Settings, Target, load_plugins
from graphmill.engine.build import optimize_file
from graphmill.engine.testing import scripted_target
from tests.downstream.old_runtimes import run_in_oldest, run_in_web
from tests.engine.samples.stateful import seconds_by_float_weights
from tests.plugins.quantize import models

pytestmark = pytest.mark.slow
RUNTIMES = [run_in_oldest, run_in_web]
MODELS = {
    "layers": (lambda: models.mlp(128), models.normal(1, 16, 128)),
    "convolutions": (models.residual_block, models.normal(2, 3, 12, 12)),
    "decoder": (models.merged_decoder, models.prompt),
}


@pytest.mark.parametrize(
    ("name", "goal"),
    [("layers", "latency"), ("layers", "size"), ("convolutions", "latency"), ("decoder", "size")],
)
def test_a_default_result_agrees_in_older_runtimes(name, goal, tmp_path):
    make, sample = MODELS[name]
    onnx.save(make(), source := tmp_path / "in.onnx")
    verify = models.save_samples(tmp_path / "samples", sample, 64)
    settings = Settings(goal=goal, target="scripted", max_loss=0.2, verify=verify)
    registry = load_plugins({"clock": scripted_target(seconds_by_float_weights)})
    result = optimize_file(source, output := tmp_path / "out.onnx", settings, registry)
    assert result.verification == "approximate", result.error or result.verification_reason
    feeds = sample(np.random.default_rng(99))
    expected = Target().load(output)(feeds)
    for run in RUNTIMES:
        for output_name, got in run(output, feeds).items():
            assert models.relative_error(got, expected[output_name]) < 0.02


@pytest.mark.parametrize("run", RUNTIMES)
def test_those_runtimes_do_lack_the_newer_forms(run, tmp_path):
    def run_product(bits):
        text = f"""g (float[1, 32] x) => (float[1, 4] y) {{ y = com.microsoft.MatMulNBits
            <K = 32, N = 4, block_size = 32, bits = {bits}, accuracy_level = 4>(x, b, s) }}"""
        model = models.model(text, b=np.zeros((4, 1, 4 * bits), np.uint8), s=np.ones(4, "f"))
        model.opset_import.add(domain="com.microsoft", version=1)
        onnx.save(model, path := tmp_path / "model.onnx")
        return run(path, {"x": np.ones((1, 32), np.float32)})["y"]

    assert run_product(4).tolist() == [[-8 * 32] * 4]
    with pytest.raises(RuntimeError):
        run_product(8)
