"""The `quantize` pass: the fastest or smallest mix of layer forms within the accuracy budget.

`find` lists the layers; `dense`, `conv`, `table` and `stored` say what forms each kind can take;
`workbench` calibrates them; `study` measures them; `solver` chooses; `search` confirms the choice
on the whole model; and `edit` puts it into the graph. `quantize_pass` runs these in turn, unless
the `precedent` of a similar model suits.
"""

from graphmill.engine import Context, File, Names, Options, Registry, hookimpl


class QuantizeOptions(Options):
    keep: Names = ()
    """Layers to leave in float, as glob patterns for their nodes' names."""
    batch_independent: bool = True
    """False also offers one run-time scale for a batch, so that its rows affect each other."""
    repeat: File | None = None
    """An earlier result's `.quantize.json`, whose choice is taken without measuring. The gates
    still judge it."""


def quantize(ctx: Context, options: QuantizeOptions) -> None:
    """Quantize each layer in the form that measures best within the accuracy budget."""
    from graphmill.plugins.quantize.quantize_pass import run

    run(ctx, options)


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.transform("quantize", quantize, once=True, phase="lossy")
