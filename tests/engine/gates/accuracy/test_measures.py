"""Each output gets measures that see a change in its answer, however that is wrapped."""

import numpy as np
import onnx_ir as ir
import pytest

from graphmill.engine import Answers
from graphmill.engine.gates.accuracy.findings import upper_bound
from graphmill.engine.testing import parse_model

BUDGET = 0.01


def findings(make, change, operator="Identity", given=lambda rng: {}):
    """The findings, by measure, when `change` alters the outputs that `make` draws.

    `given` draws the inputs, from a generator with the same seed.
    """
    inputs = "x, x" if operator == "MatMul" else "x"
    names = list(make(np.random.default_rng(0)))
    body = " ".join(f"{name} = {operator}({inputs})" for name in names)
    outputs = ", ".join(f"float[N] {name}" for name in names)
    model = ir.from_proto(parse_model(f"g (float[N, M] x) => ({outputs}) {{ {body} }}"))

    def source(feeds):
        return make(np.random.default_rng(feeds["seed"]))

    def candidate(feeds):
        return change(source(feeds), np.random.default_rng(feeds["seed"] + 1000))

    samples = [{"seed": seed, **given(np.random.default_rng(seed))} for seed in range(24)]
    found = Answers(model, source, samples).compare(candidate, BUDGET)
    return {finding.measure: finding for finding in found}


def normal(name, shape, scale=1.0, mean=0.0):
    return lambda rng: {name: rng.normal(mean, scale, shape)}


def noise(scale):
    return lambda outputs, rng: {k: v + rng.normal(0, scale, v.shape) for k, v in outputs.items()}


def worst(found):
    return max(finding.loss for finding in found.values())


def one_of(width):
    """What a trained classifier gives: one logit stands out."""
    return lambda rng: {"y": rng.normal(size=(1, width)) + 8 * np.eye(width)[rng.integers(width)]}


CLASSES = {"divergence", "agreement"}
NOISE = {"signal to noise", "signal to noise in the worst channel"}


@pytest.mark.parametrize(
    ("make", "operator", "measures"),
    [
        (
            lambda r: {"y": r.normal(0, 4) * np.array([[1, -1]])},
            "MatMul",
            {*CLASSES, "signal to noise"},
        ),
        (one_of(100), "MatMul", {*CLASSES, "cosine"}),
        (normal("logits", (1, 5, 300), 4), "Identity", {*CLASSES, "cosine"}),
        (normal("logits", (1, 1)), "MatMul", {*CLASSES, "signal to noise"}),
        (normal("last_hidden_state", (1, 5, 64)), "Identity", {"cosine"}),
        (normal("y", (1, 64)), "LpNormalization", {"cosine", "shift among neighbours"}),
        (normal("y", (1, 64), 0.5), "MatMul", NOISE),
        (normal("y", (1, 3, 8, 8)), "Identity", {"signal to noise"}),
    ],
)
def test_each_output_gets_measures_that_accept_faint_noise_only(make, operator, measures):
    faint = findings(make, noise(0.002), operator)
    assert set(faint) == measures
    assert worst(faint) < BUDGET < worst(findings(make, noise(0.6), operator))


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


def is_within(make, change, **more):
    return worst(findings(make, change, **more)) <= BUDGET


def test_a_regressor_with_a_linear_last_layer_is_not_taken_for_a_classifier():
    for shape in ((1, 2), (1, 8), (1, 100)):
        assert not is_within(normal("y", shape, 10), noise(0.2), operator="MatMul")


def test_noise_counts_against_what_a_forecast_adds_to_its_last_input():
    def history(rng):
        return {"x": rng.normal(0, 30) + rng.normal(size=(1, 48))}

    def forecast(rng):
        return {"y": history(rng)["x"][:, -1:] + rng.normal(size=(1, 1))}

    assert is_within(forecast, noise(0.1))  # while the gate does not see the history
    assert not is_within(forecast, noise(0.1), given=history)
    assert is_within(forecast, noise(0.005), given=history)


def test_noise_counts_against_the_error_of_a_reconstruction_in_any_layout():
    def picture(rng):
        return {"x": rng.normal(size=(1, 3, 40, 40))}

    def rebuilt(rng):
        return {"y": picture(rng)["x"].transpose(0, 2, 3, 1) + rng.normal(0, 0.02, (1, 40, 40, 3))}

    assert is_within(rebuilt, noise(0.004))
    assert not is_within(rebuilt, noise(0.004), given=picture)


def test_an_input_that_explains_nothing_does_not_tighten_the_limit():
    def unrelated(rng):
        return {"x": rng.spawn(1)[0].normal(size=(1, 5000))}

    assert is_within(normal("y", (1, 4)), noise(0.004), given=unrelated)


@pytest.mark.parametrize(
    "level",
    [
        lambda rng: rng.normal(0, 100),
        lambda rng: rng.normal(0, 100, (1, 3, 1)),
        lambda rng: np.linspace(0, 300, 50),
    ],
    ids=["of the sample", "of each channel", "that all samples share"],
)
def test_a_level_is_no_signal(level):
    def make(rng):
        return {"y": level(rng) + rng.normal(size=(1, 3, 50))}

    assert not is_within(make, noise(0.2))
    assert is_within(make, noise(0.002))


@pytest.mark.parametrize(("shape", "axis"), [((1, 5, 8), 1), ((1, 3, 85), 2), ((200, 4), 0)])
def test_a_score_is_not_hidden_by_coordinates_on_any_axis(shape, axis):
    def make(rng):
        values = rng.normal(0, 100, shape)
        np.moveaxis(values, axis, 0)[4] /= 400
        return {"y": values}

    assert not is_within(make, noise(0.008))
    assert is_within(make, noise(0.0005))


