"""Wrong results fail, and right ones do not, however touchy the model."""

import numpy as np
import onnx
import pytest

from graphmill.engine.runtime import values
from graphmill.engine.verify import program, reference
from tests.engine.verify.models import build, compare, encoder

HEAD = "g (float[N, 8] x) => (float[N, 8] y)"
BIAS = ", float[8] b = {0.1, 0.1, 0.1, 0.1001, 0.1, 0.1, 0.1, 0.1}"
CUSTOM = '<ir_version: 10, opset_import: ["" : 18, "own" : 1]>'


def plain(body, constants="", head=HEAD):
    constants = "float c = {0.1}, float k = {0.3}, float ck = {0.03}" + constants
    return f"{head} <{constants}> {{ {body} }}"


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        ("g (float[N, 8] x, float z) => (float[N, 8] y)", "input 'z' is new"),
        ("g (float[2, 8] x) => (float[N, 8] y)", "input 'x' has shape [2, 8], not [?, 8]"),
        ("g (double[N, 8] x) => (double[N, 8] y)", "input 'x' has type double, not float"),
        ("g (float[N, 8] x) => (float[2, 8] y)", "output 'y' is declared as [2, 8] but is [1, 8]"),
    ],
)
def test_another_interface_fails(head, reason, tmp_path):
    report = compare(tmp_path, plain("y = Neg(x)"), plain("y = Neg(x)", head=head))
    assert (report.verdict, report.reason) == ("failed", reason)


def test_a_dimension_may_be_fixed_when_asked(tmp_path):
    fixed = plain("y = Neg(x)", head=HEAD.replace("N", "5"))
    assert compare(tmp_path, plain("y = Neg(x)"), fixed, dims={"N": 5}).verdict == "verified"


def test_an_input_with_a_default_is_not_a_constant(tmp_path):
    head = "g (float[N, 8] x, float c) => (float[N, 8] y)"
    source = plain("y = Mul(x, c)", head=head)
    frozen = plain("y = Mul(x, d)", ", float d = {0.1}", head)
    assert compare(tmp_path, source).verdict == "verified"
    assert compare(tmp_path, source, frozen).verdict == "failed"
    assert "default" in compare(tmp_path, source, source.replace("0.1", "0.2")).reason


def test_the_first_wrong_value_is_named(tmp_path):
    source = plain("a = Sin(x)  b = Sub(a, c)  y = Cos(b)")
    report = compare(tmp_path, source, source.replace("Sub(a, c)", "Sub(a, k)"))
    assert (report.verdict, report.value) == ("failed", "b")


CHAOS = "big = Mul(a, huge)  y = Sin(big)", ", float huge = {1e9}"


def test_a_sensitive_model_is_verified_by_segments(tmp_path):
    source = plain(f"t = Mul(x, c)  a = Mul(t, k)  {CHAOS[0]}", CHAOS[1])
    report = compare(tmp_path, source, plain(f"a = Mul(x, ck)  {CHAOS[0]}", CHAOS[1]))
    assert report.verdict == "verified" and "compared by segments" in report.reason
    wrong = plain(f"a = Mul(x, off)  {CHAOS[0]}", CHAOS[1] + ", float off = {0.0301}")
    assert compare(tmp_path, source, wrong).verdict == "failed"


def test_a_segment_too_sensitive_to_compare_is_unverified(tmp_path):
    source = plain(f"t = Mul(x, c)  a = Mul(t, k)  {CHAOS[0]}", CHAOS[1])
    merged = plain("d = Mul(x, all)  e = Neg(d)  f = Sin(e)  y = Neg(f)", ", float all = {3e7}")
    report = compare(tmp_path, source, merged)
    assert report.verdict == "unverified" and "too sensitive" in report.reason


def test_a_difference_within_tolerance_that_matters_later_fails(tmp_path):
    source = plain("r = Relu(x)  a = Add(r, tiny)  y = Log(a)", ", float tiny = {1e-12}")
    assert compare(tmp_path, source, plain("a = Relu(x)  y = Log(a)")).value == "y"


