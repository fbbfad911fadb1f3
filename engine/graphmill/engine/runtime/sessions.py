"""The one place where onnxruntime is imported and its sessions are opened."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from graphmill.engine.errors import ConfigError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Mode = Literal["literal", "optimized", "serving", "stage"]
"""How a session is opened; see `open_session`."""


def open_session(
    model: Path | bytes,
    threads: int = 1,
    libraries: Sequence[str] = (),
    mode: Mode = "literal",
    *,
    repacks: bool = True,
    profile_in: Path | None = None,
) -> InferenceSession:
    """Open a silent CPU session. `libraries` are shared libraries of custom operators.

    A `literal` session runs the graph as it is written. An `optimized` one lets onnxruntime
    rewrite it and repack its weights, as users' sessions do. A `serving` one also keeps its
    memory between runs, and is the one to time. All `stage` sessions of a process keep that memory
    in one arena, which suits many that run one after another. Without `repacks`, external weights
    stay mapped from their file and take no memory of their own. A profile is written to the
    folder `profile_in`.
    """
    ort = import_runtime()
    options = ort.SessionOptions()
    if mode == "literal":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if mode != "serving":  # it runs only a few times, so what it keeps for the next is wasted
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
    if mode == "stage":
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if mode == "literal" or not repacks:  # some kernels compute otherwise on repacked weights
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if profile_in:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_in / "profile")
    for library in libraries:
        options.register_custom_ops_library(str(Path(library).absolute()))
    source = model if isinstance(model, bytes) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)


def output_shapes(session: InferenceSession) -> dict[str, list[int]]:
    """The sizes that a session reports, by the output's name. A dynamic one is -1."""
    return {
        output.name: [size if isinstance(size, int) else -1 for size in output.shape]
        for output in session.get_outputs()
    }


@cache
def _register_shared_arena() -> None:
    ort = import_runtime()
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
    as_requested = ort.OrtArenaCfg({"arena_extend_strategy": 1})  # by default it doubles
    ort.create_and_register_allocator(memory, as_requested)


def check_library(path: str) -> None:
    """Raise ConfigError unless onnxruntime can load these custom operators."""
    try:
        import_runtime().SessionOptions().register_custom_ops_library(str(Path(path).absolute()))
    except Exception as error:  # its exceptions share no narrower base
        raise ConfigError(f"custom operators: {runtime_message(error)}") from None


def import_runtime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported
    return import_module("onnxruntime")


def runtime_message(error: Exception) -> str:
    """An onnxruntime error in one line, without its codes and C++ source locations."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", text)
    signature = r"[^()]*::[^()]*\(.*?\)(?: const)?(?: \[with .*?\])?"
    text = re.sub(rf"\S+\.(?:cc|h|cpp):\d+ (?:(?:{signature}|\w+(?:\(\))?) )?", "", text)
    return text.strip()[:300]
