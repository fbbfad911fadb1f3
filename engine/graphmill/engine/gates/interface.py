"""The interface gate: callers must be able to use a candidate as they used the model before it."""

from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import read_outline
from graphmill.engine.model.protos import fixed_sizes
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.verify.interface import check_interface
from graphmill.engine.verify.network import Network


def judge_interface(trial: Trial) -> Judgement:
    """Refuse other names, order, types or defaults, and a dynamic dimension that became fixed."""
    if trial._shape_change:
        return Judgement(passed=False, reason=trial._shape_change)
    before = Network(read_outline(trial.baseline))
    after = Network(read_outline(trial.candidate), like=before)
    try:
        check_interface(before, after, {})
    except Mismatch as mismatch:
        return Judgement(passed=False, reason=mismatch.reason)
    for name, declared in before.outputs.items():
        if (old := fixed_sizes(declared)) is not None and old != fixed_sizes(after.outputs[name]):
            return Judgement(passed=False, reason=f"output {name!r} is declared with another shape")
    return Judgement(passed=True)
