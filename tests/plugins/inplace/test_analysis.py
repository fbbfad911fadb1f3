import numpy as np
import pytest

from tests.plugins.inplace.models import assert_runs_exactly, by_output, planned


def analysis(body, **options):
    text = f"""g (float[N, 4] x, float[M, 4] w) => (float[?, ?] y)
        <float[4] c = {{1, 2, 3, 4}}, int64[2] wide = {{-1, 2}}> {{ {body} }}"""
    return by_output(planned(text, **options)[1].analysis)


def test_the_last_reader_overwrites_without_any_fixed_size():
    steps = analysis("a = Exp(x) b = Relu(a) y = Add(a, b)")
    assert steps["b"].refused == {"a": "node 2 (Add) reads it later"}
    assert steps["y"].in_place == {"y": "a"}


def test_a_view_is_overwritten_when_its_source_is_spent():
    steps = analysis("a = Exp(x) v = Reshape(a, wide) y = Relu(v)")
    assert (steps["v"].view_of, steps["y"].in_place) == ("a", {"y": "v"})


def test_reading_a_shape_does_not_hold_the_bytes():
    assert analysis("a = Exp(x) b = Relu(a) s = Shape(a) y = Reshape(b, s)")["b"].in_place


@pytest.mark.parametrize(
    ("body", "source", "reason"),
    [
        ("t = Relu(x) y = Neg(t)", "x", "graph input"),
        ("v = Identity(x) t = Relu(v) y = Neg(t)", "v", "graph input"),
        ("y = Exp(x) t = Relu(y)", "y", "graph output"),
        ("a = Exp(x) y = Identity(a) t = Relu(a)", "a", "graph output"),
        ("t = Add(c, x) y = Neg(t)", "c", "constant"),
        ("k = Exp(c) t = Add(k, x) y = Neg(t)", "k", "constant"),
        ("a = Exp(x) v = Flatten(a) t = Relu(a) y = Add(t, v)", "a", "reads it later"),
        ("a = Exp(x) t = Add(a, w) y = Neg(t)", "a", "not proved equal"),
        ("a = Exp(x) t = Cast<to = 11>(a) y = Neg(x)", "a", "another width"),
        ("a = Exp(x) t = Hardmax(a) y = Neg(t)", "a", "not safe in place"),
        ("a = Exp(x) t = LayerNormalization(a, a) y = Neg(t)", "a", "not safe in place"),
        ("a = Exp(x) t, m = LayerNormalization(a, c) y = Neg(t)", "a", "not safe in place"),
    ],
)
def test_each_refusal_gives_its_reason(body, source, reason):
    step = analysis(body)["t"]
    assert not step.in_place
    assert reason in step.refused[source]


def test_inputs_are_overwritten_only_when_allowed():
    assert analysis("y = Relu(x)", overwrite_inputs=True)["y"].in_place == {"y": "x"}


def test_an_overridable_initializer_is_never_overwritten():
    text = "g (float[2] x) => (float[2] y) <float[2] x = {1, 2}> { a = Neg(x) y = Relu(a) }"
    ctx, plan = planned(text, overwrite_inputs=True)
    assert [step.in_place for step in plan.steps] == [{}, {"y": "a"}]
    assert_runs_exactly(text, ctx, plan)


def test_the_target_and_the_user_decide_which_kernels_are_safe():
    body = "a = Exp(x) b = Softmax(a) v = Identity(b) y = Hardmax(v)"
    assert analysis(body)["b"].in_place
    assert not analysis(body, target="elementwise")["b"].in_place
    steps = analysis(body, allow="Hardmax", deny="Softmax, Identity")
    assert (steps["b"].in_place, steps["v"].view_of, steps["y"].in_place) == ({}, None, {"y": "v"})


def test_the_single_use_rule_finds_less():
    body = "a = Exp(x) b = Relu(a) d = Add(a, b) e = Tanh(d) f = Softmax(e) y = Relu(f)"

    def found(policy):
        return [name for name, step in analysis(body, policy=policy).items() if step.in_place]

    assert found("single-use") == ["e"]
    assert found("last-use") == ["d", "e", "f", "y"]


def test_what_a_subgraph_reads_is_safe_from_it_and_from_earlier_nodes():
    text = """g (float[4] x, bool p) => (float[4] y) {
        a = Exp(x)
        b = Neg(a)
        y = If(p) <then_branch = t () => (float[4] u) { r = Relu(a) u = Tanh(r) },
                   else_branch = e () => (float[4] v) { v = Abs(b) }>
    }"""
    ctx, plan = planned(text)
    steps = by_output(plan.analysis)
    assert steps["b"].refused == {"a": "node 2 (If) reads it later"}
    assert steps["r"].refused == {"a": "it belongs to an enclosing graph"}
    assert steps["u"].in_place == {"u": "r"}
    assert_runs_exactly(text, ctx, plan)


def loop(body, after="y = Neg(z)"):
    text = f"""g (float[4] x, int64 n) => (float[?] y) {{
        a = Exp(x)
        z = Loop(n, "", a) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t) {{
            d = Identity(c) {body} }}>
        {after}
    }}"""
    ctx, plan = planned(text)
    assert_runs_exactly(text, ctx, plan, n=np.array(3))
    return by_output(plan.analysis)


def test_a_carried_value_stays_in_its_buffer():
    steps = loop("t = Add(s, x)")
    assert (steps["z"].in_place, steps["t"].in_place) == ({"z": "a"}, {"t": "s"})


@pytest.mark.parametrize("case", [("t = Add(s, a)",), ("t = Neg(s)", "y = Add(z, a)")])
def test_a_carried_value_is_kept_while_its_initial_value_is_needed(case):
    steps = loop(*case)
    assert not steps["z"].in_place
    assert "initial value is needed" in steps["t"].refused["s"]


def test_a_carried_value_is_kept_when_the_next_one_is_borrowed():
    assert "shares bytes" in loop("u = Neg(s) t = Identity(x)")["u"].refused["s"]


def test_a_carried_value_that_grows_takes_no_buffer():
    assert not loop("t = Concat<axis = 0>(s, x)")["z"].in_place


def test_scan_state_is_carried_too():
    text = """g (float[3] x, float[3, 5] rows) => (float[3] z, float[3, 5] all) {
        a = Exp(x)
        z, all = Scan(a, rows) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            scan_input_directions = [1],
            body = b (float[3] s, float[3] r) => (float[3] t, float[3] o)
            { t = Add(s, r) o = Neg(t) }>
    }"""
    ctx, plan = planned(text)
    steps = by_output(plan.steps)
    assert (steps["z"].in_place, steps["t"].in_place) == ({"z": "a"}, {"t": "s"})
    assert not plan.unplanned
    assert_runs_exactly(text, ctx, plan)
