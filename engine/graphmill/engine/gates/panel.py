"""Choosing the gates that judge a candidate, and hearing them in turn."""

from collections.abc import Callable, Iterator

from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.gates.trial import Trial
from graphmill.engine.passes.registry import Gate
from graphmill.engine.result import Judgement
from graphmill.engine.settings import Options, parse_options


def judge_candidate(trial: Trial) -> list[Judgement]:
    """The judgements on a candidate, up to the first refusal."""
    judgements = []
    for gate in _gates_for(trial):
        options = parse_options(gate.options, trial.settings.options.get(gate.name, {}), gate.name)
        judgement = _hear(gate, trial, options)
        judgements.append(judgement.model_copy(update={"gate": gate.name, "phase": trial.phase}))
        if not judgement.passed:
            break
    return judgements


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


def _gates_for(trial: Trial) -> list[Gate]:
    """The gates that the phase and the goal call for, then those that the user has named."""
    named = [trial.registry.gates[name] for name in trial.settings.gates]
    return [*_built_in_gates(trial), *(gate for gate in named if trial.phase in gate.phases)]


def _built_in_gates(trial: Trial) -> Iterator[Gate]:
    def gate(name: str, judge: Callable[[Trial], Judgement]) -> Gate:
        return Gate(name, "graphmill", "", lambda trial, _: judge(trial), Options, (trial.phase,))

    if trial.phase == "lossy" or trial.has_lossy_parent:
        from graphmill.engine.gates.accuracy.gate import judge_accuracy

        yield gate("accuracy", judge_accuracy)
    if trial.settings.goal != "exact":
        from graphmill.engine.gates.latency import judge_latency, judge_size

        if trial.settings.goal == "size":
            yield gate("size", judge_size)
        yield gate("latency", judge_latency)
