"""Timing real ranks: a plan beside the unsharded model, and the cost model's device figures.

Ranks work at once, so this is wall time. The figures come from a small probe that runs as any plan
does, so they include the runtime's and the transport's own overhead. The sizes of the probe's
inputs decide how much of each kind of work a run does.
"""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from graphmill.engine import Array, ModelError, StartWorkers, Target
from graphmill.plugins.layout.manifest import (
    FILE_NAME,
    Input,
    Manifest,
    MoveStep,
    Output,
    StageStep,
    stage_file,
)
from graphmill.plugins.layout.options import DeviceFigures
from graphmill.plugins.layout.placement import WHOLE, Placement
from graphmill.plugins.layout.plan import STAGE_S
from graphmill.plugins.layout.serving.model import ShardedModel, serve_sharded

_PLAN_REPEATS = 15


def time_plan(model: ShardedModel, folder: Path, feeds: Mapping[str, Array], threads: int) -> str:
    """Time the ranks, one session with a rank's threads, and one with those of all ranks."""
    plan, whole = Manifest.read(folder), folder.resolve().with_suffix(".onnx")
    counts = sorted({threads, threads * plan.grid.size}) if whole.is_file() else []
    try:
        sessions = [Target(threads=count).open(whole, "serving") for count in counts]
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ModelError(f"{whole} does not load: {' '.join(str(error).split())}") from None
    actions = [partial(model.run, feeds), *(partial(s.run, None, feeds) for s in sessions)]
    ranks_s, *sessions_s = wall_times_s(actions, _PLAN_REPEATS)
    ranks = f"{_counted(plan.grid.size, 'rank')} of {_counted(threads, 'thread')}"
    lines = [f"{ranks:<26}{ranks_s * 1e3:9.2f} ms  {_prediction(plan, feeds, ranks_s)}"]
    for count, time_s in zip(counts, sessions_s, strict=True):
        session = f"one session of {_counted(count, 'thread')}"
        ratio = f"the ranks run {time_s / ranks_s:.2f} times as fast"
        lines.append(f"{session:<26}{time_s * 1e3:9.2f} ms  {ratio}")
    if not counts:
        lines.append("the unsharded model was not timed: it is not beside the folder")
    return "\n".join(lines)


def _prediction(plan: Manifest, feeds: Mapping[str, Array], measured_s: float) -> str:
    if plan.predicted_s is None:
        return "the plan has no prediction"
    is_at_planned_sizes = plan.scatter(feeds)[0].items() <= plan.dims.items()
    sizes = ", ".join(f"{name}={size}" for name, size in plan.dims.items())
    error = f"{plan.predicted_s / measured_s - 1:+.0%}"
    remark = error if is_at_planned_sizes else f"for other sizes: {sizes}"
    return f"predicted {plan.predicted_s * 1e3:.2f} ms ({remark})"


