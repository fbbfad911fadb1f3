"""The `float16` pass: half-precision weights and arithmetic behind a float interface."""

from collections.abc import Collection

import onnx_ir as ir

from graphmill.engine import Context, Names, Options, Registry, hookimpl, unreached_nodes, walk
from graphmill.plugins.float16.conversion import Chosen, choose_nodes, convert
from graphmill.plugins.float16.probes import Trials, find_overflows


class Float16Options(Options):
    keep: Names = ()
    """Operators or nodes to leave in float, as glob patterns such as `Gemm,/head/*`."""
    weights_only: bool = False
    """Store the weights in float16, but compute in float."""


def float16(ctx: Context, options: Float16Options) -> None:
    """Convert to float16, except for the inputs, the outputs and sensitive operators."""
    nodes = list(walk(ctx.model.graph))
    names = ctx.select("keep", options.keep, {n for x in nodes for n in (x.op_type, x.name) if n})
    if shortage := ctx.samples.shortage:
        ctx.warn(shortage)
        return
    unreached = unreached_nodes(ctx.model, ctx.samples, ctx.target)
    kept = {node for node in nodes if {node.op_type, node.name} & names}
    if not (layers := choose_nodes(ctx.model, ctx.shapes, kept, unreached)):
        ctx.warn("the samples reach no constant float weights that can be converted")
        return
    chosen = None
    if not (options.weights_only or ctx.retries.refusals):
        chosen = _choose_arithmetic(ctx, kept | find_overflows(ctx, layers), unreached)
    if not (chosen or options.weights_only):
        ctx.warn("float16 arithmetic is not good enough, so only the weights are converted")
    ctx.retries.is_offered = bool(chosen)
    ctx.count("float16", convert(ctx.model, ctx.shapes, chosen or layers, weights_only=not chosen))


def _choose_arithmetic(
    ctx: Context, kept: set[ir.Node], unreached: Collection[ir.Node]
) -> Chosen | None:
    """The nodes to compute in float16, unless a trial shows that their rounding loses too much."""
    if not (chosen := choose_nodes(ctx.model, ctx.shapes, kept, unreached)):
        return None
    trials = Trials(ctx)
    if (loss := trials.loss(chosen)) is None and (failing := trials.failing_operators(chosen)):
        ctx.warn(f"onnxruntime cannot run {', '.join(failing)} in float16, which stays in float")
        kept = kept | {node for node in chosen if node.op_type in failing}
        chosen = choose_nodes(ctx.model, ctx.shapes, kept, unreached)
        loss = trials.loss(chosen)
    return chosen if loss is not None and loss <= ctx.settings.max_loss else None


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.transform("float16", float16, once=True, phase="lossy")
