"""Comparing the files that a pass has emitted, such as a sharded model, with the source."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from graphmill.engine.errors import ConfigError
from graphmill.engine.files import draft_for
from graphmill.engine.gates.equivalence.comparison import Comparison
from graphmill.engine.gates.equivalence.noise import Finding, classify
from graphmill.engine.gates.equivalence.reference import Sample
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.runtime.network import seed_random
from graphmill.engine.runtime.program import Program
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.runtime.values import Feeds

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Runner = Callable[..., Mapping[str, Any]]
"""Takes feeds, and may also take a function that opens files with the source's random seeds."""


def check_emitted(label: str, runner: Runner, comparison: Comparison) -> list[str]:
    """Raise Mismatch if the runner's outputs differ. Returns what could not be checked."""
    source, result = comparison.reference.program, comparison.program
    can_seed = len(inspect.signature(runner).parameters) > 1
    if source.stood_in or (result.network.is_random and not can_seed):
        return [f"{label} has random or unknown operators"]
    opener = [partial(_open_seeded, result)] if can_seed else []
    unchecked: list[str] = []
    for sample in comparison.reference.samples:
        if not sample.edge and source.network.defaults.isdisjoint(sample.feeds):
            try:
                got = runner(sample.feeds, *opener)
                got = {name: got[name] for name in source.network.outputs}
            except (ConfigError, MemoryError, OSError):
                raise
            except Exception as error:
                raise Mismatch(label, f"{label} does not run: {error!r:.300}") from None
            unchecked += _compare(label, got, sample, comparison)
    return unchecked


def _compare(label: str, got: Feeds, sample: Sample, comparison: Comparison) -> Iterator[str]:
    source, tolerance = comparison.reference.program, comparison.tolerance
    distances = {name: tolerance.distance(sample.values[name], got[name]) for name in got}
    distances = {name: distance for name, distance in distances.items() if distance.text}
    for name, finding in classify(source, sample, sample.feeds, distances, tolerance).items():
        if finding is Finding.FAULT:
            raise Mismatch(label, f"{label}: output {name!r} {distances[name].text}")
        if finding is Finding.TOO_SENSITIVE:
            yield f"{label}: the source's own {name!r} is too sensitive to compare"


def _open_seeded(like: Program, path: Path) -> "InferenceSession":
    """Open an emitted file, whose random operators then draw as those of `like` do."""
    model = onnx.load(path, load_external_data=False) if like.network.is_random else None
    if model is None or not seed_random(model, like.network.seeds):
        return open_session(path, like.threads, like.libraries)
    with draft_for(path) as seeded:  # beside its external data
        seeded.write_bytes(model.SerializeToString())
        return open_session(seeded, like.threads, like.libraries)
