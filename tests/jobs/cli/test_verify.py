import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine.testing import parse_model
from graphmill.jobs.cli import main

BODIES = {"neg": "y = Neg(x)", "same": "a = Neg(x)  y = Identity(a)", "flat": "y = Sub(x, x)"}


@pytest.fixture
def verify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, body in BODIES.items():
        onnx.save(parse_model(f"g (float[N] x) => (float[N] y) {{ {body} }}"), tmp_path / name)
    (tmp_path / "empty").touch()
    return lambda line: CliRunner().invoke(main, ["verify", *line.split()])


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("neg same", 0, "verified, 100% of the nodes run"),
        ("neg flat", 1, "value 'y' differs"),
        ("flat flat", 0, "unverified"),
        ("flat flat --require-verified", 1, "constant on every input"),
        ("neg empty", 1, "empty: not an ONNX model"),
        ("neg absent", 2, "does not exist"),
        ("neg same --tolerance 7", 2, "tolerance"),
        ("neg same --dim N", 2, "not NAME=SIZE"),
        ("neg same --inputs absent.npz", 2, "absent.npz is missing"),
    ],
)
def test_exit_status_and_message(verify, line, status, text):
    result = verify(line)
    assert result.exit_code == status and text in result.output


def test_json(verify):
    document = json.loads(verify("neg flat --json").stdout)
    assert (document["version"], document["verification"], document["value"]) == (1, "failed", "y")


def branching(rare="r = Sin(x)", common="c = Cos(x)", output="y"):
    return f"""g (float[N,4] x, bool is_rare) => (float[N,4] {output}) {{ {output} = If(is_rare) <
        then_branch = a () => (r) {{ {rare} }}, else_branch = b () => (c) {{ {common} }}> }}"""


def shifted(by):
    return f"t = Cos(x)  by = Constant<value_float={by}>()  c = Add(t, by)"


@pytest.mark.parametrize(
    ("result", "flags", "status", "text"),
    [
        (branching(common=shifted(0.001)), "", 0, "approximate: signal to noise of 'y' is 5"),
        (branching(common=shifted(0.01)), "", 1, "on 64 samples: over the budget of 1%"),
        (branching(common=shifted(0.01)), "--metric rmse", 0, "RMSE of 'y' goes from 0.2"),
        (branching(output="z"), "", 1, "output 'y' is missing"),
        (branching("h = Cast<to=10>(x)  s = Sin(h)  r = Cast<to=1>(s)"), "", 1, "ran on no"),
        (branching("s = Sin(x)  r = Identity(s)"), "", 0, "unverified"),
        (branching(), "--dim N=7", 2, "at least 32 different real samples"),
    ],
    ids=["within", "over", "labels", "interface", "lossy branch", "other branch", "no samples"],
)
def test_a_lossy_pair_is_judged_on_all_samples(verify, tmp_path, result, flags, status, text):
    for name, model in (("source", branching()), ("result", result)):
        onnx.save(parse_model(model), tmp_path / name)
    rng = np.random.default_rng(0)
    for number, x in enumerate(rng.normal(size=(64, 32, 4))):
        label = np.cos(x) + rng.normal(0, 0.25, x.shape)
        np.savez(tmp_path / f"{number}.npz", x=x, is_rare=False, label=label)
    done = verify(f"source result --max-loss 0.01 --inputs . {flags}")
    assert done.exit_code == status and text in done.output, done.output
