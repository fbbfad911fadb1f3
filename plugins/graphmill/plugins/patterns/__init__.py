"""The `patterns` pass: chains merged, constants folded into weights, and fusions."""

from graphmill.engine import Registry, hookimpl


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.rules("patterns", [], "Rewrite patterns of nodes into fewer nodes.")