def test_a_label_that_agrees_by_chance_does_not_excuse_a_wrong_value(tmp_path):
    head = "g (float[N, 8] x) => (int64[N, 1] y)"
    source = plain("a = Add(x, c)  y = ArgMax <axis = 1> (a)", head=head)
    biased = plain("a = Add(x, b)  y = ArgMax <axis = 1> (a)", BIAS, head)
    assert compare(tmp_path, source, biased).verdict == "failed"
    assert compare(tmp_path, source, source.replace("(x, c)", "(x, k)")).verdict == "verified"


def test_a_name_given_to_another_value_is_no_fault(tmp_path):
    source, result = plain("a = Mul(x, c)  y = Mul(a, k)"), plain("a = Mul(x, k)  y = Mul(a, c)")
    assert compare(tmp_path, source, result).verdict == "verified"


def test_a_scale_moved_into_a_weight_of_the_same_name_is_no_fault(tmp_path):
    head, weight = "g (float[N, 32] x) => (float[N, 32] y)", np.float32(np.tri(32))
    source = build(plain("a = MatMul(x, w)  y = Mul(a, c)", head=head), {"w": weight})
    result = build(plain("y = MatMul(x, w)", head=head), {"w": weight / 10})
    assert compare(tmp_path, source, result).verdict == "verified"


@pytest.mark.parametrize(("table", "row"), [(0, 499), (1, 63)])
def test_a_row_that_no_sample_reads_is_still_compared(table, row, tmp_path):
    wrong = encoder()
    weight = wrong.graph.initializer[-4 + table]
    array = onnx.numpy_helper.to_array(weight).copy()
    array[row] *= 1.01
    weight.raw_data = array.tobytes()
    report = compare(tmp_path, encoder(), wrong)
    assert (report.verdict, report.value) == ("failed", weight.name)


def test_a_masks_huge_values_hide_no_error(tmp_path):
    source = plain("y = Add(x, m)", ", float[8] m = {0, 0, 0, -1e38, -1e38, -1e38, -1e38, -1e38}")
    assert compare(tmp_path, source, source.replace("{0, 0,", "{0.01, 0,")).verdict == "failed"


def test_tolerance_follows_the_type_and_the_setting(tmp_path):
    def scaled(kind, factor):
        model = f"g ({kind}[N, 8] x) => ({kind}[N, 8] y) <float c = {{{factor}}}>"
        return model + "{ k = CastLike(c, x)  y = Mul(x, k) }"

    def verdict(kind, **options):
        return compare(tmp_path, scaled(kind, 3), scaled(kind, 3.006), **options).verdict

    assert [verdict("float16"), verdict("float")] == ["verified", "failed"]
    assert verdict("float", tolerance=0.01) == "verified"


def test_nan_may_only_vanish_where_math_allows(tmp_path):
    source = plain("a = Log(x)  b = Sub(a, a)  y = Add(x, b)")
    verdicts = [
        compare(tmp_path, source, plain("y = Identity(x)"), math=m) for m in ("safe", "finite")
    ]
    assert [report.verdict for report in verdicts] == ["failed", "verified"]


def test_random_operators_draw_alike_on_both_sides(tmp_path):
    source = plain("a = RandomNormalLike(x)  b = RandomNormalLike(x)  d = Sub(a, b)  y = Add(x, d)")
    renamed = source.replace("b =", "e =").replace(", b)", ", e)")
    assert compare(tmp_path, source, renamed).verdict == "verified"
    assert compare(tmp_path, source, source.replace("Sub(a, b)", "Sub(a, a)")).verdict == "failed"


