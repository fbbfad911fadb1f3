"""Inferring types and shapes through If, Loop and Scan."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphmill.engine.shapes.dims import unknown
from graphmill.engine.shapes.site import Fact, Site, Unknown, normalize

InferBody = Callable[[ir.Graph, Sequence[Fact]], list[Fact]]
"""Infers a subgraph from the facts of its inputs, and gives those of its outputs."""


def join(a: Fact, b: Fact) -> Fact:
    """The fact that is true of a value whether it is described by `a` or by `b`."""
    dtype = a.dtype if a.dtype == b.dtype else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(dtype)
    return Fact(
        dtype, tuple(x if x == y else unknown() for x, y in zip(a.shape, b.shape, strict=True))
    )


def _if(site: Site, infer: InferBody, patient: bool) -> list[Fact]:
    then, otherwise = (infer(site.attr(name), ()) for name in ("then_branch", "else_branch"))
    return [join(a, b) for a, b in zip(then, otherwise, strict=True)]


def _carried(
    initial: list[Fact], step: Callable[[list[Fact]], list[Fact]], patient: bool
) -> tuple[list[Fact], list[Fact]]:
    """Infer the carried values after any number of iterations, and the body's outputs.

    Assumes that each size stays constant, and drops the assumptions that fail until none does.
    Unless `patient`, nothing is assumed: deep inside other loops, the retries would multiply.
    """
    supposed = [Fact(fact.dtype, fact.shape if patient else None) for fact in initial]
    freed: set[tuple[int, int]] = set()
    while True:
        outputs, holds = step(supposed), True
        for index, (before, after) in enumerate(zip(supposed, outputs, strict=False)):
            if before.shape is None:
                continue
            if after.shape is None or len(after.shape) != len(before.shape):
                supposed[index], holds = Fact(before.dtype), False
                continue
            pairs = enumerate(zip(before.shape, after.shape, strict=True))
            if changed := {(index, axis) for axis, (a, b) in pairs if a != b} - freed:
                freed |= changed
                supposed[index], holds = join(before, Fact(before.dtype, after.shape)), False
        if holds:
            return [join(a, b) for a, b in zip(initial, supposed, strict=True)], outputs


def _loop(site: Site, infer: InferBody, patient: bool) -> list[Fact]:
    initial = [site.fact(index) for index in range(2, len(site.facts))]
    # The runtime makes the trip number in the rank that the body declares.
    declared = site.attr("body").inputs[0].shape
    shape = (1,) * len(declared) if declared is not None and len(declared) < 2 else None
    counters = [Fact(ir.DataType.INT64, shape), Fact(ir.DataType.BOOL)]
    final, outputs = _carried(
        initial, lambda state: infer(site.attr("body"), counters + state)[1:], patient
    )
    # After no trips, the shapes of the stacked outputs are the runtime's guess.
    return final + [Fact(fact.dtype) for fact in outputs[len(final) :]]


def _scan(site: Site, infer: InferBody, patient: bool) -> list[Fact]:
    if (site.opset or 0) < 9:
        raise Unknown
    count = len(site.facts) - site.attr("num_scan_inputs")
    rows = []
    for index in range(count, len(site.facts)):
        shape = site.shape(index)
        axes = site.attr("scan_input_axes")
        (axis,) = normalize([axes[index - count] if axes else 0], len(shape))
        trips = shape[axis]
        rows.append(Fact(site.fact(index).dtype, shape[:axis] + shape[axis + 1 :]))
    initial = [site.fact(index) for index in range(count)]
    final, outputs = _carried(
        initial, lambda state: infer(site.attr("body"), state + rows), patient
    )
    for index, row in enumerate(outputs[count:]):
        stacked = None
        if row.shape is not None:  # every trip gives the same shape, or the Scan fails
            axes = site.attr("scan_output_axes")
            (axis,) = normalize([axes[index] if axes else 0], len(row.shape) + 1)
            dims = tuple(dim if isinstance(dim, int) else unknown() for dim in row.shape)
            stacked = (*dims[:axis], trips, *dims[axis:])
        final.append(Fact(row.dtype, stacked))
    return final


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan}
