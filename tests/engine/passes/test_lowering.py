"""The search for faster forms, on a scripted clock."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from graphmill.engine import Settings, hookimpl, load_plugins, op, rule, variables
from graphmill.engine.build import optimize_file
from graphmill.engine.runtime.profile import NodeTime, Profile
from graphmill.engine.runtime.target import Target
from graphmill.engine.testing import parse_model, scripted_target

(x,) = variables("x")
FORMS = [
    rule("relu-by-max", op.Relu(x), to=lambda b, x: b.Max(x, b.constant(0, b.dtype(x)))),
    rule("relu-by-clip", op.Relu(x), to=lambda b, x: b.Clip(x, b.constant(0, b.dtype(x)))),
    rule("neg-by-mul", op.Neg(x), to=lambda b, x: b.Mul(x, b.constant(-1, b.dtype(x)))),
]
TEXT = "g (float[N,4] x) => (float[N,4] y) { n = Neg(x)  r = Relu(n)  y = Sin(r) }"
SLOW = {"Relu": 4, "Neg": 2, "Sin": 1, "Max": 9, "Clip": 9, "Mul": 9, "Sub": 9}
"""Times at which no form pays."""


def nodes_of(graph):
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute for inner in nodes_of(attribute.g))


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Lower a model whose operators take the given times, which may depend on the rows."""

    def run(times, text=TEXT, forms=FORMS, **settings):
        def seconds(operator, feeds):
            time = (SLOW | times).get(operator, 0)
            return time(len(feeds["x"])) if callable(time) else time

        def profile(self, model, calls):
            self.load(model)
            nodes = [*model.graph.all_nodes()]
            return [
                Profile(tuple(NodeTime(n.name, n.op_type, seconds(n.op_type, f)) for n in nodes))
                for f in calls
            ]

        monkeypatch.setattr(Target, "profile", profile)
        clock = scripted_target(lambda m, f: sum(seconds(n.op_type, f) for n in nodes_of(m.graph)))
        plugin = SimpleNamespace(register_passes=hookimpl(lambda registry: registry.forms(forms)))
        onnx.save(parse_model(text), source := tmp_path / "source.onnx")
        settings = Settings(
            goal="latency", max_loss=0, target="scripted", measure=False, **settings
        )
        registry = load_plugins({"clock": clock, "mine": plugin})
        result = optimize_file(source, tmp_path / "result.onnx", settings, registry)
        assert result.status == "done", result.error
        return SimpleNamespace(
            result=result,
            details=next(report.details for report in result.passes if report.name == "lower"),
            operators=Counter(n.op_type for n in nodes_of(onnx.load(result.output).graph)),
            data=(tmp_path / "result.onnx").read_bytes(),
        )

    return run


def tried(made):
    return [(trial["form"], trial["kept"]) for trial in made.details["trials"]]


def test_each_form_is_kept_or_dropped_alone_and_the_costliest_place_comes_first(build):
    made = build({"Mul": 1})
    assert tried(made) == [("relu-by-max", False), ("relu-by-clip", False), ("neg-by-mul", True)]
    assert made.operators == Counter(["Mul", "Relu", "Sin"])
    assert (made.result.published, made.result.verification) == ("lower", "verified")
    assert made.details["trials"][-1]["speedup"] == round(7 / 6, 3)


@pytest.mark.parametrize(("clip", "best"), [(1, "Clip"), (3, "Max")])
def test_the_fastest_of_two_forms_of_one_place_wins(build, clip, best):
    made = build({"Max": 2, "Clip": clip, "Mul": 1})
    assert made.operators == Counter(["Mul", best, "Sin"])


@pytest.mark.parametrize(("later_s", "is_kept"), [(3, True), (5, False)])
def test_a_small_gain_must_show_again_in_new_sessions(build, later_s, is_kept):
    lucky = [3, 3]  # the first profile of each workload
    made = build({"Sin": 100, "Max": lambda rows: lucky.pop() if lucky else later_s})
    assert dict(tried(made))["relu-by-max"] == is_kept


def test_a_place_that_costs_little_is_not_tried(build):
    assert "neg-by-mul" not in dict(tried(build({"Neg": 0.01})))


