import pytest

from graphmill.engine import ConfigError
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
        ("x/*", ["x/a.onnx", "x/y/a.onnx"], ["y/x/a.onnx"]),
        ("*.onnx/", ["a.onnx", "x.onnx/a"], ["a.json"]),
        ("/", ["a.onnx", "x/a.onnx"], []),
        ("!*.onnx", ["!a.onnx"], ["a.onnx"]),
        ("#*", ["x/#1.onnx"], ["1.onnx"]),
        ("a\\*", ["a\\b"], ["a*"]),
        ("**/" * 30 + "b", ["a/" * 30 + "b"], ["a/" * 30 + "c"]),
    ],
)
def test_patterns(pattern, matches, misses):
    assert list(filter(Patterns([pattern]).match, [*matches, *misses])) == matches


def test_a_wrong_range_names_its_pattern():
    with pytest.raises(ConfigError, match=r"'v\[9-1\]' is not valid"):
        Patterns(["v[9-1]"])
