"""Accuracy is spent only on speed that faster forms alone do not give."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Settings, hookimpl, load_plugins, op, rule, variables
from graphmill.engine.build import optimize_file
from graphmill.engine.testing import parse_model, scripted_target
from graphmill.jobs.worker.served import lost_saving

(x,) = variables("x")
SOURCE = """g (float[N, 4] x) => (float[N, 4] y) <float c = {1}> {
    t = Cos(x)  n = Neg(t)  y = Add(n, c) }"""
FORM = rule("neg-by-mul", op.Neg(x), to=lambda b, x: b.Mul(x, b.constant(-1, b.dtype(x))))


def nudge(ctx):
    ctx.model.graph.initializers["c"].const_value = ir.tensor(np.float32(1.001), name="c")
    ctx.count("nudge")


@hookimpl
def register_passes(registry):
    registry.transform("nudge", nudge, once=True, phase="lossy")
    registry.forms([FORM])


def build(folder, lossy, both, lowered):
    """Build a model that takes these times, where its source takes 1."""
    times = {(False, False): 1, (True, False): lossy, (True, True): both, (False, True): lowered}

    def seconds(model, feeds):
        [c] = (onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == "c")
        return times[bool(c != 1), "Mul" in {node.op_type for node in model.graph.node}]

    onnx.save(parse_model(SOURCE), folder / "in.onnx")
    np.savez(folder / "samples.npz", x=np.random.default_rng(0).normal(size=(64, 4)).astype("f"))
    settings = Settings(
        goal="latency",
        chain=["nudge", "lower"],
        options={"lower": {"forms": [FORM.name]}},
        verify={"inputs": [str(folder / "samples.npz")]},
        target="scripted",
        remember=False,
    )
    own = SimpleNamespace(register_passes=register_passes)
    registry = load_plugins({"own": own, "clock": scripted_target(seconds)})
    result = optimize_file(folder / "in.onnx", folder / "out.onnx", settings, registry)
    assert result.status == "done", result.error
    assert [report.name for report in result.passes] == ["nudge", "lower"]
    return result, seconds(onnx.load(result.output), {})


@pytest.mark.parametrize(
    ("lossy", "both", "lowered", "published", "is_lossy"),
    [
        (0.9, 0.85, 0.8, 0.8, False),
        (0.9, 0.79, 0.8, 0.8, False),  # a gain within the noise is not worth a loss
        (0.9, 0.95, 0.8, 0.8, False),
        (0.9, 0.7, 0.8, 0.7, True),
        (0.9, 0.95, 0.96, 0.9, True),
        (0.9, 0.85, 1.1, 0.85, True),
        (0.5, 0.45, 0.4, 0.45, True),  # after a large gain the exact candidate is not lowered
    ],
)
def test_the_faster_of_the_two_lowered_models_goes_out(
    lossy, both, lowered, published, is_lossy, tmp_path
):
    result, seconds = build(tmp_path, lossy, both, lowered)
    assert (seconds, result.is_lossy) == (published, is_lossy)
    assert result.verification == ("approximate" if is_lossy else "verified")
    assert ("than a result without loss" in result.verification_reason) != is_lossy
    assert result.cost.timing.speedup == pytest.approx(1 / published)


def test_an_exact_result_that_beat_the_lossy_one_is_judged_by_its_speed_alone(tmp_path):
    (earlier, _), (exact, _) = build(tmp_path, 0.9, 0.85, 1.1), build(tmp_path, 0.9, 0.9, 0.88)
    assert earlier.is_lossy and not exact.is_lossy and not lost_saving(earlier, exact)
    assert "its speed is 1.14 times" in lost_saving(build(tmp_path, 0.5, 0.45, 0.4)[0], exact)
    assert "now has none" in lost_saving(earlier, build(tmp_path, 1.1, 1.1, 0.88)[0])
