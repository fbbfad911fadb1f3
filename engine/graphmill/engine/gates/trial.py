"""What a gate is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.engine.runtime.target import Target
from graphmill.engine.settings import Phase, Settings

if TYPE_CHECKING:
    from graphmill.engine.passes.registry import Registry


@dataclass(frozen=True)
class Trial:
    """One candidate before a gate. All models are files, which the gate must leave as they are."""

    source: Path
    exact: Path
    """The exact phase's result: the source's answers, with any edits that the user asked for."""
    baseline: Path
    """The model that this candidate should improve on: the one before it, or the source."""
    candidate: Path
    phase: Phase
    settings: Settings
    registry: "Registry"
    has_lossy_parent: bool = False
    """Whether the candidate was made from a lossy one."""
    memo: dict[str, Any] = field(default_factory=dict)
    """Lasts for all of one model's candidates. Key it by your gate's name."""

    @property
    def target(self) -> Target:
        return Target.of(self.settings, self.registry)
