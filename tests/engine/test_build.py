"""Phases make candidates, gates judge them, and the best one is published."""

import json
from types import SimpleNamespace

import click
import onnx
import pytest
from click.testing import CliRunner

from graphmill.engine import (
    ConfigError,
    Judgement,
    OperatorFacts,
    Options,
    Settings,
    hookimpl,
    load_plugins,
    op,
    rule,
    variables,
)
from graphmill.engine.build import optimize_file
from graphmill.engine.build.loop import MAX_TRIES
from graphmill.engine.passes import registry as registry_module
from graphmill.engine.passes.chain import split_chain
from graphmill.engine.testing import parse_model, run_passes
from graphmill.jobs.cli import main

SOURCE = "g (float[N] x) => (float[N] y) { t = Identity(x)  u = Abs(t)  y = Relu(u) }"
x, y = variables("x y")


class Refuse(Options):
    phases: tuple[str, ...] = ()
    times: int = 99


def make_registry(log):
    def drop_relu(ctx):
        log.append(len(ctx.retries.refusals))
        ctx.retries.is_offered = True
        ctx.rewrite([rule("relu-of-abs", op.Relu(y @ op.Abs(x)), to=y)])

    def emit_wrongly(ctx):
        drop_relu(ctx)
        ctx.verify_with("kernel", lambda stem, feeds: {"y": feeds["x"] + 9})

    def describe(ctx):
        ctx.emit(".nodes.json", json.dumps([node.op_type for node in ctx.model.graph]))

    def picky(trial, options: Refuse):
        passed = trial.phase not in options.phases or len(log) > options.times
        return Judgement(passed=passed, evidence={"is_first": trial.baseline == trial.source})

    @hookimpl
    def register_passes(registry):
        registry.transform("drop-relu", drop_relu, once=True, phase="lower", needs=["fold"])
        registry.rules("idle", [], "Changes nothing.", phase="lossy")
        registry.transform("emit-wrongly", emit_wrongly, once=True, phase="lower")
        registry.analysis("describe", describe)
        registry.analysis("note", lambda ctx: log.append("exact"))
        registry.gate("picky", picky)
        registry.gate("broken", lambda trial: 1 / 0)

    return load_plugins({"trial": SimpleNamespace(register_passes=register_passes)})


def build(folder, chain=("fold", "drop-relu", "describe"), gates=("picky",), **refuse):
    log = []
    onnx.save(parse_model(SOURCE), folder / "in.onnx")
    settings = Settings(chain=chain, gates=gates, options={"picky": refuse})
    result = optimize_file(folder / "in.onnx", folder / "out.onnx", settings, make_registry(log))
    assert result.status == "done", result.error
    nodes = [node.op_type for node in onnx.load(folder / "out.onnx").graph.node]
    assert json.loads((folder / "out.nodes.json").read_text()) == nodes
    assert result.nodes_after == len(nodes) and result.files == ["out.nodes.json", "out.onnx"]
    return result, nodes, log


def test_the_last_accepted_candidate_is_published(tmp_path):
    result, nodes, _ = build(tmp_path)
    assert (result.published, result.verification, nodes) == ("lower", "verified", ["Abs"])
    assert [(j.phase, j.evidence["is_first"]) for j in result.gates if j.gate == "picky"] == [
        ("exact", True),
        ("lower", False),
    ]


def test_a_refused_candidate_gives_way_to_the_one_before(tmp_path):
    result, nodes, log = build(tmp_path, phases=["lower"])
    assert (result.published, nodes, log) == ("exact", ["Abs", "Relu"], [*range(MAX_TRIES)])
    assert [p.name for p in result.passes if p.is_discarded] == ["drop-relu"]


def test_a_wrong_lowering_costs_only_its_own_candidate(tmp_path):
    result, nodes, _ = build(tmp_path, chain=("fold", "emit-wrongly", "describe"))
    assert (result.published, result.verification, nodes) == ("exact", "verified", ["Abs", "Relu"])
    assert (result.gates[-1].gate, result.gates[-1].passed) == ("equivalence", False)


