"""A model as one phase left it, saved in a folder of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphmill.engine.errors import ModelError
from graphmill.engine.gates.interface import Reported
from graphmill.engine.model.tensors import DataFile
from graphmill.engine.result import Blame, PassReport, Verdict
from graphmill.engine.settings import Phase


@dataclass(frozen=True)
class Contents:
    """What a saved model is made of."""

    files: Sequence[DataFile]
    operators: Counter[str]


@dataclass(frozen=True)
class Candidate:
    """It never changes, and neither do its files."""

    phase: Phase
    path: Path
    before: Contents | None = None
    """Those of the model that the phase started from, unless that could not be loaded."""
    operators: Counter[str] | None = None
    model_files: Sequence[Path] = ()
    """Any external data, then the model. There are none if no candidate was saved."""
    emitted: Sequence[Path] = ()
    """Plans and other files that go beside the model."""
    min_onnxruntime: str | None = None
    unsupported: Sequence[str] = ()
    """What its passes have added that the target lacks, in words."""
    passes: Sequence[PassReport] = ()
    verification: Verdict = "unverified"
    verification_reason: str | None = None
    coverage: float | None = None
    blamed: Sequence[Blame] = ()
    reproducers: Sequence[tuple[Blame, bytes]] = ()
    """They can hold a request, so they never go beside the model."""
    left_out: Sequence[Blame] = ()
    output_shapes: Reported | None = None
    """As a session reports them, unless verification is off."""
    shape_change: str = ""
    is_passed_through: bool = False
    """Whether it is its parent unchanged, because no change to it could be verified."""
    error: ModelError | None = None
    """Why it cannot be used. The other fields keep what was learnt until then."""

    @property
    def is_edited(self) -> bool:
        return any(report.rewrites for report in self.passes)
