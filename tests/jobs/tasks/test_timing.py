import onnx

from graphmill.engine.settings import Settings
from graphmill.jobs.tasks import timing


def test_a_much_smaller_model_measures_faster(fleet, monkeypatch):
    monkeypatch.setattr(timing, "_BUDGET_S", 0.3)
    slow, quick = fleet.add("slow", layers=200), fleet.add("quick")
    details = timing.measure(slow, quick, Settings(dims={"N": 64})).details
    assert details["latency_before_s"] > details["latency_after_s"] > 0
    assert details["inputs"] == {"x": [64, 32]}
    assert min(details["start_before_s"], details["start_after_s"]) > 0


def test_a_model_that_does_not_run_is_a_warning(tmp_path):
    text = '<ir_version: 10, opset_import: ["my": 1]> g (float x) => (float y) { y = my.Op(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "a.onnx")
    report = timing.measure(path, path, Settings())
    assert report.details == {}
    assert report.warnings[0].startswith("not measured")
