"""Comparing the files that a pass has emitted, such as a sharded model, with the source."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from graphmill.engine.errors import ConfigError
from graphmill.engine.files import draft_for
from graphmill.engine.passes.context import Runner
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.verify.comparison import Comparison
from graphmill.engine.verify.network import seed_random
from graphmill.engine.verify.noise import Diagnosis, classify
from graphmill.engine.verify.program import Program
from graphmill.engine.verify.reference import Reference, Sample, subset
from graphmill.engine.verify.tolerance import SAME, Distance, Tolerance

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def check_emitted(label: str, runner: Runner, comparison: Comparison) -> list[str]:
    """Raise Mismatch if the runner's outputs differ. Returns what could not be checked."""
    source, result = comparison.reference.program, comparison.program
    parameters = inspect.signature(runner).parameters
    can_seed = len(parameters.keys() - {"checkpoint"}) > 1
    if source.stood_in or (result.network.is_random and not can_seed):
        return [f"{label} has random or unknown operators"]
    opener = [partial(_open_seeded, result)] if can_seed else []
    unchecked: list[str] = []
    for sample in comparison.reference.samples:
        if not sample.edge and source.network.defaults.isdisjoint(sample.feeds):
            run = partial(runner, sample.feeds, *opener)
            distances = _run(label, run, source, sample, comparison.tolerance)
            doubts = _judge(label, distances, source, sample, sample.feeds, comparison.tolerance)
            if doubts and "checkpoint" in parameters:
                doubts = _check_by_segments(label, run, sample.feeds, comparison)
            unchecked += doubts
    return unchecked


def _check_by_segments(label: str, run: Runner, feeds: Feeds, comparison: Comparison) -> list[str]:
    """Compare the emitted files with the verified result, one inner value at a time.

    After each comparison the runner goes on with the result's own value. Rounding errors then
    cannot grow from layer to layer, as they do in a quantized model.
    """
    result, tolerance = comparison.program, comparison.tolerance
    with ExitStack() as cleanup:
        reference = Reference(result, cleanup)
        sample = reference.run(feeds)
        inner: dict[str, Distance] = {}

        def checkpoint(name: str, value: Any, part: Callable[[Any], Any] | None = None) -> Any:
            if name not in result.network.maker:
                return value
            whole = reference.values(sample, [name])[name]
            want = part(whole) if part else whole
            distances = tolerance.distance(want, value), inner.get(name, SAME)
            inner[name] = max(distances, key=lambda d: (bool(d.text), d.error))
            return want

        outputs = _run(label, partial(run, checkpoint=checkpoint), result, sample, tolerance)
        given = subset(sample.values, [*feeds, *inner])
        return [
            *_judge(label, inner, result, sample, given, tolerance),
            *_judge(label, outputs, result, sample, given, tolerance),
        ]


def _run(
    label: str, run: Runner, model: Program, sample: Sample, tolerance: Tolerance
) -> dict[str, Distance]:
    """How far each output of the emitted files is from that of `model`."""
    try:
        got = run()
        got = {name: got[name] for name in model.network.outputs}
    except (ConfigError, MemoryError, OSError):
        raise
    except Exception as error:
        raise Mismatch(label, f"{label} does not run: {error!r:.300}") from None
    return {name: tolerance.distance(sample.values[name], got[name]) for name in got}


def _judge(
    label: str,
    distances: Mapping[str, Distance],
    model: Program,
    sample: Sample,
    given: Feeds,
    tolerance: Tolerance,
) -> list[str]:
    """Raise Mismatch for a difference that noise cannot explain. Returns those left in doubt."""
    distances = {name: distance for name, distance in distances.items() if distance.text}
    doubts = []
    for name, diagnosis in classify(model, sample, given, distances, tolerance).items():
        if diagnosis is Diagnosis.FAULT:
            kind = "output" if name in model.network.outputs else "value"
            raise Mismatch(label, f"{label}: {kind} {name!r} {distances[name].text}")
        if diagnosis is Diagnosis.TOO_SENSITIVE:
            doubts.append(f"{label}: the source's own {name!r} is too sensitive to compare")
    return doubts


def _open_seeded(like: Program, path: Path) -> "InferenceSession":
    """Open an emitted file, whose random operators then draw as those of `like` do."""
    model = onnx.load(path, load_external_data=False) if like.network.is_random else None
    if model is None or not seed_random(model, like.network.seeds):
        return open_session(path, like.threads, like.libraries)
    with draft_for(path) as seeded:  # beside its external data
        seeded.write_bytes(model.SerializeToString())
        return open_session(seeded, like.threads, like.libraries)
