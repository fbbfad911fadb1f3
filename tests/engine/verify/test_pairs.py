"""Pairs of small models: a wrong one fails with no inputs given, and a right one is verified."""

# ruff: noqa: E501

import os
import signal

import numpy as np
import onnx
import pytest

from graphmill.engine.runtime import child
from graphmill.engine.verify import files
from tests.engine.verify.models import build, compare, renamed

ROWS = "g (float[N, 4] x) => (float[?, 4] y)"
NAMESAKES = "g (float[N, 4] x, float[N] z) => (float[?, 2, 2] y) <int64[2] rest = {2, 2}>"
SWITCH = """g (float[4] x, int64 rate) => (float[4] y) <int64 usual = {16000}, float c = {2}> {
    is_usual = Equal(rate, usual)
    y = If(is_usual) <then_branch = a () => (float[4] u) { u = Sub(x, c) },
                      else_branch = b () => (float[4] v) { v = Relu(x) }> }"""
RARE = """g (float[N, 4] x) => (float[N, 4] y) <float c = {2}> {
    t = Tanh(x)  top = ReduceMax <keepdims = 0> (t)  rare = Greater(top, c)
    y = If(rare) <then_branch = a () => (float[N, 4] u) {
                      w = Sub(x, c)
                      u = If(rare) <then_branch = d () => (float[N, 4] p) { p = Sin(w) },
                                    else_branch = e () => (float[N, 4] q) { q = Exp(w) }> },
                  else_branch = b () => (float[N, 4] v) { v = Relu(x) }> }"""
IDLE = """g (float[N] x) => (float[N] y) <int64 many = {100000}, float c = {2}> {
    n = Size(x)  trips = Div(n, many)
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N] s) => (bool on, float[N] t) {
        on = Identity(go)  t = Sub(s, c) }> }"""
HIDDEN = f"""{ROWS} <float c = {{2}}, float limit = {{500}}> {{
    d = Sub(x, c)  over = Greater(x, limit)  y = Where(over, d, x) }}"""
QUANTIZERS = """g (float[64] x) => (float[64] y)
    <float coarse = {0.5}, float fine = {0.02}, uint8 zero = {128}, int64[1] shape = {64}> {
    r = Sin(x)  q1 = QuantizeLinear(r, coarse, zero)  d1 = DequantizeLinear(q1, coarse, zero)
    same = Reshape(d1, shape)  q2 = QuantizeLinear(same, fine, zero)
    d2 = DequantizeLinear(q2, fine, zero)  y = Cos(d2) }"""
ATTENTION = """<ir_version: 10, opset_import: ["" : 23]>
    g (float[B, 2, S, 4] q, float[B, 2, S, 4] k, float[B, 2, S, 4] v) => (float[B, 2, S, 4] y) {
    t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v) }"""

