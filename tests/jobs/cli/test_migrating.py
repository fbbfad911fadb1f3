"""Every flag of onnxsim and onnxslim is in docs/migrating.md, and each equivalent does its job."""

import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine.testing import parse_model
from graphmill.jobs.cli import main
from tests.manual import text_of

PAGE = text_of("migrating")
MODEL = """<ir_version: 10, opset_import: ["": 18, "mine": 1]>
g (float[?,2,4] x, float[4] listed) => (float[?,50,2] y, float[?,2,4] z)
    <float[4] listed = {1,2,3,4}, float[2,2,1] w = {1,2,3,4}, float[2] c = {1,2}, float zero = {0},
     float[4] a = {5,6,7,8}, float[4] copy = {5,6,7,8},
     float[1,1] row = {3}, int64[2] times = {50,4}> {
    conv = Conv(x, w) normal = BatchNormalization(conv, c, c, c, c)
    turned = Transpose<perm=[0,2,1]>(normal)
    wide = Tile(row, times) y = MatMul(wide, turned)
    one = Sin(x) two = Sin(x) sum = Add(one, two) p = Mul(sum, a) q = Div(p, copy)
    none = Mul(x, zero) r = Add(q, none) s = mine.Twice(r) z = Max(s, listed)
}
<domain: "mine", opset_import: ["": 18]> Twice (v) => (u) { u = Sum(v, v) }"""


class Outcome:
    """What `graphmill optimize` made of the model with these flags."""

    def __init__(self, flags, source="m.onnx"):
        done = graphmill(f"optimize {source} -o out.onnx --json {flags}")
        (self.result,) = json.loads(done)["models"]
        self.model = onnx.load("out.onnx")
        graph = self.model.graph
        self.operators = Counter(node.op_type for node in graph.node)
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs, self.outputs = ([v.name for v in end] for end in (graph.input, graph.output))
        self.batch = graph.input[0].type.tensor_type.shape.dim[0].dim_value
        self.rules = {rule for report in self.result["passes"] for rule in report["rewrites"]}


def graphmill(line):
    done = CliRunner().invoke(main, line.split())
    assert done.exit_code == 0, done.output
    return done.stdout


# As the page spells it: how it is typed here, and what holds with it but not without it.
FLAGS = {
    "--input-shape NAME:SIZES": ("--input-shape x:5,2,4", lambda o: o.batch == 5),
    "--outputs NAME,...": ("--outputs z,conv", lambda o: o.outputs == ["z", "conv"]),
    "--cut-inputs NAME,...": ("--cut-inputs sum", lambda o: "sum" in o.inputs),
    "--freeze-weights": (None, lambda o: o.inputs == ["x"]),
    "--skip RULE": ("--skip fold-batch-norm", lambda o: "fold-batch-norm" not in o.rules),
    "--skip patterns": (None, lambda o: o.operators["BatchNormalization"]),
    "--skip fold-batch-norm": (None, lambda o: o.operators["BatchNormalization"]),
    "--skip fold-constants,fold-shape": (None, lambda o: o.operators["Tile"]),
    "--skip merge-repeats,merge-shapes": (None, lambda o: o.operators["Sin"] == 2),
    "--skip merge-weights,share-transposed,share-branch-weights": (
        None,
        lambda o: {"a", "copy"} <= o.weights.keys(),
    ),
    "--math finite": (None, lambda o: "mul-zero" in o.rules),
    "--set fold.max_growth_bytes=N": (
        "--set fold.max_growth_bytes=0",
        lambda o: o.operators["Tile"],
    ),
    "--set fold.inline=all": (None, lambda o: not o.operators["Twice"]),
    "--opset N": ("--opset 21", lambda o: o.model.opset_import[0].version == 21),
    "--no-verify": (None, lambda o: o.result["verification"] == "unverified"),
}
COMMANDS = {
    "graphmill inspect MODEL": "BatchNormalization",
    "graphmill inspect MODEL OTHER": "change",
    "graphmill inspect MODEL --json": '"operators"',
    "graphmill plugins": "rule fold-batch-norm",
    "graphmill --version": "version",
    "graphmill optimize --help": "--input-shape",
}
LOSSY = ["--float16", "--goal latency", "--goal size"]
TESTED_BELOW = {
    *("-o FILE", "--json", "--inputs FOLDER", "--inputs FILE.npz", "--tolerance FLOAT"),
    *("--measure", "--custom-ops LIB.so"),
}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_model(MODEL), "m.onnx")