def test_an_unknown_operator_is_worked_around(tmp_path):
    body = "t = Mul(x, c)  a = Mul(t, k)  b = own.Secret <n = 1> (a)  y = Sub(b, c)"
    source = CUSTOM + plain(body)
    right = CUSTOM + plain("e = Mul(x, ck)  b = own.Secret <n = 1> (e)  y = Sub(b, c)")
    report = compare(tmp_path, source, right)
    assert (report.verdict, report.coverage) == ("verified", 0.75) and "own.Secret" in report.reason
    for old, new in [("(x, ck)", "(x, c)"), ("(b, c)", "(c, b)")]:
        assert compare(tmp_path, source, right.replace(old, new)).verdict == "failed"
    assert compare(tmp_path, source, right.replace("n = 1", "n = 2")).verdict == "unverified"
    assert compare(tmp_path, CUSTOM + plain("y = own.Secret(x)")).verdict == "unverified"


def test_an_unknown_operator_that_gives_integers_shows_no_fault_in_its_inputs(tmp_path):
    head = "g (float[N, 8] x) => (float[N, 8] y, int64[N] n)"
    source = CUSTOM + plain("y = Neg(x)  a = Sin(x)  n = own.Count(a)", head=head)
    assert compare(tmp_path, source).verdict == "verified"
    changed = source.replace("a = Sin", "b = Cos").replace("(a)", "(b)")
    assert "whose inputs changed" in compare(tmp_path, source, changed).reason


def test_a_list_of_sizes_keeps_its_length_between_segments(tmp_path):
    source = """g (float[N, 1, 4] x, float[N, 1, 8] like) => (float[N, 1, 8] y) {
        sizes = Shape(like)  same = Identity(x)  y = Resize(same, , , sizes) }"""
    assert compare(tmp_path, source, source.replace("(same,", "(x,")).verdict == "verified"


def test_a_result_that_onnxruntime_cannot_run_fails(tmp_path):
    assert (
        compare(tmp_path, plain("y = Neg(x)"), CUSTOM + plain("y = own.Neg(x)")).verdict == "failed"
    )
    twins = build(plain("a = Sin(x)  y = Neg(a)"))
    twins.graph.node[0].name = twins.graph.node[1].name = "twin"
    assert "does not load" in compare(tmp_path, plain("a = Sin(x)  y = Neg(a)"), twins).reason


@pytest.mark.parametrize("to", [onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT8E4M3FN, 22])
def test_types_that_numpy_lacks_cross_between_segments(to, tmp_path):
    body = f"a = Cast <to = {to}> (x)  b = Cast <to = 1> (a)  y = Neg(b)"
    source, renamed = plain(body), plain(body.replace("b =", "d =").replace("(b)", "(d)"))
    models = [build(text, opset=21) for text in (source, renamed, renamed.replace("Neg", "Abs"))]
    assert compare(tmp_path, models[0], models[1]).verdict == "verified"
    assert compare(tmp_path, models[0], models[2]).verdict == "failed"


def test_sequences_and_subgraphs_cross_between_segments(tmp_path):
    source = """g (seq(float[N]) s, bool c) => (float[M] y) {
        t = Identity(s)
        y = If(c) <then_branch = a () => (float[M] p) { p = ConcatFromSequence <axis = 0> (t) },
                   else_branch = b () => (float[M] q) <int64 i = {0}> { q = SequenceAt(t, i) }> }"""
    assert compare(tmp_path, source, source.replace("(t", "(s")).verdict == "verified"
    assert compare(tmp_path, source, source.replace("{0}", "{1}")).verdict == "failed"


def test_a_loop_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "MAX_LOOP_S", 0.05)
    endless = """g (float[N] x) => (float[N] y) <bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
            d = Identity(c)  t = Neg(s) }> }"""
    report = compare(tmp_path, endless)
    assert report.verdict == "unverified" and "did not end" in report.reason
    assert compare(tmp_path, "g (float[N] x) => (float[N] y) { y = Neg(x) }", endless).value == "y"


def test_windows_and_spilling_change_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "WINDOW_BYTES", 5000)
    monkeypatch.setattr(reference, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(reference, "_SPILL_BYTES", 100)
    source, result = encoder(), encoder()
    result.graph.node[-1].input[0] = "mixed"
    assert compare(tmp_path, source, result).verdict == "verified"
    result.graph.node[-4].input[0] = "scores"
    assert compare(tmp_path, source, result).value == "attention"
