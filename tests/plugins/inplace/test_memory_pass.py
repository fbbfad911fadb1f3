import json
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from onnx import helper

from graphmill.engine import ConfigError, ModelError, Settings, walk
from graphmill.engine.build import optimize_file
from graphmill.engine.model.load import load_model
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.testing import parse_model
from graphmill.plugins.inplace.files import arena_svg
from graphmill.plugins.inplace.packing.problem import placement_fault
from graphmill.plugins.inplace.packing.table import read_buffers
from tests.plugins.inplace.models import REGISTRY, assert_runs_exactly, planned

SMALL = """g (float[N, 4] x) => (float[N, 4] y) {
    a = Exp(x) b = Relu(a) v = Identity(b) y = Hardmax(v)
}"""
AWKWARD_NAMES = [
    *["a.b", "a_b", "a_b_0", "int", "0", "_", "*/", '"\\', "??/", "a\nb", "é7", "\x01", "%s"],
    *["</title><script>", "=1+1", "x" * 5000, "x" * 5001],
]


def optimize(folder, model, chain=("inplace",), **options):
    onnx.save(model, folder / "source.onnx")
    settings = Settings(chain=chain, options={"inplace": options})
    return optimize_file(folder / "source.onnx", folder / "out.onnx", settings)


def chain_of(names):
    nodes = [helper.make_node("Neg", [a], [b]) for a, b in pairwise(names)]
    first, last = (helper.make_tensor_value_info(names[i], 1, [3]) for i in (0, -1))
    graph = helper.make_graph(nodes, "g", [first], [last])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def test_the_outputs_agree_with_each_other_and_with_the_saved_model(tmp_path):
    result = optimize(tmp_path, parse_model(SMALL), dims={"N": "8", "unused": "3"}, run="true")
    assert (result.status, result.verification) == ("done", "verified")
    plan = json.loads((tmp_path / "out.memory.json").read_text())
    assert (plan["arena_bytes"], plan["lower_bound_bytes"], plan["dims"]) == (384, 384, {"N": 8})
    assert plan["ran_bit_exact"]
    assert result.passes[0].metrics["arena_bytes"] == result.passes[0].details["arena_bytes"] == 384
    saved = onnx.load(tmp_path / "out.onnx").graph
    assert saved.input[0].type.tensor_type.shape.dim[0].dim_param == "N"
    assert [{p.key: p.value for p in node.metadata_props} for node in saved.node] == [
        {},
        {"graphmill.in_place.v1": "0=0"},
        {"graphmill.view.v1": "0=0"},
        {},
    ]
    buffers, _ = read_buffers(tmp_path / "out.memory.csv")
    assert placement_fault(buffers, [block["offset"] for block in plan["buffers"]], 384) is None


def test_a_second_run_gives_the_same_bytes_and_replaces_old_marks(tmp_path):
    def files(model, **options):
        result = optimize(tmp_path, model, dims={"N": 2}, **options)
        return {name: (tmp_path / name).read_bytes() for name in result.files}

    first = files(parse_model(SMALL))
    marked = onnx.load_from_string(first["out.onnx"])
    assert files(marked) == first
    assert b"graphmill." not in files(marked, deny="Relu,Identity")["out.onnx"]


@pytest.mark.parametrize("deny", ["Relu,Exp", "Relu Exp", "[Relu, Exp]", ["Relu", "Exp"]])
def test_a_denied_operator_overwrites_nothing_however_the_list_is_typed(deny):
    assert any(step.in_place for step in planned(SMALL, dims={"N": 2})[1].steps)
    assert not any(step.in_place for step in planned(SMALL, dims={"N": 2}, deny=deny)[1].steps)


def test_a_misspelt_operator_gets_a_warning(tmp_path):
    result = optimize(tmp_path, parse_model(SMALL), dims={"N": 2}, deny="relu,Tanh,my.Op")
    assert result.passes[0].warnings == ["inplace.deny: 'relu' is not a standard operator"]


def test_metadata_holds_at_every_size_though_the_plan_may_share_more():
    text = "g (float[N] x, float[M] w) => (float[?] y) { a = Exp(x) y = Add(a, w) }"
    ctx, plan = planned(text, dims={"N": 4, "M": 4})
    assert plan.steps[1].in_place == {"y": "a"}
    assert not ctx.model.graph[1].metadata_props


