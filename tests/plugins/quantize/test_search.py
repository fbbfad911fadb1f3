"""The choice of forms, with scripted losses and a scripted clock."""

import json

import numpy as np
import onnx
import pytest

from graphmill.engine import Judgement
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


def test_a_second_model_of_one_architecture_times_no_layer_again(tmp_path):
    timed = []

    def seconds(proto, feeds):
        timed.append(proto.graph.name == "layer")
        return clock()(proto, feeds)

    def offered_times(source, length, **options):
        timed.clear()
        settings = {"goal": "latency", "seconds": seconds, "options": {"quantize": options}}
        build(tmp_path, source, normal(1, length, 64), **settings)
        layers = json.loads((tmp_path / "out.quantize.json").read_text())["layers"]
        return [layer["offers"][0]["seconds"]["sample"] / length for layer in layers]

    tuned = models.mlp()
    for tensor in tuned.graph.initializer:
        changed = np.roll(onnx.numpy_helper.to_array(tensor), 1)
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    first = offered_times(models.mlp(), 16)
    assert any(timed)
    assert offered_times(tuned, 15) == pytest.approx(first) and not any(timed)
    assert offered_times(tuned, 15, remember=False) == pytest.approx(first) and any(timed)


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
