import pytest
from graphmill.engine import ModelError, Settings, optimize
from graphmill.engine.testing import assert_conforms, assert_rewrites, assert_unchanged, parse_model

RULE, AUDIT = "example-log-softmax", "example-audit"
WITH_NONZERO = "g (float[N] x) => (int64[1, M] y) { y = NonZero(x) }"


def test_the_logarithm_of_a_softmax_is_fused():
    assert_rewrites(
        RULE,
        before="""g (float[N, 5] x) => (float[N, 5] y) {
            p = Softmax<axis = 0>(x)
            y = Log(p)
        }""",
        after="g (float[N, 5] x) => (float[N, 5] y) { y = LogSoftmax<axis = 0>(x) }",
    )


def test_a_softmax_that_is_needed_anyway_stays():
    assert_unchanged(
        RULE,
        """g (float[N, 5] x) => (float[N, 5] y, float[N, 5] p) {
            p = Softmax(x)
            y = Log(p)
        }""",
    )


def test_the_audit_counts_and_warns():
    (report,) = optimize(parse_model(WITH_NONZERO), Settings(chain=(AUDIT,))).result.passes
    assert report.metrics == {"example_denied_nodes": 1}
    assert report.warnings == ["denied operators: 1 NonZero"]


def test_the_audit_can_fail_a_model():
    settings = Settings(chain=(AUDIT,), options={AUDIT: {"fail": True}})
    with pytest.raises(ModelError, match="1 NonZero"):
        optimize(parse_model(WITH_NONZERO), settings)


def test_the_passes_survive_the_trap_models():
    assert_conforms("example", AUDIT)
