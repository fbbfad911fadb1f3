"""The accuracy gate decides a build, on held-out samples."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Options, Settings, Verification, hookimpl, load_plugins
from graphmill.engine.build import optimize_file
from graphmill.engine.gates.accuracy.gate import labelled_gate
from graphmill.engine.testing import parse_model

SOURCE = """g (float[N, 4] x) => (float[N, 4] y) <float[4] c = {1, 2, 3, 4}> {
    t = Cos(x)  y = Add(t, c)
}"""


class Shift(Options):
    by: float


def shift(ctx, options: Shift):
    (value,) = ctx.model.graph.initializers.values()
    value.const_value = ir.tensor(value.const_value.numpy() + np.float32(options.by))
    ctx.count("shift")


def hits(outputs, samples):
    """The share of first outputs that equal their labels."""
    pairs = zip(outputs, samples, strict=True)
    return np.mean([abs(found["y"][0, 0] - sample["label"][0]) < 1e-3 for found, sample in pairs])


def build(folder, by, count=64, chain=("shift",), **settings):
    @hookimpl
    def register_passes(registry):
        registry.transform("shift", shift, once=True, phase="lossy")
        registry.transform("touch", lambda ctx: ctx.count("touch"), once=True, phase="lower")
        registry.gate("hits", labelled_gate(hits), phases=["lossy"])

    onnx.save(parse_model(SOURCE), folder / "in.onnx")
    x = np.random.default_rng(0).normal(size=(count, 4))
    np.savez(folder / "samples.npz", x=x, label=np.cos(x[:, 0]) + 1)
    verify = Verification(inputs=(str(folder / "samples.npz"),))
    settings = Settings(chain=chain, options={"shift": {"by": by}}, verify=verify, **settings)
    registry = load_plugins({"trial": SimpleNamespace(register_passes=register_passes)})
    result = optimize_file(folder / "in.onnx", folder / "out.onnx", settings, registry)
    assert result.status == "done", result.error
    return result


def test_the_gate_accepts_within_the_budget_and_refuses_beyond_it(tmp_path):
    accepted = build(tmp_path, 0.002)
    assert (accepted.published, accepted.verification) == ("lossy", "approximate")
    assert accepted.gates[0].evidence["samples"] == 24
    assert accepted.gates[0].evidence["measures"][0]["value"] == pytest.approx(47, abs=2)
    refused = build(tmp_path, 0.01)
    assert (refused.published, refused.verification) == ("exact", "verified")
    assert build(tmp_path, 0.01, max_loss=0.2).published == "lossy"


def test_a_lossy_model_is_judged_again_after_it_is_lowered(tmp_path):
    result = build(tmp_path, 0.002, chain=("shift", "touch"))
    assert (result.published, result.verification) == ("lower", "approximate")
    assert [(j.phase, j.gate) for j in result.gates] == [
        ("lossy", "accuracy"),
        ("lower", "accuracy"),
    ]
    assert result.verification_reason.count("the budget") == 1


def test_a_labelled_metric_can_refuse_what_the_built_in_measures_accept(tmp_path):
    assert build(tmp_path, 1e-4, gates=("hits",)).published == "lossy"
    result = build(tmp_path, 0.002, gates=("hits",))
    assert [(j.gate, j.passed) for j in result.gates] == [("accuracy", True), ("hits", False)]
    assert "share of hits kept is 0 " in result.gates[1].reason


def test_too_few_samples_give_the_exact_result(tmp_path):
    result = build(tmp_path, 0.0, count=31)
    assert result.published == "exact"
    assert "this model has 31" in result.needs_samples
    assert result.needs_samples in result.verification_reason