def test_metadata_is_left_out_rather_than_bloat_the_file(tmp_path):
    result = optimize(tmp_path, chain_of([f"t{index}" for index in range(700)]))
    assert result.bytes_after - result.bytes_before < 16 * 1024
    assert "grow the file" in result.passes[0].warnings[0]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_header_compiles_whatever_the_names(tmp_path):
    assert optimize(tmp_path, chain_of(AWKWARD_NAMES)).status == "done"
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "out.memory.h"
        #include "out.memory.h"
        int main(void) {
            for (int i = 0; i < GRAPHMILL_TENSOR_COUNT; i++)
                printf("%s|%llu|", graphmill_tensors[i].name, graphmill_tensors[i].offset);
            return GRAPHMILL_OFFSET_a_b != graphmill_tensors[1].offset;
        }""")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    tensors = json.loads((tmp_path / "out.memory.json").read_bytes())["tensors"]
    assert [tensor["name"] for tensor in tensors] == AWKWARD_NAMES
    printed = subprocess.check_output([tmp_path / "main"]).decode()
    assert printed == "".join(f"{t['name'][:4095]}|{t['offset']}|" for t in tensors)


@pytest.mark.parametrize("name", AWKWARD_NAMES, ids=range(len(AWKWARD_NAMES)))
def test_the_picture_is_well_formed_whatever_the_names(name):
    _, plan = planned(SMALL, dims={"N": 1})
    plan.tensors[0].name = name
    tags = [e.tag.split("}")[1] for e in ElementTree.fromstring(arena_svg(plan)).iter()]
    assert set(tags) == {"svg", "title", "rect", "text", "path"}
    assert tags.count("title") == 1 + len(plan.buffers)


def test_a_budget_names_the_tensors_at_the_peak():
    assert planned(SMALL, dims={"N": 64}, budget="3KiB")[1].arena_bytes == 3072
    with pytest.raises(ModelError, match=r"3072 .* 3071.*Hardmax.*'x' \(1024\), 'v' .*'y' "):
        planned(SMALL, dims={"N": 64}, budget=3071)


def test_a_missing_size_is_asked_for_and_passes_no_budget(tmp_path):
    (warning,) = optimize(tmp_path, parse_model(SMALL)).passes[0].warnings
    assert "5 of 5 tensors" in warning
    assert "set inplace.dims.N" in warning
    assert optimize(tmp_path, parse_model(SMALL), budget="1GB").status == "failed"


def test_sizes_that_depend_on_data_are_listed_with_their_origin():
    text = """g (float[8] x) => (float[1, ?] y, float[8] z) {
        z = Relu(x) i = NonZero(z) f = Cast<to = 1>(i) y = Neg(f)
    }"""
    ctx, plan = planned(text)
    reason = "the size of 'i' (NonZero) depends on data"
    assert {t.name: t.reason for t in plan.unplanned} == dict.fromkeys("ify", reason)
    assert plan.arena_bytes == 64
    assert_runs_exactly(text, ctx, plan)


def test_a_model_that_cannot_run_keeps_its_plan_and_says_so(tmp_path):
    model = parse_model("""<ir_version: 10, opset_import: ["" : 18, "acme" : 1]>
        g (float[4] x) => (float[4] y) { a = Exp(x) y = acme.Secret(a) }""")
    warnings = optimize(tmp_path, model, run=True).passes[0].warnings
    assert "was not run" in warnings[0]
    assert "(acme.Secret) could not be inferred" in warnings[1]
    assert not json.loads((tmp_path / "out.memory.json").read_text())["ran_bit_exact"]


def test_no_plan_is_published_for_a_graph_that_is_rewritten_afterwards(tmp_path):
    text = "g (float[2] x) => (float[2] y) { t = Identity(x)  y = Relu(t) }"
    result = optimize(tmp_path, parse_model(text), chain=("inplace", "fold"))
    assert "put inplace after it" in result.passes[0].error
    assert result.files == ["out.onnx"]


@pytest.mark.parametrize("options", [{"alignment": 24}, {"budget": "lots"}, {"budget": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=f"inplace.{next(iter(options))}"):
        planned(SMALL, **options)


@pytest.mark.parametrize(("name", "best_kib"), [("shufflenet", 2818), ("inception_v2", 3920)])
def test_real_networks_reach_the_best_known_arena(name, best_kib):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    settings = Settings(chain=("inplace",), options={"inplace": {"overwrite_inputs": True}})
    plan = run_chain(lambda: load_model(path), settings, REGISTRY).context.results["inplace"]
    assert not plan.unplanned
    assert plan.arena_bytes <= best_kib * 1024


def test_the_plan_has_the_final_names_where_branches_reuse_one():
    branch = "b () => (float[4] r) { t = Exp(x) r = Neg(t) }"
    ctx, plan = planned(f"""g (float[4] x, bool p) => (float[4] y) {{
        y = If(p) <then_branch = {branch}, else_branch = {branch}> }}""")
    names = [node.outputs[0].name for node in walk(ctx.model.graph)]
    assert [step.outputs[0] for step in plan.steps] == names
