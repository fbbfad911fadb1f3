"""The goals from end to end, and each gate refusing."""

import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

from graphmill.engine import (
    ConfigError,
    Judgement,
    ModelError,
    Settings,
    hookimpl,
    load_plugins,
    optimize,
)
from graphmill.engine.build import optimize_file
from graphmill.jobs.cli import main
from tests.plugins.quantize import models
from tests.plugins.quantize.models import normal, relative_error, run, save_samples


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("graphmill.engine.gates.latency.BUDGET_S", 0.1)
    monkeypatch.setattr("graphmill.plugins.quantize.kernel_times._BUDGET_S", 0.01)


def build(folder, source, make, name="out", register=None, **settings):
    onnx.save(source, folder / "in.onnx")
    settings = Settings(verify=save_samples(folder / "samples", make), strict=True, **settings)
    plugins = {"trial": SimpleNamespace(register_passes=hookimpl(register))} if register else {}
    output = folder / f"{name}.onnx"
    result = optimize_file(folder / "in.onnx", output, settings, load_plugins(plugins))
    assert result.status == "done", result.error
    return result, onnx.load(output)


def test_the_goal_latency_gives_a_faster_model_whose_choice_can_be_repeated(tmp_path):
    source, make = models.mlp(256), normal(1, 32, 256)
    result, fast = build(tmp_path, source, make, goal="latency")
    assert (result.published, result.verification) == ("lossy", "approximate")
    for words in (
        "cosine of 'embedding'",
        "12 held-out",
        "1%",
        "faster",
        "onnxruntime 1.",
        "2 of 2",
    ):
        assert words in result.verification_reason
    feeds = make(np.random.default_rng(99))
    assert relative_error(run(fast, feeds), run(source, feeds)) < 0.14
    record = json.loads((path := tmp_path / "out.quantize.json").read_text())
    assert record["version"] == 2 and record["layers"][0]["offers"][0]["seconds"]["sample"] > 0
    options = {"quantize": {"repeat": str(path)}}
    assert build(tmp_path, source, make, "again", goal="latency", options=options)[1] == fast
    path.write_text("{}")
    verify = save_samples(tmp_path / "samples", make)
    with pytest.raises(ModelError, match=r"is not a \.quantize\.json file"):
        optimize(source, Settings(goal="latency", options=options, verify=verify))


def test_the_goal_size_gives_a_smaller_model_in_standard_onnx(tmp_path):
    result, small = build(
        tmp_path, models.mlp(256), normal(1, 32, 256), goal="size", target="standard"
    )
    assert result.bytes_after < 0.3 * result.bytes_before
    assert [opset.domain for opset in small.opset_import] == [""]


def cancelling():
    """The output is the small difference of two large products, so any rounding swamps it."""
    text = """g (float[N, 256] x) => (float[N, 256] y) {
        a = MatMul(x, w)  b = MatMul(x, v)  y = Sub(a, b) }"""
    w, change = np.random.default_rng(0).standard_normal((2, 256, 256), "f")
    return models.model(text, w=w, v=w + change / 1000)


def test_a_model_that_cannot_be_quantized_within_budget_is_left_in_float(tmp_path):
    result, published = build(tmp_path, cancelling(), normal(32, 256), goal="latency")
    assert result.verification == "verified"
    assert {tensor.data_type for tensor in published.graph.initializer} == {onnx.TensorProto.FLOAT}
    assert "1 left because the accuracy budget does not cover it" in result.verification_reason


def test_the_accuracy_gate_refuses_that_model_if_the_pass_is_mistaken(tmp_path, monkeypatch):
    monkeypatch.setattr("graphmill.engine.Answers.estimate_losses", lambda *_: [1e-6])
    result, published = build(tmp_path, cancelling(), normal(32, 256), goal="latency")
    refusals = [judgement for judgement in result.gates if judgement.phase == "lossy"]
    assert refusals and all(j.gate == "accuracy" and not j.passed for j in refusals)
    assert {tensor.data_type for tensor in published.graph.initializer} == {onnx.TensorProto.FLOAT}
    assert "the accuracy gate refused" in result.verification_reason


