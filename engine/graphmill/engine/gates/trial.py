"""What a gate is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.engine.goal import GOALS, Goal
from graphmill.engine.model.load import load_model
from graphmill.engine.runtime.target import Target
from graphmill.engine.samples.dataset import Dataset, real_samples, samples_in_use
from graphmill.engine.settings import Phase, Settings
from graphmill.engine.verify.check import generated_inputs

if TYPE_CHECKING:
    from graphmill.engine.passes.registry import Registry


@dataclass(frozen=True)
class Trial:
    """One candidate before a gate. All models are files, which the gate must leave as they are."""

    source: Path
    """The user's model."""
    exact: Path
    """The exact phase's result: the source's answers, with any edits that the user asked for."""
    baseline: Path
    """The model that this candidate should improve on: the one before it, or the source."""
    candidate: Path
    """The model to judge."""
    phase: Phase
    """The phase that made the candidate."""
    settings: Settings
    """The user's settings."""
    registry: "Registry"
    """Everything that the loaded plugins offer."""
    has_lossy_parent: bool = False
    """Whether the candidate was made from a lossy one."""
    memo: dict[str, Any] = field(default_factory=dict)
    """Lasts for all of one model's candidates. Key it by your gate's name."""
    _is_edited: bool = True
    _difference: str = ""
    """What verification found wrong with the candidate, and could not repair."""
    _unsupported: Sequence[str] = ()
    """What the candidate has gained that the target lacks."""
    _shape_change: str = ""
    """How a session reports an output unlike the baseline's, where that could not be repaired."""

    @cached_property
    def samples(self) -> Dataset:
        """The user's real samples, which a build reads once."""
        if dataset := samples_in_use(self.settings):
            return dataset
        model = load_model(self.source)
        generate = partial(generated_inputs, model, self.settings)
        return replace(real_samples(model, self.settings), _generate=generate)

    @property
    def goal(self) -> Goal:
        """The user's goal."""
        return GOALS[self.settings.goal]

    @property
    def target(self) -> Target:
        """The runtime that the result is for."""
        return Target.of(self.settings, self.registry)
