"""No result needs more than its target has."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import (
    ConfigError,
    Settings,
    Target,
    hookimpl,
    load_plugins,
    op,
    rule,
    variables,
)
from graphmill.engine.build import optimize_file
from graphmill.engine.runtime.releases import minimum_version, model_needs

KEY = "graphmill.min_onnxruntime"


def parse(text, opset=17, ir_version=8):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(header + text)


NEG = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
BITS = """g (float[1, 32] x, uint8[4, 1, 32] b, float[4] s) => (float[1, 4] y) {{
    y = com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 32, bits = {}>(x, b, s) }}"""
IN_BRANCH = """g (bool c, float[2] x) => (uint8[2] y) { y = If(c) <
    then_branch = a () => (uint8[2] p) { u = Cast<to = 2>(x)  p = Add(u, u) },
    else_branch = b () => (uint8[2] q) { q = Cast<to = 2>(x) }> }"""
NEEDS = [
    (parse(NEG), (1, 16)),
    (parse(NEG, ir_version=10), (1, 18)),
    (parse(NEG, opset=22), (1, 21)),
    (parse(NEG, opset=99), (1, 33)),
    (parse(BITS.format(4)), (1, 16)),
    (parse(BITS.format(8)), (1, 22)),
    (parse(IN_BRANCH), (1, 21)),
]


@pytest.mark.parametrize(("model", "version"), NEEDS)
def test_the_oldest_release_that_loads_a_model(model, version):
    assert minimum_version(model_needs(ir.from_proto(model))) == version


@pytest.fixture
def build(tmp_path):
    def build(model, hooks=None, **settings):
        onnx.save(model, source := tmp_path / "in.onnx")
        plugin = SimpleNamespace(**{name: hookimpl(hook) for name, hook in (hooks or {}).items()})
        registry = load_plugins({"mine": plugin} if hooks else {})
        result = optimize_file(source, tmp_path / "out.onnx", Settings(**settings), registry)
        return result, onnx.load(tmp_path / "out.onnx")

    return build


def raise_ir_version(ctx):
    ctx.model.ir_version = 11
    ctx.count("raised")


@pytest.mark.parametrize(
    ("target", "opset", "is_kept"),
    [
        (None, 17, False),
        ("onnxruntime==1.22", 17, False),
        ("onnxruntime==1.23", 17, True),
        (None, 23, True),  # the source needs as much
        ("onnxruntime==1.20", 23, False),
    ],
)
def test_a_plugins_pass_may_not_need_more_than_the_target(build, target, opset, is_kept):
    hooks = {
        "register_passes": lambda registry: registry.transform("up", raise_ir_version, once=True)
    }
    result, model = build(parse(NEG, opset), hooks, chain=("up",), target=target)
    assert model.ir_version == (11 if is_kept else 8)
    assert is_kept or "IR version 11 needs onnxruntime 1.23" in result.verification_reason


@pytest.mark.parametrize(("target", "status"), [(None, "done"), ("standard==1.20", "failed")])
def test_a_plan_may_raise_the_ir_version_unless_a_version_is_named(tmp_path, target, status):
    onnx.save(parse(NEG), source := tmp_path / "in.onnx")
    settings = Settings(chain=("layout",), options={"layout": {"devices": 2}}, target=target)
    assert optimize_file(source, tmp_path / "out.onnx", settings).status == status


def test_a_plugins_pass_may_not_add_a_domain_that_the_target_lacks(build):
    def fuse(ctx):
        ctx.model.graph[0].domain, ctx.model.graph[0].op_type = "com.microsoft", "FusedMatMul"
        ctx.count("fused")

    hooks = {"register_passes": lambda registry: registry.transform("fuse", fuse, once=True)}
    product = parse("g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }")
    for target, published in (("standard", "source"), ("onnxruntime", "exact")):
        assert build(product, hooks, chain=("fuse",), target=target)[0].published == published


@pytest.mark.parametrize(("target", "operator"), [(None, "BitShift"), ("standard==1.21", "Add")])
def test_a_rule_declines_where_the_kernel_is_too_new_and_the_rest_is_kept(build, target, operator):
    doubling = rule("double", op.BitShift(*variables("x one"), direction="LEFT"))(
        lambda b, x, one: b.Add(x, x)
    )
    hooks = {"register_passes": lambda registry: registry.rules("mine", [doubling], "")}
    text = """g (uint8[2] x) => (uint8[2] y) <uint8 one = {1}> {
        i = Identity(x)  y = BitShift<direction = "LEFT">(i, one) }"""
    _, model = build(parse(text), hooks, chain=("fold", "mine"), target=target)
    assert [node.op_type for node in model.graph.node] == [operator]


TWICE = "g (float[2] x) => (float[2] y) { i = Identity(x)  y = Neg(i) }"


def test_an_exact_result_gains_no_metadata_but_keeps_a_statement_true(build):
    result, model = build(source := parse(TWICE, ir_version=10))
    assert (result.min_onnxruntime, result.verification_reason) == ("1.18", None)
    assert not model.metadata_props
    onnx.helper.set_model_props(source, {KEY: "1.18"})
    assert [entry.value for entry in build(source, opset=22)[1].metadata_props] == ["1.21"]


def test_a_lossy_result_names_its_oldest_release(build, tmp_path):
    def nudge(ctx):
        ctx.model.ir_version = 10
        ctx.count("nudged")

    for index, x in enumerate(np.random.default_rng(0).random((64, 2), np.float32)):
        np.savez(tmp_path / f"{index}.npz", x=x)
    hooks = {
        "register_passes": lambda registry: registry.transform("n", nudge, once=True, phase="lossy")
    }
    result, model = build(parse(NEG), hooks, chain=("n",), verify={"inputs": [str(tmp_path)]})
    assert {entry.key: entry.value for entry in model.metadata_props} == {KEY: "1.18"}
    assert "loads in onnxruntime 1.18" in result.verification_reason


def test_a_source_that_is_newer_than_the_target_is_optimized_and_said_to_be(build):
    result, _ = build(parse(TWICE, opset=23), target="onnxruntime==1.20")
    assert result.nodes_after == 1
    assert "like its source, it needs onnxruntime 1.23" in result.verification_reason


def test_an_opset_that_the_target_lacks_is_refused(build):
    with pytest.raises(ConfigError, match=r"opset 23 needs onnxruntime 1\.23"):
        build(parse(NEG), opset=23, target="onnxruntime==1.20")


@pytest.mark.parametrize(
    ("fault", "published"),
    [(lambda y: y, "exact"), (lambda y: y * 1.1, "source"), (lambda y: y[9], "source")],
)
def test_an_exact_result_is_tried_in_another_runtime(build, fault, published):
    class Other(Target):
        def load(self, model, mode="optimized"):
            run, is_result = super().load(model, mode), model.name == "out.onnx"
            return lambda feeds: {"y": fault(run(feeds)["y"])} if is_result else run(feeds)

    result, _ = build(parse(TWICE), {"register_targets": lambda: {"other": Other}}, target="other")
    assert result.published == published
