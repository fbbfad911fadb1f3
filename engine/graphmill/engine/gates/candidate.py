"""A model as one phase left it, saved in a folder of its own."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.model.graphs import count_operators
from graphmill.engine.model.load import load_model, source_files
from graphmill.engine.model.save import write_model
from graphmill.engine.model.tensors import DataFile
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.context import Context, Retries
from graphmill.engine.passes.registry import Registry
from graphmill.engine.result import Blame, PassReport, Verdict
from graphmill.engine.settings import Phase, Settings


@dataclass
class Candidate:
    """Filled in step by step, so that a failure keeps what was learnt before it."""

    phase: Phase
    parent: Path
    """The model that the phase starts from."""
    path: Path
    reference: Path | None = None
    """What the candidate is verified against, if that is not the parent as it is."""
    parent_files: list[DataFile] = field(default_factory=list)
    parent_operators: Counter[str] | None = None
    passes: list[PassReport] = field(default_factory=list)
    model_files: list[Path] = field(default_factory=list)
    """Any external data, then the model."""
    emitted: list[Path] = field(default_factory=list)
    """Plans and other files that go beside the model."""
    operators: Counter[str] = field(default_factory=Counter)
    size_bytes: int | None = None
    verification: Verdict = "unverified"
    verification_reason: str | None = None
    coverage: float | None = None
    blamed: list[Blame] = field(default_factory=list)
    left_out: list[Blame] = field(default_factory=list)
    is_passed_through: bool = False
    """Whether it is its parent unchanged, because no change to it could be verified."""

    @property
    def is_edited(self) -> bool:
        return any(report.rewrites for report in self.passes)

    def load_parent(self) -> ir.Model:
        model = load_model(self.parent)
        self.parent_files, self.parent_operators = source_files(model), count_operators(model)
        return model

    def run(
        self, settings: Settings, registry: Registry, retries: Retries | None = None
    ) -> Context:
        """Run the chain of `settings` on the parent."""
        outcome = run_chain(self.load_parent, settings, registry, retries)
        self.passes = outcome.reports
        return outcome.context

    def write(self, ctx: Context) -> None:
        """Save the model, and the files that passes have emitted."""
        self.emitted = []
        for suffix, content in ctx._files.items():
            path = self.path.parent / f"{self.path.stem}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, ir.Model):
                self.emitted += write_model(content, path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
                self.emitted.append(path)
        self.model_files = write_model(ctx.model, self.path)
        self.size_bytes = sum(file.stat().st_size for file in self.model_files)
        self.operators = count_operators(ctx.model)
