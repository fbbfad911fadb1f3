"""The latency gate's decisions, in a target with a scripted clock."""

from itertools import count

import numpy as np
import onnx
import pytest

from graphmill.engine import Settings, Target, Verification, load_plugins
from graphmill.engine.gates.latency import judge_latency
from graphmill.engine.gates.trial import Trial
from graphmill.engine.testing import parse_model, scripted_target


@pytest.fixture
def judge(tmp_path):
    """Judge a candidate on requests of these lengths. A time may be a function of `x`."""

    def judge(parent, candidate, phase="lossy", lengths=(4,), **settings):
        times = {"source": lambda x: x.size, "parent": parent, "candidate": candidate}
        source, parent, candidate = paths = [tmp_path / f"{name}.onnx" for name in times]
        for path in paths:
            text = f"{path.stem} (float[batch, n] x) => (float[batch, n] y) {{ y = Neg(x) }}"
            onnx.save(parse_model(text), path)
        for index, length in enumerate(lengths):
            np.savez(tmp_path / f"{index}.npz", x=np.full((1, length), index, np.float32))

        def seconds(model, feeds):
            time = times[model.graph.name]
            return time(feeds["x"]) if callable(time) else time * feeds["x"].size

        verify = Verification(inputs=tuple(map(str, tmp_path.glob("*.npz"))))
        settings = Settings(**{"goal": "latency", **settings}, target="scripted", verify=verify)
        registry = load_plugins({"clock": scripted_target(seconds)})
        return judge_latency(Trial(source, parent, parent, candidate, phase, settings, registry))

    return judge


@pytest.mark.parametrize(
    ("goal", "phase", "parent", "candidate", "passed"),
    [
        ("latency", "lossy", 1, 0.5, True),
        ("latency", "lossy", 1, 1, False),
        ("latency", "lossy", 1, 0.97, False),
        ("latency", "lossy", 2, 1, False),
        ("latency", "lossy", 0.5, 0.6, False),
        ("latency", "lower", 0.5, 0.48, True),
        ("latency", "lower", 1, 0.96, True),
        ("latency", "lower", 1, 0.98, False),
        ("latency", "lower", 0.5, 0.5, True),
        ("latency", "lower", 0.5, 0.52, False),
        ("size", "lossy", 0.5, 1, True),
        ("size", "lossy", 1, 1.1, False),
        ("size", "lower", 1, 0.97, True),
        ("size", "lower", 1, 1, False),
    ],
)
def test_against_the_parent_and_then_the_source(judge, goal, phase, parent, candidate, passed):
    assert judge(parent, candidate, phase, goal=goal).passed == passed


MIXED = [2] * 4 + [20] * 15 + [60] * 2


@pytest.mark.parametrize("goal", ["latency", "size"])
@pytest.mark.parametrize(("length", "name"), [(2, "small sample"), (60, "large sample")])
def test_a_result_that_is_slower_at_one_size_is_refused(judge, goal, length, name):
    def candidate(x):
        return x.size * (1.2 if x.size == length else 0.3)

    found = judge(1, candidate, lengths=MIXED, goal=goal)
    assert not found.passed and found.reason.startswith(f"slower for a {name}")


def test_samples_of_one_size_are_also_timed_in_a_large_batch(judge):
    found = judge(1, lambda x: x.size * (0.3 if len(x) == 1 else 1.3))
    assert not found.passed and found.reason.startswith("slower for a large sample")


def test_the_whole_mix_decides_and_not_the_typical_sample(judge):
    found = judge(1, lambda x: x.size * (0.1 if x.size == 60 else 1), lengths=MIXED)
    assert found.passed
    assert found.evidence["over_source"]["mix"]["ratio"] == pytest.approx(428 / 320)


@pytest.mark.parametrize(("batch", "ratio"), [(1, 4), (32, 2)])
def test_a_batch_is_timed_as_the_server_makes_it(judge, batch, ratio):
    found = judge(1, lambda x: x.size / (2 if len(x) > 1 else 4), batch=batch)
    assert found.passed and found.evidence["over_source"]["mix"]["ratio"] == pytest.approx(ratio)


def test_a_blurred_timing_is_taken_again(judge):
    runs = count()
    assert judge(1, lambda x: x.size * ((0.5, 2)[n % 2] if (n := next(runs)) < 9 else 0.5)).passed


def test_only_a_win_over_the_parent_is_remembered_and_the_source_is_always_timed(judge):
    assert not judge(0.5, 0.6).passed
    assert not judge(0.7, 0.6).evidence["is_over_baseline_remembered"]
    second = judge(0.5, 0.8)
    assert second.passed and second.evidence["is_over_baseline_remembered"]
    assert second.evidence["over_source"]["mix"]["ratio"] == pytest.approx(1.25)
    assert not judge(0.5, 0.8, remember=False).passed and not judge(0.7, 1.2).passed


@pytest.mark.parametrize(("goal", "phase"), [("latency", "lower"), ("size", "lossy")])
@pytest.mark.parametrize(
    ("later", "passed"), [((1, 1), True), ((1.03, 1), False), ((1.1, 1), False), ((1, 1.1), False)]
)
def test_a_loss_stands_unless_two_new_tries_lack_it(
    judge, monkeypatch, tmp_path, goal, phase, later, passed
):
    def load(self, path, *arguments):
        opened.append(path)
        return real_load(self, path, *arguments)

    def candidate(x):
        return x.size * rival * (1.1, *later, 1)[opened.count(tmp_path / "candidate.onnx") - 1]

    opened, real_load, rival = [], Target.load, 0.5 if phase == "lower" else 1
    monkeypatch.setattr(Target, "load", load)
    assert judge(rival, candidate, phase, goal=goal).passed == passed