# Each is a source, a piece of its text, and the wrong text that takes its place.
WRONG = {
    "a channel that a Relu keeps at zero on every sample": (
        ROWS + "<float[4] b = {0, 0, 0, -40}> { t = Tanh(x)  a = Add(t, b)  y = Relu(a) }",
        "a = Add(t, b)",
        "k = Constant <value = float[4] {1, 1, 1, 9}> ()  m = Mul(t, k)  a = Add(m, b)",
    ),
    "one name on two inputs": (
        """g (float[B, S] tokens, float[B, S] memory) => (float[B, ?] y)
        <int64[1] zero = {0}, int64[1] one = {1}> {
            n = Shape <start = 1> (tokens)  part = Slice(memory, zero, n, one)  y = Relu(part) }""",
        "Relu(part)",
        "Relu(memory)",
    ),
    "one name on two axes": (
        """g (float[D, D] x) => (float[?, ?] y) <int64[2] swap = {1, 0}> {
            s = Shape(x)  turned = Gather(s, swap)  t = Reshape(x, turned)  y = Relu(t) }""",
        "Relu(t)",
        "Relu(x)",
    ),
    "a mask that also covers the cache": (
        """g (float[B, S] new, float[B, P] cache, float[B, S] mask) => (float[B, ?] y, int64[1] n) {
            all = Concat <axis = 1> (cache, new)  y = Mul(all, mask)  n = Shape <start = 1> (mask) }""",
        "(mask) }",
        "(new) }",
    ),
    "a stale inner shape": (
        """g (float[1, T] x) => (float[1, T] y) <float unused = {0}> {
            r = Relu(x)  n = Size(r)  s = Shape <start = 1> (r)  f = Cast <to = 1> (s)  y = Div(r, f) }""",
        "float unused = {0}",
        "float[1, 9] r",
    ),
    "quantizers that onnxruntime merges": (QUANTIZERS, "same = Reshape(d1, shape)  q2 = QuantizeLinear(same,", "q2 = QuantizeLinear(d1,"),
    "a scale folded ahead of Floor": (
        """g (float[N, 3] x) => (float[N, 1] y)
        <float[3, 1] w = {1, 1, 1}, float k = {41}, float[3, 1] v = {0.0243902439, 0.0243902439, 0.0243902439}> {
            sum = MatMul(x, w)  share = Div(sum, k)  y = Floor(share) }""",
        "share = Div(sum, k)",
        "share = MatMul(x, v)",
    ),
    "a scale folded ahead of a comparison": (
        """g (int64[N, 3] x) => (bool[N, 1] y)
        <float[3, 1] w = {1, 2, 3}, float k = {10}, float c = {0.9}, float[3, 1] v = {0.1, 0.2, 0.3}> {
            f = Cast <to = 1> (x)  sum = MatMul(f, w)  share = Div(sum, k)  y = Greater(share, c) }""",
        "share = Div(sum, k)",
        "share = MatMul(f, v)",
    ),
    "a scale folded ahead of ArgMax": (
        """g (float[N, 3] x) => (int64[N, 1] y)
        <float[3, 2] w = {1, 3, 2, 1, 3, 2}, float k = {10}, float[3, 2] v = {0.1, 0.3, 0.2, 0.1, 0.3, 0.2}> {
            sum = MatMul(x, w)  share = Div(sum, k)  y = ArgMax <axis = 1> (share) }""",
        "share = Div(sum, k)",
        "share = MatMul(x, v)",
    ),
    "a NaN that spreads through a mask": (
        """g (float[2, 4] x) => (float[2, 4] y) <bool[4] keep = {1, 1, 0, 0}, float[4] f = {1, 1, 0, 0}, float z = {0}> {
            y = Where(keep, x, z) }""",
        "Where(keep, x, z)",
        "Mul(x, f)",
    ),
    "attention on an empty batch": (ATTENTION, "MatMul(p, v)", "Attention <scale = 1.0> (q, k, v)"),
    "the lowest float as a half": (
        """g (float16[4] x) => (float[4] y) <float lowest = {-3.4e38}, float16 inf = {64512}> {
            half = Cast <to = 10> (lowest)  mask = Mul(x, half)  y = Cast <to = 1> (mask) }""",
        "Mul(x, half)",
        "Mul(x, inf)",
    ),
    "an empty operand of Concat": (
        """g (float[1, P, 2] cache, float[B, S, 2] x) => (int64[1] n, float[?, ?, 2] y) {
            all = Concat <axis = 1> (cache, x)  n = Shape <end = 1> (all)  y = Relu(all) }""",
        "(all)  y",
        "(cache)  y",
    ),
    "a branch behind a switch": (SWITCH, "Sub", "Add"),
    "a switch that is ignored": (SWITCH, "Equal(rate, usual)", "Less(rate, rate)"),
    "a branch that no input enters": (RARE, "Sub", "Add"),
    "a branch within that branch": (RARE, "Sin", "Cos"),
    "a loop of no trips": (IDLE, "Sub", "Add"),
    "a fault behind a threshold": (HIDDEN, "Sub", "Add"),
    "a fault behind a threshold that no input reaches": (
        HIDDEN.replace("over = Greater(x,", "t = Tanh(x)  over = Greater(t,"),
        "Sub",
        "Add",
    ),
    "a dropped cap on the batch": (
        ROWS + "<int64[1] a = {0}, int64[1] cap = {32}> { f = Slice(x, a, cap)  y = Relu(f) }",
        "Relu(f)",
        "Relu(x)",
    ),
    "a dropped cap on a length": (
        """g (float[B, S] x) => (float[B, ?] y) <int64[1] a = {0}, int64[1] b = {1}, int64[1] cap = {512}> {
            n = Shape <start = 1> (x)  m = Min(n, cap)  y = Slice(x, a, m, b) }""",
        "a, m, b",
        "a, n, b",
    ),
    "a new cap": (
        ROWS + "<int64[1] a = {0}, int64[1] cap = {100}> { y = Relu(x) }",
        "y = Relu(x)",
        "f = Slice(x, a, cap)  y = Relu(f)",
    ),
    "Relu for Relu6": (
        ROWS + "<float a = {0}, float b = {6}, float s = {0.25}> { t = Mul(x, s)  y = Clip(t, a, b) }",
        "Clip(t, a, b)",
        "Relu(t)",
    ),
    "a lost ceil_mode": (
        """g (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y) <float[1, 1, 1, 1] w = {2}> {
            c = Conv(x, w)  y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (c) }""",
        "ceil_mode = 1",
        "ceil_mode = 0",
    ),
    "another epsilon": (
        ROWS + "<float[4] g = {1, 1, 1, 1}> { y = LayerNormalization <epsilon = 1e-12> (x, g) }",
        "1e-12",
        "1e-8",
    ),
    "another epsilon where the variance hides it": (
        ROWS + """<float[4] g = {1, 1, 1, 1}, float[4] b = {-9, -3, 3, 9}> {
            t = Tanh(x)  u = Add(t, b)  y = LayerNormalization <epsilon = 1e-12> (u, g) }""",
        "1e-12",
        "1e-5",
    ),
    "ties in ArgMax": (
        "g (float[N, 4] x) => (int64[N, 1] y) { y = ArgMax <axis = 1, select_last_index = 1> (x) }",
        "index = 1",
        "index = 0",
    ),
    "Greater for GreaterOrEqual": (
        "g (int64[N, 4] x) => (bool[N, 4] y) <int64 c = {300}> { y = GreaterOrEqual(x, c) }",
        "GreaterOrEqual",
        "Greater",
    ),
}  # fmt: skip

