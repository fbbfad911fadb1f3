"""A wrong plugin's result is not published, and the plugin is named."""

import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import (
    Settings,
    Verification,
    hookimpl,
    load_plugins,
    op,
    open_session,
    rule,
    variables,
)
from graphmill.engine.build import optimize_file
from graphmill.engine.verify.check import verify_files
from graphmill.jobs.wording import warnings_of
from tests.engine.verify import planting
from tests.engine.verify.models import build, encoder

x, y = variables("x y")
SOURCE = """g (float[N, 4] x) => (float[N, 4] y) {
    a = Neg(x)  b = Abs(a)  c = Identity(b)  d = Sub(c, x)
    e = Relu(d)  f = Relu(e)  y = Sin(f) }"""
RULES = [
    rule("abs-neg", op.Abs(op.Neg(x)), to=lambda b, x: b.Abs(x)),
    # Wrong, and it can only match once abs-neg has: blame must not fall on that one.
    rule("sub-abs", op.Sub(op.Abs(x), x), to=lambda b, x: b.Relu(x)),
    rule("relu-relu", op.Relu(op.Relu(x)), to=lambda b, x: b.Relu(x)),
]


def plugin(register):
    return SimpleNamespace(register_passes=hookimpl(lambda registry: register(registry)))


def optimize(folder, register, model=SOURCE, chain=("fold", "own"), **settings):
    onnx.save(build(model) if isinstance(model, str) else model, folder / "in.onnx")
    registry = load_plugins({"theirs": plugin(register)})
    settings = Settings(chain=chain, **settings)
    return optimize_file(folder / "in.onnx", folder / "out" / "m.onnx", settings, registry)


def wrong_rules(registry):
    registry.rules("own", RULES, "Rules, one of them wrong.")


def test_the_wrong_rule_is_left_out_and_the_rest_is_published(tmp_path):
    result = optimize(tmp_path, wrong_rules)
    (blame,) = result.blamed
    assert (blame.plugin, blame.pass_name, blame.rule, blame.value) == (
        "theirs",
        "own",
        "sub-abs",
        "d",
    )
    assert (result.status, result.verification) == ("done", "verified")
    assert result.operators_after == {"Abs": 1, "Sub": 1, "Relu": 1, "Sin": 1}
    feeds = {"x": np.float32([[-2, -1, 1, 2]])}
    (got,) = open_session(tmp_path / "out/m.onnx").run(None, feeds)
    np.testing.assert_allclose(got, np.sin([[4, 2, 0, 0]]), atol=1e-6)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == result.files


def test_the_reproducer_is_small_and_shows_the_fault(tmp_path):
    (blame,) = optimize(tmp_path, wrong_rules).blamed
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.onnx"]
    assert Path(blame.reproducer).stat().st_mode & 0o077 == 0
    zipfile.ZipFile(blame.reproducer).extractall(folder := tmp_path / "fault")
    settings = Settings(verify=Verification(inputs=[str(folder / "inputs.npz")]))
    assert verify_files(folder / "before.onnx", folder / "after.onnx", settings).value == "d"
    small = onnx.load(folder / "before.onnx")
    assert len(small.graph.node) <= 2
    assert [again.rule for again in optimize(folder, wrong_rules, small).blamed] == ["sub-abs"]


