"""With enough labels, a built-in metric takes the place of an output's estimated limits."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from graphmill.engine import Answers, ConfigError, Metric, Settings
from graphmill.engine.samples.rehearsal import Samples
from graphmill.engine.samples.requests import Request
from graphmill.engine.samples.scripts import Script
from graphmill.engine.settings import parse_options
from graphmill.engine.testing import parse_model

MODEL = ir.from_proto(parse_model("g (float[N] x) => (float[N] logits) { logits = Sin(x) }"))


def record(metric, outputs, labels, name="logits", feeds=None, held_out=None):
    """The answers of a source that gives `outputs`. A label of None is left out of its sample."""

    def request(index, label):
        inputs = {"index": index} | ({"input_ids": feeds[index]} if feeds is not None else {})
        others = {} if label is None else {"label": np.asarray(label)}
        return Request(Path(f"{index}.npz"), lambda: (inputs, others), 0, b"", ())

    requests = [request(*pair) for pair in enumerate(labels)]
    samples = Samples(requests, [Script(lambda r=r: r.feeds) for r in requests])
    settings = Settings(metric=metric)
    return Answers(MODEL, giving(outputs, name), samples, settings=settings, held_out=held_out)


def giving(outputs, name="logits"):
    return lambda feeds: {name: outputs[feeds["index"]]}


def examine(metric, before, after, labels, name="logits", **more):
    return record(metric, before, labels, name, **more).examine(giving(after, name), 0.01)


def classified(shape, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=shape)
    return 3 * np.eye(classes)[labels] + rng.normal(size=(*shape, classes)), labels


def f1(answers, labels, classes):
    both = [((answers == c) & (labels == c)).sum() for c in classes]
    return np.mean(
        [
            2 * n / ((answers == c).sum() + (labels == c).sum())
            for n, c in zip(both, classes, strict=True)
        ]
    )


def average_precision(scores, labels):
    hits = labels.ravel()[np.argsort(-scores.ravel())]
    return (np.cumsum(hits) / np.arange(1, len(hits) + 1))[hits > 0].mean()


def log_chances(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ("accuracy", lambda z, y: np.mean(z.argmax(-1) == y)),
        ("F1", lambda z, y: f1(z.argmax(-1), y, [0, 1, 2])),
        ("dice", lambda z, y: f1(z.argmax(-1), y, [1, 2])),
        ("average_precision", lambda z, y: average_precision(log_chances(z), np.eye(3)[y])),
        ("perplexity", lambda z, y: np.exp(-(log_chances(z) * np.eye(3)[y]).sum(-1).mean())),
    ],
)
def test_each_metric_has_its_usual_value_and_refuses_a_loss(metric, score):
    before, labels = classified((20, 1, 50))
    after = before + np.random.default_rng(1).normal(0, 2, before.shape)
    (found,) = examine(metric, before, after, labels).findings
    assert (found.source_value, found.value) == pytest.approx(
        [score(z, labels) for z in (before, after)]
    )
    assert found.loss > 0.05
    assert examine(metric, before, before, labels).findings[0].loss <= 0.01


@pytest.mark.parametrize(
    "form",
    [
        lambda z, y: (z, np.eye(2)[y]),
        lambda z, y: (np.exp(log_chances(z)), y.astype(float)),
        lambda z, y: (z[..., 1:] - z[..., :1], y),
        lambda z, y: (np.exp(log_chances(z))[..., 1], y.astype(bool)),
        lambda z, y: (z.argmax(-1), y),
        lambda z, y: (np.array(["no", "yes"])[z.argmax(-1)], np.array(["no", "yes"])[y]),
        lambda z, y: (np.moveaxis(z.reshape(20, 1, 5, 10, 2), -1, 2), y.reshape(20, 1, 5, 10)),
    ],
    ids=["one-hot", "probabilities", "logit", "probability", "numbers", "names", "picture"],
)
def test_the_form_of_output_and_labels_does_not_change_the_score(form):
    logits, labels = classified((20, 1, 50), classes=2)
    outputs, given = form(logits, labels)
    found = examine("accuracy", outputs, outputs, given).findings[0]
    assert found.value == pytest.approx(np.mean(logits.argmax(-1) == labels))


def test_ignored_positions_and_unlabelled_samples_are_not_scored():
    logits, labels = classified((40, 1, 50))
    given = [
        None if n % 2 else np.where(np.arange(50) < 30, own, -100) for n, own in enumerate(labels)
    ]
    found = examine("accuracy", logits, logits, given).findings[0]
    assert found.value == pytest.approx((logits.argmax(-1) == labels)[::2, :, :30].mean())


def test_perplexity_needs_no_labels_but_the_tokens():
    logits, following = classified((20, 1, 30), classes=9)
    tokens = np.roll(following, 1, axis=-1)
    chances = np.take_along_axis(log_chances(logits), following[..., None], -1)[:, :, :-1]
    for labels in (tokens, [None] * 20):
        found = examine("perplexity", logits, logits, labels, feeds=tokens).findings[0]
        assert found.value == pytest.approx(np.exp(-chances.mean()))


def regression(error, noise):
    rng = np.random.default_rng(0)
    before = rng.normal(size=(40, 50, 1))
    return (
        before,
        before + rng.normal(0, noise, before.shape),
        before + rng.normal(0, error, before.shape),
    )


def test_labels_give_a_rough_regressor_more_room_and_an_accurate_one_less():
    for error, noise, is_within in ((0.5, 0.03, True), (0.002, 0.001, False)):
        before, after, labels = regression(error, noise)
        for metric in ("rmse", ()):
            answers, run = record(metric, before, labels, "y"), giving(after, "y")
            losses = answers.compare(run, 0.01)[0].loss, max(answers.estimate_losses(run))
            assert {loss <= 0.01 for loss in losses} == {is_within == bool(metric)}


def test_too_few_labels_leave_the_limits_in_place():
    before, labels = classified((24, 1))
    found = examine("accuracy", before, 3 * before, labels)
    assert found.findings[0].loss > 0.01 and found.findings[0].source_value is None
    assert "takes 300 labels" in found.notes[0]


def test_labels_that_the_source_cannot_predict_leave_the_limits_in_place():
    before, labels = classified((20, 1, 50))
    found = examine("accuracy", before, classified((20, 1, 50), seed=1)[0], labels[::-1])
    assert found.findings[0].loss > 1 and "check the labels" in found.notes[0]


def test_an_output_that_is_no_longer_finite_is_refused():
    before, labels = classified((20, 1, 50))
    assert examine("accuracy", before, before * np.nan, labels).findings[0].loss == np.inf


@pytest.mark.parametrize(
    ("metric", "change", "message"),
    [
        ("accuracy,label=tag", lambda y: y, "no sample has an array called 'tag' .they hold label"),
        ("accuracy,output=logit", lambda y: y, "logits"),
        ("accuracy", lambda y: y[..., 1:], r"labels in 0.npz, int64\[1, 49\], do not fit"),
        ("accuracy", lambda y: y + 1, "do not fit"),
        ("accuracy", lambda y: y / 3, "do not fit"),
        ("accuracy", lambda y: y.astype(str), "do not fit"),
        ("rmse", lambda y: y, "do not fit"),
    ],
)
def test_labels_that_do_not_suit_the_metric_are_an_error(metric, change, message):
    logits, labels = classified((20, 1, 50))
    with pytest.raises(ConfigError, match=message):
        record(metric, logits, change(labels))


def test_a_metric_is_text_a_mapping_or_a_list():
    tags = Metric(name="f1", label="tags", output="out:0")
    assert Settings(metric="F1, label=tags, output=out:0").metric == (tags,)
    assert Settings(metric=["rmse", tags.model_dump()]).metric == (Metric(name="rmse"), tags)
    with pytest.raises(ConfigError, match="average-precision"):
        parse_options(Settings, {"metric": "auc"}, "settings")
