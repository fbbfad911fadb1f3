"""A quick run of the differential fuzzer; `make fuzz` is the long one."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from graphmill.engine import Settings, hookimpl, load_plugins, op, optimize, rule, variables
from graphmill.engine.testing import parse_model
from tests.engine.differential import fuzzer


def run(seeds, verify):
    problems, total = [], Counter()
    for found, tally, _ in fuzzer.batches(seeds, verify):
        problems += found
        total += tally
    assert not problems, "\n\n".join(problems)
    assert total["graphs"] > 0.9 * len(seeds)
    assert not fuzzer.overused_excuses(total)
    assert not verify or total["verified"] > 0.8 * total["graphs"]


def test_random_graphs_keep_their_answers():
    run(range(200), verify=False)


@pytest.mark.slow
def test_verification_raises_no_false_alarm_on_random_graphs():
    run(range(1200, 1500), verify=True)


def test_a_verifier_that_gives_up_is_no_excuse():
    assert fuzzer.overused_excuses(Counter(graphs=300, unverified=30))


def test_a_wrong_rule_is_found_and_shown_in_small(tmp_path):
    x, y = variables("x y")
    wrong = rule("swap", op.Sub(x, y), to=lambda b, x, y: b.Add(y, b.Neg(b.Neg(x))))
    register = hookimpl(lambda registry: registry.rules("wrong", [wrong], "A wrong rule."))
    registry = load_plugins({"wrong": SimpleNamespace(register_passes=register)})
    registry.passes["patterns"] = replace(registry.passes["wrong"], name="patterns")
    report = next(filter(None, map(fuzzer.Fuzzer(tmp_path, registry).check, range(60))))
    assert "swap" in report and "Sub" in report.splitlines()[-2]


def test_a_size_read_from_another_tensor_is_no_false_alarm():
    model = parse_model("""g (uint8[N, 2] x) => (int64[1] y)
        <uint8[2, 3] w = {0, 0, 0, 0, 0, 0}, int64[1] first = {0}>
        { p = MatMulInteger(x, w)  s = Shape(p)  y = Gather(s, first) }""")
    assert optimize(model, Settings(strict=True)).result.nodes_after == 2


def test_an_empty_input_of_a_concat_stays_if_it_fixes_a_size():
    model = parse_model("""g (float[N, 2] x, float[1, 0] none) => (int64[2] y)
        { j = Concat<axis=1>(x, none)  y = Shape(j) }""")
    result = optimize(model, Settings(chain="patterns", verify={"enabled": False})).result
    assert result.operators_after["Concat"] == 1
