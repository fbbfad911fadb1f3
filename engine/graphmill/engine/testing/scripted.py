"""A target whose clock a test controls."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnx_ir as ir
import pluggy

from graphmill.engine.runtime.sessions import Mode
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.values import Feeds, Run


def scripted_target(seconds: Callable[[onnx.ModelProto, Feeds], float]) -> object:
    """A plugin with the target `scripted`, in which a run takes `seconds(model, feeds)`.

    The answers are onnxruntime's. Only the clock is made up.
    """
    elapsed_s = 0.0

    class Scripted(Target):
        def load(self, model: Path | bytes | ir.Model, mode: Mode = "optimized") -> Run:
            with self.saved(model) as saved:
                run = super().load(saved, mode)
                data = saved if isinstance(saved, bytes) else saved.read_bytes()
            proto = onnx.load_from_string(data)

            def timed_run(feeds: Feeds) -> Any:
                nonlocal elapsed_s
                elapsed_s += seconds(proto, feeds)
                return run(feeds)

            return timed_run

        def clock(self) -> float:
            return elapsed_s

    hookimpl = pluggy.HookimplMarker("graphmill")
    return SimpleNamespace(register_targets=hookimpl(lambda: {"scripted": Scripted}))