def test_a_pass_may_try_again_after_a_refusal(tmp_path):
    result, nodes, log = build(tmp_path, phases=["lower"], times=2)
    assert (result.published, nodes, log) == ("lower", ["Abs"], [0, 1, 2])


@pytest.mark.parametrize("gate", ["picky", "broken"])
def test_the_source_is_published_when_every_candidate_is_refused(tmp_path, gate):
    result, nodes, _ = build(tmp_path, gates=[gate], phases=["exact", "lower"])
    assert (result.published, nodes) == ("source", ["Identity", "Abs", "Relu"])


def test_lowering_does_not_publish_the_work_that_a_gate_refused(tmp_path):
    result, nodes, _ = build(tmp_path, phases=["exact"])
    assert (result.published, nodes) == ("lower", ["Identity", "Abs"])
    assert [p.name for p in result.passes if p.is_discarded] == ["fold"]


def test_a_phase_that_changes_nothing_offers_no_candidate(tmp_path):
    result, _, _ = build(tmp_path, chain=("fold", "idle", "describe"))
    assert (result.published, [j.phase for j in result.gates]) == ("exact", ["exact"])


def test_variants_share_the_exact_phase(tmp_path):
    log, shared = [], tmp_path
    registry = make_registry(log)
    onnx.save(parse_model(SOURCE), tmp_path / "in.onnx")
    for name, more in {"a": (), "b": ("drop-relu",), "c": ()}.items():
        settings = Settings(chain=("fold", "note", *more))
        output = tmp_path / name / "m.onnx"
        result = optimize_file(tmp_path / "in.onnx", output, settings, registry, shared)
        assert (result.nodes_before, result.verification) == (3, "verified")
        assert len(onnx.load(output).graph.node) == 2 - len(more)
    assert log.count("exact") == 1


def test_phases_stand_in_order_and_exact_passes_join_the_phase_before():
    registry = make_registry([])
    settings = Settings(chain=("fold", "idle", "fold", "drop-relu", "note"))
    parts = [(s.phase, *(step.name for step in s.passes)) for s in split_chain(settings, registry)]
    assert parts == [
        ("exact", "fold"),
        ("lossy", "idle", "fold"),
        ("lower", "drop-relu"),
        ("plan", "note"),
    ]
    with pytest.raises(ConfigError, match="idle belongs to the lossy phase"):
        split_chain(Settings(chain=("fold", "drop-relu", "idle")), registry)


def with_hooks(**hooks):
    return load_plugins({"trial": SimpleNamespace(**{k: hookimpl(v) for k, v in hooks.items()})})


def test_a_rule_can_make_an_operator_of_a_new_domain():
    def fuse(b, x):
        return b.make("com.microsoft.Gelu", x)[0]

    rules = [rule("to-contrib", op.Gelu(x), to=fuse)]
    registry = with_hooks(register_passes=lambda registry: registry.rules("trial", rules, ""))
    source = parse_model("g (float[N] x) => (float[N] y) { y = Gelu(x) }", opset=20)
    result, _ = run_passes(source, registry, chain=["trial"])
    assert {i.domain: i.version for i in result.opset_import} == {"": 20, "com.microsoft": 1}
    with pytest.raises(Exception, match=r"the target standard has no domain com\.microsoft"):
        run_passes(source, registry, chain=["trial"], target="standard")


def test_repeats_of_an_operator_declared_pure_are_merged():
    source = parse_model("""<ir_version: 10, opset_import: ["": 18, "my": 1]>
        g (float[N] x) => (float[N] y) { a = my.Op(x)  b = my.Op(x)  y = Add(a, b) }""")
    registry = with_hooks(register_operator_facts=lambda: {"my.Op": OperatorFacts(pure=True)})
    assert len(run_passes(source, registry)[0].graph.node) == 2
    assert len(run_passes(source)[0].graph.node) == 3


def test_a_plugin_adds_a_command(monkeypatch):
    hello = click.Command("hello", callback=lambda: click.echo("hello"))
    registry = with_hooks(register_commands=lambda: {"hello": hello})
    monkeypatch.setattr(registry_module, "load_plugins", lambda: registry)
    assert CliRunner().invoke(main, ["hello"]).output == "hello\n"
    assert CliRunner().invoke(main, ["goodbye"]).exit_code == 2
