"""A result's session reports the output shapes that its source's does."""

import numpy as np
import onnx
import pytest

from graphmill.engine import Settings
from graphmill.engine.build import making, optimize_file
from graphmill.engine.runtime.sessions import open_session

# Exporters pass sizes through arithmetic that onnxruntime's inference does not follow.
HEAD = """(float[{batch}, 8, 6] x) => (float[a, b, c] y)
    <int64[1] first = {{0}}, int64[1] two = {{2}}, int64[2] rest = {{24, 8}}> {{
    shape = Shape(x)
    batch = Gather(shape, first)
    halves = Div(rest, two)
    wide = Identity(x)
    hidden = Mul(batch, first)
    tail = Add(halves, hidden)
    sizes = Concat<axis = 0>(batch, tail)
    boxes = Reshape(wide, sizes)
    y = Sigmoid(boxes)
}}"""
CASES = {
    "the result's sizes are easier to infer": (HEAD.format(batch="N"), [-1, -1, -1]),
    "a false size is declared": (
        "(float[N, 8, 6] x) => (float[1, 8, 6] y) { t = Identity(x) y = Relu(t) }",
        [1, 8, 6],
    ),
    "a false size is declared and read": (
        """(float[N, 8, 6] x) => (float[1, 8, 6] y, float[N, 8, 6] z)
        { t = Identity(x) y = Relu(t) z = Add(y, x) }""",
        [1, 8, 6],
    ),
    "a false size is inferred": (
        """(float[N, 8, 6] x) => (float[N, 8, 6] y) <float[1, 8, 6] t>
        { t = Relu(x) u = Identity(t) y = Neg(u) }""",
        [1, 8, 6],
    ),
    "the output becomes a constant": (
        """(float[N, 8, 6] x) => (float[a, b] y, float[N, 8, 6] z) <int64[2] axes = {1, 2}>
        { s = Shape(x) g = Gather(s, axes) a = Abs(g) y = ConstantOfShape(a) z = Neg(x) }""",
        [-1, -1],
    ),
}


def build(tmp_path, graph, opset=13, **settings):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {graph}')
    onnx.save(model, source := tmp_path / "source.onnx")
    return optimize_file(source, tmp_path / "result.onnx", Settings(**settings))


def reported(path):
    (first, *_) = open_session(path, mode="optimized").get_outputs()
    return [size if isinstance(size, int) else -1 for size in first.shape]


@pytest.mark.parametrize("case", CASES)
def test_the_result_reports_what_the_source_does(tmp_path, case):
    graph, wanted = CASES[case]
    result = build(tmp_path, graph)
    source, output = tmp_path / "source.onnx", tmp_path / "result.onnx"
    assert (result.published, result.verification, result.blamed) == ("exact", "verified", [])
    assert reported(source) == reported(output) == wanted
    assert any(report.rewrites for report in result.passes)
    onnx.checker.check_model(output)
    for batch in (1, 3):
        feeds = {"x": np.random.default_rng(0).normal(size=(batch, 8, 6)).astype(np.float32)}
        answers = open_session(output, mode="optimized").run(None, feeds)
        for new, old in zip(answers, open_session(source).run(None, feeds), strict=True):
            np.testing.assert_allclose(new, old, atol=1e-6, strict=True)

    again = optimize_file(output, tmp_path / "again.onnx", Settings())
    assert (again.nodes_after, reported(tmp_path / "again.onnx")) == (result.nodes_after, wanted)


def test_sizes_follow_an_input_that_the_user_fixes(tmp_path):
    result = build(tmp_path, HEAD.format(batch="N"), dims={"N": 2})
    assert (reported(tmp_path / "result.onnx"), result.nodes_after) == ([2, 12, 4], 2)


@pytest.mark.parametrize("case", CASES)
def test_a_later_phase_keeps_them_too(tmp_path, case):
    graph, wanted = CASES[case]
    options = {"inplace": {"dims": {"N": 2}}}
    result = build(tmp_path, graph, chain=("fold", "inplace"), options=options)
    assert (result.verification, "result.memory.json" in result.files) == ("verified", True)
    assert reported(tmp_path / "result.onnx") == wanted


def test_the_interface_gate_refuses_shapes_that_were_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "keep_reported_shapes", lambda *_: False)
    result = build(tmp_path, HEAD.format(batch="N"))
    assert (result.gates[0].gate, result.published) == ("interface", "source")
    assert "'y' as [-1, 12, 4], and the source's as [-1, -1, -1]" in result.gates[0].reason
    assert reported(tmp_path / "result.onnx") == [-1, -1, -1]