def wall_times_s(actions: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """The median wall time of each action. They take turns, after a first turn to warm up."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats + 1):
        for own, action in zip(times, actions, strict=True):
            start = time.perf_counter()
            action()
            own.append(time.perf_counter() - start)
    return [median(own[1:]) for own in times]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


_STAGES = 12
_DEPTH, _WIDTH = 768, 2048
"""The weight of one stage. Those of all stages together outgrow a processor's caches."""
_ROWS = 128
_PIECE_ELEMENTS = 1 << 17
_PROBE_REPEATS = 25
_KNOBS = ("float_rows", "integer_rows", "piece_elements")

# onnxruntime computes the weights when it loads the stage, so the files stay small.
_STAGE = f"""
<ir_version: 8, opset_import: ["" : 17]>
stage (int64[1] float_rows, int64[1] integer_rows, int64[1] piece_elements)
    => (float[?] piece, float[?,?] float_product, int32[?,?] integer_product)
    <int64[2] shape = {{{_DEPTH}, {_WIDTH}}}, int64[1] depth = {{{_DEPTH}}}> {{
    float_weight = ConstantOfShape<value = float[1] {{0.5}}>(shape)
    float_shape = Concat<axis = 0>(float_rows, depth)
    floats = ConstantOfShape<value = float[1] {{0.25}}>(float_shape)
    float_product = MatMul(floats, float_weight)
    integer_weight = ConstantOfShape<value = int8[1] {{3}}>(shape)
    integer_shape = Concat<axis = 0>(integer_rows, depth)
    integers = ConstantOfShape<value = uint8[1] {{5}}>(integer_shape)
    integer_product = MatMulInteger(integers, integer_weight)
    piece = ConstantOfShape(piece_elements)
}}"""


def measure_devices(
    start_workers: StartWorkers, ranks: int, *, address: str | None = None, threads: int = 1
) -> DeviceFigures:
    """Start `ranks` ranks as a plan would, and measure them while all of them work."""
    sizes = [(0, 0, ranks), (1, 0, ranks), (_ROWS, 0, ranks), (0, _ROWS, ranks)]
    sizes.append((0, 0, _PIECE_ELEMENTS))
    with tempfile.TemporaryDirectory() as folder:
        _write_probe(Path(folder), ranks)
        with serve_sharded(start_workers, folder, address=address, threads=threads) as probe:
            times_s = wall_times_s(
                [partial(probe.run, _feeds(own)) for own in sizes], _PROBE_REPEATS
            )
    return figures_from([time_s / _STAGES for time_s in times_s], ranks)


def figures_from(stage_times_s: Sequence[float], ranks: int) -> DeviceFigures:
    """Solve the cost model for its figures, given a stage's time under each kind of work."""
    idle_s, *busy_s = stage_times_s
    # On a noisy machine a difference can come out below zero.
    one_row_s, float_s, integer_s, piece_s = (max(own - idle_s, own / 20) for own in busy_s)
    memory_bandwidth = 4 * _DEPTH * _WIDTH / one_row_s

    def rate(amount: float, time_s: float, touched_bytes: int) -> float:
        return amount / max(time_s - touched_bytes / memory_bandwidth, time_s / 4)

    work, weights, results = 2 * _ROWS * _DEPTH * _WIDTH, _DEPTH * _WIDTH, _ROWS * _WIDTH
    piece_bytes, rounds = 4 * _PIECE_ELEMENTS, 1 if ranks == 2 else 2
    figures = {
        "flops": rate(work, float_s, 4 * (weights + results)),
        "integer_ops": rate(work, integer_s, weights + 4 * results),
        "memory_bandwidth": memory_bandwidth,
        "link_bandwidth": rate(2 * piece_bytes * (ranks - 1) / ranks, piece_s, piece_bytes),
        "link_latency_s": max(idle_s - STAGE_S, idle_s / 2) / rounds,
    }
    return DeviceFigures(**{name: float(f"{value:.3g}") for name, value in figures.items()})


def _feeds(sizes: Sequence[int]) -> dict[str, Array]:
    return {name: np.array([size], np.int64) for name, size in zip(_KNOBS, sizes, strict=True)}


def _write_probe(folder: Path, ranks: int) -> None:
    """Each stage is followed by an all-reduce, as in a layer that is split."""
    stage = onnx.parser.parse_model(_STAGE).SerializeToString()
    all_reduce = MoveStep(
        collectives=["all-reduce"],
        received_bytes=[],
        input="piece",
        output="sum",
        source=Placement(partial=("x",)),
    )
    steps: list[StageStep | MoveStep] = []
    for number in range(_STAGES):
        steps += [StageStep(stage=number, inputs=[*_KNOBS], outputs=["piece"]), all_reduce]
        for rank in range(ranks):
            path = folder / stage_file(rank, number)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(stage)
    manifest = Manifest(
        version=1,
        mesh=f"x={ranks}",
        objective="time",
        gap=0,
        dims={},
        weight_bytes=[],
        peak_bytes=0,
        traffic_bytes=0,
        inputs={name: Input(dtype="int64", shape=[1], tiles={name: WHOLE}) for name in _KNOBS},
        outputs={"done": Output(tile=_KNOBS[0])},
        shared=[],
        extents={},
        steps=steps,
    )
    (folder / FILE_NAME).write_text(manifest.model_dump_json())
