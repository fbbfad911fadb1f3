from types import SimpleNamespace

import onnx_ir as ir
import pytest

from graphmill.engine import (
    ConfigError,
    Group,
    ModelError,
    Options,
    Settings,
    hookimpl,
    load_plugins,
)
from graphmill.engine.model.graphs import count_operators
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.testing import assert_same_outputs, parse_model, run_passes

TEXT = "g (float[N,3] x) => (float[N,3] y) { a = Identity(x) b = Relu(a) c = Relu(b) y = Neg(c) }"


class Limit(Options):
    max_nodes: int = 5


def budget(ctx, options: Limit):
    if len(ctx.model.graph) > options.max_nodes:
        ctx.warn("too many")


def vandal(ctx):
    ctx.model.graph[-1].op_type = "Abs"
    raise KeyError("oops")


def restless(ctx):
    ctx.count("nothing-really")


def disorder(ctx):
    ctx.model.graph.append(ctx.model.graph[0])


@hookimpl
def register_passes(registry):
    registry.analysis("budget", budget)
    registry.transform("vandal", vandal)
    registry.analysis("dependent", budget, needs=["vandal"])
    registry.transform("restless", restless)
    registry.transform("disorder", disorder, once=True)


REGISTRY = load_plugins({"test": SimpleNamespace(register_passes=register_passes)})


def run(text=TEXT, **settings):
    def load():
        return ir.serde.deserialize_model(parse_model(text))

    outcome = run_chain(load, Settings(**settings), REGISTRY)
    return outcome.context.model, {report.name: report for report in outcome.reports}


def test_each_pass_reports_its_time_and_changes():
    _, reports = run()
    assert (reports["fold"].rewrites, reports["fold"].nodes_removed) == ({"remove-identity": 1}, 1)
    assert reports["patterns"].rewrites == {"idempotent": 1}
    assert all(report.seconds > 0 for report in reports.values())


def test_a_pass_that_raises_is_rolled_back_and_the_rest_go_on():
    model, reports = run(chain=("fold", "vandal", "patterns", "dependent"))
    assert count_operators(model) == {"Relu": 1, "Neg": 1}
    assert reports["vandal"].error == "KeyError: 'oops'"
    assert "vandal" in reports["dependent"].error
    with pytest.raises(ModelError, match="pass vandal raised KeyError"):
        run(chain=("vandal",), strict=True)


def test_a_group_repeats_up_to_its_cap_and_says_so():
    _, reports = run(chain=(Group(passes=("restless", "fold"), max_rounds=3),))
    assert reports["restless"].rewrites == {"nothing-really": 3}
    assert any("after 3 rounds" in w for report in reports.values() for w in report.warnings)
    _, reports = run(chain=(Group(passes=("restless",), max_rounds=1),))
    assert (reports["restless"].rewrites, reports["restless"].warnings) == (
        {"nothing-really": 1},
        [],
    )


def test_the_graph_ends_sorted():
    model, _ = run(chain=("disorder",))
    assert [node.op_type for node in model.graph] == ["Identity", "Relu", "Relu", "Neg"]


def test_options_are_typed_and_may_come_as_text():
    _, reports = run(chain=("budget",), options={"budget": {"max_nodes": "3"}})
    assert reports["budget"].warnings == ["too many"]


def test_a_skipped_rule_does_not_fire():
    model, _ = run(skip=("remove-identity",))
    assert "Identity" in count_operators(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chain": ("flod",)}, "unknown pass 'flod'; did you mean 'fold'"),
        ({"skip": ("mul-on",)}, "unknown rule 'mul-on'; did you mean 'mul-one'"),
        ({"options": {"budget": {"max_node": 1}}}, "did you mean 'max_nodes'"),
        ({"options": {"budget": {"max_nodes": "many"}}}, "budget.max_nodes: .*integer"),
        ({"chain": ("dependent",)}, "needs vandal earlier"),
        ({"opset": 900}, "opset 900 does not exist"),
    ],
)
def test_mistakes_in_the_settings_are_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        run(**settings)


def test_fixing_a_dimension_folds_what_depends_on_it():
    source = parse_model("g (float[N,M] x) => (int64 n, float[N,M] y) { n = Size(x) y = Neg(x) }")
    result, _ = run_passes(source, dims={"N": 2, "M": 3})
    assert sorted(node.op_type for node in result.graph.node) == ["Constant", "Neg"]
    assert [dim.dim_value for dim in result.graph.output[1].type.tensor_type.shape.dim] == [2, 3]
    assert_same_outputs(source, result)


def test_a_misspelt_dimension_gets_a_warning():
    _, reports = run("g (float[batch] x) => (float[batch] y) { y = Neg(x) }", dims={"bacth": 1})
    assert reports["fold"].warnings == ["unknown dimension 'bacth'; did you mean 'batch'?"]


def test_an_opset_newer_than_we_know_is_left_alone():
    model, reports = run(f'<ir_version: 10, opset_import: ["" : 99]> {TEXT}')
    assert len(model.graph) == 4
    assert "99" in reports["fold"].warnings[0]


def test_a_blocked_opset_stops_early_and_names_the_operator():
    text = "g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"
    model, reports = run(text, opset=23)
    assert model.opset_imports[""] == 21
    assert "RandomNormalLike" in reports["fold"].warnings[0]
    with pytest.raises(ModelError, match="RandomNormalLike"):
        run(text, opset=23, strict=True)
