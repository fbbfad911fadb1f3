"""Plain text is enough: for one file and for a folder."""

import json
from itertools import product

import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine.testing import parse_model
from graphmill.jobs.cli import main
from tests.plugins.samples.files import WORDS, write_tokenizer

TEXT = "\n".join(map(" ".join, product(WORDS[5:9], repeat=3)))
FLOAT16 = "--float16 --executor local --json"


@pytest.fixture
def optimize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bert/onnx").mkdir(parents=True)
    table = ", ".join(str(n % 7 - 3) for n in range(len(WORDS) * 64))
    model = f"""g (int64[B, S] input_ids) => (float[B, S, 64] embedding)
        <float[{len(WORDS)}, 64] table = {{{table}}}> {{ embedding = Gather(table, input_ids) }}"""
    onnx.save(parse_model(model), "bert/onnx/model.onnx")
    (tmp_path / "bert/samples.txt").write_text(TEXT)

    def run(line, status=0):
        result = CliRunner().invoke(main, ["optimize", *line.split()], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)["models"][0] if "--json" in line else result.output

    return run


@pytest.mark.parametrize("source", ["bert", "bert/onnx/model.onnx"])
def test_the_dry_run_accounts_for_the_samples(optimize, tmp_path, source):
    line = f"{source} -o out --goal size --dry-run"
    assert "takes a tokenizer.json beside the model); without 32, only exact" in optimize(line)
    write_tokenizer(tmp_path / "bert")
    assert f"64 different samples in {tmp_path}/bert/samples.txt fit\n" in optimize(line)
    (tmp_path / "requests/onnx").mkdir(parents=True)
    (tmp_path / "bert/samples.txt").rename(tmp_path / "requests/onnx/model.txt")
    assert "no samples found; without 32" in optimize(line)
    assert "no samples found; generated inputs verify it" in optimize(f"{source} -o out --dry-run")
    assert "64 different samples" in optimize(f"{line} --samples requests")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ["", "--inputs bert/samples.txt"])
def test_a_tokenizer_that_comes_later_is_noticed(optimize, tmp_path, inputs):
    line = f"bert -o out {FLOAT16} {inputs}"
    assert "tokenizer.json" in optimize(line)["needs_samples"]
    write_tokenizer(tmp_path / "bert")
    assert optimize(line)["needs_samples"] is None
    assert optimize(line)["status"] == "cached"
    assert not (tmp_path / "out/samples.txt").exists()
