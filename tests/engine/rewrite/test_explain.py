from types import SimpleNamespace

import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine import CONSTANT, hookimpl, load_plugins, op, require, rule, variables
from graphmill.engine.testing import assert_conforms, explain, parse_model
from graphmill.jobs.cli import main

x, y = variables("x y")


@rule("guarded", op.Mul(op.Softmax(x, axis=0), y @ CONSTANT))
def guarded(b, x, y):
    require(len(b.shape(x)) == 2)
    if b.fill(y) != 1:
        return None
    return b.result


RULES = [
    guarded,
    rule("twice", op.Div(x, x), to=x),
    rule("loose", op.Exp(x), to=x, math="finite"),
    rule("nearly", op.Neg(x), to=lambda b, x: b.Mul(x, b.constant(-1.01, b.dtype(x)))),
]
HOOK = hookimpl(lambda registry: registry.rules("trial", RULES, ""))
REGISTRY = load_plugins({"trial": SimpleNamespace(register_passes=HOOK)})


@pytest.mark.parametrize(
    ("name", "nodes", "reason"),
    [
        ("guarded", "t = Tanh(a)  z = Mul(t, one)", "'t' is output 0 of Tanh"),
        ("guarded", "t = Softmax<axis=1>(a)  z = Mul(one, t)", "axis=1, where the pattern has 0"),
        ("guarded", "t = Softmax<axis=0>(a)  z = Mul(t, a)", "'a' is not a constant"),
        ("guarded", "t = Softmax<axis=0>(v)  z = Mul(t, one)", "require(len(b.shape(x)) == 2)"),
        ("guarded", "t = Softmax<axis=0>(a)  z = Mul(t, two)", ": return None"),
        ("guarded", "t = Softmax<axis=0>(a)  z = Mul(t, one)", "the rewriter refused"),
        ("twice", "z = Div(a, v)", "the capture x is 'a', but also 'v'"),
        ("twice", "z = Mul(a, v)", "no node is left with the operator"),
        ("loose", "z = Exp(a)", "--math finite"),
    ],
)  # fmt: skip
def test_the_failed_match_or_guard_is_named(name, nodes, reason):
    text = f"g (float[2,2] a, float[2] v) => (float[2,2] z) <float one = {{1}}, float two = {{2}}> {{ {nodes} }}"  # noqa: E501
    assert reason in explain(name, text, registry=REGISTRY, chain=["trial"])


def test_the_command_explains_one_node(tmp_path):
    text = "g (float[2] a) => (float[2] z) { t = Neg(a)  u = Abs(t)  z = Mul(u, t) }"
    onnx.save(parse_model(text), path := tmp_path / "m.onnx")
    done = CliRunner().invoke(main, ["explain", str(path), "mul-one", "--node", "z"])
    assert done.stdout.splitlines() == [
        "mul-one fired 0 time(s)",
        "Mul that gives 'z': 'u' is not filled with 1",
    ]


def test_conformance_honours_a_tolerance():
    traps = {"traps": ["unused_input"], "registry": REGISTRY}
    with pytest.raises(AssertionError):
        assert_conforms("trial", **traps)
    assert_conforms("trial", **traps, verify={"tolerance": 0.05})
