"""The accuracy gate picks measures that suit each output, and judges on held-out samples."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Options, Settings, Verification, hookimpl, load_plugins
from graphmill.engine.build import optimize_file
from graphmill.engine.gates.accuracy.answers import Answers, upper_bound
from graphmill.engine.gates.accuracy.gate import labelled_gate
from graphmill.engine.testing import parse_model


def findings(make, change, operator="Identity", count=24):
    """The findings, by measure, when `change` alters the outputs that `make` draws."""
    inputs = "x, x" if operator == "MatMul" else "x"
    names = list(make(np.random.default_rng(0)))
    body = " ".join(f"{name} = {operator}({inputs})" for name in names)
    outputs = ", ".join(f"float[N] {name}" for name in names)
    model = ir.from_proto(parse_model(f"g (float[N] x) => ({outputs}) {{ {body} }}"))

    def source(feeds):
        return make(np.random.default_rng(feeds["x"]))

    def candidate(feeds):
        return change(source(feeds), np.random.default_rng(feeds["x"] + 1000))

    answers = Answers(model, source, [{"x": np.array([seed])} for seed in range(count)])
    return {finding.measure: finding for finding in answers.compare(candidate, 0.01)}


def normal(name, shape, scale=1.0, mean=0.0):
    return lambda rng: {name: rng.normal(mean, scale, shape)}


def noise(scale):
    return lambda outputs, rng: {k: v + rng.normal(0, scale, v.shape) for k, v in outputs.items()}


def worst(found):
    return max(finding.loss for finding in found.values())


@pytest.mark.parametrize(
    ("make", "operator", "measures"),
    [
        (normal("y", (1, 2), 4), "MatMul", {"divergence", "agreement", "signal to noise"}),
        (normal("logits", (1, 5, 99), 4), "Identity", {"divergence", "agreement", "cosine"}),
        (normal("last_hidden_state", (1, 5, 64)), "Identity", {"cosine"}),
        (normal("y", (1, 64)), "LpNormalization", {"cosine"}),
        (normal("y", (1, 64), 0.5), "MatMul", {"signal to noise"}),
        (normal("logits", (1, 1)), "MatMul", {"signal to noise"}),
        (normal("y", (1, 3, 8, 8)), "Identity", {"signal to noise"}),
    ],
)
def test_each_output_gets_measures_that_accept_faint_noise_only(make, operator, measures):
    faint = findings(make, noise(0.003), operator)
    assert set(faint) == measures
    assert worst(faint) < 0.01 < worst(findings(make, noise(0.6), operator))


def test_cosine_is_not_flattered_by_a_large_mean():
    assert worst(findings(normal("embedding", (1, 64), mean=100), noise(1))) > 0.1


def test_a_small_channel_is_not_hidden_by_a_large_one():
    def make(rng):
        return {"y": rng.normal(0, 1, (1, 6, 50)) * np.array([600, 600, 1, 1, 1, 1])[:, None]}

    assert worst(findings(make, noise(0.3))) > 0.1


def test_a_confident_classifier_shows_a_change_that_flips_no_sample():
    def make(rng):
        return {"logits": np.eye(100)[rng.integers(100, size=1)] * 30}

    assert findings(make, noise(1.5))["divergence"].loss > 0.01


def test_probabilities_in_maps_are_read_as_logits():
    def make(rng):
        return {"y": [dict(zip("abc", rng.dirichlet([0.3] * 3), strict=True))]}

    found = findings(make, lambda outputs, _: {"y": [dict.fromkeys("abc", 1 / 3)]})
    assert found["divergence"].loss > 0.1


@pytest.mark.parametrize("change", [lambda y: y * np.nan, lambda y: y[:, :2], lambda y: y / 0.0])
def test_an_output_of_another_form_is_refused(change):
    with np.errstate(all="ignore"):
        found = findings(normal("y", (1, 4)), lambda outputs, _: {"y": change(outputs["y"])})
    assert worst(found) == np.inf


def test_boxes_are_matched_in_any_order():
    def make(rng):
        corners = rng.uniform(0, 500, (count := rng.integers(0, 6), 2))
        boxes = np.concatenate([corners, corners + 50], -1)
        return {"boxes": boxes, "scores": rng.uniform(0.5, 1, count), "labels": np.arange(count)}

    def loss(change):
        found = findings(make, lambda outputs, _: change(outputs))
        assert list(found) == ["overlap"]
        return worst(found)

    assert loss(lambda o: {k: v[::-1] for k, v in o.items()}) == 0
    assert loss(lambda o: o | {"boxes": o["boxes"] + 0.1}) < 0.01
    assert loss(lambda o: o | {"boxes": o["boxes"] + 5}) > 0.01
    assert loss(lambda o: o | {"labels": o["labels"] + 1}) > 0.5
    assert loss(lambda o: {k: v[1:] for k, v in o.items()}) > 0.1


def test_labels_alone_need_hundreds_of_answers():
    def labels(count):
        return lambda rng: {"y": rng.integers(9, size=count)}

    assert worst(findings(labels(1), lambda outputs, _: outputs)) > 0.1
    assert worst(findings(labels(20), lambda outputs, _: outputs)) < 0.01


def test_the_bound_covers_the_true_mean():
    rng = np.random.default_rng(0)
    covered = np.mean([upper_bound(rng.normal(1, 0.3, 12)) >= 1 for _ in range(2000)])
    assert 0.935 < covered < 0.965


SOURCE = "g (float[N, 4] x) => (float[N, 4] y) <float[4] c = {1, 2, 3, 4}> { y = Add(x, c) }"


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
    np.savez(folder / "samples.npz", x=x, label=x[:, 0] + 1)
    verify = Verification(inputs=(str(folder / "samples.npz"),))
    settings = Settings(chain=chain, options={"shift": {"by": by}}, verify=verify, **settings)
    registry = load_plugins({"trial": SimpleNamespace(register_passes=register_passes)})
    result = optimize_file(folder / "in.onnx", folder / "out.onnx", settings, registry)
    assert result.status == "done", result.error
    return result


def test_the_gate_accepts_within_the_budget_and_refuses_beyond_it(tmp_path):
    accepted = build(tmp_path, 0.01)
    assert (accepted.published, accepted.verification) == ("lossy", "approximate")
    assert accepted.gates[0].evidence["samples"] == 24
    assert accepted.gates[0].evidence["measures"][0]["value"] == pytest.approx(40, abs=2)
    refused = build(tmp_path, 0.1)
    assert (refused.published, refused.verification) == ("exact", "verified")
    assert build(tmp_path, 0.1, max_loss=0.2).published == "lossy"


def test_a_lossy_model_is_judged_again_after_it_is_lowered(tmp_path):
    result = build(tmp_path, 0.01, chain=("shift", "touch"))
    assert (result.published, result.verification) == ("lower", "approximate")
    assert [(j.phase, j.gate) for j in result.gates] == [
        ("lossy", "accuracy"),
        ("lower", "accuracy"),
    ]
    assert result.verification_reason.count("held-out") == 1


def test_a_labelled_metric_can_refuse_what_the_built_in_measures_accept(tmp_path):
    assert build(tmp_path, 1e-4, gates=("hits",)).published == "lossy"
    result = build(tmp_path, 0.01, gates=("hits",))
    assert [(j.gate, j.passed) for j in result.gates] == [("accuracy", True), ("hits", False)]
    assert "share of hits kept is 0 " in result.gates[1].reason


def test_too_few_samples_give_the_exact_result(tmp_path):
    result = build(tmp_path, 0.0, count=31)
    assert result.published == "exact"
    assert "this model has 31" in result.needs_samples
    assert result.needs_samples in result.verification_reason