@pytest.mark.parametrize("filler", [-1e9, -1e4, -100, -np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize(("name", "width"), [("logits", 64), ("logits", 8), ("scores", 64)])
def test_a_masks_filler_changes_no_finding_by_much(filler, name, width):
    def make(rng):
        values = rng.normal(0, 3, (16, width)).astype(np.float32)
        return {name: np.where(rng.random(values.shape) < 0.3, np.float32(filler), values)}

    def change(outputs, rng):
        values = outputs[name]
        return {name: np.where(values > -99, values + rng.normal(0, 0.3, values.shape), values)}

    masked, plain = findings(make, change), findings(normal(name, (16, width), 3), noise(0.3))
    assert masked.keys() == plain.keys()
    for measure in masked.keys() - {"agreement"}:
        assert 0.5 < masked[measure].loss / plain[measure].loss < 2, measure


@pytest.mark.parametrize("has_mask", [True, False])
def test_padding_does_not_dilute_a_change(has_mask):
    is_real = (np.arange(64) < 4)[None, :, None]

    def make(rng):
        values = rng.normal(size=(1, 64, 32))
        return {"hidden": values if has_mask else values * is_real}

    def change(outputs, rng):
        return {"hidden": outputs["hidden"] + is_real * rng.normal(0, 0.3, (1, 64, 32))}

    mask = {"attention_mask": is_real[..., 0].astype(int)} if has_mask else {}
    assert findings(make, change, given=lambda _: mask)["cosine"].loss > 3 * BUDGET


def spots(share):
    """Logits of a defect, which fills so much of each picture."""

    def make(rng):
        found = np.where(rng.random((1, 1, 64, 64)) < share, 4, -12) + rng.normal(0, 2, (64, 64))
        return {"logits": np.concatenate([-found, found], 1) / 2}

    return make


@pytest.mark.parametrize("axis", [1, -1])
def test_a_change_in_a_rare_class_is_not_outweighed_by_the_background(axis):
    def make(rng):
        return {"logits": np.moveaxis(spots(0.002)(rng)["logits"], 1, axis)}

    def weaken(outputs, _):
        clean, spot = np.split(outputs["logits"], 2, axis)
        return {"logits": np.concatenate([clean, spot - 1.5 * (spot > 0)], axis)}

    found = findings(make, weaken)
    assert found.pop("divergence in rare classes").loss > BUDGET > worst(found)


def test_samples_that_show_only_the_background_leave_less_room():
    assert is_within(spots(0.01), noise(0.02))
    assert not is_within(spots(0), noise(0.02))


def test_a_rare_probability_is_read_as_a_logit():
    def make(rng):
        return {"y": 1 / (1 + np.exp(-rng.normal(-8, 2, (1, 1))))}

    def scale(factor):
        return lambda outputs, _: {"y": outputs["y"] * factor}

    assert is_within(make, scale(1.015), operator="Sigmoid")
    assert not is_within(make, scale(1.2), operator="Sigmoid")


def test_changed_labels_count_against_those_that_are_not_background():
    def make(rng):
        return {"y": (rng.random((1, 100, 100)) < 0.005).astype(int)}

    assert is_within(make, lambda outputs, _: outputs)
    assert not is_within(make, lambda outputs, _: {"y": 0 * outputs["y"]})


def test_samples_without_any_detection_let_no_change_through():
    def make(_):
        return {"boxes": np.zeros((0, 4)), "scores": np.zeros(0)}

    assert not is_within(make, lambda outputs, _: outputs)
    assert not is_within(normal("y", (0, 3)), lambda outputs, _: outputs)


def test_embeddings_in_tight_clusters_must_keep_their_neighbours():
    centres = np.random.default_rng(0).normal(size=(6, 64))

    def make(rng):
        return {"embedding": centres[rng.integers(6, size=1)] + rng.normal(0, 0.05, (1, 64))}

    found = findings(make, noise(0.03))
    assert found["cosine"].loss < BUDGET < found["shift among neighbours"].loss
    assert is_within(normal("embedding", (1, 64)), noise(0.1))


def test_samples_that_are_one_item_are_not_neighbours():
    items = np.random.default_rng(0).normal(size=(6, 64))

    def make(rng):
        return {"embedding": items[rng.integers(6, size=1)] + rng.normal(0, 1e-7, (1, 64))}

    assert is_within(make, noise(0.05))


def test_a_smooth_curve_without_a_mean_is_not_taken_for_logits():
    def make(rng):
        return {"y": 5 * np.sin(np.arange(24)[None] * np.pi / 12 + rng.uniform(0, 7))}

    assert not is_within(make, noise(0.05), operator="MatMul")


def test_a_few_huge_samples_do_not_hide_the_usual_ones():
    def make(rng):
        return {"y": rng.normal(size=(1, 1)) + 1000 * (rng.random() < 0.1)}

    assert not is_within(make, noise(0.3))
    assert is_within(make, noise(0.01))


@pytest.mark.parametrize(("name", "measure"), [("present_key", "cosine"), ("hidden", "signal")])
def test_a_cache_may_follow_its_input_closely_and_still_be_no_forecast(name, measure):
    shape = (1, 2, 3, 64)
    found = findings(normal(name, shape), noise(0.002), given=normal("x", shape))
    assert {kind.split()[0] for kind in found} == {measure}
