"""The choice of forms, with scripted losses and a scripted clock."""

import json

import numpy as np
import onnx
import pytest

from graphmill.engine import Answers, Judgement
from graphmill.plugins.quantize.layers import FLOAT, STATIC, STORED, Form
from graphmill.plugins.quantize.search import BudgetSearch
from graphmill.plugins.quantize.solver import Knapsack, Offer
from tests.plugins.quantize import models
from tests.plugins.quantize.models import build, clock, normal, operators

ROWS, FOUR_BITS = Form("rows"), Form("blocks", 4, 32)


def search_over(offers, true_loss, speedup=lambda before, after: 2.0, for_size=False):
    def measure_loss(forms):
        return sum(true_loss(layer, offer) for layer, offer in enumerate(problem.pick(forms)))

    problem = Knapsack([[Offer(FLOAT, 1.0, 0), *own] for own in offers], {}, size_price=0)
    return BudgetSearch(problem, 0.01, for_size, measure_loss, speedup)


@pytest.mark.parametrize("seed", range(6))
def test_the_search_uses_most_of_the_budget_however_wrong_the_estimates(seed):
    rng = np.random.default_rng(seed)
    losses, errors = rng.uniform(1e-4, 1e-3, 30), rng.choice([0.3, 10]) * rng.lognormal(0, 0.7, 30)
    offers = [[Offer(STATIC, 0.3, 0, 4 * loss), Offer(ROWS, 0.6, 0, loss)] for loss in losses]
    search = search_over(offers, lambda layer, offer: offer.loss * errors[layer])
    assert 0.004 < search.measure_loss(search.next_choice(None)) <= 0.0075


def test_one_offer_that_is_far_worse_than_it_seemed_does_not_keep_the_others_in_float():
    offers = [[Offer(STATIC, 0.5, 0, 2e-4)] for _ in range(20)] + [[Offer(FOUR_BITS, 0.1, 0, 2e-3)]]
    search = search_over(offers, lambda _, offer: offer.loss * (30 if offer.form.bits == 4 else 1))
    assert search.next_choice(None) == [STATIC] * 20 + [FLOAT]


@pytest.mark.parametrize(("speedup", "chosen"), [(1.01, ROWS), (1.1, FOUR_BITS)])
def test_accuracy_is_spent_only_on_time_that_the_whole_model_saves(speedup, chosen):
    offers = [[Offer(ROWS, 0.5, 0, 1e-4), Offer(FOUR_BITS, 0.47, 0, 5e-3)]]
    search = search_over(
        offers, lambda _, o: o.loss, lambda old, _: 2 if old == [FLOAT] else speedup
    )
    assert search.next_choice(None) == [chosen]


def test_after_a_slow_candidate_the_goal_size_falls_back_step_by_step():
    slow_for_some = Offer(FOUR_BITS, 0.2, 0, 1e-4, delays=(-0.4, 0.1))
    static, stored = Offer(STATIC, 0.5, 0, 1e-4, delays=(-0.2, -0.2)), Offer(STORED, 0.9, 0, 1e-4)
    offers = [[slow_for_some, static, stored], [static, stored]]
    search, slower = (
        search_over(offers, lambda _, o: o.loss, for_size=True),
        Judgement(passed=False, gate="latency"),
    )
    choices = [search.next_choice(refusal) for refusal in (None, slower, slower, slower)]
    assert choices == [[FOUR_BITS, STATIC], [STATIC] * 2, [STORED] * 2, [FLOAT] * 2]


def small_and_large(rng):
    return normal(1, 64 if rng.random() < 0.1 else 1, 64)(rng)


def test_a_form_that_slows_large_requests_is_not_taken_for_the_sake_of_small_ones(tmp_path):
    seconds = clock(
        MatMul=lambda rows: 50 + rows,
        MatMulIntegerToFloat=lambda rows: 30 + 0.9 * rows,
        MatMulNBits=lambda rows: 2.2 * rows,
    )
    settings = {"goal": "latency", "max_loss": 0.2, "seconds": seconds}
    result, fast = build(tmp_path, models.mlp(), small_and_large, **settings)
    assert all(j.passed for j in result.gates if j.phase == "lossy") and result.published == "lossy"
    assert sorted(name for name in operators(fast) if "MatMul" in name) == [
        "MatMulIntegerToFloat", "MatMulIntegerToFloat", "MatMulNBits",
    ]  # fmt: skip


def test_the_verdict_says_what_a_newer_runtime_would_gain(tmp_path):
    settings = {"goal": "latency", "max_loss": 0.001, "seconds": clock(MatMulNBits=0.2)}
    result, fast = build(tmp_path, models.mlp(), normal(1, 8, 64), **settings)
    assert "MatMulNBits" not in operators(fast)
    assert "faster with --target onnxruntime==1.22" in result.verification_reason


