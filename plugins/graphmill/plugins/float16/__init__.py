"""The `float16` pass: half-precision weights and arithmetic behind a float interface."""

from graphmill.engine import Context, Options, Registry, Shapes, hookimpl, real_samples
from graphmill.plugins.float16.choice import choose_nodes
from graphmill.plugins.float16.conversion import convert
from graphmill.plugins.float16.probes import find_overflows, rounding_loss


class Float16Options(Options):
    keep: str = ""
    """Operators or nodes to leave in float, by name, separated by commas."""
    weights_only: bool = False
    """Store the weights in float16, but compute in float."""


def float16(ctx: Context, options: Float16Options) -> None:
    """Convert to float16, except for the inputs, the outputs and sensitive operators."""
    keep = {name.strip() for name in options.keep.split(",")} - {""}
    if not (layers := choose_nodes(ctx.model, ctx.shapes, keep)):
        ctx.warn("the model has no constant float weights that can be converted")
    elif not (options.weights_only or ctx.retries.refusals) and _convert_arithmetic(ctx, keep):
        ctx.retries.is_offered = True
    else:
        if not options.weights_only:
            ctx.warn("float16 arithmetic is not good enough, so only the weights are converted")
        ctx.count("float16", convert(ctx.model, ctx.shapes, layers, weights_only=True))


def _convert_arithmetic(ctx: Context, keep: set[str]) -> bool:
    """Convert the model, unless a trial on a copy shows that its rounding loses too much."""
    dataset = real_samples(ctx.model, ctx.settings)
    overflowing = find_overflows(ctx, dataset.calibration)
    copy = ctx.model.clone()
    shapes = Shapes(copy, extra_rules=ctx.registry.shape_rules())
    if not convert(copy, shapes, choose_nodes(copy, shapes, keep, overflowing)):
        return False
    if rounding_loss(ctx, copy, dataset.tuning) > ctx.settings.max_loss:
        return False
    chosen = choose_nodes(ctx.model, ctx.shapes, keep, overflowing)
    ctx.count("float16", convert(ctx.model, ctx.shapes, chosen))
    return True


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.transform("float16", float16, once=True, phase="lossy")
