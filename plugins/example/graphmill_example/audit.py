"""A pass with options and a metric."""

from collections import Counter

from graphmill.engine import Context, ModelError, Names, Options, op_name, walk

DENIED_NODES = "example_denied_nodes"


class AuditOptions(Options):
    deny: Names = ("Loop", "Scan", "NonZero")
    """Operators that the target runtime lacks."""

    fail: bool = False
    """Fail a model that has one, rather than warn."""


def audit(ctx: Context, options: AuditOptions) -> None:
    """Find operators that the target runtime lacks."""
    graphs = [ctx.model.graph, *(function.graph for function in ctx.model.functions.values())]
    used = (op_name(node) for graph in graphs for node in walk(graph))
    found = Counter(name for name in used if name in options.deny)
    ctx.metric(DENIED_NODES, found.total())
    if found:
        listing = ", ".join(f"{count} {name}" for name, count in sorted(found.items()))
        if options.fail:
            raise ModelError(f"denied operators: {listing}")
        ctx.warn(f"denied operators: {listing}")
