import time

import numpy as np
import pytest

from graphmill.engine.runtime.timing import Speedup, mixed, speedup, time_rounds
from graphmill.engine.samples.workloads import typical_index, workloads


def test_noise_alone_is_seldom_called_a_gain_and_a_real_gain_is_found():
    rng = np.random.default_rng(0)
    false_gains = found = 0
    for _ in range(300):
        load = rng.uniform(1, 3, 30)  # shared by both actions of a round
        before, after = load * (1 + rng.exponential(0.1, (2, 30)))
        false_gains += speedup(before, after).is_faster
        found += speedup(1.3 * before, after).is_faster
    assert false_gains <= 2
    assert found >= 297


def test_too_few_rounds_prove_nothing():
    assert not speedup([2] * 7, [1] * 7).is_faster
    assert speedup([2] * 8, [1] * 8).is_faster
    assert speedup([1] * 8, [2] * 8).is_slower


def test_a_mix_weighs_time_and_not_ratios():
    prompt, token = Speedup(90, 9, 10, 9, 10, 8), Speedup(1, 1, 1, 0.5, 2, 20)
    found = mixed([(prompt, 1), (token, 9), (Speedup(1000, 4000, 0.25, 0, 1, 8), 0)])
    assert found == Speedup(9.9, 1.8, 5.5, 99 / 28, 99 / 13.5, 8)


def test_waiting_costs_nothing():
    def work():
        return sum(range(200_000))

    measured = speedup(*time_rounds([work, lambda: time.sleep(0.01)], budget_s=0))
    assert measured.is_faster and measured.rounds == 8


def test_the_typical_sample_is_weighted_by_size():
    assert typical_index([1, 40, 1, 50, 1, 30]) == 1


@pytest.mark.parametrize(
    ("past", "present"), [("past_key_values.0.key", "present.0.key"), ("state", "new_state")]
)
def test_a_decoder_is_also_timed_for_one_new_token(past, present):
    def run(feeds):
        new = np.ones((1, 2, feeds["input_ids"].shape[1], 4))
        cache = np.concatenate([feeds[past], new], axis=2)
        assert feeds["attention_mask"].shape[1] == cache.shape[2]
        return {"logits": new, present: cache}

    prompt = {
        "input_ids": np.arange(5)[None],
        "attention_mask": np.ones((1, 5), int),
        "position_ids": np.arange(5)[None],
        past: np.zeros((1, 2, 0, 4)),
    }
    token = workloads(prompt, run)["token"]
    assert token["input_ids"].shape == (1, 1)
    assert token["position_ids"].tolist() == [[5 + 31]]
    assert token[past].shape == (1, 2, 5 + 31, 4)
    assert list(workloads(token, run)) == ["sample"]


def test_a_model_without_a_cache_has_one_workload():
    sample = {"x": np.ones((1, 5))}
    assert list(workloads(sample, lambda feeds: {"y": feeds["x"]})) == ["sample"]