def test_the_search_follows_the_profile_as_it_changes(build):
    made = build({"Relu": 1000, "Max": 1, "Mul": 1})
    assert made.details["forms"] == "relu-by-max,neg-by-mul"


def test_a_form_may_build_on_another(build):
    after = rule("mul-by-sub", op.Mul(x, -1), to=lambda b, x: b.Sub(b.constant(0, b.dtype(x)), x))
    assert "Sub" in build({"Mul": 1, "Sub": 0.1}, forms=[after, *FORMS]).operators


def test_forms_are_tried_inside_a_branch(build):
    text = """g (float[N,4] x, bool flag) => (float[N,4] y) { y = If(flag) <
        then_branch = a () => (float[N,4] u) { u = Relu(x) },
        else_branch = b () => (float[N,4] v) { v = Neg(x) }> }"""
    assert build({"Max": 1}, text).operators == Counter(["If", "Max", "Neg"])


@pytest.mark.parametrize(
    ("max_s", "is_kept"),
    [
        (lambda rows: 2, True),
        (lambda rows: 2 if rows < 50 else 9, False),  # slower for most of the traffic
        (lambda rows: 9 if rows < 50 else 2, False),  # slower for a rare size
    ],
)
def test_a_form_must_suit_the_whole_traffic(build, tmp_path, max_s, is_kept):
    (folder := tmp_path / "samples").mkdir()
    for index, rows in enumerate([2] + [100] * 9):
        np.savez(
            folder / f"{index}.npz",
            x=np.random.default_rng(index).normal(size=(rows, 4)).astype("f"),
        )
    assert ("Max" in build({"Max": max_s}, verify={"inputs": [str(folder)]}).operators) == is_kept


def test_the_recorded_forms_give_the_same_bytes_without_a_search(build):
    times = {"Max": 2, "Clip": 1, "Mul": 1}
    first = build(times)
    again = build(times, options={"lower": {"forms": first.details["forms"]}})
    assert again.data == first.data and not again.details


def test_a_skipped_form_is_not_tried(build):
    assert "neg-by-mul" not in dict(tried(build({"Mul": 1}, skip=["neg-by-mul"])))


def test_a_wrong_form_is_blamed_on_its_plugin_and_the_others_stay(build):
    wrong = rule("sin-by-tanh", op.Sin(x), to=lambda b, x: b.Tanh(x))
    made = build({"Mul": 1}, forms=[wrong, *FORMS])
    assert [(blame.rule, blame.plugin) for blame in made.result.blamed] == [("sin-by-tanh", "mine")]
    assert made.operators == Counter(["Mul", "Relu", "Sin"])


def test_a_form_that_the_target_cannot_run_is_dropped_with_the_reason(build):
    absent = rule("absent", op.Sin(x), to=lambda b, x: b.make("com.microsoft.Absent", x)[0])
    made = build({"Mul": 1}, forms=[absent, *FORMS])
    [trial] = [trial for trial in made.details["trials"] if trial["form"] == "absent"]
    assert "the target cannot run it" in trial["problem"] and "Mul" in made.operators


def test_a_second_model_of_one_architecture_takes_the_forms_of_the_first(build):
    text = TEXT.replace("y = Sin(r)", "c = Constant<value_float = 2.0>()  y = Pow(r, c)")
    assert build({"Mul": 1}, text).details["forms"] == "neg-by-mul"
    second = build({"Mul": 1, "Max": 1}, text.replace("2.0", "3.0"))
    assert second.details["forms"] == "neg-by-mul" and "earlier model" in second.details["title"]
    for other in [{"text": text, "remember": False}, {"text": TEXT}]:
        assert build({"Mul": 1, "Max": 1}, **other).details["forms"] == "relu-by-max,neg-by-mul"


def test_remembered_forms_that_the_gate_refuses_give_way_to_a_search(build):
    assert build({"Mul": 1}).details["forms"] == "neg-by-mul"
    second = build({"Max": 1})
    assert (second.details["title"], second.details["forms"]) == ("Forms tried", "relu-by-max")
    assert second.result.published == "lower"
