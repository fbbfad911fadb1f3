"""Find out on real samples what true float16 arithmetic would do to a model.

The accuracy gate cannot show that by itself. On most CPUs, onnxruntime computes a run of float16
operators in float, and so hides the overflow and rounding that a GPU would suffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import (
    Answers,
    Context,
    GraphEditor,
    Run,
    Shapes,
    expose,
    runner,
    walk,
    with_fixed_noise,
)
from graphmill.plugins.float16.conversion import Chosen, convert

_LARGEST = float(np.finfo(np.float16).max) / 4  # leaves room for inputs unlike the samples
_BUDGET_S = 20.0


def find_overflows(ctx: Context, chosen: Chosen) -> set[ir.Node]:
    """The nodes that read or make a value which comes near float16's limit on some sample."""
    probe, copies = _copy(ctx.model)
    watched = [
        (node, copies[node], copy)
        for node in chosen
        for value, copy in zip(_values(node), _values(copies[node]), strict=True)
        if value and copy and _is_computed_float(ctx.shapes, value)
    ]
    names = expose(probe, [(node, value) for _, node, value in watched], peaks=True)
    run, large = runner(ctx.target.open(probe, "literal")), set[str]()

    def watch(feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        outputs = run(feeds)
        large.update(name for name in names if not outputs[name] <= _LARGEST)
        return outputs

    for script in ctx.samples.calibration.scripts:
        for _ in script.play(watch):
            pass
    return {node for (node, *_), name in zip(watched, names, strict=True) if name in large}


class _DoesNotRun(Exception):
    """onnxruntime refuses a converted model, or fails on a sample."""


class Trials:
    """Converts copies of a model, and runs them with each float16 value really rounded."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        run = runner(ctx.target.open(with_fixed_noise(ctx.model), "optimized"))
        tuning, held_out = ctx.samples.tuning, len(ctx.samples.held_out)
        self._answers = Answers(ctx.model, run, tuning, _BUDGET_S, ctx.settings, held_out)
        self._latest = ctx.samples.tuning[0]

    def loss(self, chosen: Chosen) -> float | None:
        """The share of the task's score that converting loses, or None if that does not run."""
        try:
            return self._answers.compare(self._open(chosen), self._ctx.settings.max_loss)[0].loss
        except _DoesNotRun:
            return None

    def failing_operators(self, chosen: Chosen, among: Sequence[str] = ()) -> list[str]:
        """After a `loss` that did not run, find by halving the operators that are to blame."""
        among = among or sorted({node.op_type for node in chosen})
        try:
            self._open({n: at for n, at in chosen.items() if n.op_type in among})(self._latest)
        except _DoesNotRun:
            if len(among) == 1:
                return list(among)
            halves = among[: len(among) // 2], among[len(among) // 2 :]
            return [name for half in halves for name in self.failing_operators(chosen, half)]
        return []

    def _open(self, chosen: Chosen) -> Run:
        model, copies = _copy(self._ctx.model)
        shapes = Shapes(model, extra_rules=self._ctx.registry.shape_rules())
        convert(model, shapes, {copies[node]: at for node, at in chosen.items()})
        _force_rounding(model)
        opened: list[Run] = []

        def run(feeds: Mapping[str, Any]) -> Mapping[str, Any]:
            self._latest = feeds
            try:
                if not opened:
                    opened.append(runner(self._ctx.target.open(with_fixed_noise(model), "literal")))
                return opened[0](feeds)
            except (MemoryError, OSError):
                raise
            except Exception as error:  # onnxruntime's errors share no narrower base
                raise _DoesNotRun from error

        return run


def _force_rounding(model: ir.Model) -> None:
    """onnxruntime has a float16 kernel for Identity, so it must store what one reads as such."""
    out = GraphEditor(model, "rounded")
    for value in [value for node in walk(model.graph) for value in node.outputs]:
        if value.type == ir.TensorType(ir.DataType.FLOAT16):
            uses, rounded = value.uses(), out.op("Identity", value)
            out.insert_after(value)
            for reader, at in uses:
                reader.replace_input_with(at, rounded)


def _copy(model: ir.Model) -> tuple[ir.Model, dict[ir.Node, ir.Node]]:
    """A copy of the model, and the copy of each node."""
    copy = model.clone()
    return copy, dict(zip(walk(model.graph), walk(copy.graph), strict=True))


def _values(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *node.outputs]


def _is_computed_float(shapes: Shapes, value: ir.Value) -> bool:
    fact = shapes.fact(value)
    return bool(value.name) and fact.dtype is ir.DataType.FLOAT and fact.tensor is None