def test_strict_fails_and_keeps_the_previous_result(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/m.onnx").write_text("yesterday's")
    result = optimize(tmp_path, wrong_rules, strict=True)
    assert (result.status, result.cause, result.verification) == (
        "failed",
        "verification",
        "failed",
    )
    assert "rule sub-abs of pass own (plugin theirs)" in result.error
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["yesterday's"]


def test_the_wrong_result_would_be_published_without_verification(tmp_path):
    assert optimize(tmp_path, wrong_rules, verify=Verification(enabled=False)).status == "done"
    assert verify_files(tmp_path / "in.onnx", tmp_path / "out/m.onnx").verdict == "failed"


def silent_edit(ctx):
    ctx.model.graph[-1].op_type = "Cos"


def dangling_input(ctx):
    ctx.model.graph[-1].replace_input_with(0, ir.Value(name="nowhere"))


def renamed_output(ctx):
    ctx.model.graph.outputs[0].name = "z"


def twin_names(ctx):
    for node in ctx.model.graph:
        node.name = "twin"


@pytest.mark.parametrize("edit", [silent_edit, dangling_input, renamed_output, twin_names])
def test_a_pass_by_hand_is_left_out_with_those_that_need_it(edit, tmp_path):
    def register(registry):
        registry.transform("own", edit, once=True)
        registry.analysis("after", lambda ctx: ctx.emit(".txt", "stale"), needs=["own"])

    result = optimize(tmp_path, register, chain=("fold", "own", "after"))
    assert [blame.pass_name for blame in result.blamed] == ["own"]
    assert result.verification == "verified" and not (tmp_path / "out/m.txt").exists()


def test_two_wrong_passes_and_one_that_raises(tmp_path):
    def register(registry):
        wrong_rules(registry)
        registry.transform("raises", lambda ctx: 1 / 0, once=True)
        registry.transform("silent", silent_edit, once=True)

    result = optimize(tmp_path, register, chain=("fold", "raises", "own", "silent"))
    assert [(b.pass_name, b.rule) for b in result.blamed] == [("own", "sub-abs"), ("silent", None)]
    assert result.verification == "verified" and "ZeroDivisionError" in result.passes[1].error


# The encoder has no place for the other kinds.
@pytest.mark.parametrize(
    "kind", ["weight-row", "axis", "operands", "frozen-dim", "mask", "scale", "cap"]
)
@pytest.mark.parametrize("renames", [False, True])
def test_planted_faults_are_blamed(kind, renames, tmp_path):
    dims = {"batch": 2, "seq": 9}
    options = {"plant": {"kind": kind, "seed": 1 + renames, "dims": dims, "renames": renames}}
    chain = ("fold", "patterns", "plant")
    result = optimize(tmp_path, planting.register_passes, encoder(), chain, options=options)
    assert [blame.pass_name for blame in result.blamed] == ["plant"]
    assert result.verification == "verified"


@pytest.mark.parametrize(("error", "status"), [(0, "done"), (0.1, "failed")])
def test_emitted_files_are_run_and_compared(error, status, tmp_path):
    def emit(ctx):
        def run(stem, feeds):
            return {
                "y": open_session(stem.with_suffix(".parts") / "all.onnx").run(None, feeds)[0]
                + error
            }

        ctx.emit(".parts/all.onnx", ctx.model)
        ctx.verify_with("the parts", run)

    (tmp_path / "out/m.parts").mkdir(parents=True)
    (tmp_path / "out/m.parts/old").touch()
    result = optimize(tmp_path, lambda registry: registry.analysis("own", emit))
    assert result.status == status
    left = [path.name for path in (tmp_path / "out/m.parts").iterdir()]
    assert left == (["old"] if error else ["all.onnx"])


def test_emitted_files_draw_as_the_source_does_if_they_are_opened_for_it(tmp_path):
    def seeded(stem, feeds, open_file):
        return {"y": open_file(stem.with_suffix(".onnx")).run(None, feeds)[0]}

    def verdict(runner):
        def register(registry):
            registry.analysis("own", lambda ctx: ctx.verify_with("the copy", runner))

        noisy = "g (float[N] x) => (float[N] y) { r = RandomNormalLike(x)  y = Add(x, r) }"
        verify = Verification(accept_unverified=True)
        return optimize(tmp_path, register, noisy, verify=verify).verification

    assert verdict(seeded) == "verified"
    assert verdict(lambda stem, feeds: seeded(stem, feeds, open_session)) == "unverified"


def test_halving_does_not_run_the_earlier_passes_again(tmp_path):
    runs = []

    def register(registry):
        wrong_rules(registry)
        registry.transform("earlier", lambda ctx: runs.append(1), once=True)

    many = "  ".join(
        f"r{i} = Relu(t{i})  s{i} = Relu(r{i})  t{i + 1} = Cos(s{i})" for i in range(8)
    )
    source = SOURCE.replace("y = Sin(f)", f"t0 = Sin(f)  {many}  y = Sin(t8)")
    result = optimize(tmp_path, register, source, chain=("fold", "earlier", "own"))
    assert [blame.rule for blame in result.blamed] == ["sub-abs"]
    assert len(runs) == 3  # the first try, one replay, and the run without the rule


PICKY = """g (float[N] x) => (float[77] y) <int64[1] s = {77}> {
    a = Reshape(x, s)  b = Relu(a)  y = Relu(b) }"""


def test_a_model_that_cannot_be_checked_goes_out_unchanged(tmp_path):
    def register(registry):
        wrong_rules(registry)
        registry.analysis("count", lambda ctx: ctx.emit(".txt", str(len(ctx.model.graph))))

    result = optimize(tmp_path, register, PICKY, chain=("fold", "own", "count"), dims={"other": 1})
    assert (result.status, result.is_passed_through) == ("done", True)
    assert "runs on no input" in result.verification_reason
    assert (tmp_path / "out/m.onnx").read_bytes() == (tmp_path / "in.onnx").read_bytes()
    assert (tmp_path / "out/m.txt").read_text() == "3" == str(result.nodes_after)


def test_unverified_changes_can_be_accepted(tmp_path):
    result = optimize(tmp_path, wrong_rules, PICKY, verify=Verification(accept_unverified=True))
    assert (result.verification, result.nodes_after) == ("unverified", 2)
    assert not result.is_passed_through


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"verify": Verification(required=True)}, "runs on no input"),
        ({"opset": 21}, "at opset 21 cannot be verified"),
        ({"dims": {"N": 5}}, "--accept-unverified"),
        ({"chain": ("fold", "planner")}, "the plan cannot be verified"),
    ],
)
def test_a_request_that_the_source_would_not_meet_fails(settings, text, tmp_path):
    def register(registry):
        wrong_rules(registry)
        registry.transform("planner", lambda ctx: ctx.emit(".txt", "plan"), once=True, phase="plan")

    result = optimize(tmp_path, register, PICKY, **settings)
    assert (result.status, result.cause) == ("failed", "unverified") and text in result.error
    assert not list((tmp_path / "out").iterdir())


