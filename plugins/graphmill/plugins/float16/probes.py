"""Find out on real samples what true float16 arithmetic would do to a model.

The accuracy gate cannot show that by itself. On most CPUs, onnxruntime computes a run of float16
operators in float, and so hides the overflow and rounding that a GPU would suffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Answers, Context, runner, walk

_LARGEST = float(np.finfo(np.float16).max) / 4  # leaves room for inputs unlike the samples
_BUDGET_S = 20.0

Samples = Sequence[Mapping[str, Any]]


def find_overflows(ctx: Context, samples: Samples) -> set[str]:
    """The names of the main graph's float values that come near float16's limit on some sample."""
    probe, watched = ctx.model.clone(), {}
    for value, copy in zip(_values(ctx.model.graph), _values(probe.graph), strict=True):
        fact = ctx.shapes.fact(value)
        if value.name and fact.dtype is ir.DataType.FLOAT and fact.tensor is None:
            magnitude = ir.node("Abs", [copy])
            peak = ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0})
            magnitude.outputs[0].name = f"{value.name}.graphmill.magnitude"
            peak.outputs[0].name = name = f"{value.name}.graphmill.peak"
            peak.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
            probe.graph.extend([magnitude, peak])
            probe.graph.outputs.append(peak.outputs[0])
            watched[name] = value.name
    run, found = runner(ctx.target.open(probe, "literal")), set[str]()
    for peaks in map(run, samples):
        found.update(name for peak, name in watched.items() if peaks[peak] > _LARGEST)
    return found


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def rounding_loss(ctx: Context, converted: ir.Model, samples: Samples) -> float:
    """What `converted`, which this edits, loses when each float16 value is really rounded."""
    for node in list(walk(converted.graph)):
        for value in node.outputs:
            if value.type == ir.TensorType(ir.DataType.FLOAT16) and node.graph is not None:
                # onnxruntime has a float16 kernel for Identity, so it must store the value as such.
                uses, barrier = value.uses(), ir.node("Identity", [value])
                barrier.outputs[0].name = f"{value.name}.graphmill.rounded"
                node.graph.insert_after(node, barrier)
                for reader, at in uses:
                    reader.replace_input_with(at, barrier.outputs[0])
    run = runner(ctx.target.open(ctx.model, "optimized"))
    answers = Answers(ctx.model, run, samples, _BUDGET_S)
    run = runner(ctx.target.open(converted, "literal"))
    return answers.compare(run, ctx.settings.max_loss)[0].loss