def test_the_latency_gate_refuses_a_model_that_quantizing_slows_down(tmp_path):
    """The layers are so small that their conversions cost more than int8 saves."""
    names = ["x", *(f"t{i}" for i in range(12))]
    body = " ".join(f"m{a} = MatMul({a}, w{a})  {b} = Tanh(m{a})" for a, b in pairwise(names))
    weights = {f"w{name}": (48, 48) for name in names[:-1]}
    source = models.model(f"g (float[1, 48] x) => (float[1, 48] t11) {{ {body} }}", **weights)
    chosen = {"kernel": "rows", "is_centred": True, "smoothing": "peak"}
    layers = [{"layer": f"m{name}", "chosen": chosen} for name in names[:-1]]
    (path := tmp_path / "forced.json").write_text(json.dumps({"version": 1, "layers": layers}))
    options = {"quantize": {"repeat": str(path)}}
    result, _ = build(
        tmp_path, source, normal(1, 48), goal="latency", max_loss=0.9, options=options
    )
    lossy = [(j.gate, j.passed) for j in result.gates if j.phase == "lossy"]
    assert lossy == [("accuracy", True), ("latency", False)]
    assert result.published in ("exact", "source") and result.verification == "verified"
    assert "the latency gate refused the lossy candidate: slower" in result.verification_reason


def test_a_model_with_random_outputs_is_left_alone(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 64] y) {
        a = MatMul(x, w)  noise = RandomNormalLike(a)  y = Add(a, noise) }"""
    result, _ = build(tmp_path, models.model(text, w=(64, 64)), normal(1, 64), goal="size")
    assert "outputs differ from run to run" in result.verification_reason


def test_an_old_opset_is_kept_and_still_gets_int8_weights(tmp_path):
    text = "g (float[N, 32, 16, 16] x) => (float[N, 64, 14, 14] y) { y = Conv(x, w) }"
    source, make = models.model(text, 9, w=(64, 32, 3, 3)), normal(1, 32, 16, 16)
    result, small = build(tmp_path, source, make, goal="size")
    assert result.bytes_after < 0.3 * result.bytes_before and small.opset_import[0].version == 9
    assert any("--opset 13" in warning for report in result.passes for warning in report.warnings)


def test_the_pass_tightens_after_a_refusal(tmp_path):
    errors = []

    def demanding(trial):
        feeds = normal(1, 32, 256)(np.random.default_rng(99))
        before, after = (run(onnx.load(path), feeds) for path in (trial.exact, trial.candidate))
        errors.append(relative_error(after, before))
        return Judgement(passed=len(errors) > 1)

    def register(registry):
        registry.gate("demanding", demanding, phases=["lossy"])

    settings = {"goal": "size", "max_loss": 0.05, "gates": ("demanding",), "register": register}
    result, _ = build(tmp_path, models.mlp(256), normal(1, 32, 256), **settings)
    assert result.published == "lossy" and errors[1] < 0.9 * errors[0]


def test_a_merged_decoder_is_judged_in_both_branches(tmp_path):
    def break_cached_branch(ctx):
        for node in ir.traversal.RecursiveGraphIterator(ctx.model.graph):
            if node.op_type == "Tanh":
                node.op_type = "Neg"
                ctx.count("break")

    def register(registry):
        registry.transform("break", break_cached_branch, once=True, phase="lossy")

    source = models.merged_decoder()
    result, _ = build(tmp_path, source, models.prompt, register=register, chain=("break",))
    assert [(j.gate, j.passed) for j in result.gates] == [("accuracy", False)]


def test_one_file_without_samples_is_a_wrong_call_that_says_what_to_bring(tmp_path):
    onnx.save(models.mlp(), source := tmp_path / "in.onnx")
    words = ["optimize", str(source), "-o", str(tmp_path / "out.onnx"), "--goal", "latency"]
    done = CliRunner().invoke(main, words)
    assert done.exit_code == 2 and "as .npz files that hold x" in " ".join(done.output.split())
    assert not (tmp_path / "out.onnx").exists()
    misfits = save_samples(tmp_path / "samples", normal(1, 2, 3))
    with pytest.raises(ConfigError, match=r"has 0 \(32 did not fit: 'x' in 0.npz has the wrong"):
        optimize(source, Settings(goal="size", verify=misfits))
