import json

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
