"""One model's way from source to result. Begin with `loop`."""

from graphmill.engine.build.outcome import optimize_file

__all__ = ["optimize_file"]
