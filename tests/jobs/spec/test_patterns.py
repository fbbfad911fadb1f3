import pytest

from graphmill.jobs.spec.patterns import Patterns


@pytest.mark.parametrize(
    ("pattern", "matches", "misses"),
    [
        ("*.onnx", ["a.onnx", "x/y/a.onnx"], ["a.onnx.json"]),
        ("/*.onnx", ["a.onnx"], ["x/a.onnx"]),
        ("x/*.onnx", ["x/a.onnx"], ["y/x/a.onnx", "x/y/a.onnx"]),
        ("./x/**/a.onnx", ["x/a.onnx", "x/y/z/a.onnx"], ["a.onnx"]),
        ("old/", ["old/a.onnx", "x/old/y/a.onnx"], ["older/a.onnx"]),
        ("v[12]?.onnx", ["v1a.onnx"], ["v3a.onnx", "v1.onnx"]),
        ("m[1].onnx", ["m[1].onnx", "m1.onnx"], ["m2.onnx"]),
        ("**/" * 30 + "b", ["a/" * 30 + "b"], ["a/" * 30 + "c"]),
    ],
)
def test_patterns(pattern, matches, misses):
    assert list(filter(Patterns([pattern]).match, [*matches, *misses])) == matches
