"""Splitting a chain into its phases, each of which makes one candidate."""

from dataclasses import dataclass, replace
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.passes.registry import Registry
from graphmill.engine.runtime.target import Target
from graphmill.engine.settings import PHASES, SOURCE_EDITS, Group, Phase, Settings, stage_names


@dataclass(frozen=True)
class Subchain:
    """The part of a chain that belongs to one phase. It runs like a whole chain."""

    phase: Phase
    settings: Settings
    registry: Registry


def split_chain(settings: Settings, registry: Registry) -> list[Subchain]:
    """The chain by phase. The exact phase always comes first, though it may have no pass."""
    stages: dict[Phase, list[str | Group]] = {"exact": []}
    current: Phase = "exact"
    by_stage = [
        [registry.find(name) for name in stage_names(stage) if name not in settings.skip]
        for stage in settings.chain
    ]
    for at, (stage, steps) in enumerate(zip(settings.chain, by_stage, strict=True)):
        if current != "exact" and not any(step.edits for rest in by_stage[at:] for step in rest):
            current = "plan"  # analyses at the end describe the model that is published
        # Exact passes and analyses may stand anywhere, and join the phase before them.
        for step in (step for step in steps if step.phase != "exact"):
            if PHASES.index(step.phase) < PHASES.index(current):
                raise ConfigError(
                    f"pass {step.name} belongs to the {step.phase} phase, "
                    f"so it must come before the passes of the {current} phase"
                )
            current = step.phase
        stages.setdefault(current, []).append(stage)
    if [*stages] == ["exact", "plan"] and settings.goal == "exact" and not settings.gates:
        stages["exact"] += stages.pop("plan")  # nothing is chosen in between, so one file will do
    return [_subchain(phase, tuple(chain), settings, registry) for phase, chain in stages.items()]


def _subchain(
    phase: Phase, chain: tuple[str | Group, ...], settings: Settings, registry: Registry
) -> Subchain:
    names = {name for stage in chain for name in stage_names(stage)}
    changes: dict[str, Any] = {"chain": chain, **_defaults("float16")}
    if phase != "exact":  # it starts from a file that already has these edits
        changes |= _defaults(*SOURCE_EDITS)
    else:  # what concerns only later steps is hidden, so that variants can share this phase
        changes |= _defaults("goal", "max_loss", "measure")
        if settings.goal != "exact":
            changes["target"] = settings.target or Target.of(settings).name
    passes = {  # what a pass needs from an earlier phase has run already
        name: replace(step, needs=tuple(need for need in step.needs if need in names))
        for name, step in registry.passes.items()
    }
    return Subchain(phase, settings.model_copy(update=changes), replace(registry, passes=passes))


def _defaults(*names: str) -> dict[str, Any]:
    return {name: getattr(Settings(), name) for name in names}
