"""The runtime that a result is made for."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graphmill.engine.runtime.memory import release_memory
from graphmill.engine.runtime.sessions import Mode, open_session
from graphmill.engine.settings import Settings, TargetName

if TYPE_CHECKING:
    import onnx_ir as ir
    from onnxruntime import InferenceSession

_LARGE_BYTES = 32 << 20
_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_DOMAINS = {"standard": _STANDARD_DOMAINS, "onnxruntime": (*_STANDARD_DOMAINS, "com.microsoft")}


@dataclass(frozen=True)
class Target:
    """Says which operators a result may use, and opens models as they will be run."""

    name: TargetName = "standard"
    threads: int = 1
    libraries: tuple[str, ...] = ()
    """Shared libraries of custom operators."""

    @classmethod
    def of(cls, settings: Settings) -> Target:
        """Measurements are taken in onnxruntime, so a goal that measures targets it by default."""
        name = settings.target or ("standard" if settings.goal == "exact" else "onnxruntime")
        return cls(name, settings.threads, settings.verify.libraries)

    def allows(self, domain: str) -> bool:
        """Whether a pass may add operators of this domain."""
        return domain in _DOMAINS[self.name]

    def open(self, model: Path | bytes | ir.Model, mode: Mode = "literal") -> InferenceSession:
        if isinstance(model, Path) and model.stat().st_size > _LARGE_BYTES:
            release_memory()
        if isinstance(model, Path | bytes):
            return open_session(model, self.threads, self.libraries, mode)
        from graphmill.engine.model.save import write_model

        with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:  # weights stream there
            return self.open(write_model(model, Path(folder, "model.onnx"))[-1], mode)
