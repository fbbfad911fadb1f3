"""The latency gate's decisions, on timings that the test supplies."""

import onnx
import pytest

from graphmill.engine import Settings, load_plugins
from graphmill.engine.gates import latency
from graphmill.engine.gates.trial import Trial
from graphmill.engine.runtime.timing import Speedup
from graphmill.engine.testing import parse_model

FASTER, SAME, SLOWER = (2.0, 1.9, 2.1), (1.0, 0.97, 1.03), (0.8, 0.7, 0.9)
BLURRED, LIKELY = (1.0, 0.7, 1.4), (1.04, 0.98, 1.1)


@pytest.mark.parametrize(
    ("phase", "timings", "passed"),
    [
        ("lossy", [FASTER, FASTER], True),
        ("lossy", [SAME], False),
        ("lossy", [LIKELY], False),
        ("lossy", [BLURRED, FASTER, FASTER], True),
        ("lossy", [BLURRED, BLURRED], False),
        ("lower", [LIKELY, FASTER], True),
        ("lower", [LIKELY, LIKELY], False),
        ("lower", [SAME], False),
        ("lower", [SLOWER], False),
    ],
)
def test_timings_against_the_parent_and_then_the_source(
    phase, timings, passed, tmp_path, monkeypatch
):
    source, parent, candidate = paths = [tmp_path / f"{n}.onnx" for n in range(3)]
    for path in paths:
        onnx.save(parse_model("g (float[4] x) => (float[4] y) { y = Neg(x) }"), path)
    left = [Speedup(1, 1, *timing, rounds=8) for timing in timings]
    monkeypatch.setattr(latency, "compare_speed", lambda *_, **__: left.pop(0))
    settings = Settings(goal="latency")
    trial = Trial(source, parent, parent, candidate, phase, settings, load_plugins())
    assert latency.judge_latency(trial).passed == passed and not left