CHAIN = "  ".join(f"t{i + 1} = {('Sin', 'Relu', 'Exp')[i % 3]}(t{i})" for i in range(12))
RIGHT = {
    "a fusion that is more accurate where the source underflows": (
        "g (float[N, 5] x) => (float[N, 5] y) { p = Softmax(x)  y = Log(p) }",
        "g (float[N, 5] x) => (float[N, 5] y) { y = LogSoftmax(x) }",
    ),
    "a Reshape that refuses unequal namesakes unless onnxruntime optimizes it": (
        f"{NAMESAKES} {{ n = Shape(z)  s = Concat <axis = 0> (n, rest)  y = Reshape(x, s) }}",
        f"{NAMESAKES} {{ n = Shape(z)  t = Concat <axis = 0> (n, rest)  s = Abs(t)  y = Reshape(x, s) }}",
    ),
    "a name reused ahead of a label": (
        "g (float[N, 4] x) => (int64[N, 1] y) { t = Neg(x)  y = ArgMin <axis = 1> (t) }",
        "g (float[N, 4] x) => (int64[N, 1] y) { t = Identity(x)  y = ArgMax <axis = 1> (t) }",
    ),
    "a name reused ahead of a threshold": (
        "g (float[N] x) => (bool[N] y) <float k = {2}, float c = {1000}> { t = Mul(x, k)  y = Greater(t, c) }",
        "g (float[N] x) => (bool[N] y) <float c = {500}> { t = Identity(x)  y = Greater(t, c) }",
    ),
    "a comparison that differs only on NaN": (
        "g (float[N] x) => (bool[N] y) <float c = {1}> { t = LessOrEqual(x, c)  y = Not(t) }",
        "g (float[N] x) => (bool[N] y) <float c = {1}> { y = Greater(x, c) }",
    ),
    "a name reused for another type": (
        ROWS + "{ t = Relu(x)  y = Neg(t) }",
        ROWS + "{ t = Shape(x)  r = Relu(x)  s = Reshape(r, t)  y = Neg(s) }",
    ),
    "a transpose moved past a long chain": (
        f"{ROWS} {{ t0 = Transpose(x)  {CHAIN}  y = Transpose(t12) }}",
        f"{ROWS} {{ t0 = Identity(x)  {CHAIN}  y = Identity(t12) }}",
    ),
    "names that are all off by one": (
        f"{ROWS} {{ t0 = Identity(x)  {CHAIN}  y = Neg(t12) }}",
        f"{ROWS} {{ t1 = Sin(x)  {CHAIN.split('  ', 1)[1]}  y = Neg(t12) }}".replace("t12", "t0").replace("t1 ", "t12 ").replace("(t1)", "(t12)"),
    ),
    "branches swapped with the condition": (
        SWITCH,
        SWITCH.replace("y = If(is_usual) <then_", "other = Not(is_usual)  y = If(other) <else_").replace("else_branch = b", "then_branch = b"),
    ),
    "a change in a branch that no input enters": (RARE, RARE.replace("w = Sub(x, c)", "m = Neg(c)  w = Add(x, m)")),
    "a cancellation in float16": (
        """g (float16[N, 4] x) => (float16[N, 4] y) <float16[4] a = {20037, 20038, 20039, 20040}, float16 k = {11878}> {
            s = Mul(x, k)  t = Add(s, a)  u = Identity(t)  y = Sub(u, a) }""",
        """g (float16[N, 4] x) => (float16[N, 4] y) <float16 k = {11878}> { y = Mul(x, k) }""",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_result_fails_under_any_names(name, tmp_path):
    source, old, new = WRONG[name]
    assert old in source
    wrong = build(source.replace(old, new))
    assert compare(tmp_path, source, wrong).verdict == "failed"
    assert compare(tmp_path, source, renamed(wrong)).verdict == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_renaming_alone_is_no_fault(name, tmp_path):
    source = build(WRONG[name][0])
    assert compare(tmp_path, source, renamed(source)).verdict == "verified"


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_result_is_verified(name, tmp_path):
    report = compare(tmp_path, *RIGHT[name])
    assert report.verdict == "verified", report.reason


def test_dimensions_may_be_declared_equal(tmp_path):
    source, old, new = WRONG["one name on two inputs"]
    assert (
        compare(tmp_path, source, source.replace(old, new), equal_dims=["S"]).verdict == "verified"
    )


def test_a_requested_opset_may_refuse_an_empty_batch(tmp_path):
    source, old, new = WRONG["attention on an empty batch"]
    older = source.replace(": 23", ": 18")
    assert compare(tmp_path, older, source.replace(old, new)).verdict == "verified"


def test_a_fixed_dimension_is_not_passed_on_to_an_output_of_that_name(tmp_path):
    source = "g (float[H] x) => (float[H] y) { y = Concat <axis = 0> (x, x) }"
    report = compare(tmp_path, source, source.replace("[H]", "[4]"), dims={"H": 4})
    assert report.reason == "output 'y' is declared as [4] but is [8]"


def test_a_shape_operand_in_external_data_fails(tmp_path):
    parts = ", ".join(f"p{i}" for i in range(128))
    text = f"g (float[128] x) => (float[1] y) {{ {parts} = Split(x, sizes)  y = Neg(p127) }}"
    source, result = (build(text, {"sizes": np.ones(128, np.int64)}) for _ in range(2))
    onnx.external_data_helper.convert_model_to_external_data(result, location="data")
    assert "does not load" in compare(tmp_path, source, result).reason


def test_the_subgraphs_of_an_unknown_operator_keep_their_names(tmp_path):
    source = """<ir_version: 10, opset_import: ["" : 18, "own" : 1]> g (float[N] x) => (float[N] y) {
        y = own.Search <decoder = d (float[N] ids) => (float[N] logits) { logits = Neg(ids) }> (x) }"""
    assert (
        "other input or output" in compare(tmp_path, source, source.replace("ids", "ids_1")).reason
    )


@pytest.mark.parametrize(("source", "coverage"), [(SWITCH, 1), (RARE, 5 / 9), (IDLE, 3 / 5)])
def test_coverage_counts_only_the_nodes_that_ran(source, coverage, tmp_path):
    report = compare(tmp_path, source)
    assert (report.verdict, report.coverage) == ("verified", pytest.approx(coverage))


def test_a_branch_that_was_dropped_unseen_is_unverified(tmp_path):
    report = compare(tmp_path, RARE, "g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    assert report.verdict == "unverified" and "no sample enters it" in report.reason


GUARDED = """g (float[N, 4] x) => (TYPE[N, 4] y) <float limit = {1e30}, float cap = {50}> {
    t = Add(x, x)  n = Neg(t)  s = ReduceSum <keepdims = 0> (t)  odd = TEST
    y = If(odd) <then_branch = a () => (TYPE[N, 4] u) { u = RARELY },
                 else_branch = b () => (TYPE[N, 4] v) { v = USUALLY }> }"""
NESTED = """If(odd) <then_branch = c () => (float[N, 4] p) { p = Sin(t) },
                     else_branch = d () => (float[N, 4] q) { q = Cos(t) }>"""


@pytest.mark.parametrize(
    ("test", "usually", "rarely", "verdict"),
    [
        ("IsNaN(s)", "Sin(t)", "Sin(t)", "verified"),
        ("Greater(s, limit)", "Mul(t, s)", "Mul(s, t)", "verified"),
        ("Greater(s, limit)", "Sin(t)", "Cos(t)", "unverified"),
        ("Greater(s, limit)", "Sin(t)", NESTED, "unverified"),
        ("Greater(s, limit)", "Neg(t)", "Min(n, cap)", "unverified"),  # wrong for large values
        ("Greater(s, limit)", "Greater(t, limit)", "IsNaN(t)", "unverified"),  # always false
    ],
)
def test_a_new_branch_that_no_sample_enters_is_forced(test, usually, rarely, verdict, tmp_path):
    text = GUARDED.replace("TYPE", "bool" if "limit" in usually else "float")
    source = text[: text.index("odd =")] + f"y = {usually} }}"
    result = text.replace("TEST", test).replace("RARELY", rarely).replace("USUALLY", usually)
    assert compare(tmp_path, source, result).verdict == verdict


def test_a_size_that_the_source_accepts_only_in_some_sessions_does_not_count(tmp_path):
    text = """g (float[N, 32, 4, 4] x, float[N, 32, 4, 4] z) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] u) {
        y = Conv(x, w)  u = Conv(z, v) }"""
    model = build(text, {"w": (32, 32, 3, 3), "v": (32, 32, 3, 3)})
    assert {compare(tmp_path, model).verdict for _ in range(12)} == {"verified"}


def test_a_result_that_alone_shares_memory_between_unequal_sizes_fails(tmp_path):
    start = "g (float[N] x, float[N] z) => (float y) { a = Sin(x)  s = ReduceSum <keepdims = 0> (a)"
    source = f"{start}  t = ReduceSum <keepdims = 0> (z)  y = Mul(t, s) }}"
    result = f"{start}  b = Mul(z, s)  y = ReduceSum <keepdims = 0> (b) }}"
    report = compare(tmp_path, source, result)
    assert report.verdict == "failed" and "re-use buffer" in report.reason


def test_a_branch_in_a_function_is_reached(tmp_path):
    body = RARE[RARE.index("    t = Tanh") :]
    source = f"""<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        g (float[N, 4] x) => (float[N, 4] y) <float c = {{2}}> {{ y = own.f(x, c) }}
        <domain: "own", opset_import: ["" : 18]> f (x, c) => (y) {{ {body}"""
    assert compare(tmp_path, source, source.replace("Sub", "Add")).verdict == "failed"


def test_a_wide_tolerance_does_not_make_the_source_look_sensitive(tmp_path):
    source = (
        ROWS
        + """<float c = {1}, float k = {40}> {
        a = Mul(x, c)  b = Mul(a, k)  y = Sin(b) }"""
    )
    report = compare(tmp_path, source, source.replace("{1}", "{1.02}"), tolerance=0.05)
    assert (report.verdict, report.value) == ("failed", "y")


@pytest.mark.parametrize(("crashing", "verdict"), [("source", "verified"), ("result", "failed")])
def test_a_crash_on_an_edge_case_ends_only_that_run(crashing, verdict, tmp_path, monkeypatch):
    opened, real_open, real_run = [], files.open_session, files.run_session

    def run(session, feeds, *rest):
        if not feeds["x"].size and opened[-1].stem == crashing:
            os.kill(os.getpid(), signal.SIGFPE)
        return real_run(session, feeds, *rest)

    def open_file(path, *rest, **options):
        opened.append(path)
        return real_open(path, *rest, **options)

    monkeypatch.setattr(files, "open_session", open_file)
    monkeypatch.setattr(files, "run_session", run)
    assert compare(tmp_path, ROWS + "{ y = Neg(x) }").verdict == verdict


def test_a_kernel_that_aborts_on_an_empty_input_prints_nothing(tmp_path, capfd):
    source = """g (float[S, B, 1] x) => (float[S, 1, B, 1] y) <float[1, 3, 1] w = {1, -1, 2}> {
        y = GRU <hidden_size = 1> (x, w, w) }"""
    assert compare(tmp_path, source).verdict == "verified"
    assert not capfd.readouterr().err


def test_no_empty_input_is_tried_where_a_crash_would_end_the_process(tmp_path, monkeypatch):
    sizes, real_run = [], files.run_session

    def run(session, feeds, *rest):
        sizes.append(feeds["x"].size)
        return real_run(session, feeds, *rest)

    monkeypatch.setattr(child, "CAN_FORK", False)
    monkeypatch.setattr(files, "run_session", run)
    assert compare(tmp_path, ROWS + "{ y = Neg(x) }").verdict == "verified"
    assert min(sizes) > 0