def cells(section, column):
    rows = re.findall(r"^\| (.*?) \| (.*) \|$", section, re.MULTILINE)
    return {quoted for row in rows for quoted in re.findall(r"`([^`]+)`", row[column])}


def test_every_equivalent_on_the_page_is_tested():
    assert cells(PAGE, 1) == {*FLAGS, *COMMANDS, *LOSSY, *TESTED_BELOW}


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["onnxsim", "onnxslim"])
def test_every_flag_of_the_peers_has_a_row(tool):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    text = subprocess.run([tool, "--help"], capture_output=True, text=True, check=True).stdout
    flags = set(re.findall(r"(?:\[|\| )(--?[a-z][\w-]*)", text.partition("\n\n")[0]))
    section = PAGE.partition(f"\n## {tool}\n")[2].partition("\n## ")[0]
    assert len(flags) > 10 and not flags - {cell.split()[0] for cell in cells(section, 0)}


def test_each_flag_has_its_effect():
    default = Outcome("")
    assert default.result["passes"][0]["seconds"] > 0
    for spelled, (typed, holds) in FLAGS.items():
        assert holds(Outcome(f"{typed or spelled} --no-verify")) and not holds(default), spelled


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_shows_what_it_should(line):
    typed = line.removeprefix("graphmill ").replace("MODEL", "m.onnx").replace("OTHER", "m.onnx")
    assert COMMANDS[line] in graphmill(typed)


def test_inputs_and_tolerance_steer_the_check():
    """The two models differ by 2%, and only where `x` is one number."""
    for name, factor in (("a", 1), ("b", 1.02)):
        text = f"""g (float[1] x) => (float[1] y)
            <float k = {{{factor}}}, float at = {{0.5}}, float tiny = {{1e-7}}> {{
            s = Sin(x) d = Sub(s, at) m = Abs(d) near = Less(m, tiny)
            t = Mul(x, k) y = Where(near, t, x) }}"""
        onnx.save(parse_model(text), f"{name}.onnx")
    np.savez("rare.npz", x=np.float32([np.pi / 6]))
    check = "verify a.onnx b.onnx --inputs rare.npz"
    assert CliRunner().invoke(main, check.split()).exit_code == 1
    assert graphmill(f"{check} --tolerance 0.05").startswith("verified")


@pytest.mark.slow
def test_measure_times_the_result():
    assert Outcome("--measure").result["cost"]["timings"]


@pytest.mark.slow
def test_a_library_lets_custom_operators_be_verified(operator_library):
    text = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.contrib": 1]>
    g (float[N] x) => (float[N] y) {
        i = Identity(x) n, p = ai.onnx.contrib.NegPos(i) y = Sub(p, n) }"""
    onnx.save(parse_model(text), "custom.onnx")
    result = Outcome(f"--custom-ops {operator_library}", "custom.onnx").result
    assert (result["verification"], result["coverage"]) == ("verified", 1)


@pytest.mark.slow
@pytest.mark.parametrize("flag", LOSSY)
def test_each_number_format_shrinks_the_weights(flag):
    rng = np.random.default_rng(0)
    model = parse_model("g (float[N,1024] x) => (float[N,1024] y) { y = MatMul(x, w) }")
    weight = rng.normal(size=(1024, 1024)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "dense.onnx")
    Path("samples").mkdir()
    for index in range(64):
        np.savez(f"samples/{index}.npz", x=rng.normal(size=(16, 1024)).astype(np.float32))
    result = Outcome(f"{flag} --inputs samples --max-loss 0.05", "dense.onnx").result
    assert result["verification"] == "approximate"
    assert result["bytes_after"] < 0.51 * result["bytes_before"]
