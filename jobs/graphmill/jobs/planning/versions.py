"""What a process would optimize with, and how two processes differ in that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING

from graphmill.engine.settings import Settings, stage_names

if TYPE_CHECKING:
    from graphmill.engine.passes.registry import Registry

_LIBRARIES = ("graphmill", "onnx", "onnx-ir", "onnxruntime", "ortools")


def versions_of(registry: Registry) -> dict[str, str]:
    """Graphmill, its libraries, and each plugin that is not built in."""
    return _installed() | {f"plugin {name}": v for name, v in _outside(registry).items()}


def plugins_used(registry: Registry, settings: Settings) -> set[str]:
    """The plugins that can change a result under these settings."""
    names = {name for stage in settings.chain for name in stage_names(stage)} - {*settings.skip}
    steps = [registry.find(name) for name in names]
    used = {step.plugin for step in steps} | {
        registry.gates[name].plugin for name in settings.gates
    }
    used |= {p.name for p in registry.plugins.values() if settings.target in p.targets}
    used |= {p.name for p in registry.plugins.values() if p.shape_rules or p.operator_facts}
    if any(step.phase == "plan" for step in steps):
        used |= {p.name for p in registry.plugins.values() if p.sharding_rules}
    return used


def versions_needed(registry: Registry, settings: Settings) -> dict[str, str]:
    """Those that a worker must share, or its result would not be what the cache key says."""
    used = plugins_used(registry, settings)
    needed = {f"plugin {name}": v for name, v in _outside(registry).items() if name in used}
    return {"graphmill": _installed()["graphmill"], **needed}


def differences(driver: Mapping[str, str], worker: Mapping[str, str], names: Iterable[str]) -> str:
    """In which of `names` the worker differs; empty if in none."""
    return ", ".join(
        f"{name} {worker.get(name, 'is missing')} (the driver has {driver.get(name, 'none')})"
        for name in sorted(names)
        if worker.get(name) != driver.get(name)
    )


@cache
def _installed() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}


def _outside(registry: Registry) -> dict[str, str]:
    return {name: p.version for name, p in registry.plugins.items() if not p.is_built_in}
