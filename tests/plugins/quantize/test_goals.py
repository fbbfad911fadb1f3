"""The goals from end to end, and each gate refusing."""

import json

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
    optimize,
)
from graphmill.jobs.cli import main
from tests.plugins.quantize import models
from tests.plugins.quantize.models import (
    build,
    clock,
    normal,
    operators,
    relative_error,
    run,
    save_samples,
)


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("graphmill.engine.gates.latency.BUDGET_S", 0.1)
    monkeypatch.setattr("graphmill.plugins.quantize.kernel_times._BUDGET_S", 0.01)


def test_the_goal_latency_gives_a_faster_model_whose_choice_can_be_repeated(tmp_path):
    source, make = models.mlp(256), normal(1, 32, 256)
    result, fast = build(tmp_path, source, make, goal="latency")
    assert (result.published, result.verification) == ("lossy", "approximate")
    for words in (
        "cosine of 'embedding'",
        "12 samples",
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


def repeating(folder, version, **chosen):
    layers = [{"layer": name, "chosen": form} for name, form in chosen.items()]
    (path := folder / "earlier.json").write_text(json.dumps({"version": version, "layers": layers}))
    return {"quantize": {"repeat": str(path)}}


def test_the_latency_gate_refuses_a_model_that_quantizing_slows_down(tmp_path):
    options = repeating(tmp_path, 2, a={"kernel": "rows"}, embedding={"kernel": "rows"})
    settings = {"goal": "latency", "options": options, "seconds": clock(QuantizeLinear=2.0)}
    result, _ = build(tmp_path, models.mlp(), normal(1, 8, 64), **settings)
    assert result.published in ("exact", "source") and result.verification == "verified"
    assert "the latency gate refused the lossy candidate: slower" in result.verification_reason


def test_an_earlier_releases_choice_is_repeated_in_forms_that_the_target_has(tmp_path):
    text = """g (float[N, 64] x) => (float[2, N, 64] embedding) {
        a = MatMul(x, w)  embedding = MatMul(a, stack) }"""
    source = models.model(text, w=(64, 64), stack=(2, 64, 64))
    options = repeating(tmp_path, 1, a={"kernel": "blocks", "block": 32})
    settings = {"goal": "size", "options": options, "seconds": lambda *_: 1.0}
    result, small = build(tmp_path, source, normal(4, 64), **settings)
    assert result.published == "lossy" and "MatMulNBits" not in operators(small)
    assert any("onnxruntime==1.22" in w for report in result.passes for w in report.warnings)
    # No search has used the 32 tuning samples, so they are judged with the 48 that are held out.
    assert "on 80 samples" in result.verification_reason


def test_keep_takes_patterns_as_text(tmp_path):
    options = {"quantize": {"keep": "emb*,nothing"}}
    result, _ = build(tmp_path, models.mlp(), normal(1, 8, 64), goal="size", options=options)
    assert "1 of 2 layers quantized, 1 left because the option `keep`" in result.verification_reason
    assert any("'nothing' matches" in w for report in result.passes for w in report.warnings)


def test_a_layer_that_no_sample_runs_stays_and_the_rest_is_quantized(tmp_path):
    text = """g (float[N, 64] x, bool rare) => (float[N, 64] embedding) {
        embedding = If<then_branch = t () => (float[N, 64] a) { a = MatMul(x, seldom) },
            else_branch = e () => (float[N, 64] b) { b = MatMul(x, often) }>(rare) }"""
    source = models.model(text, seldom=(64, 64), often=(64, 64))

    def make(rng):
        return normal(4, 64)(rng) | {"rare": np.array(False)}

    result, small = build(tmp_path, source, make, goal="size")
    assert "1 of 2 layers quantized, 1 left because no held-out" in result.verification_reason
    feeds = make(np.random.default_rng(99)) | {"rare": np.array(True)}
    assert np.array_equal(run(small, feeds), run(source, feeds))


def test_layers_that_reach_only_one_output_are_quantized(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 64] text_embeds, float[N, 64] image_embeds) {
        a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, v)  d = Tanh(c)  text_embeds = MatMul(d, u)
        e = Neg(x)  image_embeds = MatMul(e, t) }"""
    source = models.model(text, **dict.fromkeys("wvut", (64, 64)))
    result, _ = build(tmp_path, source, normal(8, 64), goal="size")
    assert "4 of 4 layers quantized" in result.verification_reason


def test_a_regressor_that_eight_bits_would_harm_gets_sixteen(tmp_path):
    text = "g (float[N, 256] x) => (float[N, 64] y) { y = MatMul(x, w) }"
    source, make = models.model(text, w=(256, 64)), normal(8, 256)
    result, small = build(tmp_path, source, make, goal="size", max_loss=1e-5)
    assert 0.5 < result.bytes_after / result.bytes_before < 0.55
    feeds = make(np.random.default_rng(99))
    assert relative_error(run(small, feeds), run(source, feeds)) < 1e-4


def test_a_model_with_random_outputs_is_left_alone(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 64] y) {
        a = MatMul(x, w)  noise = RandomNormalLike(a)  y = Add(a, noise) }"""
    result, _ = build(tmp_path, models.model(text, w=(64, 64)), normal(1, 64), goal="size")
    assert "outputs differ from run to run" in result.verification_reason


def test_an_old_opset_is_kept_and_still_gets_int8_weights(tmp_path):
    text = "g (float[N, 32, 16, 16] x) => (float[N, 64, 14, 14] y) { y = Conv(x, w) }"
    source, make = models.model(text, 9, w=(64, 32, 3, 3)), normal(1, 32, 16, 16)
    result, small = build(tmp_path, source, make, goal="size", max_loss=0.05)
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
    assert done.exit_code == 2 and "or .npz files that hold x" in " ".join(done.output.split())
    assert not (tmp_path / "out.onnx").exists()
    misfits = save_samples(tmp_path / "samples", normal(1, 2, 3))
    with pytest.raises(ConfigError, match=r"has 0 \(32 did not fit: 'x' in 0.npz has the wrong"):
        optimize(source, Settings(goal="size", verify=misfits))
