"""Which gates judge a candidate, and hearing them in turn."""

from collections.abc import Callable, Sequence

from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.gates.accuracy.gate import judge_accuracy
from graphmill.engine.gates.coverage import judge_coverage
from graphmill.engine.gates.interface import judge_interface
from graphmill.engine.gates.latency import judge_latency, judge_size
from graphmill.engine.gates.target import judge_target
from graphmill.engine.gates.trial import Trial
from graphmill.engine.passes.registry import Gate
from graphmill.engine.progress import report_progress
from graphmill.engine.result import Judgement
from graphmill.engine.settings import PHASES, Options, parse_options


def _judge_equivalence(trial: Trial) -> Judgement:
    """Refuse a candidate in which verification found a difference that it could not repair."""
    return Judgement(passed=False, reason=trial._difference)


def _is_lossy(trial: Trial) -> bool:
    return trial.phase == "lossy" or (trial.has_lossy_parent and trial._is_edited)


_Judge = Callable[[Trial], Judgement]
_REQUIRED: dict[str, tuple[_Judge, Callable[[Trial], bool]]] = {
    "equivalence": (_judge_equivalence, lambda trial: bool(trial._difference)),
    # Verification checks the declared interface of the candidates that are not lossy.
    "target": (judge_target, lambda trial: trial.phase != "plan"),
    "interface": (judge_interface, lambda trial: _is_lossy(trial) or bool(trial._shape_change)),
    "coverage": (judge_coverage, lambda trial: trial.phase == "lossy"),
    "accuracy": (judge_accuracy, _is_lossy),
}
"""The gates that keep a wrong model out, in order, each with the candidates that it judges."""
_OF_GOALS: dict[str, _Judge] = {"size": judge_size, "latency": judge_latency}


def required_gates(trial: Trial, more: Sequence[Gate] = (), with_goal: bool = False) -> list[Gate]:
    """The gates whose refusal means that no later phase may build on the candidate."""
    ours = [
        _built_in(name, judge) for name, (judge, applies) in _REQUIRED.items() if applies(trial)
    ]
    named = [*(trial.registry.gates[name] for name in trial.settings.gates), *more]
    theirs = [gate for gate in named if trial.phase in gate.phases]
    return [*ours, *(goal_gates(trial) if with_goal else ()), *theirs]


def goal_gates(trial: Trial) -> list[Gate]:
    """The gates that decide whether the candidate is worth having."""
    return [_built_in(name, _OF_GOALS[name]) for name in trial.goal.gates]


def judge(trial: Trial, gates: Sequence[Gate]) -> list[Judgement]:
    """The judgements up to the first refusal, less those of our gates that found nothing to say."""
    judgements = []
    for gate in gates:
        options = parse_options(gate.options, trial.settings.options.get(gate.name, {}), gate.name)
        report_progress(f"the {gate.name} gate judges the {trial.phase} candidate")
        judgement = _hear(gate, trial, options)
        if judgement.reason or not judgement.passed or gate.plugin != "graphmill":
            judgements.append(
                judgement.model_copy(update={"gate": gate.name, "phase": trial.phase})
            )
        if not judgement.passed:
            break
    return judgements


def _built_in(name: str, judge: _Judge) -> Gate:
    return Gate(name, "graphmill", "", lambda trial, _: judge(trial), Options, PHASES)


def _hear(gate: Gate, trial: Trial, options: Options) -> Judgement:
    """A gate that raises has not accepted the candidate."""
    try:
        return Judgement.model_validate(gate.judge(trial, options))
    except (ConfigError, ModelError, MemoryError, OSError):
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        if trial.settings.strict:
            raise ModelError(f"gate {gate.name} raised {reason}") from error
        return Judgement(passed=False, reason=f"the gate raised {reason}")
