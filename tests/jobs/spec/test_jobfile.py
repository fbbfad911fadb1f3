from pathlib import Path

import pytest

from graphmill.engine.errors import ConfigError
from graphmill.jobs.spec.jobfile import load_job

HEAD = "sources: models\noutput: out\n"
FULL = """\
version: 1
sources:
  - 2026
  - path: s3://bucket/café/
    exclude: "*_old.onnx"
    into: 010
output: ../out
chain: [fold, {passes: [fold, patterns], max_rounds: 2}]
dims: {batch: 1}
verify: no
limits: &limits {time: 20m, memory: 4Gi}
overrides:
  - match: big/
    priority: 5
    dims: {seq: 8}
    inputs: sample.npz
    limits: {<<: *limits, memory: 8GB}
"""


def load(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_job(tmp_path / "job.yaml")


def test_values_and_overrides(tmp_path):
    job = load(tmp_path, FULL)
    assert [source.path for source in job.sources] == [f"{tmp_path}/2026", "s3://bucket/café"]
    assert (job.sources[1].exclude, job.sources[1].into) == (("*_old.onnx",), "010")
    assert job.output == str(tmp_path.parent / "out")
    assert (job.limits.time, job.limits.memory) == (1200, 4 << 30)
    big = job.terms(job.overrides)
    assert (big.priority, big.dims, big.chain) == (5, {"batch": 1, "seq": 8}, job.chain)
    assert (big.limits.time, big.limits.memory) == (1200, 8 * 10**9)
    assert (big.verify.enabled, big.verify.inputs) == (False, (f"{tmp_path}/sample.npz",))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_saved_elsewhere_reads_the_same(tmp_path, encoding, line_end):
    assert load(tmp_path, FULL.replace("\n", line_end).encode(encoding)) == load(tmp_path, FULL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sources: models\nouptut: out", ":2: ouptut: unknown key 'ouptut'; did you mean 'output'"),
        ("sources: models", ":1: `output` is missing"),
        (HEAD + "output: again", ":3: output: already given on line 2"),
        (HEAD + "on_failure:", ":3: on_failure: has no value"),
        (HEAD + "limits:\n  memroy: 1GB", ":4: limits.memroy: .* did you mean 'memory'"),
        (HEAD + "limits:\n  memory: 512", ":4: limits.memory: expected a size with its unit"),
        (HEAD + "limits:\n  time: 1:30", ":4: limits.time: expected a time"),
        (HEAD + "chain: [flod]", ":3: chain: unknown pass 'flod'; did you mean 'fold'"),
        (HEAD + "chain:\n- passes: [fold]\n  round: 2", r":5: chain\[0\].round: .* 'max_rounds'"),
        (HEAD + "options:\n  fold:\n    nope: 1", ":4: options.fold: unknown fold option 'nope'"),
        (HEAD + "overrides:\n- match: a\n  math: fast", r":5: overrides\[0\].math: "),
        (HEAD + "overrides:\n- match: a\n  skip: nope", r":5: overrides\[0\].skip: unknown rule"),
        (HEAD + "overrides:\n- match: *.onnx", ":4: .* quotes"),
        (HEAD + "version: 2", ":3: version: "),
        (HEAD + "limits:\n\ttime: 1", ":4: .* spaces, not tabs"),
        ("sources:\xa0models\noutput: out", ":2: .* plain space"),
        (HEAD + "state: !!python/name:os.system x", ":3: state: unknown tag"),
        (HEAD + "options: &a {fold: *a}", "too large"),
        (HEAD + "options: &a {<<: *a}", "job.yaml"),
        ("sources: ftp://x\noutput: out", ":1: sources: unknown kind of address"),
        ("sources:\n- {path: a, into: ../b}\noutput: out", r":2: sources\[0\].into: .* inside"),
        (HEAD.encode() + b"# caf\xe9", "byte at position 33 is not UTF-8"),
        ("", ":1: expected keys"),
    ],
)
def test_errors_name_the_line_and_the_key(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)


def test_the_examples_are_valid():
    examples = list((Path(__file__).parents[3] / "jobs/examples").glob("*.yaml"))
    assert examples
    assert all(load_job(path).sources for path in examples)