def test_a_rewrite_that_cannot_be_checked_is_left_out_and_the_rest_is_published(tmp_path):
    def register(registry):
        reworded = rule("reword", op("own.Secret")(x), to=lambda b, x: b.make("own.Other", x))
        registry.rules("own", [RULES[2], reworded], "One rule changes an unknown operator.")

    source = """<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        g (float[N] x) => (float[N] y) {
            a = Relu(x)  b = Relu(a)  c = own.Secret(b)  y = Sin(c) }"""
    result = optimize(tmp_path, register, source, strict=True)
    assert [str(blame).partition(":")[0] for blame in result.left_out] == [
        "rule reword of pass own (plugin theirs) could not be verified, and was left out"
    ]
    assert [*warnings_of(result)] == [*map(str, result.left_out)]
    assert (result.verification, result.blamed) == ("verified", [])
    assert result.operators_after == {"Relu": 1, "own.Secret": 1, "Sin": 1}


def test_without_verification_onnxruntime_is_not_imported(tmp_path):
    onnx.save(build(SOURCE), tmp_path / "in.onnx")
    program = """import sys; from graphmill.engine import Settings, Verification
from graphmill.engine.build import optimize_file
result = optimize_file("in.onnx", "out.onnx", Settings(verify=Verification(enabled=False)))
print(result.status, "onnxruntime" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["done", "False"]
