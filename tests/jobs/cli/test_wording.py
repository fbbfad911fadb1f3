"""A result at the terminal is a few short lines, and its evidence is behind -v."""

from graphmill.engine.gates.verdict import explain_verdict
from graphmill.engine.result import Judgement, PassReport
from graphmill.jobs.wording import outcome_text, result_lines
from tests.jobs.results import done, measured

TIMED = "faster: 2.07x (1.98 to 2.16) the source's speed, on a CPU"


def explained(result):
    result.verification_reason = explain_verdict(result)
    return result


def lossy():
    result = measured("m", 2e-3, 1e-3, loss=0.004, verification_reason="a remark")
    result.gates[0].reason = "cosine of 'y' is 0.998"
    result.gates.append(Judgement(passed=True, gate="latency", phase="lossy", reason=TIMED))
    result.passes.append(PassReport(name="quantize", details={"summary": "3 of 3 layers"}))
    return explained(result)


def test_a_lossy_result_has_one_speed_and_its_measure():
    assert [*result_lines(lossy())] == [
        "CPU time 2 ms -> 1 ms (2.00x the speed), 10 -> 6 nodes, 2.0 kB -> 1.5 kB",
        "  approximate: cosine 0.998 on 24 samples, within the budget",
        "  a remark",
        "  3 of 3 layers",
        "  took 2.0 s (0.0 s of CPU time); -v gives the evidence",
    ]
    assert "2.07x" not in outcome_text(lossy())


def test_the_evidence_is_there_on_request():
    assert f"  lossy candidate passed latency: {TIMED}" in result_lines(lossy(), is_verbose=True)


def test_a_refusal_says_what_to_do_next():
    refusal = Judgement(passed=False, gate="accuracy", phase="lossy", reason="cosine is 0.9: over")
    *_, refused, advice, _ = result_lines(explained(done("m", gates=[refusal])))
    assert refused == "  the accuracy gate refused the lossy candidate: cosine is 0.9"
    assert "--metric" in advice