def test_a_loss_that_only_the_calibration_samples_show_steers_the_search(tmp_path, monkeypatch):
    def chosen(name):
        settings = {"goal": "latency", "max_loss": 0.2, "remember": False}
        build(tmp_path, models.mlp(), normal(1, 8, 64), name, **settings)
        record = json.loads((tmp_path / f"{name}.quantize.json").read_text())
        return record["steps"][0]["loss"], [layer["chosen"] for layer in record["layers"]]

    loss, forms = chosen("plain")
    estimate = Answers.estimate_losses
    for factor in (1000, 0.001):

        def skewed(self, run, count=None, factor=factor):
            tuning = 8  # a quarter of the samples
            return [x * (factor if count > tuning else 1) for x in estimate(self, run, count)]

        monkeypatch.setattr(Answers, "estimate_losses", skewed)
        new_loss, new_forms = chosen("skewed")
        assert (new_forms != forms) if factor > 1 else (new_loss > loss / 2)


def fine_tuned(source, factor=1.0):
    """The same graph with other weights. `factor` makes a few of them stand out."""
    for tensor in source.graph.initializer:
        changed = np.roll(onnx.numpy_helper.to_array(tensor), 1)
        changed[:1] *= factor
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return source


@pytest.fixture
def studied(tmp_path):
    """Build a model. Gives its record's layers, and the layers' graphs that were timed."""

    def studied(source, length=16, register=None, max_loss=0.2, remember=True, **options):
        timed = []

        def seconds(proto, feeds):
            timed.extend([proto] * (proto.graph.name == "layer"))
            return clock()(proto, feeds)

        settings = {"goal": "latency", "max_loss": max_loss, "options": {"quantize": options}}
        settings["remember"] = remember
        make, gates = normal(1, length, 64), ["mine"] if register else []
        result, _ = build(
            tmp_path, source, make, register=register, seconds=seconds, gates=gates, **settings
        )
        assert result.published == "lossy", result.verification_reason
        return json.loads((tmp_path / "out.quantize.json").read_text())["layers"], timed

    return studied


def was_searched(layers):
    return all(layer["offers"] for layer in layers)


def test_a_second_model_of_one_architecture_takes_the_forms_of_the_first(studied):
    first, timed = studied(models.mlp())
    assert was_searched(first) and timed
    second, timed = studied(fine_tuned(models.mlp()), 15)
    assert [layer["chosen"] for layer in second] == [layer["chosen"] for layer in first]
    assert not was_searched(second) and not timed
    afresh, timed = studied(fine_tuned(models.mlp()), 15, remember=False)
    assert was_searched(afresh) and timed


@pytest.mark.parametrize(
    ("factor", "settings"), [(12, {}), (1, {"max_loss": 0.1}), (1, {"keep": ["embedding"]})]
)
def test_another_loss_or_request_is_searched_again_but_not_timed_again(studied, factor, settings):
    studied(models.mlp())
    layers, timed = studied(fine_tuned(models.mlp(), factor), **settings)
    assert was_searched(layers) and not timed


@pytest.mark.parametrize(
    ("verdicts", "is_searched"),
    [([True, True], False), ([True, False, True], True), ([False, True, True], True)],
)
def test_forms_that_a_gate_refuses_give_way_to_a_search(studied, verdicts, is_searched):
    verdicts = iter(verdicts)

    def register(registry):
        registry.gate("mine", lambda trial: Judgement(passed=next(verdicts)), phases=["lossy"])

    studied(models.mlp(), register=register)
    assert was_searched(studied(fine_tuned(models.mlp()), register=register)[0]) == is_searched


def test_a_model_that_uses_one_weight_twice_is_another_architecture(studied):
    text = """g (float[N, S, 64] x) => (float[N, S, 64] embedding) {
        a = MatMul(x, u)  b = Tanh(a)  embedding = MatMul(b, v) }"""
    studied(models.model(text.replace("b, v", "b, u"), u=(64, 64)))
    assert was_searched(studied(models.model(text, u=(64, 64), v=(64, 64)))[0])


def test_the_timed_copies_of_a_layer_have_different_weights(studied):
    text = """g (float[N, S, 64] x) => (float[N, S, 64] embedding) {
        a = MatMul(x, u)  b = Tanh(a)  embedding = MatMul(b, v) }"""
    _, timed = studied(models.model(text, u=(64, 64), v=(64, 64)))
    weights = [[t.raw_data for t in m.graph.initializer if np.prod(t.dims) > 2000] for m in timed]
    assert {len(set(own)) for own in weights if own} == {2}


def test_the_goal_size_gives_no_larger_file_and_both_store_a_tied_table_once(tmp_path):
    text = """g (int64[N, S] ids) => (float[N, S, 300] logits) {
        e = Gather(table, ids)  h = MatMul(e, w)  t = Tanh(h)
        head = Transpose(table)  logits = MatMul(t, head) }"""
    source = models.model(text, table=(300, 256), w=(256, 256))

    def make(rng):
        return {"ids": rng.integers(300, size=(1, 8))}

    fast, small = (build(tmp_path, source, make, goal=goal)[0] for goal in ("latency", "size"))
    assert fast.bytes_after < 0.32 * fast.bytes_before
    assert small.bytes_after < fast.bytes_after + 2048  # the solver counts weights, not nodes
