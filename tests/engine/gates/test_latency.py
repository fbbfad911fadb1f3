"""The latency gate's decisions, in a target with a scripted clock."""

import onnx
import pytest

from graphmill.engine import Settings, load_plugins
from graphmill.engine.gates import latency
from graphmill.engine.gates.trial import Trial
from graphmill.engine.testing import parse_model, scripted_target


@pytest.mark.parametrize(
    ("phase", "parent_s", "candidate_s", "passed"),
    [
        ("lossy", 1, 0.5, True),
        ("lossy", 1, 1, False),
        ("lossy", 1, 0.97, False),
        ("lower", 0.5, 0.48, True),
        ("lower", 1, 0.97, False),
        ("lower", 0.5, 0.5, False),
        ("lower", 0.5, 0.6, False),
    ],
)
def test_timings_against_the_parent_and_then_the_source(
    phase, parent_s, candidate_s, passed, tmp_path
):
    seconds = {"source": 1, "parent": parent_s, "candidate": candidate_s}
    source, parent, candidate = paths = [tmp_path / f"{name}.onnx" for name in seconds]
    for path in paths:
        onnx.save(parse_model(f"{path.stem} (float[4] x) => (float[4] y) {{ y = Neg(x) }}"), path)
    registry = load_plugins({"clock": scripted_target(lambda model, _: seconds[model.graph.name])})
    settings = Settings(goal="latency", target="scripted")
    trial = Trial(source, parent, parent, candidate, phase, settings, registry)
    assert latency.judge_latency(trial).passed == passed
